package engine

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
)

type (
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

// CheckPut fails as Put would, as far as that can be told before there is any content.
func (o *Objects) CheckPut(object NewObject) error {
	if err := o.Writable(); err != nil {
		return err
	}
	_, err := readObjects(o, o.s, func(v objectfs.View) (any, error) { return nil, v.CheckPut(object) })
	return err
}

// Put stores an object. It replaces any file at its path, and makes the directories on the way.
func (o *Objects) Put(object NewObject, c *Content) (stored Object, err error) {
	err = o.change(objectChange{"put object", object.Key, journal.Ordinary, c}, func(t *objectfs.Txn) (err error) {
		stored, err = t.PutObject(object, c.payload, c.stagedBytes())
		return err
	})
	return stored, err
}

// Deleted is the outcome of one Deletion: the version that it removed, or the delete marker that it added.
type Deleted struct {
	Object
	Err error
}

// Delete carries out each deletion by itself. Nothing to delete is no error. Directories that Put made
// go with their last object.
func (o *Objects) Delete(deletions ...Deletion) ([]Deleted, error) {
	if err := o.Writable(); err != nil {
		return nil, err
	}
	outcomes := make([]Deleted, len(deletions))
	for i, d := range deletions {
		priority := journal.Freeing
		if d.Version == "" && o.Settings().Versioning != VersioningOff { // a marker frees nothing
			priority = journal.Adjusting
		}
		d.Bypass = d.Bypass && o.a.rights() >= mayManage
		outcomes[i].Err = o.edit(objectChange{"delete object", d.Key, priority, nil}, func(t *objectfs.Txn) (err error) {
			outcomes[i].Object, err = t.DeleteObject(d)
			return err
		})
	}
	return outcomes, o.s.Sync()
}

// Unlink removes a name as a mount would, whatever it is the name of. A directory must be empty.
func (o *Objects) Unlink(name string) error {
	return o.change(objectChange{"remove file", name, journal.Freeing, nil}, func(t *objectfs.Txn) error {
		return t.Unlink(name)
	})
}

// SetTags replaces a version's tags. It leaves a delete marker as it is.
func (o *Objects) SetTags(ref ObjectRef, tags []Pair) (changed Object, err error) {
	err = o.change(objectChange{"tag object", ref.Key, journal.Adjusting, nil}, func(t *objectfs.Txn) (err error) {
		changed, err = t.SetTags(ref.Key, ref.Version, tags)
		return err
	})
	return changed, err
}

// StartUpload begins an object that arrives in parts, and returns the upload's id. That lasts, across
// restarts, until it is completed or aborted. The object's Sums say what checksum it will have.
func (o *Objects) StartUpload(object NewObject) (id string, err error) {
	err = o.change(objectChange{"start upload", object.Key, journal.Ordinary, nil}, func(t *objectfs.Txn) (err error) {
		id, err = t.StartUpload(object)
		return err
	})
	return id, err
}

// PutPart adds a part to an upload, or replaces the one with its number.
func (o *Objects) PutPart(key, id string, number int, sums Sums, c *Content) (stored Part, err error) {
	err = o.change(objectChange{"put part", key, journal.Ordinary, c}, func(t *objectfs.Txn) (err error) {
		stored, err = t.PutPart(key, id, number, sums, c.payload, c.stagedBytes())
		return err
	})
	return stored, err
}

// CompleteUpload stores an upload's object, and copies none of its bytes. Asking again changes nothing,
// and succeeds for as long as that object is the latest.
func (o *Objects) CompleteUpload(c Completion) (stored Object, err error) {
	err = o.change(objectChange{"complete upload", c.Key, journal.Adjusting, nil}, func(t *objectfs.Txn) (err error) {
		stored, err = t.CompleteUpload(c)
		return err
	})
	return stored, err
}

// AbortUpload ends an upload, and drops its parts.
func (o *Objects) AbortUpload(key, id string) error {
	return o.change(objectChange{"abort upload", key, journal.Freeing, nil}, func(t *objectfs.Txn) error { return t.AbortUpload(key, id) })
}
