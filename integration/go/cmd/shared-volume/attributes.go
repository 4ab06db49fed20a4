package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Asks for the size first, as cp and rsync do, and then for exactly that many bytes.
func sizedRead(call func([]byte) (int, error)) (string, error) {
	size, err := call(nil)
	if err != nil {
		return "", fmt.Errorf("size query: %w", err)
	}
	buffer := make([]byte, size)
	size, err = call(buffer)
	if err != nil {
		return "", err
	}
	return string(buffer[:min(size, len(buffer))]), nil
}

func hasXattr(path, name, want string) error {
	get := func(buffer []byte) (int, error) { return unix.Getxattr(path, name, buffer) }
	got, err := sizedRead(get)
	if err != nil {
		return err
	}
	if got != want {
		return wrongf("lost write: %s is %q, not %q", name, got, want)
	}
	_, err = get(make([]byte, len(want)-1))
	return fails(err, unix.ERANGE)
}

// The clients take turns to set, remove, read and list one file's extended attributes.
func xattrs(c *client) error {
	path, model := c.path("file"), map[string]string{}
	c.alone(func() error { return write(path, "", os.O_EXCL) })
	c.takeTurns(2**rounds, func(int) step {
		name := "user." + fileNames[c.common.IntN(len(fileNames))]
		value, exists := model[name]
		switch c.common.IntN(6) {
		case 0, 1:
			value = strings.Repeat(fmt.Sprint(10+c.common.IntN(90)), 1+c.common.IntN(40))
			model[name] = value
			return step{"sets " + name, func() error { return unix.Setxattr(path, name, []byte(value), 0) }}
		case 2:
			if exists {
				delete(model, name)
				return step{"removes " + name, func() error { return unix.Removexattr(path, name) }}
			}
		case 3:
			want := slices.Sorted(maps.Keys(model))
			return step{"lists", func() error { return listsXattrs(path, want) }}
		}
		if !exists {
			return step{"gets " + name + " (absent)", func() error {
				_, err := unix.Getxattr(path, name, nil)
				return fails(err, unix.ENODATA)
			}}
		}
		return step{"gets " + name, func() error { return hasXattr(path, name, value) }}
	})
	return nil
}

func listsXattrs(path string, want []string) error {
	list, err := sizedRead(func(buffer []byte) (int, error) { return unix.Listxattr(path, buffer) })
	got := slices.DeleteFunc(strings.Split(list, "\x00"), func(name string) bool {
		return !strings.HasPrefix(name, "user.")
	})
	slices.Sort(got)
	if err == nil && !slices.Equal(got, want) {
		return wrongf("lost write: the attributes are %v, not %v", got, want)
	}
	return err
}

const accessACL = "system.posix_acl_access"

// An ACL that lets everyone read and search but one user, in the kernel's format.
func denying(user int) string {
	const noID = 1<<32 - 1
	const owner, namedUser, group, mask, others = 0x01, 0x02, 0x04, 0x10, 0x20
	acl := binary.LittleEndian.AppendUint32(nil, 2)
	for _, entry := range []struct {
		Tag, Rights uint16
		ID          uint32
	}{{owner, 7, noID}, {namedUser, 0, uint32(user)}, {group, 5, noID}, {mask, 5, noID}, {others, 5, noID}} {
		acl, _ = binary.Append(acl, binary.LittleEndian, entry)
	}
	return string(acl)
}

// Runs work on a thread that has a user's rights over files, and no others.
func asUser(user int, work func() error) error {
	result := make(chan error)
	go func() {
		// It is never unlocked, so the thread ends with this function.
		runtime.LockOSThread()
		if err := errors.Join(unix.Setfsgid(user), unix.Setfsuid(user)); err != nil {
			result <- err
			return
		}
		result <- work()
	}()
	return <-result
}

// The clients take turns to shut one of three users out of a directory or of the file in it, to
// read those ACLs, and to use the file as one of the users.
func acls(c *client) error {
	names, denied := [2]string{"dir", "dir/file"}, [2]int{1000, 1000}
	deny := func(which, user int) error {
		return unix.Setxattr(c.path(names[which]), accessACL, []byte(denying(user)), 0)
	}
	file := c.path(names[1])
	c.alone(func() error {
		return errors.Join(os.Mkdir(c.path(names[0]), 0o755), write(file, "text", 0), deny(0, 1000), deny(1, 1000))
	})
	c.takeTurns(2**rounds, func(int) step {
		which, user := c.common.IntN(2), 1000+c.common.IntN(3)
		what, use := "reads", func() error { return hasContent(file, "text") }
		mayUse := user != denied[0] && user != denied[1]
		switch c.common.IntN(6) {
		case 0:
			denied[which] = user
			return step{fmt.Sprint("denies ", names[which], " to ", user), func() error { return deny(which, user) }}
		case 1:
			return step{"gets the ACL of " + names[which], func() error {
				return hasXattr(c.path(names[which]), accessACL, denying(denied[which]))
			}}
		case 2, 3:
			what, use = "stats", func() error { _, err := os.Stat(file); return err }
			mayUse = user != denied[0]
		}
		return step{fmt.Sprint(what, " as ", user), func() error {
			if mayUse {
				return asUser(user, use)
			}
			return fails(asUser(user, use), unix.EACCES)
		}}
	})
	return nil
}
