package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The pods take locks on NFS 4. Client 0, which must run beside the server, ends their lease, takes
// the locks and writes. What the old holders write then must fail with EIO, and change nothing.
func lease(c *client) error {
	kinds := map[string]lockKind{"posix": posixLock, "ofd": ofdLock, "flock": flock}
	lockAndWrite := func(path string, kind lockKind, text string) (*os.File, error) {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
		if err != nil {
			return nil, err
		}
		return file, errors.Join(kind.take(file, true, false), writeThrough(file, text))
	}
	onServer := func(work func(path string, kind lockKind) error) {
		for client := 1; client < *clients; client++ {
			for name, kind := range kinds {
				c.count(work(filepath.Join(*store, c.part, fmt.Sprint(name, "-", client)), kind))
			}
		}
	}

	var held []*os.File
	if c.id != 0 {
		for name, kind := range kinds {
			file, err := lockAndWrite(c.path(fmt.Sprint(name, "-", c.id)), kind, "first")
			if err != nil {
				return err
			}
			defer file.Close()
			held = append(held, file)
		}
	}
	c.alone(func() error {
		if err := expireClients(); err != nil {
			return err
		}
		onServer(func(path string, kind lockKind) error {
			file, err := lockAndWrite(path, kind, "rival")
			return errors.Join(err, file.Close())
		})
		return nil
	})
	for _, file := range held {
		err := fails(writeThrough(file, "stale"), unix.EIO)
		if err != nil {
			err = fmt.Errorf("a write to %s after its lock is lost: %w", file.Name(), err)
		}
		c.count(err)
		file.Close()
	}
	c.alone(func() error {
		onServer(func(path string, _ lockKind) error { return hasContent(path, "rival") })
		return nil
	})
	return nil
}

func writeThrough(file *os.File, text string) error {
	if _, err := file.WriteAt([]byte(text), 0); err != nil {
		return err
	}
	return file.Sync()
}

func expireClients() error {
	controls, _ := filepath.Glob("/proc/fs/nfsd/clients/*/ctl")
	if len(controls) == 0 {
		return errors.New("the NFS server has no client to expire")
	}
	for _, control := range controls {
		if err := os.WriteFile(control, []byte("expire\n"), 0); err != nil {
			return err
		}
	}
	return nil
}
