package linked

import (
	"cmp"
	"crypto/rand"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
)

// remove deletes the object at a key that the inode has left. It holds the key.
func (j *job) remove(key string) error {
	if ours, err := j.mayVacate(key); !ours {
		return err
	}
	known, current, err := j.observe(key)
	switch {
	case err != nil:
		return err
	case filesys.Ino(known.GetInode()) != j.ino:
		return errOvertaken
	case current != nil && tagOf(current) != known.GetObject().GetTag():
		defer j.diskVisitor().Expire()
		return j.edit(func(t *filesys.Txn) error {
			if j.forget(t, known); known.GetObject().GetTag() == "" { // the disk never had anything there
				return nil
			}
			return linkfs.AddConflict(t, key, 0, "")
		})
	case current != nil:
		known.Nonce = cmp.Or(known.GetNonce(), rand.Text()) // so that nobody takes the object to be there
		if err := j.setKnown(known); err != nil {
			return err
		} else if err := j.preserve(known, current); err != nil {
			return err
		} else if err := j.delete(current); err != nil {
			return err
		}
	}
	return j.edit(func(t *filesys.Txn) error { j.forget(t, known); return nil })
}

// mayVacate reports whether a key is the inode's to delete now. If another has the name, it is left to be replaced in one step.
func (j *job) mayVacate(key string) (ours bool, err error) {
	err = j.edit(func(t *filesys.Txn) error {
		known, err := linkfs.Known(t.View, key)
		if ours = filesys.Ino(known.GetInode()) == j.ino; !ours && err == nil {
			linkfs.RemoveInodeKey(t, j.ino, key)
			return nil
		}
		s, errStanding := linkfs.StateOf(t.View, j.ino)
		placed, errPlace := hasPlace(t.View, s)
		heir, errHeir := linkfs.InodeAt(t.View, key)
		switch err = cmp.Or(err, errStanding, errPlace, errHeir); {
		case err != nil:
			return err
		case heir == j.ino || !placed:
			return errOvertaken
		case heir != 0:
			return errWaiting
		}
		return nil
	})
	return ours && err == nil, err
}
