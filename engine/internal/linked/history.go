package linked

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file writes and reads the link's history, so that write-back changes nothing that a checkpoint or a branch
// shows. Comments call those "states".

const pruneBatch = 512

// recordPrevious records what a key holds, which is nil for nothing, before it changes. The folders above the key may
// disappear with it, so they are recorded too. A state that is made later needs no record, since it inherits the name
// from the linked disk.
func (l *Link) recordPrevious(ctx context.Context, key string, holds *record.Plain) error {
	ticks, _ := l.host.Ticks()
	if len(ticks) == 0 {
		return nil
	}
	return l.host.History().Edit(ctx, Change{}, func(t *filesys.Txn) error {
		for key, holds := key, holds; key != ""; key, holds = folderOf(key), l.folder(folderOf(key)) {
			held, changed, err := heldAt(t.View, key, ticks[len(ticks)-1])
			if err != nil {
				return err
			}
			if !changed || held != nil && held.GetTraits() == nil && holds.GetTraits() != nil {
				linkfs.SetBefore(t, linkfs.Before{Key: key, Tick: linkfs.Tick(t), Object: holds})
			}
		}
		return nil
	})
}

// folderOf returns the folder that a key is directly in.
func folderOf(key string) string { return key[:strings.LastIndex(strings.TrimSuffix(key, "/"), "/")+1] }

// heldAt returns what a key held at a tick, if the linked disk has changed it since. The result has traits if any of
// the key's later records does.
func heldAt(v filesys.View, key string, asOf uint64) (held *record.Plain, changed bool, err error) {
	err = linkfs.Befores(v, key, asOf, func(b linkfs.Before) bool {
		if !changed || b.Object.GetTraits() != nil {
			held = b.Object
		}
		changed = true
		return b.Object != nil && held.GetTraits() == nil
	})
	return held, changed, err
}

// anyTickIn reports whether any of the sorted ticks lies between since and until, inclusive.
func anyTickIn(ticks []uint64, since, until uint64) bool {
	i, _ := slices.BinarySearch(ticks, since)
	return i < len(ticks) && ticks[i] <= until
}

// editFate changes the record of what became of an object, which states from a tick on may need. It returns the new
// record.
func (l *Link) editFate(
	ctx context.Context, o *record.Plain, since uint64, change func(*filesys.Txn, *record.Fate),
) (fate *record.Fate, err error) {
	err = l.host.History().Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
		fate, err = linkfs.Fate(t.View, linkfs.IDOf(o))
		if fate == nil {
			fate = &record.Fate{Since: since}
		}
		fate.Since = min(fate.GetSince(), since) // A key can hold the same version twice.
		change(t, fate)
		linkfs.SetFate(t, linkfs.IDOf(o), fate)
		return err
	})
	l.writer.needsPrune.Store(true)
	return fate, err
}

// recordSuccessor records that an inode's object has a successor. It returns the first tick that may now need the
// successor.
func (l *Link) recordSuccessor(
	ctx context.Context, ino filesys.Ino, o *record.Plain, since uint64, to *record.Plain, nonce string,
) (uint64, error) {
	fate, err := l.editFate(ctx, o, since, func(_ *filesys.Txn, fate *record.Fate) {
		fate.Successor, fate.Nonce, fate.Inode, fate.Until = to, nonce, uint64(ino), 0
	})
	return fate.GetSince(), err
}

// keepBytes copies an object's bytes into the link's history, if a state from a tick on may need them. The linked disk
// itself must no longer need them.
func (l *Link) keepBytes(ctx context.Context, o *record.Plain, since uint64) error {
	if ticks, clock := l.host.Ticks(); o.GetSize() == 0 || !anyTickIn(ticks, since, clock) {
		return nil
	}
	l.writer.keeping.RLock()
	defer l.writer.keeping.RUnlock()
	history := l.host.History()
	fate, err := l.editFate(ctx, o, since, func(t *filesys.Txn, fate *record.Fate) {
		fate.Until = linkfs.Tick(t)
		if fate.GetKept() == 0 {
			fate.Kept = uint64(linkfs.NewKept(t))
		}
	})
	if err != nil || fate.GetWhole() {
		return err
	}
	kept := filesys.Ino(fate.GetKept())
	attr, err := get(history, func(v filesys.View) (filesys.Attr, error) { return v.Stat(kept) })
	buffer, stream := make([]byte, min(chunkSize, o.GetSize())), &Stream{}
	for offset := attr.Size; offset < o.GetSize() && err == nil; offset += chunkSize {
		p := buffer[:min(chunkSize, o.GetSize()-offset)]
		err = l.readInOrder(ctx, stream, o, p, offset)
		if err == nil {
			err = history.Edit(ctx, Change{Bytes: int64(len(p))}, func(t *filesys.Txn) error {
				return linkfs.Keep(t, kept, offset, p)
			})
		}
	}
	if err == nil {
		_, err = l.editFate(ctx, o, since, func(_ *filesys.Txn, fate *record.Fate) { fate.Whole = true })
	}
	return err
}

// successorChain lists the objects that may now hold one object's bytes.
type successorChain struct {
	objects []*record.Plain // the object itself, and each successor
	last    *record.Fate    // the fate of the last of them
}

func (l *Link) successorChain(o *record.Plain) (successorChain, error) {
	return get(l.host.History(), func(v filesys.View) (chain successorChain, err error) {
		seen := map[linkfs.ObjectID]bool{}
		for next := o; next.GetTag() != "" && !seen[linkfs.IDOf(next)]; next = chain.last.GetSuccessor() {
			seen[linkfs.IDOf(next)] = true
			chain.objects = append(chain.objects, next)
			chain.last, err = linkfs.Fate(v, linkfs.IDOf(next))
			if err != nil || chain.last.GetWhole() {
				break
			}
		}
		return chain, err
	})
}

// download reads an object's bytes from wherever they are now. Write-back may move them meanwhile.
func (l *Link) download(ctx context.Context, o *record.Plain, p []byte, offset int64) error {
	for tried := (successorChain{}); ; {
		chain, err := l.successorChain(o)
		if err != nil {
			return err
		}
		if len(chain.objects) == len(tried.objects) && proto.Equal(chain.last, tried.last) {
			l.diskLoader().Expire()
			return ErrGone
		}
		if err := l.readFromChain(ctx, chain, p, offset); !errors.Is(err, backends.ErrCondition) {
			return err
		}
		tried = chain
	}
}

// readFromChain reads from the kept copy at the end of a chain, or else from the newest of its objects that the bucket
// still has. It returns backends.ErrCondition if there is none.
func (l *Link) readFromChain(ctx context.Context, chain successorChain, p []byte, offset int64) error {
	if chain.last.GetWhole() {
		_, err := file{
			ctx: ctx, link: l, tree: l.host.History(), ino: filesys.Ino(chain.last.GetKept()),
		}.ReadAt(p, offset)
		if now, _ := l.successorChain(chain.objects[0]); now.last.GetKept() != chain.last.GetKept() {
			// The copy was pruned, and read as zeros.
			return backends.ErrCondition
		}
		return err
	}
	// Earlier objects remain only if a move has yet to delete its source.
	const maxTries = 3
	cyclic := chain.last.GetSuccessor().GetTag() != "" // A move has come back to one of the objects, which may be any.
	for i := len(chain.objects) - 1; i >= 0; i-- {
		if !cyclic && i > 0 && i < len(chain.objects)-maxTries {
			continue
		}
		if err := l.bucket.read(ctx, chain.objects[i], offset, p); !errors.Is(err, backends.ErrCondition) {
			return err
		}
	}
	if chain.last.GetNonce() == "" {
		return backends.ErrCondition
	}
	current, err := l.bucket.describe(ctx, chain.last.GetSuccessor().GetKey())
	if s, ours := stampOf(current, chain.last.GetNonce()); !ours || !s.extends {
		return cmp.Or(err, backends.ErrCondition)
	}
	return l.bucket.read(ctx, plainOf(*current), offset, p)
}

// RequestPrune makes the next Prune examine the history. Call it when a state has gone.
func (l *Link) RequestPrune() { l.writer.needsPrune.Store(true) }

// NeedsPrune reports whether Prune has anything to look at.
func (l *Link) NeedsPrune() bool { return l.writer.needsPrune.Load() }

// Prune drops the parts of the history that no state needs any more.
func (l *Link) Prune(ctx context.Context) error {
	if !l.writer.keeping.TryLock() { // Keeping an object asks for another Prune when it is done.
		return nil
	}
	defer l.writer.keeping.Unlock()
	if !l.writer.needsPrune.Swap(false) {
		return nil
	}
	err := l.pruneBefores(ctx)
	if err == nil {
		err = l.pruneFates(ctx)
	}
	if err != nil {
		l.RequestPrune()
	}
	return err
}

func (l *Link) pruneBefores(ctx context.Context) (err error) {
	for last, more := (linkfs.Before{}), true; more && err == nil; {
		var all []linkfs.Before
		err = l.host.History().Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
			all, err = linkfs.BeforesAfter(t.View, last, pruneBatch)
			ticks, _ := l.host.Ticks()
			previous := last
			for _, b := range all {
				since := previous.Tick + 1
				if previous.Key != b.Key || linkfs.IsFolder(b.Key) && b.Object.GetTraits() != nil {
					// Earlier records may lack the attributes.
					since = 0
				}
				previous = b
				if !anyTickIn(ticks, since, b.Tick) {
					linkfs.DropBefore(t, b)
				}
			}
			return err
		})
		more = len(all) == pruneBatch
		if more {
			last = all[len(all)-1]
		}
	}
	return err
}

func (l *Link) pruneFates(ctx context.Context) error {
	history := l.host.History()
	var id linkfs.ObjectID
	for skip := false; ; skip = true {
		var fate *record.Fate
		after := id
		err := history.Read(func(v filesys.View) (err error) {
			id, fate, err = linkfs.NextFate(v, after, skip)
			return err
		})
		if err != nil || fate == nil {
			return err
		}
		relies, err := l.diskRelies(id, fate)
		if err != nil {
			return err
		}
		if relies {
			l.RequestPrune()
			continue
		}
		err = history.Edit(ctx, Change{}, func(t *filesys.Txn) error { return l.pruneFate(t, id, fate) })
		if err != nil {
			return err
		}
	}
}

// diskRelies reports whether the linked disk, and so any state that is made now, may yet come to need a fate: its
// inode still has the object as a source, and is still being written back.
func (l *Link) diskRelies(id linkfs.ObjectID, fate *record.Fate) (bool, error) {
	disk, ino := l.host.Disk(), filesys.Ino(fate.GetInode())
	if fate.GetUntil() != 0 || disk == nil {
		return false, nil
	}
	return get(disk, func(v filesys.View) (bool, error) {
		source, err := linkfs.Source(v, ino)
		if err != nil || source == nil || linkfs.IDOf(source.GetObject()) != id {
			return false, err
		}
		return linkfs.IsQueued(v, ino)
	})
}

func (l *Link) pruneFate(t *filesys.Txn, id linkfs.ObjectID, seen *record.Fate) error {
	fate, err := linkfs.Fate(t.View, id)
	if err != nil || !proto.Equal(fate, seen) {
		return err
	}
	if ticks, clock := l.host.Ticks(); !anyTickIn(ticks, fate.GetSince(), cmp.Or(fate.GetUntil(), clock)) {
		linkfs.DropFate(t, id, fate)
	} else if fate.GetUntil() == 0 {
		fate.Until = linkfs.Tick(t)
		linkfs.SetFate(t, id, fate)
	}
	return nil
}
