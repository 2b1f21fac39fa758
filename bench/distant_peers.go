package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// distantPeers are other file systems whose clients can be far from their servers. Each is mounted through relays with
// a delay in each direction, and keeps its data in MinIO.
var distantPeers = []struct {
	name, program, needs string
	mount                func(r *run, dir string, delay time.Duration) (unmount func())
}{
	{"JuiceFS on Redis", "juicefs", "redis-server", (*run).mountDistantJuiceFS},
}

func (r *run) mountDistantJuiceFS(dir string, delay time.Duration) (unmount func()) {
	check(os.MkdirAll(r.path("peer"), 0o755))
	address := must(launch.FreeAddress())
	_, port, _ := strings.Cut(address, ":")
	server := r.command("redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", r.path("peer"), "--save", "")
	redis := must(launch.Emulate(server, address, func() error {
		conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	}))
	toRedis := startRelay(address, delay)
	mounted := r.mountJuiceFS(dir, fmt.Sprintf("redis://%s/1", toRedis.Addr()), delay)
	return func() {
		defer redis.Stop()
		defer toRedis.stop()
		mounted()
	}
}
