// One of several clients that work at once on one volume, and check what they see.
//
// The clients agree on the truth through the board, a directory outside the volume, and each adds
// its findings to the file "report" there. Client 0 runs outside the pods, and prints that file.
package main

import (
	"flag"
	"fmt"
	"hash/fnv"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"
)

const maxClients = 4

var parts = map[string]func(*client) error{
	"names":           func(c *client) error { return names(c, false) },
	"handles":         func(c *client) error { return names(c, true) },
	"replacements":    replacements,
	"creations":       creations,
	"directories":     directories,
	"appends":         appends,
	"posix-locks":     func(c *client) error { return locks(c, posixLock) },
	"ofd-locks":       func(c *client) error { return locks(c, ofdLock) },
	"flocks":          func(c *client) error { return locks(c, flock) },
	"lock-files":      lockFiles,
	"mappings":        mappings,
	"shared-pages":    sharedPages,
	"xattrs":          xattrs,
	"acls":            acls,
	"copies":          copies,
	"sqlite-rollback": func(c *client) error { return sqlite(c, "delete") },
	"sqlite-wal":      func(c *client) error { return sqlite(c, "wal") },
	"lease":           lease,
}

var (
	boardDir = flag.String("board", "", "an empty directory that all clients share, outside the volume")
	volume   = flag.String("volume", "", "an empty directory on the volume")
	store    = flag.String("store", "", "for client 0: where the server keeps that directory")
	id       = flag.Int("client", 0, "this client's number")
	clients  = flag.Int("clients", 3, "how many clients there are")
	seed     = flag.Uint64("seed", 1, "decides the operations, but not how they interleave")
	rounds   = flag.Int("rounds", 100, "the length of each part")
	mayWait  = flag.Bool("wait", true, "whether to wait in the kernel for a lock that others want too")
	patience = flag.Duration("patience", time.Minute, "how long all clients may stand still")
)

func main() {
	flag.Parse()
	if *clients < 2 || *clients > maxClients {
		log.Fatalf("there must be 2 to %d clients", maxClients)
	}
	board, err := openBoard(*boardDir, flag.NArg())
	if err != nil {
		log.Fatal(err)
	}
	if *id == 0 {
		go watch(board)
	}
	for index, name := range flag.Args() {
		part, known := parts[name]
		if !known {
			log.Fatalf("there is no part %q", name)
		}
		hash := fnv.New32()
		hash.Write([]byte(name))
		stream := uint64(hash.Sum32()) << 8
		c := &client{
			slate:  &board.slates[index],
			report: board.report,
			id:     *id,
			part:   name,
			common: rand.New(rand.NewPCG(*seed, stream)),
			own:    rand.New(rand.NewPCG(*seed, stream+1+uint64(*id))),
		}
		c.run(part)
	}
	if *id == 0 {
		printReport()
	}
}

// Ends the run when no client gets any further. A client that hangs in the kernel cannot say so itself.
func watch(board *board) {
	for last := board.progress(); ; {
		time.Sleep(*patience)
		now := board.progress()
		if now == last {
			fmt.Fprintf(board.report, "hang: no client has moved for %v\n", *patience)
			printReport()
		}
		last = now
	}
}

func printReport() {
	report, err := os.ReadFile(filepath.Join(*boardDir, "report"))
	if err != nil {
		log.Fatal(err)
	}
	os.Stdout.Write(report)
	os.Exit(0)
}
