package main

import (
	"fmt"
	"syscall"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// measureCreate times CreateContainer on a full node, directly and through a shim that gives the
// container a user namespace, id-mapped volumes, a device, a swap limit and a cpuset. The same
// request also goes through that shim unread, which tells the editing from the passing on.
func measureCreate(found samples, _ []string) {
	api := startAPIServer(fullNode)
	defer api.close()
	n := startNode("create", api.shimConfig())
	defer n.stop()
	api.changeEveryPod()
	n.shim.fill(fullNode)

	request := n.shim.runPod(0)
	unread := n.shim
	unread.name = "unread"
	create := func(r route) {
		service := cri.RuntimeService_ServiceDesc.ServiceName
		if r.name == unread.name {
			service = unreadService
		}
		check(r.connection.Invoke(ctx, "/"+service+"/CreateContainer", request, &cri.CreateContainerResponse{}))
	}
	load{name: "create", rounds: 100, callers: 1, calls: 50, call: create}.interleave(found, n.direct, unread, n.shim)
	n.shim.expectEdits(must(n.shim.CreateContainer(ctx, request)).ContainerId)
}

// measureGrowth takes the shim's CPU time for a job at one size, and at ten times that size.
func measureGrowth(found samples, _ []string) {
	few, many := startNode("few", ""), startNode("many", "")
	defer few.stop()
	defer many.stop()
	few.shim.fill(50)
	many.shim.fill(500)

	for round := range 20 {
		for _, size := range shuffled([]struct {
			name string
			*node
		}{{"1", few}, {"10", many}}, round) {
			// A new process reads all its state, and lists the runtime's, before it admits a pod.
			size.restartShim(syscall.SIGTERM)
			request := size.shim.runPod(0)
			// The stub derives ids from names, and no runtime starts one id under two plans.
			request.Config.Metadata.Name = fmt.Sprint("round-", round)
			size.shim.launch(request)
			found.add("growth/pods/"+size.name, micros(size.shim.proxy.cpu()))
		}
	}

	grow := func(name string, resize func(config *cri.ContainerConfig, factor int)) {
		for round := range 20 {
			for _, factor := range shuffled([]int{1, 10}, round) {
				request := few.shim.runPod(0)
				resize(request.Config, factor)
				create := func(r route) { must(r.CreateContainer(ctx, request)) }
				times, cpu := load{callers: 1, calls: 5, call: create}.turn(few.shim)
				found.add(fmt.Sprintf("growth/%s/%d", name, factor), micros(cpu)/float64(len(times)))
			}
		}
	}
	grow("devices", func(config *cri.ContainerConfig, factor int) { config.CDIDevices = devices(maxDevices / 10 * factor) })
	grow("size", func(config *cri.ContainerConfig, factor int) { config.Envs = variables(2000 * factor) })
}
