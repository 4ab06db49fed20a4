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
func (p *process) cpu() time.Duration {
	total := must(cpuWithEndedChildren(p.Process.Pid))
	for _, child := range p.children() {
		// A child may have ended since it was listed.
		if used, err := ownCPU(child); err == nil {
			total += used
		}
	}
	return total
}

// cpuOfAllOthers is the time of every process in this PID namespace but this program's own.
func cpuOfAllOthers() (total time.Duration) {
	for _, entry := range must(os.ReadDir("/proc")) {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		if used, err := cpuWithEndedChildren(pid); err == nil {
			total += used
		}
	}
	return total
}

// cpuWithEndedChildren adds the children that the process has waited for, in whole ticks.
func cpuWithEndedChildren(pid int) (time.Duration, error) {
	stat, err := proc(pid, "stat")
	if err != nil {
		return 0, err
	}
	fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
	const childrenUser, childrenSystem, tick = 13, 14, 10 * time.Millisecond
	ticks := must(strconv.Atoi(fields[childrenUser])) + must(strconv.Atoi(fields[childrenSystem]))
	own, err := ownCPU(pid)
	return own + time.Duration(ticks)*tick, err
}

// ownCPU reads the clock that clock_getcpuclockid(3) would name. It leaves out children.
func ownCPU(pid int) (time.Duration, error) {
	var used unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|2), &used)
	return time.Duration(used.Nano()), err
}

// memory adds up a size in /proc/PID/status, such as RssAnon, over the process and its children.
func (p *process) memory(field string) float64 {
	total := must(size(p.Process.Pid, field))
	for _, child := range p.children() {
		if bytes, err := size(child, field); err == nil {
			total += bytes
		}
	}
	return total
}

// children asks every thread, since a child is listed only under the one that started it.
func (p *process) children() (pids []int) {
	for _, thread := range must(os.ReadDir(fmt.Sprintf("/proc/%d/task", p.Process.Pid))) {
		// A thread that has just ended has handed its children to another.
		listed, _ := proc(p.Process.Pid, "task/"+thread.Name()+"/children")
		for pid := range strings.FieldsSeq(listed) {
			pids = append(pids, must(strconv.Atoi(pid)))
		}
	}
	return pids
}

func size(pid int, field string) (float64, error) {
	table, err := proc(pid, "status")
	if err != nil {
		return 0, err
	}
	_, rest, found := strings.Cut(table, field+":")
	if !found {
		return 0, fmt.Errorf("process %d has no %s", pid, field)
	}
	kibibytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	return 1024 * kibibytes, err
}

func proc(pid int, file string) (string, error) {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	return string(content), err
}
