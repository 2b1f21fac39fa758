package compare

import (
	"errors"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file serves a fast-forward, which replaces a state with a descendant of it. That is for changes that are too
// many to plan, so everything here streams through the keys that differ, and remembers a bounded number of them.

// These bound the memory of ForwardStamps to 8 MiB of times and 9 MiB of stamps. Files past maxOrdered are ordered
// among the first, but may tie.
const maxOrdered, maxHeldStamps = 1 << 20, 1 << 17

// ForwardStamps visits the stamps of a fast-forward. A file may be visited twice.
func (h Host) ForwardStamps(before, after *State, visit func(Stamp) error) error {
	// The state of a fast-forward cannot read bytes that are in a linked bucket.
	roles := &roleFinder{state: after, advisor: h.Advisor, namesOnly: after.Link != 0}
	var order timeOrder
	var held []Stamp
	found := 0
	err := h.eachStamp(before, roles, func(s Stamp) error {
		found++
		if found <= maxOrdered {
			order.add(&s)
		}
		if found <= maxHeldStamps {
			held = append(held, s)
		}
		return nil
	})
	if err != nil {
		return err
	}
	order.sort()
	visitInOrder := func(s Stamp) error {
		s.Delay = order.delay(&s)
		return visit(s)
	}
	if found > len(held) {
		return h.eachStamp(before, roles, visitInOrder)
	}
	for _, s := range held {
		if err := visitInOrder(s); err != nil {
			return err
		}
	}
	return nil
}

// ApplyStamps gives files the time of a fast-forward that has been made. It skips those that somebody has written or
// removed since.
func ApplyStamps(t *filesys.Txn, stamps []Stamp, now time.Time) error {
	for _, stamp := range stamps {
		file, err := t.Stat(stamp.File)
		if err == nil && file.Modified.Equal(stamp.Modified) {
			err = t.Stamp(stamp.File, now.Add(stamp.Delay), stamp.Original)
		}
		if err != nil && !errors.Is(err, errs.ErrStale) {
			return err
		}
	}
	return nil
}

// eachStamp visits the stamps of the files in a roleFinder's state that have changed since an earlier state.
func (h Host) eachStamp(before *State, roles *roleFinder, visit func(Stamp) error) error {
	return h.eachChangedFile(before, roles.state, func(file filesys.Attr, at filesys.Dentry) error {
		stamp, err := roles.stampFor(file, at)
		if err != nil || stamp == nil {
			return err
		}
		return visit(*stamp)
	})
}

// eachChangedFile visits the files that differ from an earlier state, and those in directories that have moved.
func (h Host) eachChangedFile(before, after *State, visit func(filesys.Attr, filesys.Dentry) error) error {
	f := forwarder{before: h.frozenView(before.Root), after: h.frozenView(after.Root), state: after, visit: visit}
	var last ino
	return h.Trees.Diff(before.Root, after.Root, func(key []byte) error {
		owner := filesys.Owner(key)
		if name, isName := filesys.Name(key); isName {
			return f.named(filesys.Dentry{Dir: owner, Name: name})
		}
		if owner == last {
			return nil
		}
		last = owner
		return f.changed(owner)
	})
}

type forwarder struct {
	before, after filesys.View
	state         *State // the later one
	visit         func(filesys.Attr, filesys.Dentry) error
}

// changed visits an inode if it is a file with a name.
func (f *forwarder) changed(inode ino) error {
	file, err := f.state.stat(inode)
	if err != nil || file.Ino == 0 || file.IsDir() {
		return err
	}
	unchanged, err := f.isAsInBucket(file)
	if err != nil || unchanged {
		return err
	}
	dentries, err := f.after.Dentries(inode)
	if err != nil || len(dentries) == 0 {
		return err
	}
	return f.visit(file, dentries[0])
}

// isAsInBucket reports whether a file stands for an object in a linked bucket that is no edit of this disk's: one that
// it only imported, or had written back before the earlier state.
func (f *forwarder) isAsInBucket(file filesys.Attr) (bool, error) {
	origin, err := f.state.provenanceOf(node{Attr: file})
	if err != nil || origin.known == nil || !origin.unchanged() {
		return false, err
	}
	writtenBack := origin.known.GetChanges() > 0 || origin.known.GetOurs()
	if !writtenBack {
		return true, nil
	}
	earlier, err := linkfs.Known(f.before, origin.known.GetObject().GetKey())
	return sameObject(earlier, origin.known), err
}

// named handles a name that differs. If a directory has moved there, it visits the files in that directory.
func (f *forwarder) named(at filesys.Dentry) error {
	dir, err := f.after.Entry(at.Dir, at.Name)
	if err != nil || !dir.IsDir() {
		return err
	}
	existed, err := f.before.Has(dir.Ino)
	if !existed {
		return err
	}
	var failure error
	err = f.after.Walk(dir.Ino, func(e filesys.DirEntry, _ int64) bool {
		if e.Type != syscall.S_IFDIR {
			failure = f.changed(e.Ino)
		}
		return failure == nil
	})
	return errors.Join(err, failure)
}

// OnlyStamped reports whether a state is the same as an older one, but for the times that a merge has given it.
func (h Host) OnlyStamped(older, newer *State) (bool, error) {
	was, is := h.frozenView(older.Root), h.frozenView(newer.Root)
	err := h.Trees.Diff(older.Root, newer.Root, func(key []byte) error {
		stamped, err := is.OnlyStamped(was, key)
		if err == nil && !stamped {
			return errDiffer
		}
		return err
	})
	if errors.Is(err, errDiffer) {
		return false, nil
	}
	return err == nil, err
}

// CheckForwardDepth refuses a fast-forward that would bring in a directory past the limit of depth.
func (h Host) CheckForwardDepth(before, after *State) error {
	checker := filesys.DepthChecker{View: h.frozenView(after.Root)}
	var last ino
	return h.Trees.Diff(before.Root, after.Root, func(key []byte) error {
		owner := filesys.Owner(key)
		if owner == last {
			return nil
		}
		last = owner
		return checker.Check(owner)
	})
}
