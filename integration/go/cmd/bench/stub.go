package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A stub answers as containerd 2.1 does, from memory. It runs nothing, so that a call's time is
// all transport. Ids follow from names: asking again replaces, and a load leaves no heap behind.
type stub struct {
	cri.UnimplementedRuntimeServiceServer
	sync.Mutex
	sandboxes  map[string]*cri.PodSandboxConfig
	containers map[string]created
}

type created struct {
	sandbox string
	config  *cri.ContainerConfig
	state   cri.ContainerState
}

var bornAt = time.Now().UnixNano()

// startStub gives the stub a process of its own, as a runtime has.
func startStub(socket string) (*process, route) {
	server := start("stub", exec.Command(must(os.Executable()), "stub", socket))
	return server, dial("direct", socket, nil)
}

func serveStub(_ samples, args []string) {
	server := grpc.NewServer(grpc.MaxRecvMsgSize(16 << 20))
	runtime := &stub{sandboxes: map[string]*cri.PodSandboxConfig{}, containers: map[string]created{}}
	cri.RegisterRuntimeServiceServer(server, runtime)
	check(server.Serve(must(net.Listen("unix", args[0]))))
}

func idOf(name string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
}

func containerID(request *cri.CreateContainerRequest) string {
	metadata := request.Config.Metadata
	return idOf(fmt.Sprint(request.PodSandboxId, metadata.Name, metadata.Attempt))
}

// selects applies a filter's id, which may be empty.
func selects(wanted, id string) bool {
	return wanted == "" || wanted == id
}

func hasLabels(labels, wanted map[string]string) bool {
	for key, value := range wanted {
		if labels[key] != value {
			return false
		}
	}
	return true
}

func (*stub) Version(context.Context, *cri.VersionRequest) (*cri.VersionResponse, error) {
	return &cri.VersionResponse{Version: "0.1.0", RuntimeName: "containerd", RuntimeVersion: "v2.1.9", RuntimeApiVersion: "v1"}, nil
}

func (*stub) Status(context.Context, *cri.StatusRequest) (*cri.StatusResponse, error) {
	const config = `{"enableCDI": true, "containerd": {"defaultRuntimeName": "runc",
		"runtimes": {"runc": {"runtimeType": "io.containerd.runc.v2"}}}}`
	return &cri.StatusResponse{Status: &cri.RuntimeStatus{}, Info: map[string]string{"config": config}}, nil
}

func (s *stub) RunPodSandbox(_ context.Context, request *cri.RunPodSandboxRequest) (*cri.RunPodSandboxResponse, error) {
	s.Lock()
	defer s.Unlock()
	id := idOf(request.Config.Metadata.Uid)
	s.sandboxes[id] = request.Config
	return &cri.RunPodSandboxResponse{PodSandboxId: id}, nil
}

// StopPodSandbox changes nothing, since the removal follows at once.
func (*stub) StopPodSandbox(context.Context, *cri.StopPodSandboxRequest) (*cri.StopPodSandboxResponse, error) {
	return &cri.StopPodSandboxResponse{}, nil
}

func (s *stub) RemovePodSandbox(_ context.Context, request *cri.RemovePodSandboxRequest) (*cri.RemovePodSandboxResponse, error) {
	s.Lock()
	defer s.Unlock()
	delete(s.sandboxes, request.PodSandboxId)
	return &cri.RemovePodSandboxResponse{}, nil
}

func (s *stub) PodSandboxStatus(_ context.Context, request *cri.PodSandboxStatusRequest) (*cri.PodSandboxStatusResponse, error) {
	s.Lock()
	defer s.Unlock()
	config, known := s.sandboxes[request.PodSandboxId]
	if !known {
		return nil, status.Error(codes.NotFound, "no such sandbox")
	}
	namespaces := &cri.Namespace{Options: config.Linux.SecurityContext.NamespaceOptions}
	return &cri.PodSandboxStatusResponse{Status: &cri.PodSandboxStatus{
		Id: request.PodSandboxId, Metadata: config.Metadata, CreatedAt: bornAt,
		Labels: config.Labels, Annotations: config.Annotations,
		Linux: &cri.LinuxPodSandboxStatus{Namespaces: namespaces},
	}}, nil
}

func (s *stub) ListPodSandbox(_ context.Context, request *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	s.Lock()
	defer s.Unlock()
	reply := &cri.ListPodSandboxResponse{}
	filter := request.Filter
	for id, config := range s.sandboxes {
		if !selects(filter.GetId(), id) || !hasLabels(config.Labels, filter.GetLabelSelector()) ||
			filter.GetState().GetState() != cri.PodSandboxState_SANDBOX_READY {
			continue
		}
		reply.Items = append(reply.Items, &cri.PodSandbox{
			Id: id, Metadata: config.Metadata, CreatedAt: bornAt,
			Labels: config.Labels, Annotations: config.Annotations,
		})
	}
	return reply, nil
}

func (s *stub) CreateContainer(_ context.Context, request *cri.CreateContainerRequest) (*cri.CreateContainerResponse, error) {
	s.Lock()
	defer s.Unlock()
	id := containerID(request)
	s.containers[id] = created{request.PodSandboxId, request.Config, cri.ContainerState_CONTAINER_CREATED}
	return &cri.CreateContainerResponse{ContainerId: id}, nil
}

func (s *stub) StartContainer(_ context.Context, request *cri.StartContainerRequest) (*cri.StartContainerResponse, error) {
	s.Lock()
	defer s.Unlock()
	c, known := s.containers[request.ContainerId]
	if !known {
		return nil, status.Error(codes.NotFound, "no such container")
	}
	c.state = cri.ContainerState_CONTAINER_RUNNING
	s.containers[request.ContainerId] = c
	return &cri.StartContainerResponse{}, nil
}

func (s *stub) RemoveContainer(_ context.Context, request *cri.RemoveContainerRequest) (*cri.RemoveContainerResponse, error) {
	s.Lock()
	defer s.Unlock()
	delete(s.containers, request.ContainerId)
	return &cri.RemoveContainerResponse{}, nil
}

func (s *stub) ContainerStatus(_ context.Context, request *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	s.Lock()
	defer s.Unlock()
	c, known := s.containers[request.ContainerId]
	if !known {
		return nil, status.Error(codes.NotFound, "no such container")
	}
	return &cri.ContainerStatusResponse{Status: &cri.ContainerStatus{
		Id: request.ContainerId, Metadata: c.config.Metadata, State: c.state, CreatedAt: bornAt,
		Image: c.config.Image, ImageRef: imageID, Labels: c.config.Labels, Annotations: c.config.Annotations,
		Mounts: c.config.Mounts, Resources: &cri.ContainerResources{Linux: c.config.Linux.Resources},
	}}, nil
}

func (s *stub) ListContainers(_ context.Context, request *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	s.Lock()
	defer s.Unlock()
	reply := &cri.ListContainersResponse{}
	filter := request.Filter
	for id, c := range s.containers {
		if !selects(filter.GetId(), id) || !selects(filter.GetPodSandboxId(), c.sandbox) ||
			!hasLabels(c.config.Labels, filter.GetLabelSelector()) ||
			filter.GetState() != nil && filter.State.State != c.state {
			continue
		}
		reply.Containers = append(reply.Containers, &cri.Container{
			Id: id, PodSandboxId: c.sandbox, Metadata: c.config.Metadata, State: c.state, CreatedAt: bornAt,
			Image: c.config.Image, ImageRef: imageID, ImageId: imageID,
			Labels: c.config.Labels, Annotations: c.config.Annotations,
		})
	}
	return reply, nil
}
