package main

import (
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// The pods' starts leave work behind, which ends in this time.
	settlingSeconds = 5
	// Any minute holds one of the shim's periodic passes.
	measuredSeconds = 62
)

// A phase is what happens on a full node each second, beside the kubelet's polling.
type phase struct {
	name       string
	eachSecond func(n realNode, pods []*realPod, second int)
}

var (
	idle  = phase{"idle", func(realNode, []*realPod, int) {}}
	churn = phase{"churn", func(n realNode, pods []*realPod, second int) {
		n.shim.remove(pods[second])
		pods[second] = n.prepare(pod(len(pods)+second), 1, false)[0]
		n.shim.start(pods[second])
	}}
)

// onFullNode makes a part that takes the CPU time of the shim and of containerd in each phase.
// The phases share one node, since filling it takes as long as a phase.
func onFullNode(phases ...phase) func(samples, []string) {
	return func(found samples, args []string) {
		n := joinContainerd(args)
		n.startShim()
		defer n.stop()
		pods := n.prepare(0, sized(fullNode), false)
		inParallel(pods, 8, n.shim.start)
		n.shim.expectEditsInside(pods[0])
		containerd := listenerOf(n.runtimeSocket())
		n.shim.poll(sized(settlingSeconds), func(int) {})

		for _, p := range phases {
			shimBefore := n.shim.proxy.cpu()
			containerdBefore := must(ownCPU(containerd))
			seconds := timed(func() {
				n.shim.poll(sized(measuredSeconds), func(second int) { p.eachSecond(n, pods, second) })
			}).Seconds()
			found.add(p.name+"/cri-shim", micros(n.shim.proxy.cpu()-shimBefore)/seconds)
			found.add(p.name+"/containerd", micros(must(ownCPU(containerd))-containerdBefore)/seconds)
			n.shim.list(len(pods))
			n.shim.expectRunning(pods)
		}
	}
}

// poll lists the sandboxes and the containers every second, and asks for Status every five. It also
// begins the work each second, whether or not the last second's has ended, and waits for all of it.
func (r route) poll(seconds int, work func(second int)) {
	var working sync.WaitGroup
	tick := time.Tick(time.Second)
	for second := range seconds {
		working.Go(func() { work(second) })
		must(r.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{}))
		must(r.ListContainers(ctx, &cri.ListContainersRequest{}))
		if second%5 == 0 {
			must(r.Status(ctx, &cri.StatusRequest{}))
		}
		<-tick
	}
	working.Wait()
}

// listenerOf returns the PID of the process that listens on the socket.
func listenerOf(socket string) int {
	connection := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: socket}))
	defer connection.Close()
	file := must(connection.File())
	defer file.Close()
	return int(must(unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)).Pid)
}
