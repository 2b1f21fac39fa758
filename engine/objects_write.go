package engine

import (
	"context"
	"io"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// Content is bytes to store as an object or a part. Size says how many there are, and Close releases them unless
	// they were stored. It is for one goroutine.
	Content = objects.Content
	// Condition may refuse a change with any error. It is given the version in question or nil, and runs
	// with the disk locked, perhaps more than once.
	Condition = objectfs.Condition
	// NewObject is the Key, Sums, Details and Lock of an object to store, and any Parts that its bytes are
	// made of. If is asked about the key's latest version.
	NewObject = objectfs.NewObject
	// Deletion names a Key, and perhaps a Version to remove for good. If is asked about that version.
	// Bypass overrides retention in governance mode, and needs a token for the whole tenant.
	Deletion = objectfs.Deletion
	// Completion names a Key and its Upload. Choose is given the upload and all its parts, and returns those to
	// join and the object's Sums. It runs as a Condition does. If is asked about the key's latest version.
	Completion = objectfs.Completion
)

var errImageIsReadOnly = errs.New(ErrReadOnly,
	"a block disk cannot be changed as an object; write it through NBD or a mount")

// Writable returns why the caller cannot change objects here, or nil if it can.
func (o *Objects) Writable() (err error) {
	defer o.access.auditRefusal(&err, "write objects", o.ref)
	return o.require(auth.MayWrite)
}

// require refuses a change unless the caller has a right, and the disk can be changed now.
func (o *Objects) require(want auth.Right) error {
	if err := o.access.caller.Require(context.Background(), want); err != nil {
		return err
	}
	switch {
	case o.ref.Checkpoint != "":
		return errs.New(ErrReadOnly, "a checkpoint cannot be changed")
	case o.entry.IsBlock():
		return errImageIsReadOnly
	case o.entry.LinkIsReadOnly():
		return errs.New(ErrReadOnly, "the disk may not write its linked bucket; write a branch of it")
	case o.session.ReadOnly():
		return store.ErrReadOnlyServer
	}
	return o.session.AwaitAdmission()
}

// authorized runs a change to a key if the caller may make it, and logs the outcome.
func (o *Objects) authorized(action, key string, change func() error) (err error) {
	defer o.access.audit(&err, action, o.ref, "key", Redact(key))
	if err := o.require(auth.MayWrite); err != nil {
		return err
	}
	return change()
}

// change is like authorized, but returns only once its answer would survive a crash or a failover.
func (o *Objects) change(action, key string, change func() error) error {
	err := o.authorized(action, key, change)
	if err == nil {
		return o.session.Sync()
	}
	if err := o.settle(); err != nil {
		return err
	}
	return err
}

// CheckPut fails as Put would, as far as that can be told before there is any content.
func (o *Objects) CheckPut(object NewObject) error {
	if err := o.Writable(); err != nil {
		return err
	}
	return o.bucket.CheckPut(object)
}

// Stage reads a body to its end, and writes it to digest as it goes. Size is how long the body should be, or
// negative if that is not known. Until the content is stored it has no name, and a crash leaves nothing of it.
func (o *Objects) Stage(body io.Reader, size int64, digest io.Writer) (*Content, error) {
	if err := o.Writable(); err != nil {
		return nil, err
	}
	return o.bucket.Stage(body, size, digest)
}

// Put stores an object. It replaces any file at its path, and makes the directories on the way.
func (o *Objects) Put(object NewObject, c *Content) (stored Object, err error) {
	err = o.change("put object", object.Key, func() (err error) {
		stored, err = o.bucket.Put(object, c)
		return err
	})
	return stored, err
}

// Deleted is the outcome of one Deletion: the version that it removed, or the delete marker that it added.
type Deleted struct {
	Object
	Err error
}

// Delete carries out each deletion by itself. It is no error if there is nothing to delete. Directories that Put made
// go with their last object.
func (o *Objects) Delete(deletions ...Deletion) ([]Deleted, error) {
	if err := o.Writable(); err != nil {
		return nil, err
	}
	outcomes := make([]Deleted, len(deletions))
	for i, d := range deletions {
		d.Bypass = d.Bypass && o.access.caller.Has(auth.MayManage)
		outcomes[i].Err = o.authorized("delete object", d.Key, func() (err error) {
			outcomes[i].Object, err = o.bucket.Delete(d)
			return err
		})
	}
	return outcomes, o.session.Sync()
}

// Unlink removes a path as a mount would, whatever it leads to. A directory must be empty.
func (o *Objects) Unlink(name string) error {
	return o.change("remove file", name, func() error { return o.bucket.Unlink(name) })
}

// SetTags replaces a version's tags. It leaves a delete marker as it is.
func (o *Objects) SetTags(ref ObjectRef, tags []Pair) (changed Object, err error) {
	err = o.change("tag object", ref.Key, func() (err error) {
		changed, err = o.bucket.SetTags(ref, tags)
		return err
	})
	return changed, err
}

// StartUpload begins an object that arrives in parts, and returns the upload's id. The upload lasts, across
// restarts, until it is completed or aborted. The object's Sums say what checksum it will have.
func (o *Objects) StartUpload(object NewObject) (id string, err error) {
	err = o.change("start upload", object.Key, func() (err error) {
		id, err = o.bucket.StartUpload(object)
		return err
	})
	return id, err
}

// PutPart adds a part to an upload, or replaces the one with its number.
func (o *Objects) PutPart(key, id string, number int, sums Sums, c *Content) (stored Part, err error) {
	err = o.change("put part", key, func() (err error) {
		stored, err = o.bucket.PutPart(key, id, number, sums, c)
		return err
	})
	return stored, err
}

// CompleteUpload stores an upload's object, and copies none of its bytes. Asking again changes nothing,
// and succeeds for as long as that object is the latest.
func (o *Objects) CompleteUpload(c Completion) (stored Object, err error) {
	err = o.change("complete upload", c.Key, func() (err error) {
		stored, err = o.bucket.CompleteUpload(c)
		return err
	})
	return stored, err
}

// AbortUpload ends an upload, and drops its parts.
func (o *Objects) AbortUpload(key, id string) error {
	return o.change("abort upload", key, func() error { return o.bucket.AbortUpload(key, id) })
}
