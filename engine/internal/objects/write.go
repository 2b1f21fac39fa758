package objects

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// Each change in this file is atomic, but is durable only once the caller has synced the disk.

// Put stores an object. It replaces any file at its path, and makes the directories on the way.
func (b Bucket) Put(object objectfs.NewObject, c *Content) (objectfs.Object, error) {
	return change(b, journal.UserData, c, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.PutObject(object, c.payload, c.stagedBytes())
	})
}

// Delete deletes an object. It returns the version that it removed, or the delete marker that it added.
func (b Bucket) Delete(d objectfs.Deletion) (objectfs.Object, error) {
	priority := journal.Freeing
	if d.Version == "" && b.disk.Info().GetVersioning() != record.Versioning_VERSIONING_OFF {
		priority = journal.Metadata // A delete marker frees nothing.
	}
	return change(b, priority, nil, func(t *objectfs.Txn) (objectfs.Object, error) { return t.DeleteObject(d) })
}

// Unlink removes a path as a mount would, whatever it leads to.
func (b Bucket) Unlink(name string) error {
	return b.edit(journal.Freeing, nil, func(t *objectfs.Txn) error { return t.Unlink(name) })
}

// SetTags replaces a version's tags.
func (b Bucket) SetTags(ref Ref, tags []objectfs.Pair) (objectfs.Object, error) {
	return change(b, journal.Metadata, nil, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.SetTags(ref.Key, ref.Version, tags)
	})
}

// SetLock changes a version's lock. Bypass overrides a retention in governance mode.
func (b Bucket) SetLock(ref Ref, bypass bool, set func(*objectfs.ObjectLock)) (objectfs.Object, error) {
	return change(b, journal.Metadata, nil, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.SetLock(ref.Key, ref.Version, set, bypass)
	})
}

// StartUpload begins an object that arrives in parts, and returns the upload's id.
func (b Bucket) StartUpload(object objectfs.NewObject) (string, error) {
	return change(b, journal.UserData, nil, func(t *objectfs.Txn) (string, error) { return t.StartUpload(object) })
}

// PutPart adds a part to an upload, or replaces the one with its number.
func (b Bucket) PutPart(key, id string, number int, sums objectfs.Sums, c *Content) (objectfs.Part, error) {
	return change(b, journal.UserData, c, func(t *objectfs.Txn) (objectfs.Part, error) {
		return t.PutPart(key, id, number, sums, c.payload, c.stagedBytes())
	})
}

// CompleteUpload stores an upload's object, and copies none of its bytes.
func (b Bucket) CompleteUpload(c objectfs.Completion) (objectfs.Object, error) {
	return change(b, journal.Metadata, nil, func(t *objectfs.Txn) (objectfs.Object, error) {
		return t.CompleteUpload(c)
	})
}

// AbortUpload ends an upload, and drops its parts.
func (b Bucket) AbortUpload(key, id string) error {
	return b.edit(journal.Freeing, nil, func(t *objectfs.Txn) error { return t.AbortUpload(key, id) })
}

// change is like edit, for an operation that has a result.
func change[T any](
	b Bucket, priority journal.Priority, c *Content, operate func(*objectfs.Txn) (T, error),
) (result T, err error) {
	err = b.edit(priority, c, func(t *objectfs.Txn) (err error) {
		result, err = operate(t)
		return err
	})
	return result, err
}

// A change to an object of very many extents is one large record, which takes much memory and holds up commits, and so
// every other writer. Such changes run one at a time. Each is followed by a pause, which is a multiple of the time that
// it took.
const (
	largeChangePauseFactor = 4
	maxLargeChangePause    = 5 * time.Second
)

// edit applies one operation, which stores content unless c is nil. It assumes that the operation has few extents, and
// runs it again as a large change if it proves to have many.
func (b Bucket) edit(priority journal.Priority, c *Content, operate func(*objectfs.Txn) error) error {
	err := b.editOnce(priority, c, false, operate)
	if !errors.Is(err, objectfs.ErrManyExtents) {
		return err
	}
	ctx := b.disk.Context()
	if b.service.largeChange.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	began := time.Now()
	defer func() {
		time.AfterFunc(min(largeChangePauseFactor*time.Since(began), maxLargeChangePause), func() {
			b.service.largeChange.Release(1)
		})
	}()
	return b.editOnce(priority, c, true, operate)
}

func (b Bucket) editOnce(
	priority journal.Priority, c *Content, manyExtents bool, operate func(*objectfs.Txn) error,
) error {
	edit := func(fs *filesys.Txn) error {
		t := objectfs.NewTxn(fs, b.disk.Info())
		t.AllowManyExtents = manyExtents
		return operate(t)
	}
	switch {
	case c != nil && c.file != nil:
		return b.editWithFile(priority, c, manyExtents, edit)
	case c != nil && c.Size() > 0:
		return b.editWithBytes(priority, c, edit)
	}
	if err := b.disk.Admit(b.disk.Context(), priority, 0); err != nil {
		return err
	}
	return b.disk.Edit(b.disk.Context(), priority, nil, edit)
}

// editWithBytes applies an edit that stores content from memory.
func (b Bucket) editWithBytes(priority journal.Priority, c *Content, edit func(*filesys.Txn) error) error {
	if err := b.disk.Admit(b.disk.Context(), priority, c.Size()); err != nil {
		return err
	}
	put := func() error { return c.put(b.disk) }
	if err := put(); err != nil {
		return err
	}
	return b.disk.Edit(b.disk.Context(), priority, put, func(t *filesys.Txn) error {
		t.Fresh = c.payload.Extents[0].Data
		return edit(t)
	})
}

// editWithFile applies an edit that shares the extents of a file. Only the open file keeps those alive, so the edit
// fails if that has been closed.
func (b Bucket) editWithFile(
	priority journal.Priority, c *Content, manyExtents bool, edit func(*filesys.Txn) error,
) error {
	sameTenant, sameDisk := b.disk.Owns(c.file)
	if !sameTenant {
		return errs.New(errs.ErrDenied, "content cannot be shared between tenants")
	}
	if c.staged && !sameDisk {
		return errs.New(errs.ErrInvalid, "content must be stored on the disk that it was staged on")
	}
	if err := c.findExtents(manyExtents); err != nil {
		return err
	}
	admitWhile, admitAs := b.disk.Context(), priority
	if c.staged { // The bytes were admitted as they arrived, and refusing them now would free no room.
		admitWhile, admitAs = c.file.Context(), journal.Metadata
	}
	if err := b.disk.Admit(admitWhile, admitAs, 0); err != nil {
		return err
	}
	return b.disk.Edit(c.file.Context(), priority, nil, edit)
}
