package linked

import (
	"cmp"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file records the writes that have reached the bucket.

// settle finds out how a write to a key ended whose reply was lost. It holds the key.
func (j *job) settle(key string) error {
	known, err := j.known(key)
	if known.GetNonce() != "" {
		_, _, err = j.observe(key)
	}
	return err
}

// observe returns what the disk knows of a key, and what the bucket has there now. It takes an unknown key to
// have nothing, which the condition of a write then tests. It holds the key.
func (j *job) observe(key string) (known *record.Known, current *backends.Entry, err error) {
	if known, err = j.known(key); known == nil {
		return nil, nil, err
	} else if current, err = j.bucket.describe(j.ctx, key); err != nil {
		return nil, nil, err
	}
	if st, ours := stampOf(current, known.GetNonce()); ours {
		if err := j.arrived(known, plainOf(*current), st); err != nil {
			return nil, nil, err
		}
		known, err = j.known(key)
	}
	return known, current, err
}

// arrived records that an object has replaced what was known at its key. If that was its file's source, or the file
// has left its source's key, the new object takes over as the source.
func (j *job) arrived(was *record.Known, object *record.Plain, st stamp) error {
	key := object.GetKey()
	s, err := j.standing(st.ino)
	if err != nil {
		return err
	}
	known := &record.Known{Object: object, Inode: uint64(st.ino), Changes: st.changes, Look: st.look, Since: linkfs.Never, Ours: was.GetOurs()}
	source := s.Source.GetObject()
	var left *record.Known // that of the source
	switch {
	case st.extends:
		source = was.GetObject()
		known.Since, err = j.forward(j.ctx, st.ino, source, was.GetSince(), object, "")
	case leftSource(s) && source.GetKey() != key:
		if left, err = j.known(source.GetKey()); linkfs.IDOf(left.GetObject()) != linkfs.IDOf(source) {
			left = nil
		}
		if err == nil {
			known.Since, err = j.forward(j.ctx, st.ino, source, left.GetSince(), object, "")
		}
	default:
		source = nil
	}
	if err != nil {
		return err
	} else if linkfs.IDOf(was.GetObject()) == linkfs.IDOf(object) { // whoever needed it still does
		known.Since = min(known.GetSince(), was.GetSince())
	}
	return j.edit(func(t *filesys.Txn) error {
		s, errStanding := linkfs.StateOf(t.View, st.ino)
		doubt, errDoubt := linkfs.UncertainUntil(t.View, key)
		err := cmp.Or(errStanding, errDoubt)
		if err != nil {
			return err
		}
		if source != nil && linkfs.IDOf(s.Source.GetObject()) == linkfs.IDOf(source) {
			linkfs.SetSource(t, st.ino, &record.Source{Object: object, Changes: st.changes})
		}
		if left != nil {
			err = superseded(t, left)
		}
		if s.Matches(known) && s.Size >= j.sizes.Release && s.Allocated >= s.Size && len(s.Routes) == 1 && !t.BeingWritten(st.ino) && doubt.IsZero() {
			_, clock := j.host.Ticks()
			known.Since = min(known.GetSince(), clock)
			linkfs.MakeRemote(t, s, object)
		}
		linkfs.DropKnown(t, was)
		linkfs.SetKnown(t, known)
		j.watches.touch(key)
		return cmp.Or(err, linkfs.QueueNow(t, filesys.Ino(was.GetInode())), linkfs.QueueNow(t, st.ino))
	})
}

// superseded notes that an object's bytes need not be kept, since it has a successor.
func superseded(t *filesys.Txn, was *record.Known) error {
	known, err := linkfs.Known(t.View, was.GetObject().GetKey())
	if known != nil && linkfs.IDOf(known.GetObject()) == linkfs.IDOf(was.GetObject()) {
		known.Since = linkfs.Never
		linkfs.SetKnown(t, known)
	}
	return err
}
