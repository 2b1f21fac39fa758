package linked

import (
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file records the writes that have reached the bucket.

// resolveLostWrite finds out whether a write whose reply was lost has reached a key. The caller holds the key's lock.
func (j *job) resolveLostWrite(key string) error {
	known, err := j.known(key)
	if known.GetNonce() != "" {
		_, _, err = j.observe(key)
	}
	return err
}

// observe returns what the disk knows of a key, and what the bucket has there now. It assumes that an unknown key
// holds nothing, which the condition of a write then tests. The caller holds the key's lock.
func (j *job) observe(key string) (known *record.Known, current *backends.Entry, err error) {
	if err := j.abortUpload(key); err != nil {
		return nil, nil, err
	}
	known, err = j.known(key)
	if known == nil {
		return nil, nil, err
	}
	current, err = j.bucket.describe(j.ctx, key)
	if err != nil {
		return nil, nil, err
	}
	if st, ours := stampOf(current, known.GetNonce()); ours {
		if err := j.recordWrite(known, plainOf(*current), st); err != nil {
			return nil, nil, err
		}
		known, err = j.known(key)
	}
	return known, current, err
}

// recordWrite records that an object has replaced what was known at its key. The new object becomes the file's source
// if it extends the old source, or if the file has left the old source's key.
func (j *job) recordWrite(was *record.Known, object *record.Plain, st stamp) error {
	key := object.GetKey()
	s, err := j.stateOf(st.ino)
	if err != nil {
		return err
	}
	known := &record.Known{
		Object: object, Inode: uint64(st.ino), Changes: st.changes, Look: st.traitsHash, Since: linkfs.Never,
		Ours: was.GetOurs(),
	}
	source := s.Source.GetObject()
	var left *record.Known // what is known of the source, if the file has left its key
	switch {
	case st.extends:
		source = was.GetObject()
		known.Since, err = j.recordSuccessor(j.ctx, st.ino, source, was.GetSince(), object, "")
	case leftSource(s) && source.GetKey() != key:
		left, err = j.known(source.GetKey())
		if linkfs.IDOf(left.GetObject()) != linkfs.IDOf(source) {
			left = nil
		}
		if err == nil {
			known.Since, err = j.recordSuccessor(j.ctx, st.ino, source, left.GetSince(), object, "")
		}
	default:
		source = nil
	}
	if err != nil {
		return err
	}
	if linkfs.IDOf(was.GetObject()) == linkfs.IDOf(object) { // Any state that needed the object still does.
		known.Since = min(known.GetSince(), was.GetSince())
	}
	return j.edit(func(t *filesys.Txn) error {
		s, err := linkfs.StateOf(t.View, st.ino)
		if err != nil {
			return err
		}
		uncertainUntil, err := linkfs.UncertainUntil(t.View, key)
		if err != nil {
			return err
		}
		if source != nil && linkfs.IDOf(s.Source.GetObject()) == linkfs.IDOf(source) {
			linkfs.SetSource(t, st.ino, &record.Source{Object: object, Changes: st.changes})
		}
		if left != nil {
			if err := markSuperseded(t, left); err != nil {
				return err
			}
		}
		worthReleasing := s.Size >= j.sizes.Release && s.Allocated >= s.Size && len(s.Routes) == 1
		if s.Matches(known) && worthReleasing && !t.BeingWritten(st.ino) && uncertainUntil.IsZero() {
			_, clock := j.host.Ticks()
			known.Since = min(known.GetSince(), clock)
			linkfs.MakeRemote(t, s, object)
		}
		linkfs.DropKnown(t, was)
		linkfs.SetKnown(t, known)
		j.watches.touch(key)
		if err := linkfs.QueueNow(t, filesys.Ino(was.GetInode())); err != nil {
			return err
		}
		return linkfs.QueueNow(t, st.ino)
	})
}

// markSuperseded notes that an object's bytes need not be kept, since it has a successor.
func markSuperseded(t *filesys.Txn, was *record.Known) error {
	known, err := linkfs.Known(t.View, was.GetObject().GetKey())
	if known != nil && linkfs.IDOf(known.GetObject()) == linkfs.IDOf(was.GetObject()) {
		known.Since = linkfs.Never
		linkfs.SetKnown(t, known)
	}
	return err
}
