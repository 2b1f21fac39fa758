package linkfs

import (
	"encoding/binary"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// The write-back queue is a set of inodes, some of which may be gone. Package filesys adds each inode that changes.
// The queue does not say what changed: what to do for an inode follows from its InodeState.

// Pending is an inode in the queue.
type Pending struct {
	Ino     vfs.Ino
	Changed time.Time
}

func pendingKey(ino vfs.Ino) []byte { return fskey.New(0, fskey.Pending, uint64(ino)) }

// QueueNow adds an inode that need not wait for its changes to stop. It leaves one that is in the queue already.
func QueueNow(t *filesys.Txn, ino vfs.Ino) error {
	queued, err := IsQueued(t.View, ino)
	if err != nil || queued {
		return err
	}
	t.Batch.Put(tree.Item{Key: pendingKey(ino)})
	return nil
}

// IsQueued reports whether an inode is in the queue.
func IsQueued(v filesys.View, ino vfs.Ino) (bool, error) {
	_, queued, err := v.Tree.Get(pendingKey(ino))
	return queued, err
}

// Dequeue removes an inode from the queue.
func Dequeue(t *filesys.Txn, ino vfs.Ino) { t.Batch.Delete(pendingKey(ino)) }

// Queued returns up to limit of the queue's inodes whose numbers follow a given one.
func Queued(v filesys.View, after vfs.Ino, limit int) (queue []Pending, err error) {
	err = v.Tree.Scan(pendingKey(after+1), fskey.End(0, fskey.Pending), func(item tree.Item) bool {
		changed, _ := binary.Varint(item.Value)
		queue = append(queue, Pending{vfs.Ino(fskey.Number(item.Key, 0)), time.UnixMilli(changed)})
		return len(queue) < limit
	})
	return queue, err
}

// InodeState is how an inode relates to the bucket. Its Mode is zero if the inode is gone.
type InodeState struct {
	vfs.Attr
	// Changes and Provisional are as in filesys.Inode.
	Changes     uint64
	Provisional bool
	Source      *record.Source
	// Routes stand for the object keys that the inode should have.
	Routes []filesys.Route
	// Keys are the object keys that it has, or is being given.
	Keys []string

	rewritten uint64
}

func stateOf(n *filesys.Inode) InodeState {
	return InodeState{Attr: n.Attr, Changes: n.Changes, Provisional: n.Provisional, rewritten: n.Rewritten}
}

// StateOf returns the state of an inode, which may be gone.
func StateOf(v filesys.View, ino vfs.Ino) (InodeState, error) {
	var n filesys.Inode
	err := v.Load(ino, &n)
	if err != nil && !errors.Is(err, errs.ErrStale) {
		return InodeState{}, err
	}
	n.Ino = ino
	s := stateOf(&n)
	s.Source, err = Source(v, ino)
	if err != nil {
		return s, err
	}
	prefix := inodeKey(ino, "")
	err = v.Tree.Scan(prefix, inodeKey(ino+1, ""), func(item tree.Item) bool {
		s.Keys = append(s.Keys, string(item.Key[len(prefix):]))
		return true
	})
	if err != nil || !canBeObject(s.Type()) {
		return s, err
	}
	s.Routes, err = v.Routes(ino)
	return s, err
}

// Wants reports whether the inode should have an object key.
func (s InodeState) Wants(objectKey string) bool {
	return slices.ContainsFunc(s.Routes, func(r filesys.Route) bool { return KeyOf(r) == objectKey })
}

// Extends reports whether the file has only been appended to since its Changes had the given value.
func (s InodeState) Extends(changes uint64) bool { return s.rewritten <= changes }

// Owns reports whether a known key has an object or a folder that was made from the inode, or the other way round.
func (s InodeState) Owns(known *record.Known) bool {
	return known != nil && vfs.Ino(known.GetInode()) == s.Ino && (s.IsDir() || known.GetObject().GetTag() != "")
}

// Matches reports whether the inode owns a known key, and that key's object is up to date with it.
func (s InodeState) Matches(known *record.Known) bool {
	// A symbolic link never changes, and its target may be in its object's metadata.
	sameSize := s.Size == known.GetObject().GetSize() || s.Type() == syscall.S_IFLNK
	return s.Owns(known) && known.GetLook() == HashTraits(TraitsOf(s.Attr)) &&
		(s.IsDir() || s.Extends(known.GetChanges()) && sameSize)
}
