package main

import (
	"sync"
	"sync/atomic"
	"syscall"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// measureMemory reads the anonymous memory of a shim on a full node, after each tenth of a million
// calls. Before each tenth, a reload has every container verified, as each minute would.
func measureMemory(found samples, _ []string) {
	n := startStubNode(".")
	defer n.stop()
	traffic := nodeTraffic(n)
	for range 10 {
		check(n.shim.proxy.Process.Signal(syscall.SIGHUP))
		traffic.turn(n.shim)
		found.add("memory", n.shim.proxy.memory("RssAnon"))
	}
}

// nodeTraffic fills the node, and returns a load of 100,000 calls. Half are Version and half
// ContainerStatus. One in 2,000 lists all containers, and one in 10,000 replaces a container,
// after which the shim runs its collectors.
func nodeTraffic(n *node) load {
	pods := sized(fullNode)
	id, _ := n.shim.fill(0, pods)
	n.shim.expectEdits(id)
	var serial atomic.Int64
	var replacing sync.RWMutex
	request := n.shim.runPod(0)
	last := containerID(request)
	return load{callers: 32, calls: sized(100_000 / 32), call: func(r route) {
		switch call := serial.Add(1); {
		case call%10_000 == 1:
			replacing.Lock()
			defer replacing.Unlock()
			request.Config.Metadata.Attempt++
			must(r.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: last}))
			last = r.launch(request)
		case call%2000 == 0:
			replacing.RLock()
			defer replacing.RUnlock()
			r.list(pods * len(containerNames))
		case call%2 == 0:
			r.version()
		default:
			must(r.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id}))
		}
	}}
}
