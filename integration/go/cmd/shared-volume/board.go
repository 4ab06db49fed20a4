package main

import (
	"math"
	"os"
	"path/filepath"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// What all clients share without going through the volume.
type board struct {
	slates []slate
	report *os.File
}

// One part's share of the board's memory.
type slate struct {
	arrivals, turn, departures signal
	moves                      atomic.Uint32
	// One for each client, and a last one for all.
	files [maxClients + 1]truth
}

// What is known about a file.
type truth struct {
	holders atomic.Int32
	// How many of each client's writes have been acknowledged.
	writes [maxClients]atomic.Uint32
}

func openBoard(dir string, parts int) (*board, error) {
	report, err := os.OpenFile(filepath.Join(dir, "report"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(dir, "memory"), os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size := parts * int(unsafe.Sizeof(slate{}))
	if err := file.Truncate(int64(size)); err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return &board{unsafe.Slice((*slate)(unsafe.Pointer(&memory[0])), parts), report}, nil
}

// A number that grows as long as any client works.
func (b *board) progress() (sum uint32) {
	for i := range b.slates {
		sum += b.slates[i].moves.Load() + b.slates[i].arrivals.Load()
	}
	return sum
}

// A counter that other processes can sleep on.
type signal struct{ atomic.Uint32 }

const futexWait, futexWake = 0, 1

func (s *signal) raise(by uint32) {
	s.Add(by)
	unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(s)), futexWake, math.MaxInt32, 0, 0, 0)
}

// Returns the counter, once it is at least this high.
func (s *signal) await(least uint32) uint32 {
	for {
		now := s.Load()
		if now >= least {
			return now
		}
		unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(s)), futexWait, uintptr(now), 0, 0, 0)
	}
}
