package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// The kubelet's limit is 110 by default, and 250 on the largest common nodes.
const fullNode = 250

// A node is a stub runtime and a shim that enforces every edit, in a folder of their own.
// This program holds the shim's socket, as systemd would.
type node struct {
	dir     string
	socket  *os.File
	runtime *process
	direct  route
	shim    route
}

// startNode adds moreConfig to the shim's configuration.
func startNode(dir, moreConfig string) *node {
	makeVolumes()
	installDevices(scratch(dir, "cdi"), "/dev/zero")
	writeFile(scratch(dir, "shim.toml"), fmt.Appendf(nil, `
runtime_endpoint = %q
state_dir = %q
run_dir = %q
mode = "enforce"
[cdi]
spec_dirs = [%q]
[userns]
pool = "1048576:134217728"
auto_namespaces = [%q]
[cpu]
reserved = %q
%s`, "unix://"+scratch(dir, "runtime.sock"), scratch(dir, "state"), filepath.Join(*tmpfs, "run-"+dir),
		scratch(dir, "cdi"), namespace, *reservedCPU, moreConfig))

	n := &node{dir: dir}
	n.runtime, n.direct = startStub(scratch(dir, "runtime.sock"))
	socket := scratch(dir, "shim.sock")
	n.socket = must(must(net.ListenUnix("unix", &net.UnixAddr{Name: socket})).File())
	n.shim = dial("cri-shim", socket, n.startShim())
	return n
}

func (n *node) startShim() *process {
	command := exec.Command(*shimProgram, "serve", "--config", scratch(n.dir, "shim.toml"))
	command.Env = append(unitEnvironment(), "LISTEN_FDS=1")
	command.ExtraFiles = []*os.File{n.socket}
	return start("cri-shim", command)
}

func unitEnvironment() (variables []string) {
	for line := range strings.Lines(string(must(os.ReadFile(*serviceUnit)))) {
		if pairs, found := strings.CutPrefix(line, "Environment="); found {
			variables = append(variables, strings.Fields(pairs)...)
		}
	}
	return variables
}

func (n *node) restartShim(signal syscall.Signal) {
	n.shim.proxy.stop(signal)
	*n.shim.proxy = *n.startShim()
}

func (n *node) stop() {
	n.shim.proxy.stop(syscall.SIGKILL)
	n.runtime.stop(syscall.SIGKILL)
}
