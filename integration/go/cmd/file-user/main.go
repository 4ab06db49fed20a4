// Opens, locks and maps files as one user, a step for each line of its input. It answers each
// with a line: "ok", what it has read, or the name of the error.
//
// A step works on the file that was opened last, and on the mapping that was made last. One that
// reads or writes does so at the start, unless its last word is an offset.
package main

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const page = 4096

var openFlags = map[string]int{
	"read":   unix.O_RDONLY,
	"write":  unix.O_RDWR | unix.O_CREAT,
	"append": unix.O_RDWR | unix.O_APPEND,
}

var mapFlags = map[string][2]int{
	"read":    {unix.PROT_READ, unix.MAP_SHARED},
	"write":   {unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED},
	"private": {unix.PROT_READ | unix.PROT_WRITE, unix.MAP_PRIVATE},
}

type user struct {
	files    []int
	mappings [][]byte
	// The child lives until this end of a pipe is closed.
	leash, child int
}

func main() {
	id := flag.Int("id", 0, "the uid and the gid")
	flag.Parse()
	if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(*id), syscall.Setuid(*id)); err != nil {
		log.Fatal(err)
	}
	var u user
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		words := append(strings.Fields(lines.Text()), "", "")
		answer, err := u.step(words[0], words[1], words[2])
		var errno unix.Errno
		if errors.As(err, &errno) {
			answer = unix.ErrnoName(errno)
		} else if err != nil {
			log.Fatal(err)
		}
		fmt.Println(answer)
	}
}

func last[T any](all []T) T { return all[len(all)-1] }

func pop[T any](all *[]T) T {
	item := last(*all)
	*all = (*all)[:len(*all)-1]
	return item
}

// It is 0 for a word that is left out.
func offset(word string) int64 {
	number, _ := strconv.ParseInt(word, 10, 64)
	return number
}

func (u *user) step(verb, first, second string) (answer string, err error) {
	switch verb {
	case "open":
		err = u.keep(unix.Open(second, openFlags[first], 0o666))
	case "openat2":
		err = u.keep(unix.Openat2(unix.AT_FDCWD, second, &unix.OpenHow{Flags: uint64(openFlags[first])}))
	case "close":
		err = unix.Close(pop(&u.files))
	case "grow":
		err = unix.Ftruncate(last(u.files), offset(first)+page)
	case "punch":
		err = unix.Fallocate(last(u.files), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset(first), 1)
	case "write":
		if _, err = unix.Pwrite(last(u.files), []byte(first), offset(second)); err == nil {
			err = unix.Fsync(last(u.files))
		}
	case "syncfs":
		err = unix.Syncfs(last(u.files))
	case "lock":
		err = lock(last(u.files), first)
	case "unlock":
		err = unix.Flock(last(u.files), unix.LOCK_UN)
	case "map":
		var mapping []byte
		if mapping, err = unix.Mmap(last(u.files), 0, 2*page, mapFlags[first][0], mapFlags[first][1]); err == nil {
			u.mappings = append(u.mappings, mapping)
		}
	case "unmap":
		err = unix.Munmap(pop(&u.mappings))
	case "store":
		copy(last(u.mappings)[offset(second):], first)
	case "load":
		return strings.TrimRight(string(last(u.mappings)[offset(first):][:page]), "\x00"), nil
	case "msync":
		err = unix.Msync(last(u.mappings), unix.MS_SYNC)
	case "fork":
		err = u.fork(first)
	case "spawn":
		unix.CloseOnExec(last(u.files))
		err = exec.Command("/bin/true").Run()
	case "reap":
		unix.Close(u.leash)
		for err = unix.EINTR; err == unix.EINTR; {
			_, err = unix.Wait4(u.child, nil, 0, nil)
		}
	case "touch":
		err = os.WriteFile(first, nil, 0o644)
	case "await":
		for unix.Access(first, unix.F_OK) != nil {
			time.Sleep(100 * time.Millisecond)
		}
	default:
		err = fmt.Errorf("there is no step %q", verb)
	}
	return "ok", err
}

func (u *user) keep(fd int, err error) error {
	if err == nil {
		u.files = append(u.files, fd)
	}
	return err
}

// It never waits.
func lock(fd int, kind string) error {
	if kind == "flock" {
		return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
	}
	command := map[string]int{"ofd": unix.F_OFD_SETLK, "posix": unix.F_SETLK}[kind]
	return unix.FcntlFlock(uintptr(fd), command, &unix.Flock_t{Type: unix.F_WRLCK})
}

// The child has no Go runtime, so it gets no signal and makes only raw calls. Its read ends with
// the pipe, and needs no buffer. It opens the file of that name, if there is one.
func (u *user) fork(name string) error {
	path, cwd := unsafe.Pointer(unsafe.StringData(name+"\x00")), unix.AT_FDCWD
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	all.Val[0] = ^all.Val[0]
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before); err != nil {
		return err
	}
	defer unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
	var pipe, ready [2]int
	if err := errors.Join(unix.Pipe(pipe[:]), unix.Pipe(ready[:])); err != nil {
		return err
	}
	pid, _, errno := syscall.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0)
	if errno != 0 {
		return errno
	}
	if pid == 0 {
		syscall.RawSyscall(unix.SYS_OPENAT, uintptr(cwd), uintptr(path), unix.O_RDONLY)
		syscall.RawSyscall(unix.SYS_CLOSE, uintptr(ready[1]), 0, 0)
		syscall.RawSyscall(unix.SYS_CLOSE, uintptr(pipe[1]), 0, 0)
		syscall.RawSyscall(unix.SYS_READ, uintptr(pipe[0]), 0, 1)
		syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	u.leash, u.child = pipe[1], int(pid)
	unix.Close(ready[1])
	_, err := unix.Read(ready[0], make([]byte, 1))
	return errors.Join(err, unix.Close(ready[0]), unix.Close(pipe[0]))
}
