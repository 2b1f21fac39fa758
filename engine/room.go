package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file keeps the journal within its limit, and the journal and the cache within the host's disk.

// slowestPause is how long writers wait for each step of the journal's last eighth.
const slowestPause = 20 * time.Millisecond

type room struct {
	until atomic.Int64 // the journal may grow to here before anyone looks again
	holds atomic.Int32 // checks that are reading flushed segments

	mu        sync.Mutex // lets one writer reclaim host space at a time
	reclaimed uint64     // the ops so far, when one last did
	cleaned   bool       // it then left nothing more to clean
}

func (e *Engine) roomStep() int64 { return min(1<<20, e.dir.reserve/8) }

// awaitRoom holds a writer to the bucket's pace once half of the journal's limit is waiting. The other
// half is for what is written during a flush, and for when the bucket fails. The caller holds no lock.
func (e *Engine) awaitRoom(priority journal.Priority) error {
	for limit := e.opts.JournalSize; ; {
		tail := e.journal.Written()
		if tail < e.room.until.Load() {
			return nil
		}
		local, flush := e.unflushed(), e.flusher.state()
		if local > limit/4 {
			wake(e.flusher.wanted)
		}
		trouble := flush.trouble(e.opts.now())
		switch {
		case priority != journal.Ordinary && local < limit+limit/4*int64(priority):
			return nil
		case (local-flush.sent >= limit/2 || local >= limit) && trouble == nil && !e.opts.manual:
			if err := e.awaitFlusher(flush); err != nil {
				return err
			}
			continue
		case local >= limit:
			return errs.New(ErrNoSpace, "the journal has reached its limit of %s, because flushing has stopped: %v",
				humanize.IBytes(uint64(limit)), trouble)
		case local >= limit-limit/8:
			time.Sleep(slowestPause)
		}
		if err := e.requireHostRoom(); err != nil {
			return err
		}
		e.room.until.Store(tail + e.roomStep())
		return nil
	}
}

// unflushed also counts the data of writes that failed, which no op holds.
func (e *Engine) unflushed() int64 {
	return max(e.localBytes(), e.journal.Written()-max(e.flushed().End.Byte, e.journal.Floor()))
}

func (e *Engine) awaitFlusher(flush flushState) error {
	select {
	case <-flush.changed:
	case <-time.After(time.Second): // it may have stalled
	case <-e.closing.Done():
		return context.Cause(e.closing)
	}
	return e.journal.Err()
}

// hostNeeds is the free space that writers must leave. The folder needs room for a flush and a cleaning.
func (e *Engine) hostNeeds() int64 {
	if e.inFolder() {
		return e.dir.reserve + e.unflushed()
	}
	return e.dir.reserve / 2
}

// hostIsFull reports whether writers would lack room even without the caches, and after any flush that can be had.
func (e *Engine) hostIsFull() bool {
	free, known := e.hostFreeBytes()
	if e.flusher.state().trouble(e.opts.now()) == nil {
		free += e.unflushed()
	}
	return known && free+e.cachedBytes() < e.hostNeeds()
}

// requireHostRoom gives up the caches, flushes and cleans, and then purges what nothing needs, before it
// calls the host's disk full.
func (e *Engine) requireHostRoom() error {
	enough := func() bool {
		free, known := e.hostFreeBytes()
		return !known || free >= e.hostNeeds()
	}
	if enough() {
		return nil
	}
	e.room.mu.Lock()
	defer e.room.mu.Unlock()
	e.fitHost(true)
	if ops := e.journal.Position().Ops; !enough() && ops != e.room.reclaimed {
		if e.room.reclaimed = ops; e.inFolder() {
			e.room.cleaned = e.reclaimFolder(enough) == nil
		} else {
			e.awaitBucket(ops)
			e.fitHost(true)
		}
	}
	if !enough() && e.inFolder() && e.room.cleaned { // With a bucket, purging would free nothing here.
		collect := func() error { return e.reclaimFolder(enough) }
		err := e.relieve(shortage{reason: "the host disk is full", tenant: everyTenant, over: enough, collect: collect})
		e.room.cleaned = err == nil
	}
	if !enough() && e.inFolder() { // otherwise the journal goes on for as long as it can allocate
		return errs.New(ErrNoSpace, "the host disk that holds %s is full", e.dir.root)
	}
	return nil
}

// reclaimFolder flushes and cleans. The caller looks at what that freed. It fails if more could be freed later with
// nothing purged, and Status then says why.
func (e *Engine) reclaimFolder(enough func() bool) error {
	ctx, done, err := e.beginLongCall(context.Background())
	if err != nil {
		return err
	}
	defer done()
	if commit, err := e.flush(ctx); err == nil {
		_ = commit.Close()
	}
	wait, cancel := context.WithTimeout(ctx, flushPatience) // a check may have the turn
	defer cancel()
	if enough() {
		return nil
	}
	if err := e.cleaner.turn.Acquire(wait, 1); err != nil {
		return err
	}
	defer e.cleaner.turn.Release(1)
	_, err = e.clean(ctx, packs.Pressed, 0)
	e.noteCleaning(err)
	if e.folderIsFull(err) { // Dead packs are dropped unread, so a purge helps even then.
		return nil
	}
	return err
}

// awaitBucket waits for the background to flush so many ops, for as long as that is getting anywhere.
func (e *Engine) awaitBucket(ops uint64) {
	wake(e.flusher.wanted)
	for !e.opts.manual {
		flush := e.flusher.state()
		if e.flushed().Position.Ops >= ops || flush.trouble(e.opts.now()) != nil || e.awaitFlusher(flush) != nil {
			return
		}
	}
}

// hotBytes is the segments that are wholly flushed, and still there.
func (e *Engine) hotBytes() int64 {
	return max(0, e.wholeSegments(e.flushed().Position.Byte)-e.journal.Floor())
}

func (e *Engine) wholeSegments(bytes int64) int64 { return bytes - bytes%e.dir.id.SegmentSize }

func (e *Engine) cachedBytes() int64 { return e.hotBytes() + e.cache.Used() }

// fitHost trims the journal and sizes the cache. What stays of the flushed journal counts as cache,
// and together they take at most half of what the host could spare.
func (e *Engine) fitHost(keepHot bool) {
	budget := e.opts.CacheSize
	if free, known := e.hostFreeBytes(); known {
		budget = max(0, min(budget, (free+e.cachedBytes()-e.hostNeeds()-e.dir.reserve)/2))
	}
	before := e.flushed().Position.Byte
	if keepHot {
		before -= e.wholeSegments(budget / 2) // where a small read costs a block, and in a pack a frame
	}
	if e.room.holds.Load() == 0 && !e.opts.ReadOnly {
		trim := e.journal.Trim
		if e.group != nil {
			trim = e.releaseLog
		}
		if err := trim(before); err != nil && e.closing.Err() == nil {
			e.opts.Log.Warn("the journal could not give back its space", "error", err)
		}
	}
	e.cache.SetLimit(max(0, budget-e.hotBytes()))
}
