package main

import (
	"encoding/binary"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// A client's way to a ledger that all map.
type mapped struct {
	*truth
	client int
	file   *os.File
	shared []byte
}

// All change one page under a lock: through a shared mapping, which may outlast many locks and is
// never synced, or by write. They read it through that mapping, a private one, or read.
func mappings(c *client) error {
	path := c.path("page")
	c.alone(func() error { return newLedger(path) })
	m := &mapped{truth: &c.files[maxClients], client: c.id}
	ways := []func() error{m.throughShared, m.throughShared, m.throughPrivate, m.throughCalls}
	c.race(func() (err error) {
		if m.file == nil {
			if m.file, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
				return refusal{err}
			}
		}
		if err := posixLock.take(m.file, true, false); err != nil {
			return err
		}
		c.note(m.hold(true, ways[c.own.IntN(len(ways))]))
		err = posixLock.set(m.file, unix.F_UNLCK, false)
		if c.own.IntN(8) == 0 {
			return errors.Join(err, m.close())
		}
		return err
	})
	c.note(m.close())
	c.alone(func() error { return m.matchesPath(path) })
	return nil
}

func (m *mapped) throughShared() (err error) {
	if m.shared == nil {
		m.shared, err = unix.Mmap(int(m.file.Fd()), 0, ledgerSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		err = os.NewSyscallError("shared mmap", err)
		if errors.Is(err, unix.ENODEV) {
			return refusal{err}
		} else if err != nil {
			return err
		}
	}
	err = m.matches(m.shared)
	binary.LittleEndian.PutUint32(m.shared[4*m.client:], m.writes[m.client].Add(1))
	return err
}

func (m *mapped) throughPrivate() error {
	private, err := unix.Mmap(int(m.file.Fd()), 0, ledgerSize, unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("private mmap", err)
	}
	return errors.Join(m.matches(private), unix.Munmap(private), m.addToFile(m.file, m.client))
}

func (m *mapped) throughCalls() error {
	return errors.Join(m.matchesFile(m.file), m.addToFile(m.file, m.client))
}

func (m *mapped) close() (err error) {
	if m.shared != nil {
		err = unix.Munmap(m.shared)
	}
	if m.file != nil {
		err = errors.Join(err, m.file.Close())
	}
	m.file, m.shared = nil, nil
	return err
}

// Each changes only its own bytes of one page, and so takes no lock. The pods map the page if they
// may, and all others write. Nobody's changes may undo another's.
func sharedPages(c *client) error {
	path := c.path("page")
	c.alone(func() error { return newLedger(path) })
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	m := &mapped{truth: &c.files[maxClients], client: c.id, file: file}
	if c.id != 0 {
		m.shared, _ = unix.Mmap(int(file.Fd()), 0, ledgerSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	// The page is in the pod's cache before the others write.
	if m.shared != nil {
		binary.LittleEndian.PutUint32(m.shared[4*c.id:], m.writes[c.id].Add(1))
	}
	c.race(func() error {
		if m.shared == nil {
			return m.addToFile(file, c.id)
		}
		binary.LittleEndian.PutUint32(m.shared[4*c.id:], m.writes[c.id].Add(1))
		return nil
	})
	c.note(m.close())
	c.meet()
	c.alone(func() error { return m.matchesPath(path) })
	return nil
}
