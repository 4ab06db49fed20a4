package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A realRoute ends at a real containerd, in the folder of a test node.
type realRoute struct {
	route
	dir string
	// Whether the requests themselves ask for what the shim would otherwise add.
	native bool
}

func dialNode(name, dir, socket string) realRoute {
	installDevices(filepath.Join(dir, "cdi"), filepath.Join(dir, "accel/accel0"))
	return realRoute{dial(name, filepath.Join(dir, socket), nil), dir, socket == "runtime.sock"}
}

// comparePodStarts times RunPodSandbox, CreateContainer and StartContainer together. Its arguments
// are an image, and the folders of two running test nodes, without and with the wrapper.
func comparePodStarts(found samples, args []string) {
	image, plain, wrapped := args[0], args[1], args[2]
	makeVolumes()
	routes := []realRoute{
		dialNode("native", plain, "runtime.sock"),
		dialNode("cri-shim", plain, "shim.sock"),
		dialNode("wrapper", wrapped, "shim.sock"),
	}
	var p pod
	// One start differs from the next by a tenth, so it takes this many to tell one percent.
	for round := range 301 {
		for _, r := range shuffled(routes, round) {
			p++
			request := r.request(p, image)
			var id string
			if took := timed(func() { id = r.start(request) }); round > 0 {
				found.add("pods/"+r.name, micros(took))
			} else {
				r.expectEditsInside(id)
			}
			must(r.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: request.PodSandboxId}))
			must(r.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: request.PodSandboxId}))
		}
	}
}

func (r realRoute) request(p pod, image string) *cri.CreateContainerRequest {
	request := &cri.CreateContainerRequest{Config: p.container(containerNames[0]), SandboxConfig: p.sandbox()}
	sandbox := request.SandboxConfig
	// A test node's cgroup has its folder's name.
	sandbox.Linux.CgroupParent = "/" + filepath.Base(r.dir) + sandbox.Linux.CgroupParent
	check(os.MkdirAll(sandbox.LogDirectory, 0o755))
	request.Config.Image = &cri.ImageSpec{Image: image}
	if r.native {
		editNatively(request)
	} else {
		sandbox.Annotations["cri-shim/userns"] = "auto"
	}
	return request
}

// start runs the pod and its container, and returns the container's id.
func (r realRoute) start(request *cri.CreateContainerRequest) string {
	request.PodSandboxId = must(r.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: request.SandboxConfig})).PodSandboxId
	return r.launch(request)
}

// editNatively asks for the edits as a current kubelet does. The range lies outside the shim's pool.
func editNatively(request *cri.CreateContainerRequest) {
	ids := []*cri.IDMapping{{HostId: 1 << 30, Length: 1 << 16}}
	users := &cri.UserNamespace{Mode: cri.NamespaceMode_POD, Uids: ids, Gids: ids}
	request.SandboxConfig.Linux.SecurityContext.NamespaceOptions.UsernsOptions = users
	request.Config.Linux.SecurityContext.NamespaceOptions.UsernsOptions = users
	request.Config.Linux.Resources.CpusetCpus = *sharedCPUs
	for _, mount := range request.Config.Mounts {
		mount.UidMappings, mount.GidMappings = ids, ids
	}
}

// expectEditsInside makes sure that all routes are timed for the same result.
func (r realRoute) expectEditsInside(id string) {
	const script = `read -r _ host _ </proc/self/uid_map; [ "$host" != 0 ] && [ -O /data ] && [ -d /opt/device0 ] &&
		while read -r key value; do [ "$key" = Cpus_allowed_list: ] && echo "$value"; done </proc/self/status`
	seen := must(r.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: id, Cmd: []string{"/bin/sh", "-c", script}}))
	if strings.TrimSpace(string(seen.Stdout)) != *sharedCPUs {
		check(fmt.Errorf("a container started through %s lacks an edit: %v", r.name, seen))
	}
}
