// Package node is a running server: it joins the engine to its surfaces and its listeners, and
// remembers its mounts.
//
// It starts the engine, then the mounts, then the sockets, so a server that answers has its mounts
// up. It stops them in the opposite order.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/coppicefs/coppice/api"
	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/nbd"
)

// requestGrace is how long running control requests get to finish when the node stops.
const requestGrace = 2 * time.Second

// Config describes a node.
type Config struct {
	DataDir string // absolute
	// BucketURL is empty for the folder in the data directory.
	BucketURL string
	// Engine lacks only its bucket and its log.
	Engine engine.Options
	// Mounts are made at the start, along with any disk that they name and that does not exist.
	Mounts  []*coppicev1.Mount
	Version string
	Log     *slog.Logger
	// Ready is called once the node is serving.
	Ready func()
}

type node struct {
	*mountTable
	config Config
}

// Run serves until ctx ends, then makes every write durable.
func Run(ctx context.Context, config Config) (err error) {
	opts := config.Engine
	opts.Log, opts.OnIdle = config.Log, freeMemory
	if config.BucketURL != "" {
		if err := refuseBucketInside(config.DataDir, config.BucketURL); err != nil {
			return err
		}
		// Not ctx, since the last flush needs credentials after that has ended.
		if opts.Bucket, err = bucketurl.Open(context.WithoutCancel(ctx), config.BucketURL, backends.Policy{}); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, opts.Bucket.Close()) }()
		opts.BucketName = bucketurl.Name(config.BucketURL)
	}
	e, err := engine.Open(config.DataDir, opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close()) }()

	n := &node{config: config, mountTable: newMountTable(e, config.DataDir, config.Log)}
	defer n.close()
	if err := n.restore(ctx, config.Mounts); err != nil {
		return err
	}
	return n.serve(ctx)
}

// freeMemory collects twice, since pooled buffers outlast one collection.
func freeMemory() {
	runtime.GC()
	debug.FreeOSMemory()
}

// refuseBucketInside keeps a bucket out of the folders that the engine empties.
func refuseBucketInside(dataDir, url string) error {
	folder, isFolder := bucketurl.Folder(url)
	if inside, err := filepath.Rel(dataDir, folder); isFolder && err == nil && filepath.IsLocal(inside) && inside != "bucket" {
		return fmt.Errorf("%s is inside the data directory; put the bucket elsewhere, or leave --bucket out", folder)
	}
	return nil
}

func (n *node) serve(ctx context.Context) error {
	blocks, err := socket.Listen(ctx, n.config.DataDir, socket.NBD)
	if err != nil {
		return err
	}
	control, err := socket.Listen(ctx, n.config.DataDir, socket.Control)
	if err != nil {
		return errors.Join(err, blocks.Close())
	}
	ctx, stop := context.WithCancel(ctx)
	var surfaces sync.WaitGroup
	surfaces.Go(func() { nbd.NewServer(n.engine, n.log).Serve(ctx, blocks) })
	n.config.Ready()
	err = n.serveControl(ctx, control)
	stop()
	surfaces.Wait()
	return err
}

func (n *node) serveControl(ctx context.Context, l net.Listener) error {
	server := &http.Server{
		Handler: api.Handler(n.engine, n), Protocols: new(http.Protocols), ReadHeaderTimeout: 30 * time.Second,
		ErrorLog: slog.NewLogLogger(n.log.Handler(), slog.LevelWarn),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestGrace)
	defer cancel()
	if server.Shutdown(grace) != nil {
		_ = server.Close() // cuts off imports, exports and checks, none of which leaves anything half done
	}
	if err := <-failed; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// Describe is part of api.Node.
func (n *node) Describe(status *coppicev1.GetStatusResponse) {
	status.Version, status.Pid, status.Mounts = n.config.Version, int32(os.Getpid()), n.list()
	status.DataDir, status.NbdSocket = n.config.DataDir, filepath.Join(n.config.DataDir, socket.NBD)
}
