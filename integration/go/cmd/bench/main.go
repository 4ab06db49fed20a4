// The measuring half of `cargo xtask bench`. It calls as the kubelet does, through grpc-go, and
// prints its samples as one JSON object. The current directory is its scratch space.
//
//	bench [flags] PART [ARGUMENT...]
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"path/filepath"
)

var (
	smoke       = flag.Bool("smoke", false, "run at a twentieth of the size")
	shimProgram = flag.String("shim", "", "the cri-shim to measure")
	serviceUnit = flag.String("unit", "", "its systemd service, for the environment that it sets")
	tmpfs       = flag.String("tmpfs", "", "an empty directory on tmpfs, which stands for /run")
	sharedCPUs  = flag.String("shared-cpus", "", "the machine's CPUs but the reserved one")
	reservedCPU = flag.String("reserved-cpu", "", "the CPU that the shim keeps containers off")
)

// samples holds one number per round, under names such as "small-1/nginx/p50".
// Times are in microseconds and sizes in bytes.
type samples map[string][]float64

func (s samples) add(name string, value float64) {
	s[name] = append(s[name], value)
}

func main() {
	log.SetFlags(log.Lshortfile)
	flag.Parse()
	parts := map[string]func(samples, []string){
		"proxies":        compareProxies,
		"burst":          compareBursts,
		"idle":           onFullNode(idle),
		"churn":          onFullNode(churn),
		"idle-and-churn": onFullNode(idle, churn),
		"removal":        measureRemoval,
		"memory":         measureMemory,
		"growth":         measureGrowth,
		"stub":           serveStub,
	}
	part, known := parts[flag.Arg(0)]
	if !known {
		log.Fatalf("there is no part %q; run this through cargo xtask bench", flag.Arg(0))
	}
	found := samples{}
	part(found, flag.Args()[1:])
	check(json.NewEncoder(os.Stdout).Encode(found))
}

// sized is a count in a real run, and a twentieth of it in a smoke test.
func sized(count int) int {
	if *smoke {
		return (count + 19) / 20
	}
	return count
}

// check ends the run: a figure that includes failed calls would mean nothing.
func check(err error) {
	if err != nil {
		_ = log.Output(2, err.Error())
		os.Exit(1)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		_ = log.Output(2, err.Error())
		os.Exit(1)
	}
	return value
}

func scratch(names ...string) string {
	return must(filepath.Abs(filepath.Join(names...)))
}

func writeFile(path string, content []byte) {
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path, content, 0o644))
}
