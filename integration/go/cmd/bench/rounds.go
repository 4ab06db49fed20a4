package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// A route is one way to a runtime.
type route struct {
	name string
	cri.RuntimeServiceClient
	connection *grpc.ClientConn
	// Nil where nothing of ours is in between.
	proxy *process
}

// dial sets up one connection as k8s.io/cri-client does, and waits until it works.
func dial(name, socket string, proxy *process) route {
	retries := backoff.DefaultConfig
	retries.BaseDelay, retries.MaxDelay = 100*time.Millisecond, 3*time.Second
	connection := must(grpc.NewClient("unix:"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithAuthority("localhost"),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retries, MinConnectTimeout: 5 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
		grpc.WithUnaryInterceptor(withDeadline)))
	r := route{name, cri.NewRuntimeServiceClient(connection), connection, proxy}
	if _, err := r.Version(ctx, &cri.VersionRequest{}, grpc.WaitForReady(true)); err != nil {
		check(fmt.Errorf("%s does not answer: %w", name, err))
	}
	return r
}

var ctx = context.Background()

// The kubelet gives each call a deadline, which makes one header differ from call to call.
func withDeadline(ctx context.Context, method string, request, reply any, connection *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	return invoke(ctx, method, request, reply, connection, options...)
}

// A load is what each route gets in each round.
type load struct {
	name                   string
	rounds, callers, calls int
	call                   func(route)
}

// interleave gives the routes short turns, so that the machine's moods reach them all alike.
// The first round warms them up and does not count.
func (l load) interleave(found samples, routes ...route) {
	all := map[string][]time.Duration{}
	for round := range l.rounds + 1 {
		for _, r := range shuffled(routes, round) {
			times, cpu := l.turn(r)
			if round == 0 {
				continue
			}
			all[r.name] = append(all[r.name], times...)
			found.add(l.name+"/"+r.name+"/p50", percentile(times, 50))
			found.add(l.name+"/"+r.name+"/cpu", micros(cpu)/float64(len(times)))
		}
	}
	for name, times := range all {
		// A round has too few calls for a p99, so its spread comes from fifths of the run.
		for fifth := range slices.Chunk(times, (len(times)+4)/5) {
			found.add(l.name+"/"+name+"/p99", percentile(fifth, 99))
		}
	}
}

// turn returns the time of each call, and the CPU time that the proxy spent on them all.
func (l load) turn(r route) (times []time.Duration, cpu time.Duration) {
	times = make([]time.Duration, l.callers*l.calls)
	if r.proxy != nil {
		cpu -= r.proxy.cpu()
	}
	var callers sync.WaitGroup
	for own := range slices.Chunk(times, l.calls) {
		callers.Go(func() {
			for i := range own {
				own[i] = timed(func() { l.call(r) })
			}
		})
	}
	callers.Wait()
	if r.proxy != nil {
		cpu += r.proxy.cpu()
	}
	return times, cpu
}

// shuffled varies who follows whom, since a turn inherits the last one's caches and garbage.
func shuffled[T any](items []T, round int) []T {
	order := slices.Clone(items)
	random := rand.New(rand.NewPCG(1, uint64(round)))
	random.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
	return order
}

// inParallel does the work for each item, at most width at a time, and waits for all.
func inParallel[T any](items []T, width int, work func(T)) {
	var workers sync.WaitGroup
	slots := make(chan struct{}, width)
	for _, item := range items {
		slots <- struct{}{}
		workers.Go(func() {
			work(item)
			<-slots
		})
	}
	workers.Wait()
}

func timed(work func()) time.Duration {
	began := time.Now()
	work()
	return time.Since(began)
}

func percentile(times []time.Duration, rank int) float64 {
	return micros(slices.Sorted(slices.Values(times))[len(times)*rank/100])
}

func micros(d time.Duration) float64 {
	return float64(d) / float64(time.Microsecond)
}
