package engine

import (
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// errEncryptFirst has Open encrypt the folder, so that nothing reaches the bucket in the clear.
var errEncryptFirst = errors.New("the folder must be encrypted before it moves")

func encryptFolder(dir string, opts Options) error {
	opts.Bucket, opts.Grace, opts.TakeOver = nil, 0, false
	e, err := Open(dir, opts)
	if err != nil {
		return err
	}
	_, err = e.GC(context.Background(), GCOptions{})
	return errors.Join(err, e.Close())
}

// moveToBucket gives a real bucket to a store that has been using the folder.
func (e *Engine) moveToBucket() error {
	folder, err := e.openFolder()
	if err == nil {
		err = patiently(folder.Load)
	}
	if err == nil {
		err = patiently(e.prepareUnused)
	}
	if err != nil {
		return err
	} else if _, found := folder.Head(); !found {
		return errs.New(ErrDamaged, "%s has lost its HEAD, so it cannot be moved to a bucket yet; start once with --salvage "+
			"and no --bucket", e.dir.path(bucketDir))
	} else if e.opts.Key != nil && !folder.Encrypted() {
		return errEncryptFirst
	}
	if standing, err := e.compareWithBucket(folder.Latest()); err != nil {
		return err
	} else if standing != holdsBucket {
		return errs.New(ErrDamaged, "the journal of %s does not go with its folder; start once with no --bucket", e.dir.root)
	}

	e.opts.Log.Info("moving the store to the bucket", "from", e.dir.path(bucketDir))
	if err := e.packs.CopyFrom(e.closing, folder); err != nil {
		return err
	} else if err := e.recover(); err != nil {
		return err
	} else if err := patiently(e.claim); err != nil {
		return err
	}
	folder.Keep(packs.Claim{})
	if err := folder.Erase(e.closing); err != nil {
		e.opts.Log.Warn("the store has moved, and its old folder can be deleted", "error", err)
	}
	return nil
}
