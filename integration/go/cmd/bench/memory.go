package main

import (
	"sync"
	"sync/atomic"
	"syscall"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// measureMemory reads the resident size of a shim on a full node: over a million calls without
// the pod watch, then with it.
func measureMemory(found samples, _ []string) {
	plain := startNode("plain", "")
	traffic := nodeTraffic(plain)
	for range 10 {
		traffic.turn(plain.shim)
		found.add("memory/plain", plain.shim.proxy.memory("VmRSS"))
	}
	plain.stop()

	api := startAPIServer(fullNode)
	defer api.close()
	watching := startNode("watching", api.shimConfig())
	defer watching.stop()
	traffic = nodeTraffic(watching)
	traffic.calls /= 10
	for range 10 {
		api.changeEveryPod()
		traffic.turn(watching.shim)
		found.add("memory/watching", watching.shim.proxy.memory("VmRSS"))
	}
}

// tour measures nothing. It gives a traced shim a full node's work, and a restart.
func tour(samples, []string) {
	n := startNode("tour", "")
	defer n.stop()
	traffic := nodeTraffic(n)
	traffic.calls /= 4
	for range 2 {
		traffic.turn(n.shim)
		n.restartShim(syscall.SIGTERM)
	}
}

// nodeTraffic fills the node, and returns a load of 100,000 calls. Half are Version and half
// ContainerStatus. One in 2,000 lists all containers, and one in 10,000 replaces a container,
// after which the shim compares its files with the runtime's lists.
func nodeTraffic(n *node) load {
	id := n.shim.fill(fullNode)
	n.shim.expectEdits(id)
	var serial atomic.Int64
	var replacing sync.RWMutex
	request := n.shim.runPod(0)
	last := containerID(request)
	return load{callers: 32, calls: 100_000 / 32, call: func(r route) {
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
			r.list(fullNode * len(containerNames))
		case call%2 == 0:
			r.version()
		default:
			must(r.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id}))
		}
	}}
}
