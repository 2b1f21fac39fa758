package index

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// retryPause slows Pebble, which retries a failed flush or compaction in a tight loop.
const retryPause = 100 * time.Millisecond

// Pebble takes two memtables out of its block cache, so the cache must be larger than those to hold any block.
const memTableBytes = 2 << 20

// database wraps a Pebble database so that its faults come back as errors. By itself, Pebble ends the process on some
// faults and waits for ever on others, and disks must stay readable through both.
type database struct {
	db       *pebble.DB
	log      *slog.Logger
	dead     context.Context // cancelled, with the cause, by a fault that Pebble cannot survive
	die      context.CancelCauseFunc
	failures chan backgroundFailure // the latest failure of background work
	flushed  <-chan struct{}
}

type backgroundFailure struct{ cause error }

func openDatabase(opts Options) (*database, error) {
	d := &database{log: opts.Log, failures: make(chan backgroundFailure, 1)}
	d.dead, d.die = context.WithCancelCause(context.Background())
	compactions := newScheduler()
	makeRoom := func() {
		if compactions.enabled.Load() {
			opts.Ballast.Spare()
		} else {
			opts.Ballast.release(0)
		}
	}
	config := &pebble.Options{
		FS:                 vfs.OnDiskFull(opts.FS, makeRoom),
		FormatMajorVersion: pebble.FormatTableFormatV6,
		DisableWAL:         true,
		CacheSize:          max(opts.CacheBytes, 4*memTableBytes),
		MemTableSize:       memTableBytes,
		LBaseMaxBytes:      8 << 20, // small, since every commit makes a table to merge into it
		// Apply waits for each flush and reports its failure. A write stall inside Pebble would hide that failure.
		MemTableStopWritesThreshold: 1 << 10,
		L0StopWritesThreshold:       1 << 20,
		Logger:                      d,
		EventListener: &pebble.EventListener{
			BackgroundError: d.backgroundError,
			DataCorruption:  func(pebble.DataCorruptionInfo) {}, // The read that found the damage fails.
		},
	}
	config.Experimental.CompactionScheduler = compactions
	config.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	return d, d.guard(func() (err error) {
		d.db, err = pebble.Open(opts.Dir, config)
		if err == nil {
			compactions.start()
			return nil
		}
		// Only the host's own errors can be temporary. Any other, or a missing file, calls for a rebuild.
		var errno syscall.Errno
		if !errors.As(err, &errno) || errno == syscall.ENOENT {
			return fmt.Errorf("%w: %w", ErrCorrupt, err)
		}
		return explain(err)
	})
}

// guard runs work, but stops waiting for it if Pebble dies meanwhile.
func (d *database) guard(work func() error) error {
	if err := context.Cause(d.dead); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- work() }()
	select {
	case err := <-done:
		return err
	case <-d.dead.Done():
		return context.Cause(d.dead)
	}
}

// startFlush begins to make everything applied so far durable.
func (d *database) startFlush() error {
	select {
	case <-d.failures:
	default:
	}
	var err error
	d.flushed, err = d.db.AsyncFlush()
	return explain(err)
}

// awaitFlush waits until the last flush ends, or fails an attempt.
func (d *database) awaitFlush() error {
	if d.flushed == nil {
		return nil
	}
	select {
	case <-d.flushed:
		d.flushed = nil
		return nil
	case t := <-d.failures:
		return explain(t.cause)
	}
}

// Close closes the index. Anything unflushed is in the journal.
func (d *database) Close() error {
	return d.guard(func() error { return explain(d.db.Close()) })
}

func (d *database) backgroundError(err error) {
	if errors.Is(err, pebble.ErrClosed) {
		return
	}
	select {
	case d.failures <- backgroundFailure{err}:
		d.log.Warn("background work on the index failed, and will be retried", "error", err)
	default:
	}
	time.Sleep(retryPause)
}

// Infof is part of pebble.Logger.
func (d *database) Infof(format string, args ...any) { d.log.Debug(fmt.Sprintf(format, args...)) }

// Errorf is part of pebble.Logger.
func (d *database) Errorf(format string, args ...any) { d.log.Warn(fmt.Sprintf(format, args...)) }

// Fatalf is part of pebble.Logger. It must not return, or Pebble carries on as if all were well.
func (d *database) Fatalf(format string, args ...any) {
	d.die(explain(fmt.Errorf(format+"; fix the host disk or free space on it, then restart", args...)))
	select {}
}
