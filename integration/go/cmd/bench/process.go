package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A process is a child that ends with this program at the latest.
type process struct{ *exec.Cmd }

// start appends what the command prints to the file name.log.
func start(name string, command *exec.Cmd) *process {
	output := must(os.OpenFile(name+".log", os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600))
	defer output.Close()
	command.Stdout, command.Stderr = output, output
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(command.Start())
	return &process{command}
}

func (p *process) stop(signal syscall.Signal) {
	check(p.Process.Signal(signal))
	_ = p.Wait() // It reports the signal.
}

// cpu is the user and system time of all its threads, and of its children, living or waited for.
func (p *process) cpu() (total time.Duration) {
	for _, pid := range append(p.children(), p.Process.Pid) {
		// What clock_getcpuclockid(3) computes.
		var own unix.Timespec
		check(unix.ClockGettime(int32(^pid<<3|2), &own))
		total += time.Duration(own.Nano())
	}
	_, afterName, _ := strings.Cut(proc(p.Process.Pid, "stat"), ") ")
	fields := strings.Fields(afterName)
	const childrenUser, childrenSystem, tick = 13, 14, 10 * time.Millisecond
	ticks := must(strconv.Atoi(fields[childrenUser])) + must(strconv.Atoi(fields[childrenSystem]))
	return total + time.Duration(ticks)*tick
}

// memory reads a size such as VmRSS, and adds what its children do not share with it.
func (p *process) memory(field string) float64 {
	total := size(proc(p.Process.Pid, "status"), field)
	for _, child := range p.children() {
		pages := proc(child, "smaps_rollup")
		total += size(pages, "Private_Clean") + size(pages, "Private_Dirty")
	}
	return total
}

func (p *process) children() (pids []int) {
	for _, pid := range strings.Fields(proc(p.Process.Pid, fmt.Sprintf("task/%d/children", p.Process.Pid))) {
		pids = append(pids, must(strconv.Atoi(pid)))
	}
	return pids
}

func size(table, field string) float64 {
	_, rest, _ := strings.Cut(table, field+":")
	return 1024 * must(strconv.ParseFloat(strings.Fields(rest)[0], 64))
}

func proc(pid int, file string) string {
	return string(must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))))
}
