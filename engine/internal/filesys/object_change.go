package filesys

import (
	"errors"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Condition may refuse a change. It is given the version in question, or nil if there is none.
type Condition func(*Object) error

func (v View) require(c Condition, h history, ver version) error {
	if c == nil {
		return nil
	} else if ver.sequence == 0 {
		return c(nil)
	}
	o, err := v.describe(h, ver)
	if err != nil {
		return err
	}
	return c(&o)
}

// NewObject describes an object to store.
type NewObject struct {
	Key string
	Sums
	Details
	// Parts, if set, are what its bytes are made of.
	Parts []Part
	Lock  ObjectLock
	// If is asked about the latest version.
	If Condition
}

// CheckPut fails as PutObject would, as far as that can be told without the bytes.
func (v View) CheckPut(o NewObject) error {
	_, err := v.historyToPut(o.Key, o.If)
	return err
}

func (v View) historyToPut(objectKey string, c Condition) (h history, err error) {
	if err := CheckKey(objectKey); err != nil {
		return h, err
	} else if h, err = v.history(objectKey); err != nil {
		return h, err
	} else if h.place.blocked != nil {
		return h, h.place.blocked
	}
	if err := v.require(c, h, h.latest); err != nil {
		return h, err
	}
	// A condition cannot see what is not an object, and its caller must not destroy something unseen.
	if c != nil && h.place.entry.Ino != 0 && h.file.Ino == 0 {
		return h, errs.New(errs.ErrExists,
			"a symbolic link or a special file has that path; a write with no condition replaces it")
	}
	return h, nil
}

// PutObject makes a payload a key's latest version, and the file at its path. Staged is how much of the
// payload the tree already holds, and is about to drop.
func (t *Txn) PutObject(o NewObject, p Payload, staged int64) (Object, error) {
	h, err := t.historyToPut(o.Key, o.If)
	if err != nil {
		return Object{}, err
	}
	like := likeness{Payload: p, label: &record.Label{Sums: o.encode(), Parts: int32(len(o.Parts))}}
	if like.facets, err = t.newFacets(o.Details, o.Parts); err != nil {
		return Object{}, err
	}
	t.excuse(staged)
	return t.putLatest(h, like, o.Lock)
}

func (t *Txn) putLatest(h history, like likeness, lock ObjectLock) (Object, error) {
	if strings.HasSuffix(h.key, "/") && like.Size > 0 {
		return Object{}, errs.New(errs.ErrInvalid, "a key that ends in a slash is a directory's, and cannot have content")
	}
	lock, err := t.initialLock(lock)
	if err != nil {
		return Object{}, err
	}
	access, err := t.accessAt(h.place, like)
	if err != nil {
		return Object{}, err
	}
	ver, err := t.supersede(h)
	if like.modified, like.access = t.Now, &access; err == nil && t.Versioning != record.Versioning_VERSIONING_OFF {
		ver.ino, err = t.keep(h.key, ver, like, lock)
	}
	if err == nil {
		err = t.install(h.place, like, ver.ino)
	}
	o := Object{Key: h.key, Version: ver.id(), Latest: true, Size: like.Size, Modified: t.Now}
	o.setLabel(like.label, t.Disk)
	o.Lock = lock
	return o, err
}

// supersede makes way for a new latest version, and returns its place in the history.
func (t *Txn) supersede(h history) (next version, err error) {
	next = version{sequence: max(h.latest.sequence+1, uint64(t.Now.UnixNano())), null: t.Versioning != record.Versioning_VERSIONING_ENABLED}
	if h.latest.live && (!h.latest.null || !next.null) {
		if _, err := t.keepLive(h, ObjectLock{}); err != nil {
			return next, err
		}
	} else if !h.latest.live && h.latest.ino != 0 { // a chmod makes no version
		kept, err := t.editAny(h.latest.ino)
		if err != nil {
			return next, err
		}
		kept.setAccess(accessOf(h.file.Attr))
	}
	if !next.null || h.kept.sequence == 0 {
		return next, nil
	}
	replaced, err := t.version(h, NullVersion)
	if replaced.sequence != 0 {
		err = t.dropVersion(h.key, replaced, false)
	}
	return next, err
}

// keep stores a version, and returns its inode. It shares what the disk has room for already, or is about
// to be asked to have.
func (t *Txn) keep(objectKey string, ver version, like likeness, lock ObjectLock) (Ino, error) {
	defer func(limit int64) { t.Limit = limit }(t.Limit)
	n := t.hold()
	if like.access != nil {
		n.setAccess(*like.access)
	}
	ver.ino, t.Limit = n.Ino, 0
	t.putVersion(objectKey, ver)
	t.indexLock(n.Ino, ObjectLock{}, lock)
	return n.Ino, t.fill(n, like, 0, lock.encode(t.Disk))
}

func (t *Txn) keepLive(h history, lock ObjectLock) (Ino, error) {
	if h.latest.ino == 0 {
		t.putVersion(h.key, h.latest)
		return 0, nil
	}
	like, err := t.likenessOf(h.latest.ino)
	if err != nil {
		return 0, err
	}
	return t.keep(h.key, h.latest, like, lock)
}

// dropVersion is the only way that a kept version goes, short of its whole disk.
func (t *Txn) dropVersion(objectKey string, ver version, bypass bool) error {
	if ver.ino != 0 {
		l, err := t.loadLabelled(ver.ino)
		lock := decodeLock(l.label.GetLock(), t.Disk)
		if err != nil {
			return err
		} else if err := lock.allowsDelete(t.Now, bypass); err != nil {
			return err
		}
		t.indexLock(ver.ino, lock, ObjectLock{})
		t.destroy(&l.inode)
	}
	if t.batch.Delete(keyed(kindVersion, objectKey, ^ver.sequence)); ver.null {
		t.batch.Delete(namedKey(0, kindNull, objectKey))
	}
	return nil
}

// Deletion asks for an object to be deleted.
type Deletion struct {
	Key string
	// Version, if set, is removed for good. Otherwise a disk that has versions gets a delete marker.
	Version string
	// Bypass overrides retention in governance mode.
	Bypass bool
	If     Condition
}

// DeleteObject returns the version that it removed, or the delete marker that it added. Nothing to delete
// is no error.
func (t *Txn) DeleteObject(d Deletion) (Object, error) {
	done := Object{Key: d.Key, Version: d.Version}
	h, ver, err := t.findVersion(d.Key, d.Version)
	if errors.Is(err, errs.ErrNotFound) {
		if err = nil; d.Version != "" || h.key == "" {
			return done, nil
		}
	}
	if err == nil {
		err = t.require(d.If, h, ver)
	}
	if err != nil {
		return done, err
	} else if d.Version != "" {
		done.DeleteMarker = ver.ino == 0
		return done, t.removeVersion(h, ver, d.Bypass)
	}

	if t.Versioning != record.Versioning_VERSIONING_OFF {
		marker, err := t.supersede(h)
		if marker.at = t.Now.UnixNano(); err != nil {
			return done, err
		}
		t.putVersion(d.Key, marker)
		done.Version, done.DeleteMarker = marker.id(), true
	}
	if h.file.Ino == 0 {
		return done, nil
	}
	return done, t.uninstall(h.place)
}

// removeVersion also makes the file match whichever version is the latest afterwards.
func (t *Txn) removeVersion(h history, ver version, bypass bool) (err error) {
	next := h.kept
	if !ver.live {
		if err := t.dropVersion(h.key, ver, bypass); err != nil || ver != h.latest {
			return err
		} else if next, err = t.keptFrom(h.key, ver.sequence-1); err != nil {
			return err
		}
	}
	switch {
	case next.ino != 0:
		like, err := t.likenessOf(next.ino)
		if t.Limit = 0; err != nil {
			return err
		}
		return t.install(h.place, like, next.ino)
	case h.file.Ino != 0:
		return t.uninstall(h.place)
	}
	return nil
}

// SetTags replaces the tags of a version, or with no id of the latest.
func (t *Txn) SetTags(objectKey, id string, tags []Pair) (Object, error) {
	h, ver, o, err := t.versionToChange(objectKey, id)
	if err != nil || o.DeleteMarker {
		return o, err
	}
	blob, err := t.pairsBlob(tags)
	set := func(ino Ino) {
		t.batch.Delete(facetKey(ino, facetTags))
		t.putFacet(ino, facetTags, blob)
	}
	if set(ver.ino); o.Latest && !ver.live {
		set(h.file.Ino)
	}
	return o, err
}

func (t *Txn) versionToChange(objectKey, id string) (h history, ver version, o Object, err error) {
	if h, ver, err = t.findVersion(objectKey, id); err == nil {
		o, err = t.describe(h, ver)
	}
	return h, ver, o, err
}
