package linked

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file writes and reads the link's past, so that write-back changes nothing that another state shows.

const pruneBatch = 512

// remember notes what a key holds, which is nil for nothing, before it changes. The folders above it may go with
// it, so they are noted too. A state that is made from now on has the name already, since the linked disk does.
func (l *Link) remember(ctx context.Context, key string, holds *record.Plain) error {
	ticks, _ := l.host.Ticks()
	if len(ticks) == 0 {
		return nil
	}
	return l.host.Past().Edit(ctx, Change{}, func(t *filesys.Txn) error {
		for key, holds := key, holds; key != ""; key, holds = folderOf(key), l.folder(folderOf(key)) {
			held, changed, err := before(t.View, key, ticks[len(ticks)-1])
			if err != nil {
				return err
			} else if !changed || held != nil && held.GetTraits() == nil && holds.GetTraits() != nil {
				linkfs.SetBefore(t, linkfs.Before{Key: key, Tick: linkfs.Tick(t), Object: holds})
			}
		}
		return nil
	})
}

// folderOf returns the folder that a key is directly in.
func folderOf(key string) string { return key[:strings.LastIndex(strings.TrimSuffix(key, "/"), "/")+1] }

// before returns what a key held at a tick, if the linked disk has changed it since. It has traits if any record does.
func before(v filesys.View, key string, asOf uint64) (held *record.Plain, changed bool, err error) {
	err = linkfs.Befores(v, key, asOf, func(b linkfs.Before) bool {
		if !changed || b.Object.GetTraits() != nil {
			held = b.Object
		}
		changed = true
		return b.Object != nil && held.GetTraits() == nil
	})
	return held, changed, err
}

// needed reports whether any of the ticks lies in a span.
func needed(ticks []uint64, since, until uint64) bool {
	i, _ := slices.BinarySearch(ticks, since)
	return i < len(ticks) && ticks[i] <= until
}

// editFate changes that of an object, which states from a tick on may need. It returns the result.
func (l *Link) editFate(ctx context.Context, o *record.Plain, since uint64, change func(*filesys.Txn, *record.Fate)) (fate *record.Fate, err error) {
	err = l.host.Past().Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
		if fate, err = linkfs.Fate(t.View, linkfs.IDOf(o)); fate == nil {
			fate = &record.Fate{Since: since}
		}
		fate.Since = min(fate.GetSince(), since) // a key can hold the same version twice
		change(t, fate)
		linkfs.SetFate(t, linkfs.IDOf(o), fate)
		return err
	})
	l.writer.untidy.Store(true)
	return fate, err
}

// forward notes that an inode's object has a successor. It returns the first tick that may now need that one.
func (l *Link) forward(ctx context.Context, ino filesys.Ino, o *record.Plain, since uint64, to *record.Plain, nonce string) (uint64, error) {
	fate, err := l.editFate(ctx, o, since, func(_ *filesys.Txn, fate *record.Fate) {
		fate.Successor, fate.Nonce, fate.Inode, fate.Until = to, nonce, uint64(ino), 0
	})
	return fate.GetSince(), err
}

// keep copies an object's bytes, if a state from a tick on may need them. The linked disk must no longer.
func (l *Link) keep(ctx context.Context, o *record.Plain, since uint64) error {
	if ticks, clock := l.host.Ticks(); o.GetSize() == 0 || !needed(ticks, since, clock) {
		return nil
	}
	l.writer.keeping.RLock()
	defer l.writer.keeping.RUnlock()
	past := l.host.Past()
	fate, err := l.editFate(ctx, o, since, func(t *filesys.Txn, fate *record.Fate) {
		if fate.Until = linkfs.Tick(t); fate.GetKept() == 0 {
			fate.Kept = uint64(linkfs.NewKept(t))
		}
	})
	if err != nil || fate.GetWhole() {
		return err
	}
	kept := filesys.Ino(fate.GetKept())
	attr, err := get(past, func(v filesys.View) (filesys.Attr, error) { return v.Stat(kept) })
	buffer, stream := make([]byte, min(chunkSize, o.GetSize())), &Stream{}
	for offset := attr.Size; offset < o.GetSize() && err == nil; offset += chunkSize {
		p := buffer[:min(chunkSize, o.GetSize()-offset)]
		if err = l.readInOrder(ctx, stream, o, p, offset); err == nil {
			err = past.Edit(ctx, Change{Bytes: int64(len(p))}, func(t *filesys.Txn) error { return linkfs.Keep(t, kept, offset, p) })
		}
	}
	if err == nil {
		_, err = l.editFate(ctx, o, since, func(_ *filesys.Txn, fate *record.Fate) { fate.Whole = true })
	}
	return err
}

// trail is where an object's bytes may be.
type trail struct {
	objects []*record.Plain // itself, and each successor
	last    *record.Fate    // that of the last of them
}

func (l *Link) trail(o *record.Plain) (trail, error) {
	return get(l.host.Past(), func(v filesys.View) (t trail, err error) {
		seen := map[linkfs.ObjectID]bool{}
		for next := o; next.GetTag() != "" && !t.last.GetWhole() && !seen[linkfs.IDOf(next)] && err == nil; next = t.last.GetSuccessor() {
			seen[linkfs.IDOf(next)], t.objects = true, append(t.objects, next)
			t.last, err = linkfs.Fate(v, linkfs.IDOf(next))
		}
		return t, err
	})
}

// download reads an object's bytes from wherever they are now. Write-back may move them meanwhile.
func (l *Link) download(ctx context.Context, o *record.Plain, p []byte, offset int64) error {
	for tried := (trail{}); ; {
		t, err := l.trail(o)
		if err != nil {
			return err
		} else if len(t.objects) == len(tried.objects) && proto.Equal(t.last, tried.last) {
			l.diskVisitor().Expire()
			return ErrGone
		} else if err := l.follow(ctx, t, p, offset); !errors.Is(err, backends.ErrCondition) {
			return err
		}
		tried = t
	}
}

func (l *Link) follow(ctx context.Context, t trail, p []byte, offset int64) error {
	if t.last.GetWhole() {
		_, err := file{ctx: ctx, link: l, tree: l.host.Past(), ino: filesys.Ino(t.last.GetKept())}.ReadAt(p, offset)
		if now, _ := l.trail(t.objects[0]); now.last.GetKept() != t.last.GetKept() { // it was pruned, and would read as zeros
			return backends.ErrCondition
		}
		return err
	}
	const mostTries = 3                            // the others are there only if a move has yet to delete its source
	circle := t.last.GetSuccessor().GetTag() != "" // a move has come back, to any of them
	for i := len(t.objects) - 1; i >= 0; i-- {
		if !circle && i > 0 && i < len(t.objects)-mostTries {
			continue
		} else if err := l.bucket.read(ctx, t.objects[i], offset, p); !errors.Is(err, backends.ErrCondition) {
			return err
		}
	}
	if t.last.GetNonce() == "" {
		return backends.ErrCondition
	}
	current, err := l.bucket.describe(ctx, t.last.GetSuccessor().GetKey())
	if s, ours := stampOf(current, t.last.GetNonce()); !ours || !s.extends {
		return cmp.Or(err, backends.ErrCondition)
	}
	return l.bucket.read(ctx, plainOf(*current), offset, p)
}

// Untidy asks for the next Prune to look at everything, since a state has gone.
func (l *Link) Untidy() { l.writer.untidy.Store(true) }

// IsUntidy reports whether Prune has anything to look at.
func (l *Link) IsUntidy() bool { return l.writer.untidy.Load() }

// Prune drops whatever of the past no state needs any more.
func (l *Link) Prune(ctx context.Context) error {
	if !l.writer.keeping.TryLock() { // an object that is being kept asks for another turn
		return nil
	}
	defer l.writer.keeping.Unlock()
	if !l.writer.untidy.Swap(false) {
		return nil
	}
	err := cmp.Or(l.pruneBefores(ctx), l.pruneFates(ctx))
	if err != nil {
		l.Untidy()
	}
	return err
}

func (l *Link) pruneBefores(ctx context.Context) (err error) {
	for last, more := (linkfs.Before{}), true; more && err == nil; {
		var all []linkfs.Before
		err = l.host.Past().Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
			all, err = linkfs.BeforesAfter(t.View, last, pruneBatch)
			ticks, _ := l.host.Ticks()
			previous := last
			for _, b := range all {
				since := previous.Tick + 1
				if previous.Key != b.Key || linkfs.IsFolder(b.Key) && b.Object.GetTraits() != nil { // earlier records may lack them
					since = 0
				}
				if previous = b; !needed(ticks, since, b.Tick) {
					linkfs.DropBefore(t, b)
				}
			}
			return err
		})
		if more = len(all) == pruneBatch; more {
			last = all[len(all)-1]
		}
	}
	return err
}

func (l *Link) pruneFates(ctx context.Context) error {
	past := l.host.Past()
	var id linkfs.ObjectID
	for skip := false; ; skip = true {
		var fate *record.Fate
		after := id
		err := past.Read(func(v filesys.View) (err error) {
			id, fate, err = linkfs.NextFate(v, after, skip)
			return err
		})
		if err != nil || fate == nil {
			return err
		}
		if relies, err := l.diskRelies(id, fate); err != nil {
			return err
		} else if relies {
			l.Untidy()
			continue
		}
		if err := past.Edit(ctx, Change{}, func(t *filesys.Txn) error { return l.pruneFate(t, id, fate) }); err != nil {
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
		source, errSource := linkfs.Source(v, ino)
		queued, errQueue := linkfs.IsQueued(v, ino)
		return queued && source != nil && linkfs.IDOf(source.GetObject()) == id, cmp.Or(errSource, errQueue)
	})
}

func (l *Link) pruneFate(t *filesys.Txn, id linkfs.ObjectID, seen *record.Fate) error {
	fate, err := linkfs.Fate(t.View, id)
	if err != nil || !proto.Equal(fate, seen) {
		return err
	}
	if ticks, clock := l.host.Ticks(); !needed(ticks, fate.GetSince(), cmp.Or(fate.GetUntil(), clock)) {
		linkfs.DropFate(t, id, fate)
	} else if fate.GetUntil() == 0 {
		fate.Until = linkfs.Tick(t)
		linkfs.SetFate(t, id, fate)
	}
	return nil
}
