package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"al.essio.dev/pkg/shellescape"
	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/node"
	"github.com/coppicefs/coppice/internal/socket"
)

func (a *app) serve() *cobra.Command {
	var mounts mountFlag
	var level slog.Level
	var tcp networkFlags
	var peers clusterFlags
	var clusters fleetFlags
	var vms sandboxFlags
	store := newStoreFlags()
	patience := duration{Duration: remote.DefaultPatience}
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the server",
		Long: `Runs the server in the foreground. It listens on control.sock and nbd.sock in the data directory,
and mounts again whatever was mounted when it last ran.

On SIGTERM or Ctrl-C it pauses sandboxes, makes every write durable, and tries to flush. Its mounts stay:
their calls wait for the next start, and 'coppice unmount' removes one while the server is down.
If a single server still has changes that are not in its bucket, it exits 1: keep its data directory.

Writes reach the bucket within seconds. Its URL is file:///path, s3://bucket/prefix,
r2://bucket/prefix?account=ID, gs://bucket/prefix or azblob://container/prefix, and credentials come
from the provider's usual variables and files. With no --bucket, a folder in the data directory is used.

With --node, it is one node of a cluster of 3 or 5, and a sync returns once a majority have the data. Start
each node with the same --peers, --cluster-key-file and --bucket. To grow a single server into a cluster,
start one of the nodes on that server's data directory.

With --fleet-key-file, the server or its cluster can join a fleet, in which any node takes any tenant's
requests. Give every node of every cluster the same key, and then see 'coppice fleet add'.`,
		Example: `  coppice serve --mount work:./work
  coppice serve --data /var/lib/coppice --bucket s3://my-bucket/host-1 --key-file /etc/coppice.key
  coppice serve --data /var/lib/restored --bucket s3://my-bucket/host-1 --key-file /etc/coppice.key --take-over
  coppice serve --listen :7070 --nbd :10809 --s3 :9000 --tls-cert cert.pem --tls-key key.pem
  coppice serve --node a --zone rack-1 --peers a=10.0.0.1:7070,b=10.0.0.2:7070,c=10.0.0.3:7070 --listen :7070 \
    --cluster-key-file /etc/cluster.key --bucket s3://my-bucket/cluster --tls-cert cert.pem --tls-key key.pem`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			opts, err := store.options(a.target.DataDir)
			if err != nil {
				return err
			}
			network, err := tcp.network(a.target.Insecure)
			if err != nil {
				return err
			}
			cluster, err := peers.cluster(tcp.control, store.bucket)
			if err != nil {
				return err
			}
			fleet, err := clusters.fleet(tcp.control)
			if err != nil {
				return err
			}
			sandboxes, err := vms.options()
			if err != nil {
				return err
			}
			if patience.Duration <= 0 {
				return usagef("--mount-patience must be more than zero")
			}
			for _, m := range mounts {
				m.Tenant = a.target.Tenant
			}
			limitMemory(opts.Memory)
			// The dirty pages of this machine's devices can be written back only through this process.
			kernel.MarkAsFlusher()
			log := a.logger(level)
			err = node.Run(untilSignal(cmd.Context()), node.Config{
				DataDir:       a.target.DataDir,
				BucketURL:     store.bucket,
				Engine:        opts,
				Network:       network,
				Cluster:       cluster,
				Fleet:         fleet,
				Mounts:        mounts,
				MountPatience: patience.Duration,
				OpenBucket:    bucketurl.OpenOrigin,
				WaitForBucket: store.waitForBucket,
				Sandboxes:     sandboxes,
				Version:       version(),
				Log:           log,
				Ready: func() {
					log.Info("ready", "data", a.target.DataDir, "pid", os.Getpid())
					if _, err := daemon.SdNotify(true, daemon.SdNotifyReady); err != nil {
						log.Warn("cannot tell systemd that the server is ready", "error", err)
					}
					if !opts.ReadOnly && a.target.Tenant == "" {
						a.suggest(mounts)
					}
				},
			})
			if errors.Is(err, socket.ErrAddress) {
				return usageError{err}
			}
			if err == nil {
				log.Info("stopped")
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.Var(&mounts, "mount", "mount a disk, creating it if need be; may be repeated")
	flags.Var(&patience, "mount-patience", "how long calls to a new mount wait for this server while it is down")
	store.addTo(flags)
	tcp.addTo(flags)
	peers.addTo(flags)
	clusters.addTo(flags)
	vms.addTo(flags)
	flags.TextVar(&level, "log-level", level, "the lowest `level` to log: debug, info, warn or error")
	fromEnvironment(flags)
	return a.takes(cmd)
}

func (a *app) logger(level slog.Level) *slog.Logger {
	opts := &slog.HandlerOptions{Level: level}
	if a.json {
		return slog.New(slog.NewJSONHandler(os.Stderr, opts))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, opts))
}

// suggest prints what to try next on the first mounted disk.
func (a *app) suggest(mounts mountFlag) {
	if a.json || len(mounts) == 0 || mounts[0].GetReadOnly() {
		return
	}
	command := []string{os.Args[0]}
	if a.target.DataDir != defaultDataDir() {
		command = append(command, "--data", a.target.DataDir)
	}
	fmt.Fprintf(os.Stderr, `
Disk %[2]s is mounted at %[3]s. In another terminal, try:

  echo hello > %[3]s/notes.txt
  %[1]s checkpoint %[2]s --good
  rm %[3]s/notes.txt
  %[1]s rollback %[2]s && cat %[3]s/notes.txt
  %[1]s branch %[2]s attempt --count 3
  %[1]s ls

Ctrl-C stops the server. The mount then waits for it, until you run: %[1]s unmount %[3]s

`, oneLine(shellescape.QuoteCommand(command)), mounts[0].GetRef(), oneLine(shellescape.Quote(mounts[0].GetDir())))
}

// mountFlag collects DISK:DIR values.
type mountFlag []*coppicev1.Mount

func (m *mountFlag) Set(value string) error {
	ref, dir, _ := strings.Cut(value, ":")
	if dir == "" {
		return errors.New("write it as DISK:DIR, as in work:./work")
	}
	if _, err := engine.ParseRef(ref); err != nil {
		return err
	}
	dir, err := absolute(dir)
	*m = append(*m, &coppicev1.Mount{Ref: ref, Dir: dir})
	return err
}

func (*mountFlag) String() string { return "" }
func (*mountFlag) Type() string   { return "DISK:DIR" }
