package store

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// ErrPackFirst is how Start refuses to move a folder that leaves data in the journal, or that is not encrypted although
// the bucket is to be. The caller must open the store with its key, no bucket and Options.PackEverything, clean it,
// and try again.
var ErrPackFirst = errors.New("the folder must be packed before it moves")

// moveToBucket gives a real bucket to a store that has been using the folder.
func (s *Store) moveToBucket() error {
	folder, err := s.openFolder()
	if err == nil {
		err = withStartTimeout(folder.Load)
	}
	if err == nil {
		err = withStartTimeout(s.prepareUnused)
	}
	if err != nil {
		return err
	}
	if _, found := folder.Head(); !found {
		return errs.New(errs.ErrDamaged, "%s has lost its HEAD, so it cannot be moved to a bucket yet; start once "+
			"with --salvage and no --bucket", s.dir.path(bucketDir))
	}
	if folder.HasResidentPacks() || s.opts.Key != nil && !folder.Encrypted() {
		return ErrPackFirst
	}
	if err := requireNothingWaitingIn(folder); err != nil {
		return err
	}
	relation, err := s.compareWithBucket(folder.Latest())
	if err != nil {
		return err
	}
	if relation != holdsBucket {
		return errs.New(errs.ErrDamaged, "the journal of %s does not go with its folder; start once with no --bucket",
			s.dir.root)
	}

	s.opts.Log.Info("moving the store to the bucket", "from", s.dir.path(bucketDir))
	if err := s.packs.CopyFrom(s.life, folder); err != nil {
		return err
	}
	if err := s.recover(); err != nil {
		return err
	}
	if err := withStartTimeout(s.claim); err != nil {
		return err
	}
	folder.Keep(packs.Claim{})
	if err := folder.Erase(s.life); err != nil {
		s.opts.Log.Warn("the store has moved, and its old folder can be deleted", "error", err)
	}
	return nil
}
