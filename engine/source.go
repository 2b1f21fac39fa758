package engine

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// This file is how addresses become bytes. Nothing waits for the bucket while it holds Engine.mu or
// commitMu, and hardly anything with a disk's lock. So a slow bucket holds up only those who need it.

// readLocal is what a flush reads. A node that is damaged in the journal may still be in memory.
func (e *Engine) readLocal(lane record.Lane, p []byte, addr journal.Addr) error {
	if err := e.journal.ReadOnce(p, addr); err != nil && (lane != record.Nodes || !e.trees.Cached(p, addr)) {
		return err
	}
	return nil
}

// readUnhomed is what a flush to a tenant's bucket reads: the journal, or what waits in the server's.
func (e *Engine) readUnhomed(lane record.Lane, p []byte, addr journal.Addr) error {
	err := e.readLocal(lane, p, addr)
	if err != nil && addr.Compare(e.flushed().Limit(lane)) < 0 && !e.isHome(lane, addr) {
		return e.packs.ReadAt(lane, p, addr, true)
	}
	return err
}

// readAt reads from the journal while it holds the bytes, and they verify. Otherwise it reads from packs.
func (e *Engine) readAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	err := e.journal.ReadAt(p, addr)
	if errors.Is(err, journal.ErrTrimmed) {
		return e.readPacked(lane, p, addr, wait)
	} else if err == nil || addr.Compare(e.flushed().Limit(lane)) >= 0 {
		return err
	}
	second := e.readPacked(lane, p, addr, wait)
	if errors.Is(second, ErrDamaged) {
		return err
	}
	return second
}

func (e *Engine) readPacked(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	if !e.isHome(lane, addr) {
		err := e.packs.ReadAt(lane, p, addr, wait)
		if !errors.Is(err, packs.ErrAbsent) || !e.isHome(lane, addr) { // otherwise it has just gone there
			return err
		}
	}
	if h := e.homeOf(addr.Account.Home()); h != nil {
		return h.readAt(lane, p, addr, wait)
	} else if !wait { // recovery has yet to load the tenant
		return ErrCold
	}
	return packs.ErrAbsent
}

// isHome reports whether a flushed address is in its tenant's own bucket, and not in the server's.
func (e *Engine) isHome(lane record.Lane, addr journal.Addr) bool {
	held, id := e.packs.Contents(), addr.Account.Home()
	_, known := held.Homes[id]
	return known && addr.Compare(held.Reach(id).Limit(lane)) < 0
}

// dataLog is the store as trees and file systems see it. It fails with ErrCold rather than wait.
type dataLog Engine

func (l *dataLog) ReadNode(p []byte, addr journal.Addr, wait bool) error {
	err := (*Engine)(l).readAt(record.Nodes, p, addr, wait)
	if l.group != nil && !wait && errors.Is(err, packs.ErrAbsent) { // so that its release is queued, and not skipped
		return ErrCold
	}
	return err
}

func (l *dataLog) ReadAt(p []byte, addr journal.Addr) error {
	return (*Engine)(l).readAt(record.Data, p, addr, false)
}

// hastyLog is dataLog for a caller with other requests to answer, which does not wait for the host's disk either.
type hastyLog Engine

func (l *hastyLog) ReadAt(p []byte, addr journal.Addr) error {
	if err := l.journal.TryReadAt(p, addr); err == nil || errors.Is(err, ErrCold) {
		return err
	}
	return (*dataLog)(l).ReadAt(p, addr)
}

// waitingLog reads data for a caller that holds no lock.
type waitingLog Engine

func (l *waitingLog) ReadAt(p []byte, addr journal.Addr) error {
	return (*Engine)(l).readAt(record.Data, p, addr, true)
}

// streamingLog is waitingLog for large objects, which would push everything else out of the host's page cache.
type streamingLog Engine

func (l *streamingLog) ReadAt(p []byte, addr journal.Addr) error {
	if e := (*Engine)(l); !e.journal.Holds(addr) && !e.isHome(record.Data, addr) {
		n := e.packs.Stream(p, addr)
		p, addr.Offset = p[n:], addr.Offset+int64(n)
	}
	return (*waitingLog)(l).ReadAt(p, addr)
}

// maxFetches is how often an operation starts again before it waits with its disk locked. One that
// reads more nodes than the caches hold could otherwise never finish.
const maxFetches = 32

// warming runs an operation that takes locks. Whenever it meets a node that is only in the bucket,
// that is fetched with no lock held, and the operation starts again.
func (e *Engine) warming(operate func(wait bool) error) error {
	var failed tree.Cold
	var failure error
	for fetches := 0; ; fetches++ {
		err := operate(fetches >= maxFetches)
		if behind, ok := errors.AsType[deferredError](err); ok {
			if err := e.applyDeferred(behind.d); err != nil {
				return err
			}
			continue
		}
		cold, ok := errors.AsType[tree.Cold](err)
		if !ok {
			return err
		} else if failure != nil && cold == failed {
			return failure
		}
		// If it fails, the node may have died meanwhile. Then the next try does not ask for it.
		failed, failure = cold, e.trees.Fetch(cold.Node)
	}
}

// rereading runs a read that finds addresses under a lock, and reads them with none. If they were
// overwritten and cleaned away in between, or their object was written back, it starts again.
func rereading(read func() error) error {
	const tries = 3
	err := read()
	for try := 1; try < tries && err != nil && (errors.Is(err, packs.ErrAbsent) || errors.Is(err, linked.ErrGone)); try++ {
		err = read()
	}
	return err
}
