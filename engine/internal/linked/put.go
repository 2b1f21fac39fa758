package linked

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"mime"
	"path"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// put makes a key's object match the inode. It holds the key.
func (j *job) put(key string) error {
	known, err := j.known(key)
	if err != nil {
		return err
	}
	s, err := j.standing(j.ino)
	switch {
	case err != nil:
		return err
	case !s.Wants(key):
		return errOvertaken
	case s.Matches(known) && known.GetNonce() == "" && !leftSource(s):
		return nil
	}
	if err := j.awaitWay(key, known); err != nil {
		return err
	} else if until, err := j.doubt(key); err != nil || !until.IsZero() && s.Source != nil {
		return cmp.Or(err, j.takeIn(), errOvertaken)
	}
	known, current, err := j.observe(key)
	switch {
	case err != nil:
		return err
	case current != nil && tagOf(current) != known.GetObject().GetTag():
		return j.stepAside(j.ino, key, known)
	case s.Matches(known) && current != nil && leftSource(s): // it has come back to an object that it had
		return j.arrived(known, known.GetObject(), stamp{ino: j.ino, changes: known.GetChanges(), look: known.GetLook()})
	case s.Matches(known) && current != nil: // a write or a delete never arrived, and is no longer needed
		known.Nonce = ""
		return j.setKnown(known)
	case current == nil:
		if err := j.yieldToNamesake(j.ino, key, known); err != nil {
			return err
		}
	}
	return j.send(key, known, current)
}

// leftSource reports whether a file reads from a key that it should no longer have.
func leftSource(s linkfs.InodeState) bool {
	return s.Source != nil && !s.Wants(s.Source.GetObject().GetKey())
}

// awaitWay holds a put back while the key has the only object of a file that has moved on, unless that file waits
// for this one. It also waits for a folder with the same name to go.
func (j *job) awaitWay(key string, known *record.Known) error {
	const longestCycle = 1000
	return j.disk.Read(func(v filesys.View) error {
		if folder, err := linkfs.Known(v, key+"/"); err != nil || folder != nil && !j.impatient {
			return cmp.Or(err, errWaiting)
		}
		for hops, next := 0, known; hops < longestCycle; hops++ {
			owner := filesys.Ino(next.GetInode())
			if owner == j.ino {
				return nil
			}
			s, err := linkfs.StateOf(v, owner)
			if err != nil {
				return err
			}
			placed, err := hasPlace(v, s)
			switch free := placed || next.GetObject().GetTag() == ""; {
			case err != nil || free && hops == 0:
				return err
			case free:
				return errWaiting
			}
			if next, err = linkfs.Known(v, linkfs.KeyOf(s.Routes[0])); err != nil {
				return err
			}
		}
		return errWaiting
	})
}

// send writes the inode to a key that holds current, as the disk knows.
func (j *job) send(key string, known *record.Known, current *backends.Entry) error {
	frozen, s, release, err := j.freeze()
	if err != nil {
		return err
	}
	defer release()
	if !s.Wants(key) {
		return errOvertaken
	}
	w := backends.Write{Key: key, When: backends.Condition{Absent: current == nil, Version: backends.Version(tagOf(current))}}
	ours, err := j.basis(&w, frozen, s, known, current)
	if err != nil {
		return err
	} else if w.Body, err = j.body(frozen, s); err != nil {
		return err
	}
	traits := linkfs.TraitsOf(s.Attr)
	st := stamp{nonce: cmp.Or(known.GetNonce(), rand.Text()), ino: j.ino, changes: s.Changes, look: linkfs.HashTraits(traits)}
	st.extends = current != nil && s.Source != nil && linkfs.IDOf(s.Source.GetObject()) == linkfs.IDOf(plainOf(*current))
	w.Properties = withTraits(w.Properties, traits, w.IsCopy())
	w.Metadata[stampName] = st.String()

	known = cmp.Or(known, &record.Known{Object: &record.Plain{Key: key}, Inode: uint64(j.ino), Since: linkfs.Never})
	known.Nonce, known.Ours = st.nonce, ours
	if err := j.prepare(known, current, st); err != nil {
		return err
	}
	if !w.IsCopy() && w.Body.Size() > largeBytes {
		if err := j.writer.large.Acquire(j.ctx, 1); err != nil {
			return err
		}
		defer j.writer.large.Release(1)
	}
	stored, err := j.bucket.write(j.ctx, w)
	if err != nil {
		return err
	}
	j.advanced = j.advanced || !s.Owns(known)
	return j.arrived(known, plainOf(stored), st)
}

// freeze returns the state to send. A file that has been changed in any way but at its end no longer relies on its
// object by then, so that object's successors always start with all its bytes. Nor does one with several names,
// since an outsider who replaced that object would take the bytes of them all.
func (j *job) freeze() (frozen Tree, s linkfs.InodeState, release func(), err error) {
	for {
		if frozen, release, err = j.disk.Freeze(); err != nil {
			return nil, s, nil, err
		}
		s, err = get(frozen, func(v filesys.View) (linkfs.InodeState, error) { return linkfs.StateOf(v, j.ino) })
		if err == nil && (s.Source == nil || s.Extends(s.Source.GetChanges()) && len(s.Routes) <= 1) {
			return frozen, s, release, nil
		} else if release(); err == nil {
			err = j.takeIn()
		}
		if err != nil {
			return nil, s, nil, err
		}
	}
}

// basis finds an object that the store can copy from, and the properties to keep. It reports whether those are only ours.
func (j *job) basis(w *backends.Write, frozen Tree, s linkfs.InodeState, known *record.Known, current *backends.Entry) (ours bool, err error) {
	former, was, err := j.formerObject(s, known, current)
	if err != nil {
		return false, err
	} else if s.Source != nil && (former == nil || !s.Extends(was.GetChanges())) {
		return false, cmp.Or(j.takeIn(), errOvertaken) // from the cache, or from an old version
	} else if former != nil && former.Size > 0 && s.Extends(was.GetChanges()) {
		w.Start = former
	}
	facets, err := get(frozen, func(v filesys.View) (objectfs.Metadata, error) { return objectfs.FileMetadata(v, j.ino) })
	if err != nil {
		return false, err
	}
	details, err := facets.Details(j.host)
	switch {
	case former != nil && (current == nil || !was.GetOurs() || former == current):
		w.Properties, ours = *former.Properties, was.GetOurs()
	case former == nil && len(details.Headers) > 0:
		if w.Properties = propertiesOf(details.Headers); current != nil {
			w.Settings = current.Properties.Settings
		}
	case current != nil: // as when an editor saves by renaming
		w.Properties, ours = *current.Properties, known.GetOurs()
	default:
		w.Headers.ContentType, ours = cmp.Or(mime.TypeByExtension(path.Ext(w.Key)), "application/octet-stream"), true
	}
	return ours, err
}

// formerObject returns one that the inode has in the bucket, and its Known. That is the file's source if it has one,
// and otherwise at best the one at the key itself.
func (j *job) formerObject(s linkfs.InodeState, known *record.Known, current *backends.Entry) (*backends.Entry, *record.Known, error) {
	if current != nil && s.Owns(known) && (s.Source == nil || s.Source.GetObject().GetKey() == current.Key && s.Extends(known.GetChanges())) {
		return current, known, nil
	}
	keys := s.Keys
	if s.Source != nil {
		keys = []string{s.Source.GetObject().GetKey()}
	}
	for _, key := range keys {
		was, err := j.known(key)
		if err != nil {
			return nil, nil, err
		} else if !s.Owns(was) {
			continue
		} else if e, err := j.bucket.describe(j.ctx, key); err != nil || tagOf(e) == was.GetObject().GetTag() {
			return e, was, err
		}
	}
	return nil, nil, nil
}

func (j *job) body(frozen Tree, s linkfs.InodeState) (*io.SectionReader, error) {
	if s.Type() != syscall.S_IFLNK {
		return io.NewSectionReader(sent{file{j.ctx, j.Link, frozen, j.ino, s.Source.GetObject(), &Stream{}}}, 0, s.Size), nil
	}
	blob, err := get(frozen, func(v filesys.View) (filesys.Blob, error) { return v.Readlink(j.ino) })
	if err != nil {
		return nil, err
	}
	target, err := blob.Read(j.host)
	return io.NewSectionReader(strings.NewReader(string(target)), 0, s.Size), err
}

// sent is a file that a provider reads. One whose source has gone is not worth another try.
type sent struct{ file }

func (s sent) ReadAt(p []byte, offset int64) (int, error) {
	n, err := s.file.ReadAt(p, offset)
	if errors.Is(err, ErrGone) {
		err = fmt.Errorf("%w: %w", backends.ErrCondition, err)
	}
	return n, err
}

// prepare makes durable all that must be before a write.
func (j *job) prepare(known *record.Known, current *backends.Entry, st stamp) error {
	key := known.GetObject().GetKey()
	err := j.edit(func(t *filesys.Txn) error {
		linkfs.SetKnown(t, known)
		linkfs.AddInodeKey(t, j.ino, key)
		return nil
	})
	switch {
	case err != nil:
		return err
	case current == nil:
		err = j.remember(j.ctx, key, nil)
	case st.extends:
		if err = j.remember(j.ctx, key, j.found(*current).Plain); err == nil {
			_, err = j.forward(j.ctx, j.ino, known.GetObject(), known.GetSince(), &record.Plain{Key: key}, st.nonce)
		}
	default:
		err = j.preserve(known, current)
	}
	if err != nil {
		return err
	}
	return j.host.Sync()
}

// preserve gives everyone who shows an object another way to its bytes: first its own file, then the other states.
func (j *job) preserve(known *record.Known, current *backends.Entry) error {
	object, owner := j.found(*current).Plain, filesys.Ino(known.GetInode())
	var err error
	if visitor := j.diskVisitor(); visitor.hasSource(owner, object) {
		if _, err = visitor.describeAll(j.ctx, []filesys.Ino{owner}); err == nil {
			err = visitor.takeInAll(j.ctx, owner)
		}
	}
	if err == nil {
		err = j.remember(j.ctx, object.GetKey(), object)
	}
	if err == nil {
		err = j.keep(j.ctx, plainOf(*current), known.GetSince())
	}
	if errors.Is(err, ErrGone) {
		return errOvertaken
	}
	return err
}
