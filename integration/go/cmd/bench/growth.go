package main

import (
	"syscall"
	"time"
)

// measureGrowth compares a full node with one of ten times the pods.
func measureGrowth(found samples, _ []string) {
	const steps = 10
	type size struct {
		*node
		step int
		next pod
		fill time.Duration
	}
	step := sized(fullNode / steps)
	// Their pods' numbers differ, so that each has volumes of its own.
	sizes := []*size{
		{node: startStubNode("few"), step: step},
		{node: startStubNode("many"), step: 10 * step, next: 2 * fullNode},
	}

	for round := range steps {
		for _, s := range shuffled(sizes, round) {
			id, took := s.shim.fill(s.next, s.step)
			s.shim.expectEdits(id)
			s.next, s.fill = s.next+pod(s.step), s.fill+took
		}
	}
	for _, s := range sizes {
		defer s.stub.stop(syscall.SIGKILL)
		found.add("growth/"+s.dir+"/fill", micros(s.fill))
		s.shim.list(steps * s.step * len(containerNames))
		found.add("growth/"+s.dir+"/memory", s.shim.proxy.memory("RssAnon"))
		// So that one shim's first pass does not slow the other's start.
		s.stopShim()
	}

	// A new process reads its state, and lists the runtime's, before it admits a pod.
	for round := range sized(9) {
		for _, s := range shuffled(sizes, round) {
			started := timed(s.startShim)
			_, admitted := s.shim.fill(s.next, 1)
			s.next++
			found.add("growth/"+s.dir+"/restart", micros(started+admitted))
			s.stopShim()
		}
	}
}
