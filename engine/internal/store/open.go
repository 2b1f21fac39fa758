package store

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file chooses how a single server starts: by creating a store, resuming its own, taking another's over, or
// reading one. It refuses any start that could harm what the bucket holds.

// StartTimeout bounds each step of a start that waits for the bucket.
const StartTimeout = 45 * time.Second

// attach opens the bucket and recovers the store.
func (s *Store) attach() error {
	if err := s.inspectReplica(); err != nil {
		return err
	}
	if err := s.openBucket(); err != nil {
		return err
	}
	err := s.attachToBucket()
	if errors.Is(err, errs.ErrFenced) && s.hasLostStore() {
		return errors.Join(err, s.packs.ForgetMirror())
	}
	return s.startInOutage(err)
}

// hasLostStore reports whether the data directory's own bucket has a HEAD that it may not go on from.
func (s *Store) hasLostStore() bool {
	return s.dir.used && s.dir.owner.bucket() == s.bucketID() && !s.dir.owner.isCopy()
}

func (s *Store) attachToBucket() error {
	if err := s.loadHead(); err != nil {
		return err
	}
	head, found := s.packs.Head()
	if err := s.refuseDowngrade(found); err != nil {
		return err
	}
	if err := s.refuseFolderAsBucket(); err != nil {
		return err
	}
	switch {
	case !found:
		return s.attachWithoutHead()
	case !s.dir.used && s.opts.ReadOnly:
		return s.openBucketReadOnly(head)
	case !s.dir.used && (s.opts.TakeOver || s.packs.HeadIsLost()):
		return s.takeOver()
	case !s.dir.used && !s.owns(head):
		return errs.New(errs.ErrFenced, "%s holds a store that a server on %q owns; pass --take-over to replace that "+
			"server, or --read-only to read beside it", s.opts.BucketName, head.Host)
	case head.Journal != s.dir.id.Journal:
		return s.errAnotherStore()
	case s.opts.ReadOnly:
		return s.readOwnJournal(head)
	case s.dir.cluster != nil:
		return s.resumeAlone()
	}
	return s.resume()
}

// loadHead falls back on a spare HEAD under Options.Salvage.
func (s *Store) loadHead() error {
	if err := s.withBucket(s.packs.Load); err != nil {
		return err
	}
	if _, found := s.packs.Head(); found || !s.opts.Salvage || s.isMovingToBucket() {
		return nil
	}
	if err := s.packs.LoadSpare(s.life, s.maySalvageFrom); err != nil {
		return err
	}
	if s.packs.HeadIsLost() {
		s.opts.Log.Warn("the bucket has lost its HEAD, so this start goes by the spare one in a manifest",
			"flushed", s.packs.Contents().Time)
	}
	return nil
}

// maySalvageFrom passes over a manifest that an owner stored after this data directory had fenced it.
func (s *Store) maySalvageFrom(head packs.Head, held packs.Contents) bool {
	if !s.dir.used || head.Journal != s.dir.id.Journal || head.Generation >= s.dir.owner.state().GetGeneration() {
		return true
	}
	relation, err := s.compareWithBucket(head, held)
	return err != nil || relation == holdsBucket // An error comes up again when the chosen one is judged.
}

func (s *Store) isMovingToBucket() bool {
	return s.dir.wasInFolder() && !s.InFolder() && !s.opts.ReadOnly
}

func (s *Store) attachWithoutHead() error {
	if s.isMovingToBucket() {
		return s.moveToBucket()
	}
	if err := withStartTimeout(s.requireNoLostHead); err != nil {
		return err
	}
	switch {
	case s.opts.Salvage && !s.opts.ReadOnly && s.dir.used && s.dir.owner.bucket() == s.bucketID():
		return s.refillBucket()
	case s.dir.wasInFolder() && s.InFolder():
		return s.errFolderGone()
	case s.dir.used && s.dir.owner.bucket() != "":
		return s.errStoreElsewhere()
	case s.opts.TakeOver && s.InFolder():
		return errs.New(errs.ErrInvalid, "--take-over needs the --bucket to take over")
	case s.opts.TakeOver || s.opts.ReadOnly || s.dir.cluster != nil:
		return errs.New(errs.ErrNotFound, "%s holds no store; check its URL", s.opts.BucketName)
	}
	return s.createStore()
}

// requireNoLostHead explains a bucket that has a store's manifests, and no HEAD.
func (s *Store) requireNoLostHead(ctx context.Context) error {
	lost, err := s.packs.HasManifests(ctx)
	if err != nil || !lost {
		return err
	}
	return errs.New(errs.ErrDamaged, "%s holds a store that has no HEAD. If it is still being copied there, wait for "+
		"that. If HEAD has been deleted, start with --salvage, which writes it anew", s.opts.BucketName)
}

// refillBucket starts afresh in a bucket that has lost even its manifests, if the journal still has the whole store.
func (s *Store) refillBucket() error {
	opts := s.dir.journalOptions()
	opts.GapsBefore = math.MaxInt64
	files, err := journal.OpenCopy(opts)
	if err != nil {
		return err
	}
	defer files.Close()
	if files.Floor() > 0 {
		return errs.New(errs.ErrDamaged, "%s has lost its HEAD and its manifests, and this data directory has only "+
			"the recent part of the store; put the bucket's objects back from a copy", s.opts.BucketName)
	}
	if s.dir.owner.state().GetEncrypted() && s.opts.Key == nil {
		return errs.New(errs.ErrWrongKey, "this data directory's store is encrypted; pass its key with --key-file")
	}
	if !s.InFolder() && !s.dir.owner.isInPlace() {
		if err := s.requireOwnerStopped(); err != nil {
			return err
		}
	}
	s.opts.Log.Warn("the bucket has lost the store, so it is written again from the data directory")
	return s.createStore()
}

func (s *Store) errFolderGone() error {
	return errs.New(errs.ErrNotFound, "this data directory's store was in %s, which is missing or holds none; "+
		"put that folder back", s.dir.path(bucketDir))
}

func (s *Store) errStoreElsewhere() error {
	if s.dir.owner.bucket() == s.bucketID() {
		return errs.New(errs.ErrNotFound, "%s holds no store, though this data directory's was there; check the URL's "+
			"endpoint, and that any folder is mounted. If its objects have been deleted, put them back, or pass "+
			"--salvage to write them again from this directory", s.opts.BucketName)
	}
	return errs.New(errs.ErrNotFound, "%s holds no store, and this data directory's is in %s; pass that as --bucket, "+
		"or copy all of it there first", s.opts.BucketName, s.dir.owner.where())
}

func (s *Store) errAnotherStore() error {
	return errs.New(errs.ErrFenced, "%s holds another store than this data directory does, whose bucket is %s; "+
		"to take it over or read it, use an empty data directory", s.opts.BucketName, s.dir.owner.where())
}

// owns reports whether a HEAD was written by this data directory, by one that it is a backup of, or by its cluster.
// A folder that it has never left needs no proof.
func (s *Store) owns(head packs.Head) bool {
	if isOfCluster(s.dir.cluster, head) {
		return true
	}
	known := s.dir.owner.state()
	switch {
	case head.Journal != s.dir.id.Journal:
		return false
	case s.dir.owner.knows(head.Owner), s.InFolder() && s.dir.owner.inFolder():
		return true
	case head.Generation < known.GetGeneration():
		return s.packs.HeadIsLost() // The newest manifest may be from before this directory's claim.
	}
	return head.Directory != 0 && head.Directory == known.GetDirectory()
}

// refuseDowngrade keeps whoever can write the bucket from passing off a store of their own. Only the
// data directory of a store that has never had a key may give it one.
func (s *Store) refuseDowngrade(found bool) error {
	switch {
	case !found || s.packs.HasKey():
	case s.dir.used && s.dir.owner.state().GetEncrypted():
		return errs.New(errs.ErrWrongKey, "%s is not encrypted, and this data directory's store is", s.opts.BucketName)
	case !s.dir.used && s.opts.Key != nil && (s.opts.TakeOver || s.opts.ReadOnly):
		return errs.New(errs.ErrWrongKey, "%s is not encrypted; start with no key, which its owner can add later",
			s.opts.BucketName)
	}
	return nil
}

func withStartTimeout(step func(context.Context) error) error { return withTimeout(StartTimeout, step) }

func withTimeout(timeout time.Duration, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	err := step(ctx)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("no answer within %v: %w", timeout, err)
	}
	return err
}

func (s *Store) createStore() error {
	if err := withStartTimeout(s.prepareUnused); err != nil {
		return err
	}
	if !s.dir.used {
		if err := s.dir.create(s.opts.Random); err != nil {
			return err
		}
	}
	if err := s.recover(); err != nil {
		return err
	}
	return withStartTimeout(s.claim)
}

// resume goes on with a data directory that has been used. It claims last, so that a directory that cannot start
// fences nobody.
func (s *Store) resume() error {
	if _, err := s.requireResumable(); err != nil {
		return err
	}
	if err := s.withBucket(s.probe); err != nil {
		return err
	}
	if last := s.dir.owner.bucket(); last != "" && last != s.bucketID() {
		if err := s.packs.RequireWhole(s.life); err != nil {
			return err
		}
	}
	if err := s.awaitLastOwner(); err != nil {
		return err
	}
	relation, err := s.requireResumable() // The owner may have flushed meanwhile.
	if err != nil {
		return err
	}
	if relation == behindBucket {
		if err := s.requireNoLostFiles(); err != nil {
			return err
		}
	}
	isCopyOfRelease1 := s.isCopyOfRelease1(relation)
	if isCopyOfRelease1 && !s.opts.TakeOver {
		return s.errIsCopy(s.opts.BucketName)
	}
	s.mayBeCopy = (isCopyOfRelease1 || s.dir.owner.isCopy()) && (s.InFolder() || s.dir.owner.bucket() != s.bucketID())
	if relation == diverged {
		if err := s.dir.keepCopy(&s.opts, 0, s.dir.replica.Committed); err != nil {
			return err
		}
	}
	if err := s.leaveCluster(); err != nil {
		return err
	}
	if relation != holdsBucket {
		s.opts.Log.Warn("the data directory is older than the bucket, so the server goes on from the bucket")
		if err := s.continueFromBucket(); err != nil {
			return err
		}
		if err := s.beginRunFromBucket(); err != nil {
			return err
		}
	}
	if err := s.recover(); err != nil {
		return err
	}
	if s.InFolder() {
		return s.claimFolder()
	}
	return s.withBucket(s.claim)
}

// requireResumable refuses a data directory that must not write to the bucket, whether or not its owner is running.
func (s *Store) requireResumable() (relation, error) {
	head, _ := s.packs.Head()
	if err := s.requireOwnership(head); err != nil {
		return diverged, err
	}
	if err := s.requireNoOldCopy(); err != nil {
		return diverged, err
	}
	relation, err := s.relationToBucket()
	if err == nil && relation == diverged && !s.mayDropTail() {
		err = s.errDiverged()
	}
	return relation, err
}

func (s *Store) requireOwnership(head packs.Head) error {
	d, name := s.dir, s.opts.BucketName
	isCopy := d.owner.isCopy() && !s.InFolder() && d.cluster == nil
	isOlder := head.Generation < d.owner.state().GetGeneration()
	switch {
	case isCopy && s.opts.TakeOver && !isOlder:
		return nil
	case s.owns(head) && isCopy && !s.opts.TakeOver && (!head.Released || !d.owner.state().GetReleased()):
		return s.errIsCopy(name)
	case s.owns(head):
		return nil
	case d.cluster != nil:
		return s.errTakenFromCluster(head)
	case d.owner.bucket() != s.bucketID():
		return errs.New(errs.ErrFenced, "%s is an old copy of this data directory's bucket, or another server has "+
			"taken it over; pass the bucket that it last used, %s", name, d.owner.where())
	case isOlder:
		return errs.New(errs.ErrFenced, "%s has been put back to an old copy; restore its latest objects, pass "+
			"--read-only to copy out what this data directory holds, or take the old copy over from an empty one",
			name)
	}
	return errs.New(errs.ErrFenced, "a server on %q has taken over %s; pass --read-only to copy out what this data "+
		"directory had not flushed, or start an empty one with --take-over", head.Host, name)
}

// isCopyOfRelease1 tells a copy of a data directory from its original. Release 1 neither recorded where its directory
// was, nor answers questions. But the original holds the bucket's commit, and was created before it made that commit.
func (s *Store) isCopyOfRelease1(relation relation) bool {
	d := s.dir
	head, held := s.packs.Latest()
	if head.Format > 1 || d.owner.state().GetLocation() != nil || d.cluster != nil {
		return false
	}
	if s.InFolder() && len(held.Homes) == 0 { // A copy would share no bucket with its original.
		return false
	}
	if relation != holdsBucket {
		return !s.opts.Salvage
	}
	madeCommit := held.End.Byte > d.id.Start
	return madeCommit && d.locate(d.path(storeFile)).GetBornUnixNano() > held.Time.UnixNano()
}

func (s *Store) errIsCopy(sharedBucket string) error {
	return errs.New(errs.ErrFenced, "%s is a copy of a data directory, whose server may be running or may have writes "+
		"that %s lacks; pass --read-only to look at this copy, or --take-over to make it the store's owner", s.dir.root,
		sharedBucket)
}

// awaitLastOwner returns once no other server can be acknowledging writes, as far as that can be known.
func (s *Store) awaitLastOwner() error {
	head, _ := s.packs.Head()
	switch d := s.dir; {
	case s.InFolder():
		return nil
	case d.cluster == nil && d.owner.isInPlace() && d.owner.knows(head.Owner):
		return nil // The directory's lock proves that the last process has gone.
	case d.cluster == nil && d.owner.isCopy() && s.opts.TakeOver:
		return s.requestHandOver()
	}
	return s.requireOwnerStopped() // A machine that has booted again cannot be told from a clone of it.
}

// takeOver gives an unused data directory the bucket's store. It claims first, so that the bucket stands still.
func (s *Store) takeOver() error {
	if err := withStartTimeout(s.probe); err != nil {
		return err
	}
	head, _ := s.packs.Head()
	s.dir.id.Journal, s.mayBeCopy = head.Journal, true
	for try := 1; ; try++ {
		if err := s.askOwner(s.opts.TakeOver); err != nil {
			return err
		}
		if err := s.beginRunFromBucket(); err != nil {
			return err
		}
		lost := withStartTimeout(s.claimOnce)
		if lost == nil {
			break
		}
		if !errors.Is(lost, errs.ErrFenced) || try == claimTries {
			return lost
		}
		if err := withStartTimeout(s.packs.Load); err != nil {
			return err
		}
		if head, _ := s.packs.Head(); head.Journal != s.dir.id.Journal {
			return lost
		}
	}
	s.dir.continueAfter(head.Journal, s.packs.Contents().End)
	if err := s.dir.save(); err != nil {
		return err
	}
	return s.recover()
}

// openBucketReadOnly serves another server's store from a scratch journal and index, and leaves the data directory
// unused.
func (s *Store) openBucketReadOnly(head packs.Head) error {
	if err := s.dir.useScratch(); err != nil {
		return err
	}
	s.dir.continueAfter(head.Journal, s.packs.Contents().End)
	if err := s.recover(); err != nil {
		return err
	}
	s.runs = head.Lineage // The directory's own runs wrote none of this.
	return nil
}

// readOwnJournal serves what a used data directory holds, read-only. A replica that holds nothing which the bucket
// lacks serves the bucket's last flush instead.
func (s *Store) readOwnJournal(head packs.Head) error {
	relation, err := s.relationToBucket()
	if err != nil {
		return err
	}
	if s.dir.cluster != nil && s.owns(head) && relation == behindBucket {
		s.dir.synced = journal.Position{}
		return s.openBucketReadOnly(head)
	}
	s.deposed = !s.owns(head) || relation != holdsBucket
	if err := s.leaveCluster(); err != nil {
		return err
	}
	return s.recover()
}
