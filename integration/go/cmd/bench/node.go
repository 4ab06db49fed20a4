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

// A node is a runtime and a shim that enforces every edit, with a directory of its own.
// This program holds the shim's socket, as systemd would.
type node struct {
	dir    string
	socket *os.File
	// Nil on containerd, which this program does not start.
	stub   *process
	direct route
	shim   route
}

func startStubNode(dir string) *node {
	runtime := scratch(dir, "runtime.sock")
	installDevices(scratch(dir, "cdi"), "/dev/zero")
	n := newNode(dir, runtime, scratch(dir, "cdi"))
	n.stub, n.direct = startStub(runtime)
	n.startShim()
	return n
}

// newNode configures a shim, and starts nothing.
func newNode(dir, runtimeSocket, cdiDir string) *node {
	n := &node{dir: dir}
	writeFile(scratch(dir, "shim.toml"), fmt.Appendf(nil, `
runtime_endpoint = %q
state_dir = %q
run_dir = %q
mode = "enforce"
[cdi]
spec_dirs = [%q]
[userns]
pool = "1048576:268435456"
auto_namespaces = [%q]
[cpu]
reserved = %q
`, "unix://"+runtimeSocket, scratch(dir, "state"), n.runDir(), cdiDir, namespace, *reservedCPU))
	n.socket = must(must(net.ListenUnix("unix", &net.UnixAddr{Name: scratch(dir, "shim.sock")})).File())
	return n
}

func (n *node) runDir() string {
	return filepath.Join(*tmpfs, "run-"+n.dir)
}

// startShim returns once a Version call has passed through it.
func (n *node) startShim() {
	command := exec.Command(*shimProgram, "serve", "--config", scratch(n.dir, "shim.toml"))
	command.Env = append(unitEnvironment(), "LISTEN_FDS=1")
	command.ExtraFiles = []*os.File{n.socket}
	n.shim = dial("cri-shim", scratch(n.dir, "shim.sock"), start("cri-shim", command))
}

func (n *node) stopShim() {
	check(n.shim.connection.Close())
	n.shim.proxy.stop(syscall.SIGTERM)
}

func unitEnvironment() (variables []string) {
	for line := range strings.Lines(string(must(os.ReadFile(*serviceUnit)))) {
		if pairs, found := strings.CutPrefix(line, "Environment="); found {
			variables = append(variables, strings.Fields(pairs)...)
		}
	}
	return variables
}

func (n *node) stop() {
	n.stopShim()
	if n.stub != nil {
		n.stub.stop(syscall.SIGKILL)
	}
}
