package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a single server starts while its bucket is down. It goes by its mirror of HEAD, and is then like an
// owner that has lost its bucket while running. Its first flush that reaches the bucket makes the checks that the start
// could not, and claims the store.

// outageTimeout is how long a start that can do without the bucket waits for it.
const outageTimeout = 5 * time.Second

// isOutage reports whether an error says that the bucket fails for now, and not that it has refused this server.
func isOutage(err error) bool { return errors.Is(err, errs.ErrBucket) && !backends.Permanent(err) }

// mayStartInOutage reports whether this start is a plain restart, which asks nothing new of the bucket.
func (s *Store) mayStartInOutage() bool {
	d := s.dir
	return d.used && d.cluster == nil && d.owner.bucket() == s.bucketID() && s.packs.HasMirror() &&
		!d.needsEncryption() && !s.opts.Salvage && !s.opts.Founding
}

// withBucket runs one step of a start that waits for the bucket.
func (s *Store) withBucket(step func(context.Context) error) error {
	if s.mayStartInOutage() {
		return withTimeout(outageTimeout, step)
	}
	return withStartTimeout(step)
}

// startInOutage goes on with a start that has failed, if it did so because the bucket is down.
func (s *Store) startInOutage(outage error) error {
	if !isOutage(outage) || !s.mayStartInOutage() {
		return outage
	}
	if err := s.requireFitForOutage(); err != nil {
		return fmt.Errorf("%w; and this start needs the bucket, because %s", outage, err.Error())
	}
	if s.journal == nil { // Otherwise only the claim has failed.
		if err := s.recover(); err != nil {
			return err
		}
	}
	if s.opts.ReadOnly {
		s.opts.Log.Warn("the bucket is down, so the server shows only what is on this host", "error", outage)
		return nil
	}
	s.packs.ClaimLater(s.claimAfterOutage)
	if s.mayHaveNewOwner() {
		s.refuseWritesUntilClaimed(outage)
		return nil
	}
	s.opts.Log.Warn("the bucket is down, so the server starts with what is on this host, and flushes once it is back",
		"error", outage)
	return nil
}

// requireFitForOutage loads the mirror unless the bucket's own HEAD has been read, and judges the start by that.
func (s *Store) requireFitForOutage() error {
	if _, loaded := s.packs.Head(); !loaded {
		if err := s.packs.LoadMirror(s.admitMirror); err != nil {
			return err
		}
	}
	if s.packs.NeedsNewKey() || s.packs.SpareHeadHasOldKey() {
		return errors.New("it changes the key")
	}
	if err := s.refuseDowngrade(true); err != nil {
		return err
	}
	if s.opts.ReadOnly {
		return nil
	}
	if s.opts.MustWrite && s.mayHaveNewOwner() {
		return errors.New("the store was stopped cleanly or copied, and would be read-only")
	}
	return s.requireHoldsBucket()
}

// mayHaveNewOwner reports whether another server could have claimed the store without asking this data directory's.
func (s *Store) mayHaveNewOwner() bool {
	head, _ := s.packs.Head()
	return head.Released || s.dir.owner.state().GetReleased() || s.dir.owner.isCopy()
}

// admitMirror refuses a mirror that is not of this store's last flush.
func (s *Store) admitMirror(head packs.Head, held packs.Contents) error {
	if head.Journal != s.dir.id.Journal || held.Position.Byte < s.dir.owner.state().GetFlushedPlace() {
		return errors.New("its copy of HEAD is out of date")
	}
	return nil
}

// requireHoldsBucket fails unless the journal may be flushed as it is, on top of the HEAD that was last loaded.
func (s *Store) requireHoldsBucket() error {
	if head, _ := s.packs.Head(); head.Journal != s.dir.id.Journal {
		return s.errAnotherStore()
	}
	relation, err := s.requireResumable()
	if err == nil && relation != holdsBucket {
		return errs.New(errs.ErrFenced, "%s has changes that this data directory lacks; start the server again while "+
			"the bucket works, and it goes on from there", s.opts.BucketName)
	}
	return err
}

// refuseWritesUntilClaimed is for a store that another server may have claimed without asking.
func (s *Store) refuseWritesUntilClaimed(outage error) {
	refusal := errs.New(errs.ErrReadOnly, "the store is read-only until %s is back, because it was stopped cleanly or "+
		"copied, so another server may have it by now", s.opts.BucketName)
	s.unclaimed.Store(&refusal)
	s.opts.Log.Warn(refusal.Error(), "error", outage)
}

func (s *Store) allowWrites() {
	if s.unclaimed.Swap(nil) != nil {
		s.opts.Log.Info("the bucket is back and the store is still ours, so it takes writes again")
	}
}

// IsReadOnlyUntilClaimed reports whether users' changes are refused until the bucket is back. The journal still takes
// what the store must record about reads and sessions.
func (s *Store) IsReadOnlyUntilClaimed() bool { return s.unclaimed.Load() != nil }

// requireWritable fails for a store that was opened read-only, or that is read-only until it has claimed the bucket.
func (s *Store) requireWritable() error {
	if s.opts.ReadOnly {
		return ErrReadOnlyServer
	}
	if refusal := s.unclaimed.Load(); refusal != nil {
		return cmp.Or(s.journal.Err(), *refusal)
	}
	return nil
}

// claimAfterOutage tries again if HEAD changes meanwhile, since a write of the last run may only now have arrived. If
// another server has got in first, the next attempt says so.
func (s *Store) claimAfterOutage(ctx context.Context) (err error) {
	const attempts = 3
	for range attempts {
		err = s.tryClaimAfterOutage(ctx)
		if !errors.Is(err, errHeadChanged) {
			return err
		}
	}
	return errs.New(errs.ErrBucket, "%s: %w", s.opts.BucketName, err)
}

var errHeadChanged = errors.New("its HEAD changed while it was being claimed")

// tryClaimAfterOutage does what a start does before it claims the bucket, and then claims it. It reads the bucket
// through a second Store, so that this one never goes by a HEAD which it has not accepted.
func (s *Store) tryClaimAfterOutage(ctx context.Context) error {
	judge := &Store{
		opts: s.opts, life: s.life, dir: s.dir, journal: s.journal, index: s.index, askerID: s.askerID,
		packs: s.newMirroredPacks(nil),
	}
	if err := judge.requireClaimable(ctx); err != nil {
		return err
	}
	s.packs.Inherit(judge.packs)
	limited, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	err := s.claimOnce(limited)
	if errors.Is(err, errs.ErrFenced) {
		return errHeadChanged
	}
	if err == nil {
		s.allowWrites()
	}
	return err
}

func (s *Store) requireClaimable(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	if err := s.packs.Load(limited); err != nil {
		return err
	}
	if _, found := s.packs.Head(); !found {
		return errs.New(errs.ErrBucket, "%s: its HEAD is missing; if it has been deleted, start this server again "+
			"with --salvage, which writes it anew", s.opts.BucketName)
	}
	if err := s.refuseDowngrade(true); err != nil {
		return err
	}
	if err := s.requireHoldsBucket(); err != nil {
		return err
	}
	if !s.journalMeetsBucket() {
		return errs.New(errs.ErrBucket, "%s has been put back to an old copy; restore its latest objects",
			s.opts.BucketName)
	}
	if err := s.probe(limited); err != nil {
		return err
	}
	if err := s.awaitLastOwner(); err != nil {
		return err
	}
	return s.requireHoldsBucket() // The owner may have flushed meanwhile.
}
