package linked

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// A store may carry out a delete long after the request has timed out, and no condition stops that once the key holds
// the same version again. So a file that takes such a key keeps all its bytes here, and is sent again if it goes
// missing.

const (
	// lateDeleteWindow is as long as S3 and Azure accept a signed request.
	lateDeleteWindow = 15 * time.Minute
	// recheckInterval is how often the bucket is asked about those files meanwhile.
	recheckInterval = time.Minute
)

// delete makes every edit so far durable, and then deletes an object. The caller holds the key's lock.
func (j *job) delete(current *backends.Entry) error {
	before, err := j.uncertainUntil(current.Key)
	if err != nil {
		return err
	}
	if err := j.setUncertainUntil(current.Key, j.now().Add(lateDeleteWindow)); err != nil {
		return err
	}
	if err := j.host.Sync(); err != nil {
		return err
	}
	settled, errRemove := j.bucket.remove(j.ctx, current)

	// A request that failed may still take effect, so the outcome is recorded either way.
	until := before
	if !settled {
		until = j.now().Add(lateDeleteWindow)
	}
	errRecord := j.setUncertainUntil(current.Key, until)
	return cmp.Or(errRemove, errRecord)
}

func (j *job) setUncertainUntil(key string, until time.Time) error {
	return j.edit(func(t *filesys.Txn) error {
		linkfs.SetUncertainUntil(t, key, until)
		return nil
	})
}

func (j *job) uncertainUntil(key string) (until time.Time, err error) {
	return get(j.disk, func(v filesys.View) (time.Time, error) { return linkfs.UncertainUntil(v, key) })
}

func hasUncertainDeletes(disk Disk) (bool, error) {
	uncertain, err := get(disk, func(v filesys.View) ([]linkfs.UncertainDelete, error) {
		return linkfs.UncertainDeletes(v, "", 1)
	})
	return len(uncertain) > 0, err
}

// recheck queues each inode that a late delete may have hit, so that its job looks at the bucket. It forgets the
// deletes that can no longer arrive.
func (l *Link) recheck(ctx context.Context, disk Disk) error {
	more, err := hasUncertainDeletes(disk)
	for after := ""; more && err == nil; {
		var uncertain []linkfs.UncertainDelete
		err = disk.Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
			uncertain, err = linkfs.UncertainDeletes(t.View, after, queueBatch)
			if err != nil {
				return err
			}
			for _, d := range uncertain {
				if err := queueIfAtRisk(t, d, l.now()); err != nil {
					return err
				}
			}
			return nil
		})
		more = len(uncertain) == queueBatch
		if more {
			after = uncertain[len(uncertain)-1].Key
		}
	}
	return err
}

func queueIfAtRisk(t *filesys.Txn, d linkfs.UncertainDelete, now time.Time) error {
	known, err := linkfs.Known(t.View, d.Key)
	if err != nil || known.GetNonce() != "" || known != nil && known.GetLook() == 0 {
		return err // The key's job is under way, and may have looked before the late delete arrived.
	}
	atRisk, err := linkfs.AtRisk(t.View, known)
	if now.After(d.Until) {
		linkfs.SetUncertainUntil(t, d.Key, time.Time{})
	}
	if !atRisk {
		return err
	}
	if linkfs.IsFolder(d.Key) {
		known.Look = 0
	} else {
		known.Nonce = rand.Text()
	}
	linkfs.SetKnown(t, known)
	return linkfs.QueueNow(t, filesys.Ino(known.GetInode()))
}
