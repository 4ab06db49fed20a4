package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// A client during one part.
type client struct {
	*slate
	report *os.File
	id     int
	part   string
	// The first gives the same numbers in every client.
	common, own *rand.Rand
	meetings    uint32
	successes   int
	findings    map[string]int
}

// A call succeeded with a result that the volume must never give.
type wrong struct{ error }

func wrongf(format string, args ...any) error { return wrong{fmt.Errorf(format, args...)} }

// A shared mapping was turned down loudly, which is allowed where there is no passthrough.
type refusal struct{ error }

// Added to a counter to release all that wait for it, when a part cannot go on.
const abandoned = 1 << 24

// Runs a part in a directory of its own, and reports each kind of finding with its count.
func (c *client) run(part func(*client) error) {
	c.findings = map[string]int{}
	if c.id == 0 {
		c.note(os.Mkdir(c.path(""), 0o755))
	}
	c.meet()
	start := time.Now()
	if err := part(c); err != nil {
		c.note(err)
		c.arrivals.raise(abandoned)
		c.turn.raise(abandoned)
	}
	for kind, count := range c.findings {
		c.say(kind, fmt.Sprintf("%d in all", count))
	}
	c.say("done", fmt.Sprintf("%d rounds or steps were right, in %v", c.successes, time.Since(start).Round(time.Millisecond)))
	c.departures.raise(1)
	c.departures.await(uint32(*clients))
}

func (c *client) path(name string) string { return filepath.Join(*volume, c.part, name) }

func (c *client) say(kind, text string) {
	fmt.Fprintf(c.report, "%s %s, client %d: %s\n", kind, c.part, c.id, strings.ReplaceAll(text, "\n", " / "))
}

// Reports the first few findings of each kind. Any error that a part does not expect is one.
func (c *client) note(err error) {
	if err == nil {
		return
	}
	kind := "error"
	if errors.As(err, new(wrong)) {
		kind = "wrong"
	} else if errors.As(err, new(refusal)) {
		kind = "refusal"
	}
	if c.findings[kind]++; c.findings[kind] <= 2 {
		c.say(kind, err.Error())
	}
}

func (c *client) count(err error) {
	c.moves.Add(1)
	c.note(err)
	if err == nil {
		c.successes++
	}
}

// Waits until every client has come this far.
func (c *client) meet() {
	c.meetings++
	c.arrivals.raise(1)
	c.arrivals.await(c.meetings * uint32(*clients))
}

// Has client 0 do some work while the others wait.
func (c *client) alone(work func() error) {
	c.meet()
	if c.id == 0 {
		c.note(work())
	}
	c.meet()
}

// Repeats a round while all other clients do so too.
func (c *client) race(round func() error) {
	c.meet()
	for range *rounds {
		c.count(round())
	}
	c.meet()
}

// An operation whose result a model has foretold.
type step struct {
	what string
	do   func() error
}

// Lets the clients take turns. Every client calls next for every step, so all have the same model.
// The first finding ends it, since the model no longer holds.
func (c *client) takeTurns(steps int, next func(actor int) step) {
	var history []string
	c.meet()
	defer c.meet()
	for turn := range uint32(steps) {
		actor := c.common.IntN(*clients)
		step := next(actor)
		history = append(history, fmt.Sprintf("%d %s", actor, step.what))
		if actor != c.id {
			continue
		}
		if c.turn.await(turn) >= abandoned {
			return
		}
		if err := step.do(); err != nil {
			recent := history[max(0, len(history)-12):]
			c.count(fmt.Errorf("%w; step %d, the last of: %s", err, turn, strings.Join(recent, ", ")))
			c.turn.raise(abandoned)
			return
		}
		c.count(nil)
		c.turn.raise(1)
	}
}

// Turns the expected errors into success.
func except(err error, expected ...error) error {
	for _, one := range expected {
		if errors.Is(err, one) {
			return nil
		}
	}
	return err
}

// Demands one of the expected errors.
func fails(err error, expected ...error) error {
	if err == nil {
		return wrongf("it succeeded, but should give %q", expected[0])
	}
	return except(err, expected...)
}

func hasContent(path, want string) error {
	got, err := os.ReadFile(path)
	if err == nil && string(got) != want {
		return wrongf("wrong file or lost write: %s holds %.80q, not %.80q", path, got, want)
	}
	return err
}

func write(path, text string, flags int) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flags, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}

// Writes a file under another name, and renames it.
func replace(path, text string) error {
	if err := write(path+".new", text, os.O_EXCL); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
