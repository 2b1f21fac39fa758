package linked

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
)

// A store may carry out a delete long after the request has timed out, and no condition stops that once the key holds
// the same version again. So a file that takes such a key keeps all its bytes here, and is sent again if it goes missing.

const (
	// doubtTime is as long as S3 and Azure accept a signed request.
	doubtTime = 15 * time.Minute
	// recheckTime is how often the bucket is asked about those files meanwhile.
	recheckTime = time.Minute
)

// delete makes every edit so far durable, and then deletes an object. It holds the key.
func (j *job) delete(current *backends.Entry) error {
	doubt := func(until time.Time) error {
		return j.edit(func(t *filesys.Txn) error { linkfs.SetUncertainUntil(t, current.Key, until); return nil })
	}
	until, err := j.doubt(current.Key)
	if err != nil {
		return err
	} else if err := doubt(j.now().Add(doubtTime)); err != nil {
		return err
	} else if err := j.host.Sync(); err != nil {
		return err
	}
	settled, err := j.bucket.remove(j.ctx, current)
	if !settled {
		until = j.now().Add(doubtTime)
	}
	return cmp.Or(err, doubt(until))
}

func (j *job) doubt(key string) (until time.Time, err error) {
	return get(j.disk, func(v filesys.View) (time.Time, error) { return linkfs.UncertainUntil(v, key) })
}

func hasDoubts(disk Disk) (bool, error) {
	doubts, err := get(disk, func(v filesys.View) ([]linkfs.UncertainDelete, error) { return linkfs.UncertainDeletes(v, "", 1) })
	return len(doubts) > 0, err
}

// recheck queues whatever is at risk, so that its job looks at the bucket, and ends the doubts whose time is up.
func (l *Link) recheck(ctx context.Context, disk Disk) error {
	more, err := hasDoubts(disk)
	for after := ""; more && err == nil; {
		var doubts []linkfs.UncertainDelete
		err = disk.Edit(ctx, Change{}, func(t *filesys.Txn) (err error) {
			doubts, err = linkfs.UncertainDeletes(t.View, after, queueBatch)
			for _, d := range doubts {
				err = cmp.Or(err, distrust(t, d, l.now()))
			}
			return err
		})
		if more = len(doubts) == queueBatch; more {
			after = doubts[len(doubts)-1].Key
		}
	}
	return err
}

func distrust(t *filesys.Txn, d linkfs.UncertainDelete, now time.Time) error {
	known, err := linkfs.Known(t.View, d.Key)
	if err != nil || known.GetNonce() != "" || known != nil && known.GetLook() == 0 {
		return err // its job may have looked too early to have the last word
	}
	atRisk, err := linkfs.AtRisk(t.View, known)
	if now.After(d.Until) {
		linkfs.SetUncertainUntil(t, d.Key, time.Time{})
	}
	if !atRisk {
		return err
	} else if linkfs.IsFolder(d.Key) {
		known.Look = 0
	} else {
		known.Nonce = rand.Text()
	}
	linkfs.SetKnown(t, known)
	return linkfs.QueueNow(t, filesys.Ino(known.GetInode()))
}
