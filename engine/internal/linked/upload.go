package linked

import (
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// A store bills for the parts of an upload until that has ended. So an upload's id is made durable before any part is
// sent, and the key's next job aborts an upload that a crash has left. The caller holds the key's lock throughout.

// maxUploadBytes keeps the record of a key, with its object's version and an upload's id, within one item of a tree.
const maxUploadBytes = 800

// beginUpload records the id of a key's upload, in place of that of any earlier attempt.
func (j *job) beginUpload(key, upload string) error {
	if err := j.abortUpload(key); err != nil {
		return err
	}
	if err := j.setUpload(key, upload); err != nil {
		return err
	}
	return j.host.Sync()
}

// abortUpload ends the upload that is recorded for a key, if there is one.
func (j *job) abortUpload(key string) error {
	known, err := j.known(key)
	if known.GetUpload() == "" {
		return err
	}
	if err := j.bucket.abort(j.ctx, key, known.GetUpload()); err != nil {
		return err
	}
	return j.setUpload(key, "")
}

func (j *job) setUpload(key, upload string) error {
	return j.edit(func(t *filesys.Txn) error {
		known, err := linkfs.Known(t.View, key)
		object := known.GetObject()
		if known != nil && len(upload)+len(object.GetTag())+len(object.GetVersionId()) <= maxUploadBytes {
			known.Upload = upload
			linkfs.SetKnown(t, known)
		}
		return err
	})
}
