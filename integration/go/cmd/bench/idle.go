package main

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// For the work that the pods' starts leave behind.
	settlingSeconds = 5
	// More than a minute, so that the shim's periodic pass is among them.
	idleSeconds = 65
)

// measureIdle takes the CPU time of the shim and of containerd on a full node, where nothing
// happens but the kubelet's polling.
func measureIdle(found samples, args []string) {
	n := joinContainerd(args)
	n.startShim()
	defer n.stop()
	pods := n.prepare(0, sized(fullNode), false)
	inParallel(pods, 8, n.shim.start)
	n.shim.expectEditsInside(pods[0])
	containerd := listenerOf(n.runtimeSocket())

	n.shim.poll(len(pods), sized(settlingSeconds))
	shimBefore, containerdBefore := n.shim.proxy.cpu(), must(ownCPU(containerd))
	seconds := timed(func() { n.shim.poll(len(pods), sized(idleSeconds)) }).Seconds()
	found.add("idle/cri-shim", micros(n.shim.proxy.cpu()-shimBefore)/seconds)
	found.add("idle/containerd", micros(must(ownCPU(containerd))-containerdBefore)/seconds)
	n.shim.expectRunning(pods)
}

// poll lists the sandboxes and the containers every second, and asks for Status every five.
func (r route) poll(containers, seconds int) {
	tick := time.Tick(time.Second)
	for second := range seconds {
		must(r.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{}))
		r.list(containers)
		if second%5 == 0 {
			must(r.Status(ctx, &cri.StatusRequest{}))
		}
		<-tick
	}
}

// listenerOf returns the PID of the process that listens on the socket.
func listenerOf(socket string) int {
	connection := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: socket}))
	defer connection.Close()
	file := must(connection.File())
	defer file.Close()
	return int(must(unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)).Pid)
}
