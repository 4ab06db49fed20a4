package main

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// compareProxies puts every proxy in front of the same stub. Its arguments are the directory of the
// other proxies' configurations, and the programs socat, haproxy, nginx and grpc-proxy.
func compareProxies(found samples, args []string) {
	configs, socat, haproxy, nginx, goProxy := args[0], args[1], args[2], args[3], args[4]
	n := startStubNode(".")
	defer n.stop()
	pods := sized(fullNode)
	n.direct.fill(0, pods)

	routes := []route{n.direct, n.shim}
	for name, command := range map[string]*exec.Cmd{
		"socat":   exec.Command(socat, "-b262144", "UNIX-LISTEN:socat.sock", "UNIX-CONNECT:runtime.sock"),
		"haproxy": exec.Command(haproxy, "-db", "-f", filepath.Join(configs, "haproxy.cfg")),
		"nginx":   exec.Command(nginx, "-p", scratch(), "-e", "stderr", "-c", filepath.Join(configs, "nginx.conf")),
		"go":      exec.Command(goProxy, "go.sock", "runtime.sock"),
	} {
		other := start(name, command)
		defer other.stop(syscall.SIGKILL)
		routes = append(routes, dial(name, name+".sock", other))
	}
	// A map's order differs from run to run; the rounds' must not.
	slices.SortFunc(routes, func(a, b route) int { return strings.Compare(a.name, b.name) })

	list := func(r route) { r.list(pods * len(containerNames)) }
	for _, l := range []load{
		{name: "small-1", rounds: sized(60), callers: 1, calls: 300, call: route.version},
		{name: "small-32", rounds: sized(60), callers: 32, calls: 50, call: route.version},
		// Garbage collection makes one list twice as slow as the next, so a few percent take many.
		{name: "list", rounds: sized(1000), callers: 1, calls: 1, call: list},
	} {
		l.interleave(found, routes...)
	}
	for _, r := range routes {
		if r.proxy != nil {
			found.add("anonymous/"+r.name, r.proxy.memory("RssAnon"))
		}
	}
}
