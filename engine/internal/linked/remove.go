package linked

import (
	"cmp"
	"crypto/rand"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// remove deletes the object at a key that the inode has left. The caller holds the key's lock.
func (j *job) remove(key string) error {
	if ours, err := j.mayVacate(key); !ours {
		return err
	}
	known, current, err := j.observe(key)
	switch {
	case err != nil:
		return err
	case filesys.Ino(known.GetInode()) != j.ino:
		return errRestart
	case current != nil && tagOf(current) != known.GetObject().GetTag():
		defer j.diskLoader().Expire()
		return j.edit(func(t *filesys.Txn) error {
			j.forget(t, known)
			if known.GetObject().GetTag() == "" { // The disk never had anything there.
				return nil
			}
			return linkfs.AddConflict(t, key, 0, "")
		})
	case current != nil:
		known.Nonce = cmp.Or(known.GetNonce(), rand.Text()) // With a nonce, nobody assumes that the object is there.
		if err := j.setKnown(known); err != nil {
			return err
		}
		if err := j.preserve(known, current); err != nil {
			return err
		}
		if err := j.delete(current); err != nil {
			return err
		}
	}
	return j.edit(func(t *filesys.Txn) error { j.forget(t, known); return nil })
}

// mayVacate reports whether the inode's job may delete a key now. If another inode has the name, that one's job
// replaces the object in one step instead.
func (j *job) mayVacate(key string) (ours bool, err error) {
	err = j.edit(func(t *filesys.Txn) error {
		known, err := linkfs.Known(t.View, key)
		if err != nil {
			return err
		}
		ours = filesys.Ino(known.GetInode()) == j.ino
		if !ours {
			linkfs.RemoveInodeKey(t, j.ino, key)
			return nil
		}
		s, err := linkfs.StateOf(t.View, j.ino)
		if err != nil {
			return err
		}
		inBucket, err := isInBucket(t.View, s)
		if err != nil {
			return err
		}
		nextOwner, err := linkfs.InodeAt(t.View, key)
		switch {
		case err != nil:
			return err
		case nextOwner == j.ino || !inBucket:
			return errRestart
		case nextOwner != 0:
			return errWaiting
		}
		return nil
	})
	return ours && err == nil, err
}
