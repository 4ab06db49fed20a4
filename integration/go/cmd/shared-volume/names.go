package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// So few that each client has often seen the name that another changes.
var dirNames, fileNames = [2]string{"p", "q"}, []string{"a", "b", "c"}

type modelFile struct{ data string }

type modelDir struct {
	entries map[string]*modelFile
	// The files that have ever had a name here. NFS keeps a hidden one for those that are open.
	guests map[*modelFile]bool
}

func newDir() *modelDir { return &modelDir{map[string]*modelFile{}, map[*modelFile]bool{}} }

func (d *modelDir) put(name string, file *modelFile) {
	d.entries[name], d.guests[file] = file, true
}

func (d *modelDir) create(name string) *modelFile {
	if d.entries[name] == nil {
		d.put(name, &modelFile{})
	}
	return d.entries[name]
}

// Two directories as they must be, and what each client holds open in them.
type tree struct {
	*client
	dirs      [2]*modelDir
	heldFiles [maxClients]*modelFile
	heldDirs  [maxClients]*modelDir
	// This client's own.
	openFile, openDir *os.File

	// The arguments of the next step.
	actor    int
	from, to place
	text     string
}

type place struct {
	dir  int
	name string
}

func (p place) String() string { return dirNames[p.dir] + "/" + p.name }

func (t *tree) at(p place) (*modelFile, string) {
	return t.dirs[p.dir].entries[p.name], t.path(p.String())
}

// The clients take turns to change names, and each must see at once what the last has done. With
// handles, they also rename directories, append, make hard links, and keep files and directories open.
func names(c *client, withHandles bool) error {
	t := &tree{client: c, dirs: [2]*modelDir{newDir(), newDir()}}
	c.alone(func() error {
		return errors.Join(os.Mkdir(c.path(dirNames[0]), 0o755), os.Mkdir(c.path(dirNames[1]), 0o755))
	})
	kinds := []func() step{
		t.write, t.write, t.replace, t.rename, t.rename, t.remove,
		t.read, t.read, t.read, t.stat, t.list, t.remake,
	}
	if withHandles {
		kinds = append(kinds, t.swap, t.append, t.link, t.hold, t.useHeld, t.useHeld, t.release, t.enter, t.writeInHeld)
	}
	serial := 0
	pick := func() place { return place{c.common.IntN(2), fileNames[c.common.IntN(len(fileNames))]} }
	c.takeTurns(4**rounds, func(actor int) step {
		t.actor, t.from, t.to = actor, pick(), pick()
		t.text = fmt.Sprintf("<%d%s>", serial, strings.Repeat(".", serial%7))
		serial++
		return kinds[c.common.IntN(len(kinds))]()
	})
	t.openFile.Close()
	t.openDir.Close()
	if c.turn.Load() < abandoned {
		for dir := range dirNames {
			for _, name := range fileNames {
				t.from = place{dir, name}
				c.note(t.read().do())
			}
		}
	}
	return nil
}

// A step on a name that does not exist.
func absent(what string, do func() error) step {
	return step{what + " (absent)", func() error { return fails(do(), unix.ENOENT) }}
}

func (t *tree) write() step {
	_, path := t.at(t.from)
	t.dirs[t.from.dir].create(t.from.name).data = t.text
	return step{"writes " + t.from.String(), func() error { return write(path, t.text, os.O_TRUNC) }}
}

func (t *tree) append() step {
	_, path := t.at(t.from)
	t.dirs[t.from.dir].create(t.from.name).data += t.text
	return step{"appends to " + t.from.String(), func() error { return write(path, t.text, os.O_APPEND) }}
}

func (t *tree) replace() step {
	_, path := t.at(t.from)
	t.dirs[t.from.dir].put(t.from.name, &modelFile{t.text})
	return step{"replaces " + t.from.String(), func() error { return replace(path, t.text) }}
}

func (t *tree) rename() step {
	file, from := t.at(t.from)
	target, to := t.at(t.to)
	what, do := fmt.Sprintf("renames %v to %v", t.from, t.to), func() error { return os.Rename(from, to) }
	if file == nil {
		return absent(what, do)
	}
	if file != target {
		delete(t.dirs[t.from.dir].entries, t.from.name)
		t.dirs[t.to.dir].put(t.to.name, file)
	}
	return step{what, do}
}

func (t *tree) link() step {
	file, from := t.at(t.from)
	target, to := t.at(t.to)
	what, do := fmt.Sprintf("links %v to %v", t.from, t.to), func() error { return os.Link(from, to) }
	if file == nil {
		return absent(what, do)
	}
	if target != nil {
		return step{what + " (taken)", func() error { return fails(do(), unix.EEXIST) }}
	}
	t.dirs[t.to.dir].put(t.to.name, file)
	return step{what, do}
}

func (t *tree) remove() step {
	file, path := t.at(t.from)
	what, do := "removes "+t.from.String(), func() error { return os.Remove(path) }
	if file == nil {
		return absent(what, do)
	}
	delete(t.dirs[t.from.dir].entries, t.from.name)
	return step{what, do}
}

func (t *tree) read() step {
	file, path := t.at(t.from)
	what := "reads " + t.from.String()
	if file == nil {
		return absent(what, func() error { return hasContent(path, "") })
	}
	return step{what, func() error { return hasContent(path, file.data) }}
}

func (t *tree) stat() step {
	file, path := t.at(t.from)
	what := "stats " + t.from.String()
	if file == nil {
		return absent(what, func() error { _, err := os.Stat(path); return err })
	}
	return step{what, func() error {
		info, err := os.Stat(path)
		if err == nil && info.Size() != int64(len(file.data)) {
			return wrongf("wrong file or old size: %d bytes, not %d", info.Size(), len(file.data))
		}
		return err
	}}
}

func (t *tree) list() step {
	name, want := dirNames[t.from.dir], slices.Sorted(maps.Keys(t.dirs[t.from.dir].entries))
	return step{"lists " + name, func() error {
		entries, err := os.ReadDir(t.path(name))
		var got []string
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), ".nfs") {
				got = append(got, entry.Name())
			}
		}
		if err == nil && !slices.Equal(got, want) {
			return wrongf("wrong names: %v, not %v", got, want)
		}
		return err
	}}
}

func (t *tree) remake() step {
	old, name := t.dirs[t.from.dir], dirNames[t.from.dir]
	if slices.ContainsFunc(t.heldFiles[:], func(file *modelFile) bool { return old.guests[file] }) {
		return t.release()
	}
	t.dirs[t.from.dir] = newDir()
	return step{"removes and makes " + name, func() error {
		for _, entry := range slices.Sorted(maps.Keys(old.entries)) {
			if err := os.Remove(t.path(name + "/" + entry)); err != nil {
				return err
			}
		}
		if err := os.Remove(t.path(name)); err != nil {
			return err
		}
		return os.Mkdir(t.path(name), 0o755)
	}}
}

func (t *tree) swap() step {
	t.dirs[0], t.dirs[1] = t.dirs[1], t.dirs[0]
	p, q, aside := t.path(dirNames[0]), t.path(dirNames[1]), t.path("aside")
	return step{"swaps the directories", func() error {
		return errors.Join(os.Rename(p, aside), os.Rename(q, p), os.Rename(aside, q))
	}}
}

func (t *tree) hold() step {
	_, path := t.at(t.from)
	t.heldFiles[t.actor] = t.dirs[t.from.dir].create(t.from.name)
	return step{"opens " + t.from.String(), func() (err error) {
		t.openFile.Close()
		t.openFile, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
		return err
	}}
}

func (t *tree) release() step {
	if t.heldFiles[t.actor] == nil {
		return t.read()
	}
	t.heldFiles[t.actor] = nil
	return step{"closes its file", func() error { return t.openFile.Close() }}
}

// An open file stays the same file, whatever becomes of its name.
func (t *tree) useHeld() step {
	file := t.heldFiles[t.actor]
	if file == nil {
		return t.hold()
	}
	before := file.data
	file.data += t.text
	return step{"reads and extends its file", func() error {
		got, err := io.ReadAll(io.NewSectionReader(t.openFile, 0, 1<<20))
		if err != nil {
			return err
		}
		if string(got) != before {
			return wrongf("wrong file or lost write: the open file holds %q, not %q", got, before)
		}
		_, err = t.openFile.WriteAt([]byte(t.text), int64(len(before)))
		return err
	}}
}

func (t *tree) enter() step {
	name := dirNames[t.from.dir]
	t.heldDirs[t.actor] = t.dirs[t.from.dir]
	return step{"enters " + name, func() (err error) {
		t.openDir.Close()
		// Like a working directory, such a descriptor is no open file to the filesystem.
		t.openDir, err = os.OpenFile(t.path(name), unix.O_PATH, 0)
		return err
	}}
}

// A directory stays the same one when it is renamed, and is not the next one of its name.
func (t *tree) writeInHeld() step {
	dir, name := t.heldDirs[t.actor], t.from.name
	if dir == nil {
		return t.enter()
	}
	do := func() error {
		return write(fmt.Sprintf("/proc/self/fd/%d/%s", t.openDir.Fd(), name), t.text, os.O_TRUNC)
	}
	if !slices.Contains(t.dirs[:], dir) {
		t.heldDirs[t.actor] = nil
		return step{"writes in its removed directory", func() error { return fails(do(), unix.ENOENT, unix.ESTALE) }}
	}
	dir.create(name).data = t.text
	return step{"writes " + name + " in its directory", do}
}
