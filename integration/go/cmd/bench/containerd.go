package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A realNode's runtime is the containerd of a test node, in whose namespaces this program runs.
type realNode struct {
	*node
	image, testNode string
}

// joinContainerd takes an image and the test node's directory. It does not start the shim.
func joinContainerd(args []string) realNode {
	image, dir := args[0], args[1]
	installDevices(filepath.Join(dir, "cdi"), filepath.Join(dir, "accel/accel0"))
	n := realNode{testNode: dir, image: image}
	n.node = newNode(".", n.runtimeSocket(), filepath.Join(dir, "cdi"))
	n.direct = dial("direct", n.runtimeSocket(), nil)
	return n
}

func (n realNode) runtimeSocket() string {
	return filepath.Join(n.testNode, "runtime.sock")
}

// A realPod has one container.
type realPod struct {
	*cri.CreateContainerRequest
	containerID string
}

// prepare makes the requests and directories of count pods. Native ones ask for the edits
// themselves.
func (n realNode) prepare(first pod, count int, native bool) (pods []*realPod) {
	for p := first; p < first+pod(count); p++ {
		p.makeVolumes()
		request := &cri.CreateContainerRequest{Config: p.container(containerNames[0]), SandboxConfig: p.sandbox()}
		sandbox := request.SandboxConfig
		// A test node's cgroup has its directory's name.
		sandbox.Linux.CgroupParent = "/" + filepath.Base(n.testNode) + sandbox.Linux.CgroupParent
		check(os.MkdirAll(sandbox.LogDirectory, 0o755))
		request.Config.Image = &cri.ImageSpec{Image: n.image}
		if native {
			editNatively(p, request)
		}
		pods = append(pods, &realPod{CreateContainerRequest: request})
	}
	return pods
}

func (r route) start(p *realPod) {
	p.PodSandboxId = must(r.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: p.SandboxConfig})).PodSandboxId
	p.containerID = r.launch(p.CreateContainerRequest)
}

// remove takes the pod away in the kubelet's three steps.
func (r route) remove(p *realPod) {
	r.stopSandbox(p.PodSandboxId)
	must(r.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: p.containerID}))
	must(r.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: p.PodSandboxId}))
}

// editNatively asks for the edits as a current kubelet does. The range lies outside the shim's pool.
func editNatively(p pod, request *cri.CreateContainerRequest) {
	ids := []*cri.IDMapping{{HostId: 1<<30 + uint32(p)<<16, Length: 1 << 16}}
	users := &cri.UserNamespace{Mode: cri.NamespaceMode_POD, Uids: ids, Gids: ids}
	request.SandboxConfig.Linux.SecurityContext.NamespaceOptions.UsernsOptions = users
	request.Config.Linux.SecurityContext.NamespaceOptions.UsernsOptions = users
	request.Config.Linux.Resources.CpusetCpus = *sharedCPUs
	for _, mount := range request.Config.Mounts {
		mount.UidMappings, mount.GidMappings = ids, ids
	}
}

// expectEditsInside makes sure that all routes are timed for the same result.
func (r route) expectEditsInside(p *realPod) {
	const script = `read -r _ host _ </proc/self/uid_map; [ "$host" != 0 ] && [ -O /data ] && [ -d /opt/device0 ] &&
		while read -r key value; do [ "$key" = Cpus_allowed_list: ] && echo "$value"; done </proc/self/status`
	seen := must(r.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: p.containerID, Cmd: []string{"/bin/sh", "-c", script}}))
	if strings.TrimSpace(string(seen.Stdout)) != *sharedCPUs {
		check(fmt.Errorf("a container started through %s lacks an edit: %v", r.name, seen))
	}
}
