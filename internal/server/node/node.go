// Package node is a running server: it joins the engine to its surfaces and its listeners, and
// remembers its mounts.
//
// It starts the engine, then the sockets, then the mounts. Until those are up, a single server holds every request to
// its control API but for health probes and mounts' own connections. To stop, it pauses its sandboxes, syncs its
// mounts, and then stops the sockets and the engine. The mounts stay. In a cluster it forwards to the leader what it
// cannot serve, and in a fleet package routing stands in front of all that.
package node

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/monitor"
	"github.com/coppicefs/coppice/internal/server/push"
	"github.com/coppicefs/coppice/internal/server/routing"
	"github.com/coppicefs/coppice/internal/server/sandbox"
	"github.com/coppicefs/coppice/internal/socket"
)

// Config describes a node.
type Config struct {
	DataDir string // an absolute path
	// BucketURL names the store's bucket. If it is empty, the bucket is a folder in the data directory.
	BucketURL string
	// OpenBucket opens the bucket at a URL, as bucketurl.OpenOrigin does. The program supplies it, so that this
	// package links no cloud SDK.
	OpenBucket func(context.Context, string, backends.Credentials, backends.Policy) (*backends.ReliableOrigin, error)
	// WaitForBucket makes a single server keep trying, if it cannot start and take writes without its bucket.
	WaitForBucket bool
	// Engine configures the engine. Run fills in the bucket, the log and the callbacks.
	Engine  engine.Options
	Network Network
	// Cluster is nil for a single node.
	Cluster *Cluster
	// Fleet is nil for a node with no fleet key.
	Fleet *Fleet
	// Sandboxes configures the sandbox host, and is nil to run none. Run fills in Server, Dir, Node and Log.
	Sandboxes *sandbox.Options
	// Mounts are made at the start, along with any disk that they name and that does not exist.
	Mounts []*coppicev1.Mount
	// MountPatience is how long calls to the node's mounts wait while it is away. The default is a minute.
	MountPatience time.Duration
	Version       string
	Log           *slog.Logger
	// Ready is called once the node is serving.
	Ready func()
}

type node struct {
	*mountTable
	config    Config
	ports     ports
	metrics   *monitor.Metrics
	serving   atomic.Bool   // set from when the mounts are up until the node is told to stop
	sandboxes *sandbox.Host // nil if there are none
	guard     *sandbox.Guard
	router    *routing.Router // nil with no fleet key

	sandboxesServed chan struct{} // closed once the sandbox host is open, and can call the node's socket
	openControlPort func(http.Handler)
}

// Run serves until ctx ends, then makes every write durable.
func Run(ctx context.Context, config Config) (err error) {
	ports, err := config.Network.listen(ctx)
	defer ports.close()
	if err != nil {
		return err
	}
	n := &node{config: config, ports: ports, metrics: monitor.NewMetrics(config.Version, config.DataDir)}
	if n.guard, err = sandbox.NewGuard(client.Options{DataDir: config.DataDir}); err != nil {
		return err
	}
	defer n.guard.Close()
	n.sandboxesServed = make(chan struct{})
	opts := config.Engine
	opts.Log, opts.OnIdle, opts.OpenBucket, opts.OpenOrigin = config.Log, freeMemory, n.openTenantBucket, n.openOrigin
	opts.StatusFile, opts.OnSync, opts.DialReceiver = config.statusFile, n.metrics.ObserveSync, push.Dial
	if config.BucketURL != "" {
		// The last flush needs credentials after ctx has ended.
		policy := n.metrics.Observing("store", backends.Policy{})
		origin, openErr := config.OpenBucket(context.WithoutCancel(ctx), config.BucketURL, nil, policy)
		if openErr != nil {
			return openErr
		}
		opts.Bucket = origin.Reliable
		defer func() { err = errors.Join(err, opts.Bucket.Close()) }()
		opts.BucketName = bucketspec.Name(config.BucketURL)
	}
	if config.Cluster != nil {
		return runMember(ctx, n, opts)
	}
	return n.runSingle(ctx, opts)
}

func (n *node) runSingle(ctx context.Context, opts engine.Options) (err error) {
	life, stopListening := context.WithCancel(context.WithoutCancel(ctx))
	defer stopListening()
	listeners, life := errgroup.WithContext(life)
	n.openControlPort = n.serveControlPort(life, listeners)

	e, err := n.openUnlessStopped(ctx, opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close()) }()
	n.mountTable = newMountTable(n.disksOf(e), n.config)
	if ctx.Err() != nil {
		return nil
	}
	var s *surfaces
	n.startRouter(life, func() routing.Directory { return s.directory },
		func(ctx context.Context, conn net.Conn) { s.errands(ctx, conn) })
	s, restored := n.newSurfaces(e), make(chan struct{})
	s.operator, s.control = holdUntil(life, restored, s.operator), holdUntil(life, restored, s.control)
	if err := n.serve(life, listeners, s, singleNode{n.mountTable, e}); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(life, stop)()
	err = n.restore(ctx, n.config.Mounts)
	if err == nil {
		close(restored)
		n.serveUntil(ctx)
	} else if ctx.Err() != nil {
		err = nil
	}
	n.pauseSandboxes()
	n.close()
	stopListening()
	return errors.Join(err, awaitListeners(listeners, e))
}

// requestGrace is how long a stop lets requests go on. Closing the store then fails any that are waiting for a bucket.
const requestGrace = 5 * time.Second

// awaitListeners waits for listeners that have been told to stop. The caller must close the store too, which reports
// the outcome.
func awaitListeners(listeners *errgroup.Group, store io.Closer) error {
	overdue := time.AfterFunc(requestGrace, func() { _ = store.Close() })
	defer overdue.Stop()
	return listeners.Wait()
}

func (n *node) serveUntil(ctx context.Context) {
	if ctx.Err() != nil {
		return
	}
	n.serving.Store(true)
	defer n.serving.Store(false)
	n.config.Ready()
	<-ctx.Done()
}

// freeMemory returns unused memory to the system. It collects garbage twice, since pooled buffers survive one
// collection.
func freeMemory() {
	runtime.GC()
	debug.FreeOSMemory()
}

// statusFile returns the status that a mount shows in .coppice, which is the JSON that 'coppice status DISK' prints.
func (c Config) statusFile(ctx context.Context, a *engine.Access, disk string) ([]byte, error) {
	status, err := control.DiskStatus(ctx, a, &coppicev1.GetDiskRequest{Name: disk, Installs: true}, c.nbdSocket())
	if err != nil {
		return nil, err
	}
	return result.JSON(result.DiskStatusOf(status))
}

func (c Config) nbdSocket() string { return filepath.Join(c.DataDir, socket.NBD) }

// NBDSocket is part of control.Node.
func (n *node) NBDSocket() string { return n.config.nbdSocket() }

// Describe is part of control.Node.
func (n *node) Describe(status *coppicev1.GetStatusResponse) {
	status.Version = n.config.Version
	if status.GetAdmin() {
		status.Pid, status.Mounts = int32(os.Getpid()), n.list()
		status.DataDir, status.NbdSocket = n.config.DataDir, n.NBDSocket()
		status.ControlAddress = addressOf(n.ports.control)
		status.NbdAddress = addressOf(n.ports.nbd)
		status.S3Address = addressOf(n.ports.s3)
		status.E2BAddress = addressOf(n.ports.e2b)
	}
}
