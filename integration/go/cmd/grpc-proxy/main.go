// A transparent gRPC proxy on github.com/siderolabs/grpc-proxy, tuned for the least cost per call.
// The benchmark compares the shim with it.
//
//	grpc-proxy LISTEN_SOCKET RUNTIME_SOCKET
package main

import (
	"context"
	"log"
	"net"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/siderolabs/grpc-proxy/proxy"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

const (
	messageLimit = 16 << 20
	// Fixed windows also turn off the pings with which grpc-go sizes them.
	streamWindow     = 1 << 20
	connectionWindow = 1 << 30
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: grpc-proxy LISTEN_SOCKET RUNTIME_SOCKET")
	}
	// Handing a call between threads costs more than the call.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(400)

	upstream, err := grpc.NewClient("unix:"+os.Args[2],
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithDisableRetry(),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(proxy.Codec()), grpc.MaxCallRecvMsgSize(messageLimit)))
	if err != nil {
		log.Fatal(err)
	}
	backends := []proxy.Backend{&proxy.SingleBackend{
		GetConn: func(ctx context.Context) (context.Context, *grpc.ClientConn, error) {
			sent, _ := metadata.FromIncomingContext(ctx)
			return metadata.NewOutgoingContext(ctx, sent), upstream, nil
		},
	}}
	director := func(context.Context, string) (proxy.Mode, []proxy.Backend, error) {
		return proxy.One2One, backends, nil
	}
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(proxy.Codec()),
		grpc.UnknownServiceHandler(proxy.TransparentHandler(director)),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.MaxRecvMsgSize(messageLimit),
		grpc.NumStreamWorkers(32))
	listener, err := net.Listen("unix", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(server.Serve(listener))
}
