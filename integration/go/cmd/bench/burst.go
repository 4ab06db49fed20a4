package main

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The kubelet's default limit.
const burstPods = 110

// compareBursts starts a node's pods all at once, natively and then through the shim.
func compareBursts(found samples, args []string) {
	n := joinContainerd(args)
	meter := n.meterWrapper()
	defer meter.events.Close()
	// One more pod runs before the burst, and is what the status calls ask about.
	count := sized(burstPods) + 1
	meter.point(meter.runc)
	n.bootTwice(found, n.prepare(0, count, true), nil)
	meter.point(meter.wrapper)
	n.bootTwice(found, n.prepare(pod(count), count, false), meter)
}

// bootTwice starts the pods on a warm node, stops them, and starts them again as after a reboot.
// Without a meter the turn is native. No shim runs then, whose work would count against the runtime.
func (n realNode) bootTwice(found samples, pods []*realPod, meter *wrapperMeter) {
	native := meter == nil
	name, r := "native", &n.direct
	if !native {
		name, r = "cri-shim", &n.shim
		n.startShim()
		defer n.stopShim()
	}
	cpu := func() (shim, wrapper, all time.Duration) {
		if !native {
			shim, wrapper = n.shim.proxy.cpu(), meter.cpu()
		}
		return shim, wrapper, cpuOfAllOthers()
	}
	bystander, rest := pods[0], pods[1:]
	burst := func(start string) {
		prefix := "burst/" + start + "/" + name
		var took time.Duration
		shimBefore, wrapperBefore, allBefore := cpu()
		// A native turn asks twice as well, so that both turns carry the same load.
		slowest := slowestStatus([]route{*r, n.direct}, bystander, func() {
			took = timed(func() { inParallel(rest, len(rest), r.start) })
		})
		shim, wrapper, all := cpu()
		shim -= shimBefore
		wrapper -= wrapperBefore
		if !native && wrapper == 0 {
			check(errors.New("the wrapper did not run"))
		}
		found.add(prefix+"/shim-cpu", micros(shim))
		found.add(prefix+"/wrapper-cpu", micros(wrapper))
		found.add(prefix+"/runtime-cpu", micros(all-allBefore-shim-wrapper))
		found.add(prefix+"/time", micros(took))
		found.add(prefix+"/status", micros(slowest[0]))
		found.add(prefix+"/direct-status", micros(slowest[1]))
		r.expectRunning(rest)
		r.expectEditsInside(rest[0])
	}

	r.start(bystander)
	burst("warm")

	// A reboot leaves the stopped pods in the runtime, keeps state_dir and empties run_dir.
	r.eachSandbox(r.stopSandbox)
	if !native {
		n.stopShim()
		check(os.RemoveAll(n.runDir()))
		n.startShim()
	}
	for _, p := range rest {
		p.SandboxConfig.Metadata.Attempt++
		p.Config.Metadata.Attempt++
	}
	burst("cold")

	r.eachSandbox(func(id string) {
		must(r.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: id}))
	})
}

// slowestStatus returns each route's slowest status call while the work lasts. The routes ask at
// the same instants, since the worst moment of one burst says little about that of another.
func slowestStatus(routes []route, p *realPod, work func()) []time.Duration {
	calls := []func(route){
		func(r route) { must(r.Status(ctx, &cri.StatusRequest{})) },
		func(r route) {
			must(r.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: p.PodSandboxId}))
		},
		func(r route) { must(r.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: p.containerID})) },
	}
	done := make(chan struct{})
	go func() {
		work()
		close(done)
	}()
	slowest := make([]time.Duration, len(routes))
	for turn := 0; ; turn++ {
		var callers sync.WaitGroup
		for i, r := range routes {
			callers.Go(func() { slowest[i] = max(slowest[i], timed(func() { calls[turn%len(calls)](r) })) })
		}
		callers.Wait()
		select {
		case <-done:
			return slowest
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (r route) stopSandbox(id string) {
	must(r.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: id}))
}

func (r route) eachSandbox(work func(id string)) {
	sandboxes := must(r.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})).Items
	inParallel(sandboxes, 32, func(sandbox *cri.PodSandbox) { work(sandbox.Id) })
}

func (r route) expectRunning(pods []*realPod) {
	for _, p := range pods {
		state := must(r.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: p.containerID})).Status.State
		if state != cri.ContainerState_CONTAINER_RUNNING {
			check(fmt.Errorf("a container started through %s is %v", r.name, state))
		}
	}
}
