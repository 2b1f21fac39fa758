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
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// put makes a key's object match the inode. The caller holds the key's lock.
func (j *job) put(key string) error {
	known, err := j.known(key)
	if err != nil {
		return err
	}
	s, err := j.stateOf(j.ino)
	switch {
	case err != nil:
		return err
	case !s.Wants(key):
		return errRestart
	case s.Matches(known) && known.GetNonce() == "" && !leftSource(s):
		return nil
	}
	if err := j.requireKeyFree(key, known); err != nil {
		return err
	}
	until, err := j.uncertainUntil(key)
	if err != nil {
		return err
	}
	if !until.IsZero() && s.Source != nil { // A late delete may take the new object, so the file must not rely on it.
		return j.copyInAndRestart()
	}
	known, current, err := j.observe(key)
	switch {
	case err != nil:
		return err
	case current != nil && tagOf(current) != known.GetObject().GetTag():
		return j.renameForConflict(j.ino, key, known)
	case s.Matches(known) && current != nil && leftSource(s): // The file has come back to an object that it had.
		return j.recordWrite(known, known.GetObject(), stamp{
			ino: j.ino, changes: known.GetChanges(), traitsHash: known.GetLook(),
		})
	case s.Matches(known) && current != nil: // A write or a delete never arrived, and is no longer needed.
		known.Nonce = ""
		return j.setKnown(known)
	case current == nil:
		if err := j.avoidNameClash(j.ino, key, known); err != nil {
			return err
		}
	}
	return j.send(key, known, current)
}

// leftSource reports whether a file reads from a key that it should no longer have.
func leftSource(s linkfs.InodeState) bool {
	return s.Source != nil && !s.Wants(s.Source.GetObject().GetKey())
}

// requireKeyFree returns errWaiting while the key has the only object of a file that has moved elsewhere, unless that
// file waits for this one. It does the same while a folder has the key's name.
func (j *job) requireKeyFree(key string, known *record.Known) error {
	const longestCycle = 1000
	return j.disk.Read(func(v filesys.View) error {
		if folder, err := linkfs.Known(v, key+"/"); err != nil || folder != nil && !j.allowNameClash {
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
			inBucket, err := isInBucket(v, s)
			switch free := inBucket || next.GetObject().GetTag() == ""; {
			case err != nil || free && hops == 0:
				return err
			case free:
				return errWaiting
			}
			next, err = linkfs.Known(v, linkfs.KeyOf(s.Routes[0]))
			if err != nil {
				return err
			}
		}
		return errWaiting
	})
}

// send writes the inode to a key. Current is what the bucket has there, and known is what the disk last saw there.
func (j *job) send(key string, known *record.Known, current *backends.Entry) error {
	frozen, s, release, err := j.freeze()
	if err != nil {
		return err
	}
	defer release()
	if !s.Wants(key) {
		return errRestart
	}
	w := backends.Write{Key: key, When: conditionFor(current)}
	w.Begun = func(upload string) error { return j.beginUpload(key, upload) }
	ours, err := j.chooseBase(&w, frozen, s, known, current)
	if err != nil {
		return err
	}
	w.Body, err = j.body(frozen, s)
	if err != nil {
		return err
	}
	traits := linkfs.TraitsOf(s.Attr)
	st := stamp{
		nonce:      cmp.Or(known.GetNonce(), rand.Text()),
		ino:        j.ino,
		changes:    s.Changes,
		traitsHash: linkfs.HashTraits(traits),
	}
	st.extends = current != nil && s.Source != nil &&
		linkfs.IDOf(s.Source.GetObject()) == linkfs.IDOf(plainOf(*current))
	if s.Type() == syscall.S_IFLNK {
		target, err := io.ReadAll(io.NewSectionReader(w.Body, 0, s.Size))
		if err != nil {
			return err
		}
		traits.Target = string(target)
	}
	w.Properties = j.withTraits(w.Properties, traits, w.IsCopy())
	if s.Type() == syscall.S_IFREG && s.Size > 0 {
		delete(w.Metadata, gcsfuseTarget)
	}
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
	return j.recordWrite(known, plainOf(stored), st)
}

// freeze returns the state of the disk to send. It first copies in a file that has been changed anywhere but at its
// end, so that an object's successors always start with all of its bytes. It also copies in a file with several names,
// since an outsider who replaced its object would take the bytes of them all.
func (j *job) freeze() (frozen Tree, s linkfs.InodeState, release func(), err error) {
	for {
		frozen, release, err = j.disk.Freeze()
		if err != nil {
			return nil, s, nil, err
		}
		s, err = get(frozen, func(v filesys.View) (linkfs.InodeState, error) { return linkfs.StateOf(v, j.ino) })
		if err == nil && (s.Source == nil || s.Extends(s.Source.GetChanges()) && len(s.Routes) <= 1) {
			return frozen, s, release, nil
		}
		release()
		if err == nil {
			err = j.copyIn()
		}
		if err != nil {
			return nil, s, nil, err
		}
	}
}

// chooseBase fills in the object that the store can copy from, and the properties to keep. It reports whether this
// disk alone chose those properties.
func (j *job) chooseBase(
	w *backends.Write, frozen Tree, s linkfs.InodeState, known *record.Known, current *backends.Entry,
) (ours bool, err error) {
	former, was, err := j.formerObject(s, known, current)
	if err != nil {
		return false, err
	}
	if s.Source != nil && (former == nil || !s.Extends(was.GetChanges())) {
		return false, j.copyInAndRestart() // The bytes may still be in the cache, or in an old version.
	}
	if former != nil && former.Size > 0 && s.Extends(was.GetChanges()) {
		w.Start = former
	}
	metadata, err := get(frozen, func(v filesys.View) (objectfs.Metadata, error) {
		return objectfs.FileMetadata(v, j.ino)
	})
	if err != nil {
		return false, err
	}
	details, err := metadata.Details(j.host)
	switch {
	case former != nil && (current == nil || !was.GetOurs() || former == current):
		w.Properties, ours = *former.Properties, was.GetOurs()
	case former == nil && len(details.Headers) > 0:
		w.Properties = propertiesOf(details.Headers)
		if current != nil {
			w.Settings = current.Properties.Settings
		}
	case current != nil: // This is how an editor saves: by renaming a new file over the old.
		w.Properties, ours = *current.Properties, known.GetOurs()
	default:
		w.Headers.ContentType, ours = cmp.Or(mime.TypeByExtension(path.Ext(w.Key)), "application/octet-stream"), true
	}
	return ours, err
}

// formerObject returns an object that the inode has in the bucket, and what the disk knows of it. That is the file's
// source if it has one. Otherwise the object at the key itself is preferred.
func (j *job) formerObject(
	s linkfs.InodeState, known *record.Known, current *backends.Entry,
) (*backends.Entry, *record.Known, error) {
	if current != nil && s.Owns(known) &&
		(s.Source == nil || s.Source.GetObject().GetKey() == current.Key && s.Extends(known.GetChanges())) {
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
		}
		if !s.Owns(was) {
			continue
		}
		if e, err := j.bucket.describe(j.ctx, key); err != nil || tagOf(e) == was.GetObject().GetTag() {
			return e, was, err
		}
	}
	return nil, nil, nil
}

func (j *job) body(frozen Tree, s linkfs.InodeState) (*io.SectionReader, error) {
	if s.Type() != syscall.S_IFLNK {
		content := file{
			ctx: j.ctx, link: j.Link, tree: frozen, ino: j.ino, source: s.Source.GetObject(), stream: &Stream{},
		}
		return io.NewSectionReader(uploadBody{content}, 0, s.Size), nil
	}
	blob, err := get(frozen, func(v filesys.View) (filesys.Blob, error) { return v.Readlink(j.ino) })
	if err != nil {
		return nil, err
	}
	target, err := blob.Read(j.host)
	return io.NewSectionReader(strings.NewReader(string(target)), 0, s.Size), err
}

// uploadBody is a file that a provider reads for an upload. If the file's source object has gone, a read fails with
// ErrCondition, so that the provider does not retry.
type uploadBody struct{ file }

func (s uploadBody) ReadAt(p []byte, offset int64) (int, error) {
	n, err := s.file.ReadAt(p, offset)
	if errors.Is(err, ErrGone) {
		err = fmt.Errorf("%w: %w", backends.ErrCondition, err)
	}
	return n, err
}

// prepare makes durable everything that must be durable before a write: the state that it sends, its nonce, and what
// other states need of the object that it replaces.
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
		err = j.recordPrevious(j.ctx, key, nil)
	case st.extends:
		err = j.recordPrevious(j.ctx, key, j.fromMetadata(*current).Plain)
		if err == nil {
			_, err = j.recordSuccessor(j.ctx, j.ino, known.GetObject(), known.GetSince(),
				&record.Plain{Key: key}, st.nonce)
		}
	default:
		err = j.preserve(known, current)
	}
	if err != nil {
		return err
	}
	return j.host.Sync()
}

// preserve gives every file that shows an object another way to the object's bytes: first the linked disk's own file,
// and then those of other states.
func (j *job) preserve(known *record.Known, current *backends.Entry) error {
	object, owner := j.fromMetadata(*current).Plain, filesys.Ino(known.GetInode())
	var err error
	if loader := j.diskLoader(); loader.hasSource(owner, object) {
		_, err = loader.describeAll(j.ctx, []filesys.Ino{owner})
		if err == nil {
			err = loader.copyInAll(j.ctx, owner)
		}
	}
	if err == nil {
		err = j.recordPrevious(j.ctx, object.GetKey(), object)
	}
	if err == nil {
		err = j.keepBytes(j.ctx, plainOf(*current), known.GetSince())
	}
	if errors.Is(err, ErrGone) {
		return errRestart
	}
	return err
}
