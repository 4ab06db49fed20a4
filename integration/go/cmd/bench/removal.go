package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The shim collects a second after a removal.
const collectionTime = 2 * time.Second

// measureRemoval counts the shim's file operations for the removal of a pod of one container, on a
// full node and on one with a tenth of the pods. Its argument is the program strace.
func measureRemoval(found samples, args []string) {
	for name, count := range map[string]int{"few": sized(fullNode / 10), "many": sized(fullNode)} {
		n := startStubNode(name)
		launch := func(p pod) *realPod {
			p.makeVolumes()
			request := n.shim.runPod(p)
			return &realPod{request, n.shim.launch(request)}
		}
		var pods []*realPod
		for p := range pod(count) {
			pods = append(pods, launch(p))
		}
		n.shim.expectEdits(pods[0].containerID)
		for round := range 1 + sized(3) {
			operations := countFileOperations(args[0], n.shim.proxy, func() {
				n.shim.remove(pods[round])
				time.Sleep(collectionTime)
			})
			if plans := len(must(os.ReadDir(filepath.Join(n.runDir(), "plans")))); plans != count-1 {
				check(fmt.Errorf("%d pods are left, and %d plans", count-1, plans))
			}
			// A collection also notes, once for each new pod, that its id range is in use. The
			// first does so for the whole node, and each later one for the pod that refilled it.
			if round > 0 {
				found.add("removal/"+name, float64(operations))
			}
			pods = append(pods, launch(pod(len(pods))))
		}
		n.stop()
	}
}

// countFileOperations counts the system calls that name a path or read a directory.
func countFileOperations(strace string, traced *process, work func()) (count int) {
	// The last start's work in the background ends first.
	time.Sleep(collectionTime / 4)
	pid, output := traced.Process.Pid, scratch("calls")
	tracer := start("strace", exec.Command(strace, "-f", "-e", "trace=%file,getdents64", "-o", output, "-p", strconv.Itoa(pid)))
	for began := time.Now(); strings.Contains(must(proc(pid, "status")), "TracerPid:\t0\n"); {
		if time.Since(began) > 10*time.Second {
			check(fmt.Errorf("strace does not attach to process %d; see strace.log", pid))
		}
		time.Sleep(10 * time.Millisecond)
	}
	work()
	tracer.stop(syscall.SIGINT)
	for line := range strings.Lines(string(must(os.ReadFile(output)))) {
		// The other lines tell of a signal, a thread's end, or the end of a call that was counted.
		if word := strings.Fields(line)[1]; strings.Contains(word, "(") && !strings.HasPrefix(word, "?") {
			count++
		}
	}
	return count
}
