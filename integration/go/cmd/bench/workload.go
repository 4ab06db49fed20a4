package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

const (
	namespace        = "shop"
	deviceKind       = "example.com/bench"
	installedDevices = 100
)

var (
	imageID        = "sha256:" + idOf("image")
	containerNames = []string{"app", "sidecar"}
)

// A pod is the n-th replica of a Burstable deployment, with requests as a kubelet words them.
// Each container has 20 variables, four volumes and a CDI device.
type pod int

func (p pod) name() string { return fmt.Sprintf("checkout-7c9f8d6b54-%05d", p) }
func (p pod) uid() string  { return fmt.Sprintf("5b1e7a52-93c4-4d0f-8a6e-%012d", p) }

func (p pod) identity() map[string]string {
	return map[string]string{
		"io.kubernetes.pod.name":      p.name(),
		"io.kubernetes.pod.namespace": namespace,
		"io.kubernetes.pod.uid":       p.uid(),
	}
}

func (p pod) labels() map[string]string {
	return map[string]string{
		"app.kubernetes.io/name":    "checkout",
		"app.kubernetes.io/part-of": "storefront",
		"app.kubernetes.io/version": "4.12.0",
		"pod-template-hash":         "7c9f8d6b54",
	}
}

func (p pod) sandbox() *cri.PodSandboxConfig {
	labels := p.labels()
	maps.Copy(labels, p.identity())
	return &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: p.name(), Namespace: namespace, Uid: p.uid()},
		Hostname:     p.name(),
		LogDirectory: scratch("logs", p.uid()),
		DnsConfig: &cri.DNSConfig{
			Servers:  []string{"10.96.0.10"},
			Searches: []string{"shop.svc.cluster.local", "svc.cluster.local", "cluster.local"},
			Options:  []string{"ndots:5"},
		},
		Labels: labels,
		Annotations: map[string]string{
			"kubernetes.io/config.seen":   "2026-01-05T09:30:00.123456789Z",
			"kubernetes.io/config.source": "api",
		},
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent: "/kubepods/burstable/pod" + p.uid(),
			SecurityContext: &cri.LinuxSandboxSecurityContext{
				NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
			},
		},
	}
}

func (p pod) container(name string) *cri.ContainerConfig {
	labels := p.identity()
	labels["io.kubernetes.container.name"] = name
	return &cri.ContainerConfig{
		Metadata:   &cri.ContainerMetadata{Name: name},
		Image:      &cri.ImageSpec{Image: imageID, UserSpecifiedImage: "registry.example.com/shop/checkout:4.12.0"},
		Envs:       variables(20),
		Mounts:     p.volumes(name),
		CDIDevices: []*cri.CDIDevice{{Name: deviceKind + "=0"}},
		Labels:     labels,
		Annotations: map[string]string{
			"cri-shim/memory-request":                          "256Mi",
			"io.kubernetes.container.hash":                     "8f3a61c2",
			"io.kubernetes.container.ports":                    `[{"name":"http","containerPort":8080,"protocol":"TCP"}]`,
			"io.kubernetes.container.restartCount":             "0",
			"io.kubernetes.container.terminationMessagePath":   "/dev/termination-log",
			"io.kubernetes.container.terminationMessagePolicy": "File",
			"io.kubernetes.pod.terminationGracePeriod":         "30",
		},
		LogPath: name + ".log",
		Linux: &cri.LinuxContainerConfig{
			Resources: &cri.LinuxContainerResources{
				CpuPeriod: 100_000, CpuShares: 256, MemoryLimitInBytes: 512 << 20, OomScoreAdj: 984,
			},
			SecurityContext: &cri.LinuxContainerSecurityContext{
				NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
				MaskedPaths:      strings.Fields("/proc/acpi /proc/kcore /proc/keys /proc/timer_list /proc/scsi /sys/firmware"),
				ReadonlyPaths:    strings.Fields("/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"),
			},
		},
	}
}

// variables take about 50 bytes each.
func variables(count int) (all []*cri.KeyValue) {
	for i := range count {
		all = append(all, &cri.KeyValue{Key: fmt.Sprintf("SERVICE_%05d_PORT_443", i), Value: []byte("tcp://10.96.120.45:443")})
	}
	return all
}

// volumes lie below pods/<uid>, as the kubelet's do. The shim refuses other writable paths.
func (p pod) volumes(container string) []*cri.Mount {
	disk, memory := scratch("pods", p.uid()), filepath.Join(*tmpfs, "pods", p.uid())
	return []*cri.Mount{
		{ContainerPath: "/data", HostPath: filepath.Join(disk, "volumes/kubernetes.io~empty-dir/data")},
		{ContainerPath: "/var/run/secrets/kubernetes.io/serviceaccount", Readonly: true,
			HostPath: filepath.Join(memory, "volumes/kubernetes.io~projected/token")},
		{ContainerPath: "/etc/hosts", HostPath: filepath.Join(disk, "etc-hosts")},
		{ContainerPath: "/dev/termination-log", HostPath: filepath.Join(disk, "containers", container, "log")},
	}
}

func (p pod) makeVolumes() {
	for _, name := range containerNames {
		mounts := p.volumes(name)
		for _, directory := range mounts[:2] {
			check(os.MkdirAll(directory.HostPath, 0o755))
		}
		for _, file := range mounts[2:] {
			writeFile(file.HostPath, nil)
		}
	}
}

// installDevices writes a spec whose devices each bring a node, a mount and a variable.
func installDevices(specDir, node string) {
	check(os.MkdirAll(scratch("driver"), 0o755))
	spec := cdi.Spec{Version: "0.5.0", Kind: deviceKind}
	for i := range installedDevices {
		spec.Devices = append(spec.Devices, cdi.Device{Name: fmt.Sprint(i), ContainerEdits: cdi.ContainerEdits{
			Env:         []string{fmt.Sprintf("DEVICE_%d=present", i)},
			DeviceNodes: []*cdi.DeviceNode{{Path: node}},
			Mounts: []*cdi.Mount{{
				HostPath: scratch("driver"), ContainerPath: fmt.Sprintf("/opt/device%d", i),
				Options: []string{"ro", "rbind"},
			}},
		}})
	}
	writeFile(filepath.Join(specDir, "bench.json"), must(json.Marshal(spec)))
}

// runPod returns the request that creates the pod's first container.
func (r route) runPod(p pod) *cri.CreateContainerRequest {
	sandbox := p.sandbox()
	id := must(r.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: sandbox})).PodSandboxId
	return &cri.CreateContainerRequest{PodSandboxId: id, Config: p.container(containerNames[0]), SandboxConfig: sandbox}
}

func (r route) launch(request *cri.CreateContainerRequest) string {
	id := must(r.CreateContainer(ctx, request)).ContainerId
	must(r.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: id}))
	return id
}

// startPod starts a pod of two containers on the stub, and returns the last one's id.
func (r route) startPod(p pod) (id string) {
	request := r.runPod(p)
	for _, name := range containerNames {
		request.Config = p.container(name)
		id = r.launch(request)
	}
	return id
}

// fill starts count pods one after another. It returns the last container's id, and the time that
// the calls took.
func (r route) fill(first pod, count int) (id string, took time.Duration) {
	for p := first; p < first+pod(count); p++ {
		p.makeVolumes()
		took += timed(func() { id = r.startPod(p) })
	}
	return id, took
}

func (r route) version() {
	must(r.Version(ctx, &cri.VersionRequest{Version: "0.1.0"}))
}

func (r route) list(expected int) {
	if listed := len(must(r.ListContainers(ctx, &cri.ListContainersRequest{})).Containers); listed != expected {
		check(fmt.Errorf("%s lists %d containers, not %d", r.name, listed, expected))
	}
}

// expectEdits guards against timing a shim that lets the requests pass as they are.
func (r route) expectEdits(id string) {
	found := must(r.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: id})).Status
	if len(found.Mounts[0].UidMappings) == 0 || found.Resources.Linux.CpusetCpus != *sharedCPUs {
		check(fmt.Errorf("%s gave a container no id-mapped volume, or other CPUs than %s: %v", r.name, *sharedCPUs, found))
	}
}
