package volume

import (
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file tells a volume's sessions of changes that they did not make.

// ErrRolledBack ends an open file that a rollback has changed.
var ErrRolledBack = errs.New(errs.ErrStale, "the disk was rolled back")

// Invalidate tells the caches of all sessions but one of some edits. Except may be nil. It needs the barrier.
func (v *Volume) Invalidate(batch tree.Batch, except *Session) {
	for _, s := range v.sessions {
		if s.cache != nil && s != except {
			for edit := range batch.Edits() {
				s.cache.addKey(edit.Key)
			}
		}
	}
}

// feeds returns the cache feeds of all sessions but one.
func (v *Volume) feeds(except *Session) (feeds []*CacheFeed) {
	v.group.Barrier.RLock()
	defer v.group.Barrier.RUnlock()
	for _, s := range v.sessions {
		if s.cache != nil && s != except {
			feeds = append(feeds, s.cache)
		}
	}
	return feeds
}

// AwaitCaches returns once the caches of all sessions but one have dropped everything that is out of date. Except may
// be nil. The caller holds no lock.
func (v *Volume) AwaitCaches(except *Session) {
	for _, f := range v.feeds(except) {
		f.await(0)
	}
}

// paceCaches holds a writer back while another session's cache is far behind.
func (v *Volume) paceCaches(writer *Session) {
	for _, f := range v.feeds(writer) {
		f.await(NoticesBeforeSlowing)
	}
}

// EndWriters makes the handles that are writing an inode fail for a reason. It needs the volume's lock.
func (v *Volume) EndWriters(ino vfs.Ino, reason error) {
	for _, f := range v.open[ino] {
		if f.writable {
			f.end(reason)
		}
	}
}

// Swap is a disk's change from one tree to another, as in a rollback. The zero Swap changes nothing.
type Swap struct {
	volume        *Volume
	before, after tree.Ref
	stale         []*File
}

// PlanSwap finds the open files that would be stale if the disk took another volume's tree. It needs the disk locked
// for writing, and the exclusive barrier.
func (v *Volume) PlanSwap(target *Volume) (Swap, error) {
	s := Swap{volume: v, before: v.tree.Freeze(), after: target.tree.Freeze()}
	for ino, files := range v.open {
		if v.IsBlock() {
			for _, f := range files {
				if f.writable || !s.before.Same(s.after) {
					s.stale = append(s.stale, f)
				}
			}
			continue
		}
		same, err := s.leavesAlone(ino)
		if errors.Is(err, errs.ErrCold) {
			return Swap{}, err
		}
		if !same { // A file that cannot be compared, because of damage, counts as changed.
			s.stale = append(s.stale, files...)
		}
	}
	return s, nil
}

func (s Swap) leavesAlone(ino vfs.Ino) (bool, error) {
	before, after := s.volume.group.trees.Open(s.before), s.volume.group.trees.Open(s.after)
	return filesys.View{Tree: &before}.Same(filesys.View{Tree: &after}, ino)
}

// EndStaleFiles is called as the swap is applied, under the same locks as PlanSwap.
func (s Swap) EndStaleFiles() {
	for _, f := range s.stale {
		f.end(ErrRolledBack)
	}
}

// TellCaches is called once the swap has been applied, with no lock held.
func (s Swap) TellCaches() error {
	if s.volume == nil {
		return nil
	}
	return s.volume.InvalidateDiff(s.before, s.after)
}

// InvalidateDiff tells every cache what differs between two trees that the volume has had, and waits for the caches.
// The caller holds no lock.
func (v *Volume) InvalidateDiff(before, after tree.Ref) error {
	feeds := v.feeds(nil)
	if len(feeds) == 0 || before.Same(after) {
		return nil
	}
	defer v.AwaitCaches(nil)
	var notices []vfs.Notice
	send := func() {
		for _, f := range feeds {
			f.add(notices...)
			f.await(NoticesBeforeSlowing)
		}
		notices = notices[:0]
	}
	err := v.group.eachNotice(before, after, func(n vfs.Notice) {
		notices = append(notices, n)
		if len(notices) == noticesPerSend {
			send()
		}
	})
	send()
	if err != nil {
		return fmt.Errorf("the disk has been changed, "+
			"but mounts may show old files until they are mounted again: %w", err)
	}
	return nil
}

// maxHeldRemovals bounds the memory of eachNotice.
const maxHeldRemovals = 1 << 16

// eachNotice visits the notices of what differs between two trees. The names of removed directories come last, from the
// bottom up, since a watcher stops listening to a directory once it hears that it has gone.
func (g *Group) eachNotice(before, after tree.Ref, visit func(vfs.Notice)) error {
	older, newer := g.trees.Open(before), g.trees.Open(after)
	was, is := filesys.View{Tree: older.Waiting()}, filesys.View{Tree: newer.Waiting()}
	removed := map[vfs.Ino]vfs.Notice{}
	err := g.trees.Diff(before, after, func(key []byte) error {
		n := noticeOf(key)
		if dir := removedDirAt(was, is, n); dir != 0 && len(removed) < maxHeldRemovals {
			removed[dir] = n
		} else if n.Ino != 0 {
			visit(n)
		}
		return nil
	})
	entriesLeft := map[vfs.Ino]int{}
	for _, n := range removed {
		entriesLeft[n.Ino]++
	}
	for dir := range removed {
		for n, held := removed[dir]; held && entriesLeft[dir] == 0; n, held = removed[dir] {
			visit(n)
			delete(removed, dir)
			dir = n.Ino
			entriesLeft[dir]--
		}
	}
	return err
}

// removedDirAt returns the directory that a notice's name led to, if that has gone. It is zero if a tree cannot be
// read, which only changes the order of notices.
func removedDirAt(was, is filesys.View, n vfs.Notice) vfs.Ino {
	if n.Name == "" {
		return 0
	}
	entry, err := was.Entry(n.Ino, n.Name)
	if err != nil || !entry.IsDir() {
		return 0
	}
	if remains, err := is.Has(entry.Ino); remains || err != nil {
		return 0
	}
	return entry.Ino
}
