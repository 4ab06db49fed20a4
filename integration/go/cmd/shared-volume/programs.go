package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// Each pod writes files with cp, tee and the shell. All of them must reach the server.
func copies(c *client) error {
	scripts := []string{`cp "$0" "$1"`, `tee "$1" <"$0" >/dev/null`, `cat "$0" >"$1"`}
	count := min(*rounds/2, 30)
	name := func(client, n int) string { return fmt.Sprintf("%d-%d", client, n) }
	text := func(client, n int) string { return strings.Repeat(name(client, n)+"\n", 1+n*n*100) }
	source := filepath.Join(*boardDir, fmt.Sprint("source-", c.id))
	for n := range count {
		if err := write(source, text(c.id, n), os.O_TRUNC); err != nil {
			return err
		}
		_, err := output(exec.Command("/bin/sh", "-c", scripts[n%len(scripts)], source, c.path(name(c.id, n))))
		c.count(err)
	}
	c.alone(func() error {
		// A server may finish an upload only after the close has returned.
		deadline := time.Now().Add(*patience / 10)
		for client := range *clients {
			for n := range count {
				stored := func() error {
					return hasContent(filepath.Join(*store, c.part, name(client, n)), text(client, n))
				}
				for stored() != nil && time.Now().Before(deadline) {
					time.Sleep(50 * time.Millisecond)
				}
				c.note(stored())
			}
		}
		return nil
	})
	return nil
}

// Returns what a program printed, even if it failed. Anything on stderr counts as a failure.
func output(command *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	command.Stderr = &stderr
	stdout, err := command.Output()
	if err != nil || stderr.Len() > 0 {
		err = fmt.Errorf("%s: %v: %.300s", command, err, &stderr)
	}
	return strings.TrimSpace(string(stdout)), err
}

// The pods insert rows into one database, each in a transaction of its own, over several
// connections. Client 0 makes the database, and looks for every acknowledged row at the end.
func sqlite(c *client, journalMode string) error {
	const connections = 3
	run := func(script string) (string, error) {
		command := exec.Command("/usr/bin/sqlite3", "-cmd", fmt.Sprint(".timeout ", patience.Milliseconds()/2), c.path("db"))
		command.Stdin = strings.NewReader(script)
		return output(command)
	}
	expect := func(script, want string) error {
		got, err := run(script)
		if err == nil && got != want {
			return wrongf("%s gives %q, not %q", script, got, want)
		}
		return err
	}
	receipts := func(client int) string { return filepath.Join(*boardDir, fmt.Sprint(c.part, "-", client)) }

	c.alone(func() error {
		return expect("pragma journal_mode = "+journalMode+"; create table rows (name text primary key, filler);", journalMode)
	})
	for connection := 0; c.id != 0 && connection < connections; connection++ {
		var script strings.Builder
		for n := range *rounds / 2 {
			// An error skips the rest of its line.
			fmt.Fprintf(&script, "insert into rows values ('%d-%d-%d', randomblob(500)); select '%[1]d-%[2]d-%[3]d';\n", c.id, connection, n)
		}
		acknowledged, err := run(script.String())
		if err != nil && journalMode == "wal" {
			err = refusal{err}
		}
		c.count(errors.Join(err, write(receipts(c.id), acknowledged+"\n", os.O_APPEND)))
	}
	c.alone(func() error {
		rows, err := run("select name from rows;")
		if err != nil {
			return err
		}
		for client := 1; client < *clients; client++ {
			acknowledged, err := os.ReadFile(receipts(client))
			c.note(err)
			for _, name := range strings.Fields(string(acknowledged)) {
				if !strings.Contains("\n"+rows+"\n", "\n"+name+"\n") {
					c.note(wrongf("lost write: the acknowledged row %s is gone", name))
				}
			}
		}
		c.count(expect("pragma integrity_check;", "ok"))
		return nil
	})
	return nil
}
