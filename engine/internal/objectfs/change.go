package objectfs

import (
	"errors"
	"path"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// Condition may refuse a change. It is given the version in question, or nil if there is none.
type Condition func(*Object) error

func (v View) checkCondition(c Condition, h history, ver version) error {
	if c == nil {
		return nil
	}
	if !ver.exists() {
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
	// Parts, if set, are what the object's bytes are made of.
	Parts []Part
	Lock  ObjectLock
	// If, when it is set, is called with the key's latest version, and may refuse the change.
	If Condition
	// KeepLinks gives the content to every name of the file that it replaces, and keeps that file's extended
	// attributes. Otherwise the other names keep the old content.
	KeepLinks bool
}

// CheckPut fails as PutObject would, as far as that can be told without the bytes.
func (v View) CheckPut(o NewObject) error {
	_, err := v.historyToPut(o.Key, o.If)
	return err
}

// historyToPut returns the history of a key, if an object can be stored there and the condition allows that.
func (v View) historyToPut(objectKey string, c Condition) (history, error) {
	if err := CheckKey(objectKey); err != nil {
		return history{}, err
	}
	h, err := v.history(objectKey)
	if err != nil {
		return h, err
	}
	if h.location.blocked != nil {
		return h, h.location.blocked
	}
	if err := v.checkCondition(c, h, h.latest); err != nil {
		return h, err
	}
	// A condition is shown only objects, so a conditional write must not replace anything else.
	if c != nil && h.location.entry.Ino != 0 && h.file.Ino == 0 {
		return h, errs.New(errs.ErrExists,
			"a symbolic link or a special file has that path; a write with no condition replaces it")
	}
	return h, nil
}

// PutObject makes a payload a key's latest version, and the file at its path. Staged is how much of the payload the
// tree already holds in a temporary file, and so must not be counted twice against the disk's size.
func (t *Txn) PutObject(o NewObject, p Payload, staged int64) (Object, error) {
	h, err := t.historyToPut(o.Key, o.If)
	if err != nil {
		return Object{}, err
	}
	metadata, err := t.storeMetadata(o.Details, o.Parts)
	if err != nil {
		return Object{}, err
	}
	t.raiseLimit(staged)
	label := &record.Label{Sums: o.encode(), Parts: int32(len(o.Parts))}
	return t.putLatest(h, content{Payload: p, metadata: metadata, label: label, keepLinks: o.KeepLinks}, o.Lock)
}

func (t *Txn) putLatest(h history, c content, lock ObjectLock) (Object, error) {
	if strings.HasSuffix(h.key, "/") && c.Size > 0 {
		return Object{}, errs.New(errs.ErrInvalid,
			"a key that ends in a slash is a directory's, and cannot have content")
	}
	lock, err := t.initialLock(lock)
	if err != nil {
		return Object{}, err
	}
	access, err := t.accessAt(h.location, c)
	if err != nil {
		return Object{}, err
	}
	c.modified, c.access = t.fs.Now, &access
	ver, err := t.supersede(h)
	if err != nil {
		return Object{}, err
	}
	if t.versioning != record.Versioning_VERSIONING_OFF {
		ver.ino, err = t.keep(h.key, ver, c, lock)
		if err != nil {
			return Object{}, err
		}
	}
	if err := t.install(h.location, c, ver.ino); err != nil {
		return Object{}, err
	}
	o := Object{Key: h.key, Version: ver.id(), Latest: true, Size: c.Size, Modified: t.fs.Now}
	o.stored = t.fs.Now.UnixNano()
	o.setLabel(c.label, t.disk)
	o.Lock = lock
	return o, nil
}

// supersede prepares a history for a new latest version, and returns that version without its inode.
func (t *Txn) supersede(h history) (version, error) {
	next := version{
		sequence: max(h.latest.sequence+1, uint64(t.fs.Now.UnixNano())),
		null:     t.versioning != record.Versioning_VERSIONING_ENABLED,
	}
	switch {
	case h.latest.live && (!h.latest.null || !next.null):
		if _, err := t.keepLive(h, ObjectLock{}); err != nil {
			return next, err
		}
	case !h.latest.live && h.latest.ino != 0:
		// A chmod or a chown makes no version, so the kept one takes on the file's present access.
		kept, err := t.fs.EditAny(h.latest.ino)
		if err != nil {
			return next, err
		}
		present, err := t.accessOf(&h.file.Inode)
		if err != nil {
			return next, err
		}
		if err := t.setAccess(kept, present); err != nil {
			return next, err
		}
	}
	if !next.null || !h.kept.exists() {
		return next, nil
	}
	replaced, err := t.version(h, NullVersion)
	if err != nil || !replaced.exists() {
		return next, err
	}
	return next, t.dropVersion(h.key, replaced, false)
}

// keep stores a version, and returns its inode. The disk's size does not limit it, since it shares its data with
// a file that either is counted already or is about to be.
func (t *Txn) keep(objectKey string, ver version, c content, lock ObjectLock) (vfs.Ino, error) {
	limit := t.fs.Limit
	t.fs.Limit = 0
	defer func() { t.fs.Limit = limit }()

	n := t.fs.NewHidden()
	if c.access != nil {
		if err := t.setAccess(n, *c.access); err != nil {
			return 0, err
		}
	}
	ver.ino = n.Ino
	t.putVersion(objectKey, ver)
	t.indexLock(n.Ino, ObjectLock{}, lock)
	return n.Ino, t.fill(n, c, 0, lock.encode(t.disk))
}

// keepLive turns a history's live version into a kept one, and returns its inode, or zero for a delete marker.
func (t *Txn) keepLive(h history, lock ObjectLock) (vfs.Ino, error) {
	if h.latest.ino == 0 {
		t.putVersion(h.key, h.latest)
		return 0, nil
	}
	c, err := t.contentOf(h.latest.ino)
	if err != nil {
		return 0, err
	}
	return t.keep(h.key, h.latest, c, lock)
}

// dropVersion removes a kept version, unless it is locked. No operation on objects removes one in any other way.
func (t *Txn) dropVersion(objectKey string, ver version, bypass bool) error {
	if ver.ino != 0 {
		l, err := t.loadLabelled(ver.ino)
		if err != nil {
			return err
		}
		lock := decodeLock(l.label.GetLock(), t.disk)
		if err := lock.checkDelete(t.fs.Now, bypass); err != nil {
			return err
		}
		t.indexLock(ver.ino, lock, ObjectLock{})
		t.fs.Destroy(ver.ino)
	}
	t.fs.Batch.Delete(versionKey(objectKey, ver.sequence))
	if ver.null {
		t.fs.Batch.Delete(nullVersionKey(objectKey))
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

// DeleteObject returns the version that it removed, or the delete marker that it added. It is no error if there
// is nothing to delete.
func (t *Txn) DeleteObject(d Deletion) (Object, error) {
	done := Object{Key: d.Key, Version: d.Version}
	h, ver, err := t.findVersion(d.Key, d.Version)
	missing := errors.Is(err, errs.ErrNotFound)
	if err != nil && !missing {
		return done, err
	}
	if missing && (d.Version != "" || h.key == "") { // Otherwise even a missing object gets a delete marker.
		return done, nil
	}
	if err := t.checkCondition(d.If, h, ver); err != nil {
		return done, err
	}
	if d.Version != "" {
		done.DeleteMarker = ver.ino == 0
		return done, t.removeVersion(h, ver, d.Bypass)
	}

	if t.versioning != record.Versioning_VERSIONING_OFF {
		marker, err := t.supersede(h)
		if err != nil {
			return done, err
		}
		marker.deletedAt = t.fs.Now.UnixNano()
		t.putVersion(d.Key, marker)
		done.Version, done.DeleteMarker = marker.id(), true
	}
	if h.file.Ino == 0 {
		return done, nil
	}
	return done, t.uninstall(h.location)
}

// removeVersion removes a version for good, and makes the file match whichever version is the latest afterwards.
func (t *Txn) removeVersion(h history, ver version, bypass bool) error {
	if ver.live {
		return t.restore(h, h.kept)
	}
	if err := t.dropVersion(h.key, ver, bypass); err != nil {
		return err
	}
	if ver != h.latest {
		return nil
	}
	previous, err := t.newestKept(h.key, ver.sequence-1)
	if err != nil {
		return err
	}
	return t.restore(h, previous)
}

// restore makes a key's file match a kept version. For a delete marker, or no version, it removes the file.
func (t *Txn) restore(h history, ver version) error {
	if ver.ino == 0 {
		if h.file.Ino == 0 {
			return nil
		}
		return t.uninstall(h.location)
	}
	c, err := t.contentOf(ver.ino)
	if err != nil {
		return err
	}
	t.fs.Limit = 0 // A delete must work on a full disk.
	return t.install(h.location, c, ver.ino)
}

// SetTags replaces the tags of a version, or with no id of the latest. It leaves a delete marker as it is.
func (t *Txn) SetTags(objectKey, id string, tags []Pair) (Object, error) {
	h, ver, err := t.findVersion(objectKey, id)
	if err != nil {
		return Object{}, err
	}
	o, err := t.describe(h, ver)
	if err != nil || o.DeleteMarker {
		return o, err
	}
	if o.Latest {
		if err := t.fs.CheckChange(&h.file.Inode); err != nil {
			return o, err
		}
	}
	value, err := t.storePairs(tags)
	if err != nil {
		return o, err
	}
	set := func(ino vfs.Ino) {
		t.fs.Batch.Delete(fieldKey(ino, fieldTags))
		putField(t.fs, ino, fieldTags, value)
	}
	set(ver.ino)
	if o.Latest && !ver.live {
		set(h.file.Ino)
	}
	return o, nil
}

// Unlink removes a path as a mount would, whatever it leads to. A directory must be empty.
func (t *Txn) Unlink(name string) (err error) {
	var dir vfs.Ino
	attr := vfs.Attr{Ino: vfs.Root}
	for part := range strings.SplitSeq(name, "/") {
		dir = attr.Ino
		attr, err = t.Lookup(dir, part)
		if err != nil {
			return err
		}
	}
	return t.fs.Remove(dir, path.Base(name), attr.IsDir())
}
