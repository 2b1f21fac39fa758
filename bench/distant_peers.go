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
	{"zerofs mount", "zerofs", "minio", (*run).mountDistantZeroFS},
}

// startPeerServer starts a program, and returns once it listens at an address.
func (r *run) startPeerServer(address, program string, args ...string) *launch.Emulator {
	return must(launch.Emulate(r.command(program, args...), address, func() error {
		conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	}))
}

func (r *run) mountDistantJuiceFS(dir string, delay time.Duration) (unmount func()) {
	check(os.MkdirAll(r.path("peer"), 0o755))
	address := must(launch.FreeAddress())
	_, port, _ := strings.Cut(address, ":")
	redis := r.startPeerServer(address,
		"redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", r.path("peer"), "--save", "")
	toRedis := startRelay(address, delay)
	mounted := r.mountJuiceFS(dir, fmt.Sprintf("redis://%s/1", toRedis.Addr()), delay)
	return func() {
		defer redis.Stop()
		defer toRedis.stop()
		mounted()
	}
}

// zeroFSConfig is for ZeroFS 2.1.1, which would otherwise report its usage to its makers.
const zeroFSConfig = `
[cache]
dir = %q
disk_size_gb = 2.0
memory_size_gb = 1.0

[storage]
url = "s3://%s/zerofs"
encryption_password = "a-benchmark-password"

[servers.ninep]
addresses = [%q]

[aws]
access_key_id = %q
secret_access_key = %q
endpoint = "http://%s"
default_region = "us-east-1"
allow_http = "true"

[telemetry]
enabled = false
`

// mountDistantZeroFS puts the relay between ZeroFS's FUSE client and its 9P server, which is beside its MinIO.
func (r *run) mountDistantZeroFS(dir string, delay time.Duration) (unmount func()) {
	useMinIOCredentials()
	check(os.MkdirAll(r.path("peer/cache"), 0o755))
	check(os.MkdirAll(r.path("peer/minio"), 0o755))
	minio := must(launch.MinIO(r.path("peer/minio")))
	address, config := must(launch.FreeAddress()), r.path("peer/zerofs.toml")
	check(os.WriteFile(config, fmt.Appendf(nil, zeroFSConfig, r.path("peer/cache"), launch.Bucket, address,
		launch.MinIOUser, launch.MinIOPassword, minio.Address), 0o600))
	server := r.startPeerServer(address, "zerofs", "run", "--config", config)
	toServer := startRelay(address, delay)
	mounted := r.mountPeer(dir, "zerofs", "mount", toServer.Addr().String(), dir)
	return func() {
		defer mounted()
		defer toServer.stop()
		server.Stop()
		minio.Stop()
	}
}
