package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Each client replaces two files of its own by turns, and reads everyone's. A name must always
// open, and give a whole version of that file, no older than the last one that was acknowledged.
func replacements(c *client) error {
	name := func(owner, which int) string { return fmt.Sprintf("%d-%d", owner, which) }
	publish := func(which int) error {
		version := &c.files[c.id].writes[which]
		err := replace(c.path(name(c.id, which)), fmt.Sprintln(name(c.id, which), version.Load()+1))
		if err == nil {
			version.Add(1)
		}
		return err
	}
	inspect := func(owner, which int) error {
		least := c.files[owner].writes[which].Load()
		text, err := os.ReadFile(c.path(name(owner, which)))
		if err != nil {
			return err
		}
		var version uint32
		if _, err := fmt.Sscanf(string(text), name(owner, which)+" %d\n", &version); err != nil {
			return wrongf("wrong file: %s holds %q", name(owner, which), text)
		}
		if version < least {
			return wrongf("lost write: %s is of version %d, after %d", name(owner, which), version, least)
		}
		return nil
	}
	if err := errors.Join(publish(0), publish(1)); err != nil {
		return err
	}
	c.race(func() error {
		other := c.own.IntN(*clients)
		return errors.Join(publish(c.own.IntN(2)), inspect(other, 0), inspect(other, 1))
	})
	return nil
}

// O_CREAT must succeed while others remove the name, and O_EXCL must succeed for one client at a time.
func creations(c *client) error {
	c.race(func() error {
		if err := write(c.path("any"), "", 0); err != nil {
			return err
		}
		if err := except(os.Remove(c.path("any")), unix.ENOENT); err != nil {
			return err
		}
		if err := write(c.path("one"), "", os.O_EXCL); err != nil {
			return except(err, unix.EEXIST)
		}
		held := c.files[maxClients].hold(true, func() error { return hasContent(c.path("one"), "") })
		return errors.Join(held, os.Remove(c.path("one")))
	})
	return nil
}

// All make and remove one directory. A file that a client has made in it keeps it there.
func directories(c *client) error {
	dir, file := c.path("dir"), c.path(fmt.Sprint("dir/", c.id))
	c.race(func() error {
		if err := except(os.Mkdir(dir, 0o755), unix.EEXIST); err != nil {
			return err
		}
		text := fmt.Sprint(c.own.Uint32())
		if err := write(file, text, os.O_EXCL); err != nil {
			// These say truly that the directory has gone meanwhile.
			return except(err, unix.ENOENT, unix.ESTALE)
		}
		if err := errors.Join(hasContent(file, text), os.Remove(file)); err != nil {
			return err
		}
		return os.NewSyscallError("rmdir", except(unix.Rmdir(dir), unix.ENOTEMPTY, unix.ENOENT))
	})
	return nil
}

// All append to one log, without a lock. It must hold each client's records whole and in order.
func appends(c *client) error {
	record := func(client int, serial uint32) string { return fmt.Sprintf("%d %d\n", client, serial) }
	writes := &c.files[maxClients].writes
	kept, err := os.OpenFile(c.path("log"), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	if _, err := unix.FcntlInt(kept.Fd(), unix.F_SETFL, unix.O_APPEND); err != nil {
		return err
	}
	c.race(func() (err error) {
		text := record(c.id, writes[c.id].Load())
		if c.own.IntN(2) == 0 {
			_, err = kept.WriteString(text)
		} else {
			err = write(c.path("log"), text, os.O_APPEND)
		}
		if err == nil {
			writes[c.id].Add(1)
		}
		return err
	})
	c.note(kept.Close())
	c.meet()
	log, err := os.ReadFile(c.path("log"))
	if err != nil {
		return err
	}
	var seen [maxClients]uint32
	for line := range strings.Lines(string(log)) {
		client := int(line[0] - '0')
		if client >= *clients || line != record(client, seen[client]) {
			return wrongf("lost write: the log has %q after these numbers of records: %v", line, seen)
		}
		seen[client]++
	}
	for client, count := range seen {
		if want := writes[client].Load(); count != want {
			return wrongf("lost write: the log has %d of client %d's %d records", count, client, want)
		}
	}
	return stopAppending(c.path(fmt.Sprint(c.id)))
}

// Once F_SETFL has cleared O_APPEND, a write goes where it is aimed.
func stopAppending(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	_, first := file.WriteString("first")
	_, cleared := unix.FcntlInt(file.Fd(), unix.F_SETFL, 0)
	_, second := unix.Pwrite(int(file.Fd()), []byte("F"), 0)
	return errors.Join(first, cleared, second, file.Close(), hasContent(path, "First"))
}
