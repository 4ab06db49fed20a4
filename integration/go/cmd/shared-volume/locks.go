package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A kind of lock, as the fcntl commands that take it without and with waiting.
type lockKind struct{ try, wait int }

var (
	posixLock = lockKind{unix.F_SETLK, unix.F_SETLKW}
	ofdLock   = lockKind{unix.F_OFD_SETLK, unix.F_OFD_SETLKW}
	flock     = lockKind{}
)

// Applies F_RDLCK, F_WRLCK or F_UNLCK to the whole file.
func (k lockKind) set(file *os.File, mode int16, waits bool) error {
	if k == flock {
		how := map[int16]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[mode]
		if !waits {
			how |= unix.LOCK_NB
		}
		return os.NewSyscallError("flock", unix.Flock(int(file.Fd()), how))
	}
	command := k.try
	if waits {
		command = k.wait
	}
	return os.NewSyscallError("fcntl", unix.FcntlFlock(file.Fd(), command, &unix.Flock_t{Type: mode}))
}

// Go's scheduler sends signals, hence EINTR.
func isBusy(err error) bool {
	return err != nil && except(err, unix.EAGAIN, unix.EACCES, unix.EINTR) == nil
}

func (k lockKind) take(file *os.File, exclusive, waits bool) error {
	mode := int16(unix.F_RDLCK)
	if exclusive {
		mode = unix.F_WRLCK
	}
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err := k.set(file, mode, waits); !isBusy(err) {
			return err
		}
		time.Sleep(pause)
	}
}

// Demands that another open file finds the lock taken.
func (k lockKind) excludes(rival *os.File) error {
	vanished := wrongf("double holder: the lock on %s is free while it is held", rival.Name())
	if k == flock {
		err := k.set(rival, unix.F_WRLCK, false)
		if err == nil {
			return errors.Join(vanished, k.set(rival, unix.F_UNLCK, false))
		}
		return except(err, unix.EAGAIN, unix.EACCES)
	}
	asked := unix.Flock_t{Type: unix.F_WRLCK}
	err := unix.FcntlFlock(rival.Fd(), unix.F_OFD_GETLK, &asked)
	if err == nil && asked.Type == unix.F_UNLCK {
		return vanished
	}
	return os.NewSyscallError("F_OFD_GETLK", err)
}

// Does the work of a lock's holder, and sees that nobody else believes to hold it.
func (t *truth) hold(exclusive bool, work func() error) error {
	const writer = 100
	weight := int32(1)
	if exclusive {
		weight = writer
	}
	others := t.holders.Add(weight) - weight
	defer t.holders.Add(-weight)
	if others >= writer || exclusive && others > 0 {
		return wrongf("double holder: %d writers and %d readers have the lock already", others/writer, others%writer)
	}
	return work()
}

// A ledger is a file with the number of each client's writes to it.
const ledgerSize = 4 * maxClients

func newLedger(path string) error { return write(path, string(make([]byte, ledgerSize)), os.O_EXCL) }

func (t *truth) matches(ledger []byte) error {
	for client := range t.writes {
		if got, want := binary.LittleEndian.Uint32(ledger[4*client:]), t.writes[client].Load(); got != want {
			return wrongf("lost write: the file shows %d of client %d's %d writes", got, client, want)
		}
	}
	return nil
}

func (t *truth) matchesFile(file *os.File) error {
	ledger := make([]byte, ledgerSize)
	if _, err := file.ReadAt(ledger, 0); err != nil {
		return err
	}
	return t.matches(ledger)
}

func (t *truth) addToFile(file *os.File, client int) error {
	entry := binary.LittleEndian.AppendUint32(nil, t.writes[client].Load()+1)
	_, err := file.WriteAt(entry, int64(4*client))
	if err == nil {
		t.writes[client].Add(1)
	}
	return err
}

func (t *truth) matchesPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(t.matchesFile(file), file.Close())
}

// All read and write one ledger under a lock. Then each does so with a ledger of its own, where
// nothing slows the loop of open, lock and close.
func locks(c *client, kind lockKind) error {
	own := c.path(fmt.Sprint(c.id))
	c.alone(func() error { return newLedger(c.path("all")) })
	if err := contend(c, kind, c.path("all"), &c.files[maxClients], *mayWait); err != nil {
		return err
	}
	if err := newLedger(own); err != nil {
		return err
	}
	return contend(c, kind, own, &c.files[c.id], true)
}

func contend(c *client, kind lockKind, path string, truth *truth, mayWait bool) error {
	// It stays open, since any close would end this process's POSIX locks.
	rival, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer rival.Close()
	var file *os.File
	c.race(func() (err error) {
		if file == nil {
			if file, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
				return err
			}
		}
		exclusive, waits, ending := c.own.IntN(4) > 0, c.own.IntN(8) == 0 && mayWait, c.own.IntN(4)
		if err := kind.take(file, exclusive, waits); err != nil {
			return err
		}
		err = truth.hold(exclusive, func() error {
			err := truth.matchesFile(file)
			if exclusive {
				err = errors.Join(err, truth.addToFile(file, c.id))
			}
			return errors.Join(err, kind.excludes(rival))
		})
		// The lock ends by an unlock, by a close, or by both.
		if ending < 2 {
			err = errors.Join(err, kind.set(file, unix.F_UNLCK, false))
		}
		if ending > 0 {
			err = errors.Join(err, file.Close())
			file = nil
		}
		return err
	})
	file.Close()
	c.meet()
	c.note(truth.matchesPath(path))
	return nil
}

// As flock(1) does it: the file is empty and open only for reading, which even an object store allows.
func lockFiles(c *client) error {
	c.alone(func() error { return write(c.path("lock"), "", os.O_TRUNC) })
	rival, err := os.Open(c.path("lock"))
	if err != nil {
		return err
	}
	defer rival.Close()
	c.race(func() error {
		file, err := os.Open(c.path("lock"))
		if err != nil {
			return err
		}
		defer file.Close()
		if err := flock.take(file, true, c.own.IntN(8) == 0 && *mayWait); err != nil {
			return err
		}
		return c.files[maxClients].hold(true, func() error { return flock.excludes(rival) })
	})
	return nil
}
