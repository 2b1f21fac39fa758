// Package engine stores disks that checkpoint and branch in constant time.
//
// An Engine owns one data directory. Its methods manage disks and checkpoints, and each change that they make is
// durable when they return. OpenFiles and OpenBlock reach what is on a disk; those writes are durable after a Sync, or
// within about a second. OpenObjects shows the same disk as a bucket. Everything is safe for concurrent use.
//
// In a cluster, each data directory is a Replica, and the one that leads has the Engine.
//
// This package is the public face of those under engine/internal, which docs/architecture.md describes. It connects
// them, and writes the audit log. Many of its types are aliases, whose fields are documented where they are defined:
//
//	go doc github.com/coppicefs/coppice/engine/internal/catalog Disk
package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/cluster"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/links"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/push"
	"github.com/coppicefs/coppice/engine/internal/standing"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/project"
)

// Engine is an open data directory. It is also the operator's Access to the default tenant.
type Engine struct {
	*Access

	opts         Options
	store        *store.Store
	catalog      *catalog.Catalog
	history      *history.History
	objects      *objects.Service
	push         *push.Service
	standing     *standing.Table
	defragmenter *volume.Defragmenter
	leadership   *cluster.Leadership // nil on a single server
	refusals     *refusalLimiter
	admit        atomic.Pointer[Admitter]
	closeOnce    func() error
}

// Open opens the data directory, creating it if need be, and recovers from any crash. It fails with ErrBusy while
// another Engine has the directory open, and with ErrFenced if another owns the bucket.
func Open(dir string, opts Options) (*Engine, error) {
	if err := opts.fillDefaults(dir); err != nil {
		return nil, err
	}
	return open(dir, opts, opts.forStore())
}

func open(dir string, opts Options, storeOpts store.Options) (*Engine, error) {
	e, err := openEncrypted(dir, opts, storeOpts)
	if !errors.Is(err, store.ErrPackFirst) {
		return e, err
	}
	if err := packFolder(dir, opts, storeOpts); err != nil {
		return nil, fmt.Errorf("pack the store's data before it moves to the bucket, which needs about 100 MiB free "+
			"on the host: %w", err)
	}
	return openEncrypted(dir, opts, storeOpts)
}

// openEncrypted opens the store, and encrypts its data directory if that has yet to be done.
func openEncrypted(dir string, opts Options, storeOpts store.Options) (*Engine, error) {
	e, err := openOnce(dir, opts, storeOpts)
	if !errors.Is(err, store.ErrEncryptFirst) {
		return e, err
	}
	storeOpts.Encrypt = true
	return openOnce(dir, opts, storeOpts)
}

func openOnce(dir string, opts Options, storeOpts store.Options) (*Engine, error) {
	s, err := store.Open(dir, storeOpts)
	if err != nil {
		return nil, err
	}
	e, err := start(s, opts, nil)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return e, nil
}

// packFolder puts all the data in the data directory's folder, under any key, before that moves to a bucket.
func packFolder(dir string, opts Options, storeOpts store.Options) error {
	storeOpts.Bucket, storeOpts.Grace, storeOpts.TakeOver, storeOpts.PackEverything = nil, 0, false, true
	opts.Log.Info("packing the store's data, before it moves to the bucket")
	e, err := openEncrypted(dir, opts, storeOpts)
	if err != nil {
		return err
	}
	if opts.Key == nil {
		err = e.store.Clean(context.Background())
	} else { // Only a thorough cleaning is sure to leave no manifest unencrypted.
		_, err = e.GC(context.Background(), GCOptions{})
	}
	if closeErr := e.Close(); !errors.Is(closeErr, ErrBucket) { // The move decides about a tenant's waiting data.
		err = errors.Join(err, closeErr)
	}
	return err
}

// start builds an engine on a store that has not started. If that fails, the caller closes the store.
func start(s *store.Store, opts Options, leadership *cluster.Leadership) (*Engine, error) {
	e := newEngine(s, opts, leadership)
	if err := s.Start(e.catalog.ForStore()); err != nil {
		e.stopWork()
		return nil, err
	}
	e.Access = &Access{engine: e, caller: e.catalog.Operator()}
	opts.background(e)
	e.history.UndoTriesOfLastRun()
	return e, nil
}

func (e *Engine) startBackground() {
	e.store.StartBackground()
	if e.opts.ReadOnly {
		e.store.Lifetime().Go(e.catalog.FollowWithdrawals)
		return
	}
	e.history.StartHousekeeping()
	e.catalog.Links.Start()
	e.store.Lifetime().Go(e.defragmenter.Run)
	e.store.Lifetime().Go(e.expireObjects)
	if e.opts.DialReceiver != nil {
		e.standing.Start()
	}
}

// newEngine makes the engine's parts, and connects them.
func newEngine(s *store.Store, o Options, leadership *cluster.Leadership) *Engine {
	e := &Engine{
		opts: o, store: s, leadership: leadership,
		objects: objects.NewService(o.Memory / 16), refusals: newRefusalLimiter(),
	}
	e.closeOnce = sync.OnceValue(e.close)
	c := catalog.New(catalog.Config{
		Store: s, Now: o.now, Log: o.Log, MaxEntries: int(o.Memory / memoryPerEntry),
		Salvage: o.Salvage, OnIdle: o.OnIdle,
	})
	e.catalog = c
	e.history = history.New(history.Config{
		Store: s, Catalog: c, Now: o.now, Log: o.Log, ReadOnly: o.ReadOnly,
		KeepAutomatic: o.KeepAutomatic, ComparisonBytes: o.Memory / 4, Advisor: project.Advisor{},
	})
	e.push = push.New(push.Config{Store: s, Catalog: c, History: e.history, IndexBytes: o.Memory / 8})
	e.standing = e.newStandingCopies()
	c.Watchers = []catalog.Watcher{e.history.Watcher(), e.standing}
	c.Registry = auth.NewRegistry(auth.Config{Store: s, Reclaimer: c, Now: o.now, Log: o.Log})
	c.Volumes = volume.NewGroup(volume.Config{
		Store: s, Catalog: c, Now: o.now, Log: o.Log, ReadOnly: o.ReadOnly,
		CacheSize: o.CacheSize, JournalSize: o.JournalSize, StatusFile: e.statusFile(),
	})
	e.defragmenter = c.Volumes.NewDefragmenter(e.disksToDefragment)
	c.Leases = lease.NewManager(lease.Config{
		Store: s, Volumes: c.Volumes, Catalog: c, Now: o.now, Log: o.Log, ReadOnly: o.ReadOnly,
		MaxHeld: o.Memory / memoryPerLease,
	})
	c.Links = links.NewTable(links.Config{
		Store: s, Volumes: c.Volumes, Catalog: c, Now: o.now, Log: o.Log, ReadOnly: o.ReadOnly,
		OpenOrigin: o.OpenOrigin, Memory: o.Memory, CacheSize: o.CacheSize, Sizes: o.linkSizes,
	})
	return e
}

// statusFile adapts Options.StatusFile, which may be nil.
func (e *Engine) statusFile() func(context.Context, *auth.Caller, string) ([]byte, error) {
	if e.opts.StatusFile == nil {
		return nil
	}
	return func(ctx context.Context, caller *auth.Caller, disk string) ([]byte, error) {
		return e.opts.StatusFile(ctx, &Access{engine: e, caller: caller}, disk)
	}
}

// Close makes every write durable, spends up to 10 seconds on write-back and 20 on a last flush, and releases the data
// directory. If that leaves a change which is only in the data directory, it fails with ErrBucket. Open handles fail
// with ErrClosed from then on.
func (e *Engine) Close() error { return e.closeOnce() }

func (e *Engine) close() error {
	writeBackErr := e.catalog.Links.LastWriteBack()
	e.stopWork()
	if !e.store.InCluster() { // In a cluster, the next leader records how the sessions ended.
		e.catalog.EndLocalSessions()
	}
	return errors.Join(writeBackErr, e.store.Close())
}

// stopWork returns once nothing can change the catalog or a tree any more.
func (e *Engine) stopWork() {
	e.catalog.Volumes.Stop(ErrClosed)
	e.catalog.Links.Close()
	e.catalog.Volumes.AwaitReadAheads()
}

// Halted returns why the engine takes no more writes until it is opened again, or nil. A full disk or a failing bucket
// does not halt it.
func (e *Engine) Halted() error { return e.store.Halted() }
