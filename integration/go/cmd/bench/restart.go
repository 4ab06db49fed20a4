package main

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// measureRestart replaces the shim of a full node under three callers. One reads a status, one
// creates a container and one runs a pod; the last two need the shim's state.
func measureRestart(found samples, _ []string) {
	n := startNode("restart", "")
	defer n.stop()
	id := n.shim.fill(fullNode)
	request := n.shim.runPod(0)
	calls := map[string]func() error{
		"status": func() error {
			_, err := n.shim.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id})
			return err
		},
		"create": func() error {
			_, err := n.shim.CreateContainer(ctx, request)
			return err
		},
		"run-pod": func() error {
			_, err := n.shim.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: request.SandboxConfig})
			return err
		},
	}
	for range 15 {
		across(found, "restart/SIGTERM/", calls, func() { n.restartShim(syscall.SIGTERM) })
		across(found, "restart/SIGKILL/", calls, func() { n.restartShim(syscall.SIGKILL) })
	}
}

// across records the callers' longest waits around one restart, and how many calls failed.
func across(found samples, prefix string, calls map[string]func() error, restart func()) {
	var over atomic.Bool
	var callers sync.WaitGroup
	var results sync.Mutex
	failures := 0
	for name, call := range calls {
		callers.Go(func() {
			longest, failed := time.Duration(0), 0
			for ; !over.Load(); time.Sleep(2 * time.Millisecond) {
				longest = max(longest, timed(func() { failed += untilAnswered(call) }))
			}
			results.Lock()
			defer results.Unlock()
			found.add(prefix+"wait", micros(longest))
			found.add(prefix+name, micros(longest))
			failures += failed
		})
	}
	time.Sleep(20 * time.Millisecond)
	restart()
	// Long enough to include the new process's first reconciliation.
	time.Sleep(400 * time.Millisecond)
	over.Store(true)
	callers.Wait()
	found.add(prefix+"failures", float64(failures))
}

// untilAnswered repeats a call that the old process died under, and says how often it had to.
func untilAnswered(call func() error) (failures int) {
	for began := time.Now(); ; failures++ {
		err := call()
		if status.Code(err) != codes.Unavailable || time.Since(began) > 10*time.Second {
			check(err)
			return failures
		}
		time.Sleep(200 * time.Microsecond)
	}
}
