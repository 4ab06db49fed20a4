package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A wrapperMeter adds up the CPU time of cri-shim-oci. The wrapper becomes runc by exec, so their
// times are in one clock. The meter gives it a copy of runc, and reads that clock while fanotify
// holds the process at its exec of the copy.
type wrapperMeter struct {
	// The path that containerd calls, the wrapper, and the runc that is not watched.
	link, wrapper, runc string
	events              *os.File
	used                atomic.Int64
}

func (n realNode) meterWrapper() *wrapperMeter {
	m := &wrapperMeter{link: filepath.Join(n.testNode, "handlers/runc"), runc: filepath.Join(n.testNode, "bin/runc")}
	m.wrapper = must(filepath.EvalSymlinks(m.link))
	watched := scratch("runc")
	check(os.WriteFile(watched, must(os.ReadFile(m.runc)), 0o755))
	writeFile(m.link+".json", must(json.Marshal(map[string]string{"runtime": watched, "run_dir": n.runDir()})))

	fd := must(unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY|unix.O_CLOEXEC))
	check(unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_EXEC_PERM, unix.AT_FDCWD, watched))
	m.events = os.NewFile(uintptr(fd), "fanotify")
	go m.serve()
	return m
}

func (m *wrapperMeter) serve() {
	for {
		var event unix.FanotifyEventMetadata
		err := binary.Read(m.events, binary.NativeEndian, &event)
		if errors.Is(err, os.ErrClosed) {
			return
		}
		check(err)
		// runc also execs itself.
		if program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", event.Pid)); program == m.wrapper {
			m.used.Add(int64(must(ownCPU(int(event.Pid)))))
		}
		check(binary.Write(m.events, binary.NativeEndian, unix.FanotifyResponse{Fd: event.Fd, Response: unix.FAN_ALLOW}))
		check(unix.Close(int(event.Fd)))
	}
}

func (m *wrapperMeter) cpu() time.Duration {
	return time.Duration(m.used.Load())
}

// point makes containerd's handler call this program.
func (m *wrapperMeter) point(program string) {
	check(os.Symlink(program, m.link+".new"))
	check(os.Rename(m.link+".new", m.link))
}
