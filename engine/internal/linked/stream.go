package linked

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file lets a program read a large directory while its listing is still arriving.

func (ld *Loader) progressOf(dir filesys.Ino) (linkfs.Progress, error) {
	return get(ld.tree(), func(view filesys.View) (linkfs.Progress, error) { return linkfs.ProgressOf(view, dir) })
}

// noteFirstImport is for a directory that has never had an entry, and is about to be given some.
func (ld *Loader) noteFirstImport(dir filesys.Ino) {
	began := ld.beginCheck()
	ld.lock()
	defer ld.mu.Unlock()
	ld.dir(dir).firstImport = began
}

// IsRecent is part of linkfs.Freshness.
func (op *Operation) IsRecent(dir filesys.Ino) bool {
	op.lock()
	defer op.mu.Unlock()
	return !op.isLinkedDisk() || op.fresh(op.dir(dir).firstImport, op.began, 3)
}

// notePage wakes whoever waits for more of a directory's names.
func (ld *Loader) notePage(dir filesys.Ino) {
	ld.lock()
	defer ld.mu.Unlock()
	if pending := ld.pending[wholeListing(dir)]; pending != nil {
		close(pending.advanced)
		pending.advanced = make(chan struct{})
	}
}

// importMoreNames returns once a directory has an entry after a cookie, or has been listed to its end.
func (op *Operation) importMoreNames(ctx context.Context, dir filesys.Ino, after filesys.Cookie) error {
	op.misses.traits.walk()
	generation := op.beginCheck().generation
	op.lock()
	pending, prefetch := op.pending[wholeListing(dir)], op.pending[firstPageOf(dir)]
	op.mu.Unlock()
	if pending == nil && prefetch != nil { // The first page is likely to be the only one.
		if err := op.link.bucket.await(ctx, prefetch.done, op.link.bucket.timeout()); err != nil {
			return err
		}
	}
	for {
		// A listing that has ended meanwhile has left the directory complete, and must not start again.
		p, err := op.progressOf(dir)
		if err != nil || p.Complete() && pending == nil || !p.Complete() && p.LastCookie > after {
			return err
		}
		op.lock()
		if pending == nil {
			pending = op.start(wholeListing(dir))
		}
		advanced := pending.advanced
		op.mu.Unlock()
		if err := op.link.bucket.await(ctx, advanced, op.link.bucket.timeout()); err != nil {
			return err
		}
		select {
		case <-pending.done:
			op.asked[dirent{dir: dir}] = pending.began.generation >= generation
			return pending.err
		default:
		}
	}
}
