package store

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// relation is how a data directory's journal relates to the commit that the bucket holds.
type relation int

const (
	// holdsBucket means that the journal has that commit, and perhaps more. Only such a journal may be flushed.
	holdsBucket relation = iota
	// behindBucket means that the bucket has every change that the journal has, and more.
	behindBucket
	// diverged means that each has changes which the other lacks, or that this cannot be ruled out.
	diverged
)

// compareWithBucket judges the journal against a HEAD and its contents. It changes nothing.
func (s *Store) compareWithBucket(head packs.Head, held packs.Contents) (relation, error) {
	d := s.dir
	verdictAt := func(place int64) lineage.Verdict {
		verdict := lineage.Compare(d.lineage(), head.Lineage, place)
		if verdict == lineage.Unknown && d.owner.knows(head.Owner) { // A single server of release 1 wrote both.
			return lineage.Same
		}
		return verdict
	}
	atBucket := verdictAt(held.Position.Byte)
	needed := held.Position.Byte
	if by := held.CleanedBy; by.Binds(d.lineage().Last().GetEpoch()) { // An older journal would miss what has gone.
		held.End, held.Nonce, needed = by.End, by.Nonce, by.End.Byte
	}
	if held.End.Byte <= d.id.Start && atBucket != lineage.Different {
		return holdsBucket, nil // This journal began after that commit, as it does in a take-over.
	}

	files, err := journal.OpenCopy(d.journalOptions())
	if err != nil {
		return diverged, err
	}
	defer files.Close()
	sameRecord, otherRecord, err := compareNonce(files, held)
	givenUp := held.FirstGivenUp(d.id.Start) // This journal may have a tenant's writes that the bucket went on without.
	switch {
	case err != nil:
		return diverged, err
	case sameRecord && givenUp < held.End.Byte:
		return diverged, nil
	case sameRecord && atBucket != lineage.Different:
		return holdsBucket, nil
	case otherRecord && atBucket == lineage.Same: // A running process was cloned, and both went on.
		return diverged, nil
	}

	lastChange, err := files.LastOp()
	if err != nil {
		return diverged, err
	}
	if files.Floor() > d.id.Start { // What has been trimmed held changes too.
		lastChange = max(lastChange, files.Floor())
	}
	switch {
	case lastChange > givenUp:
		return diverged, nil
	case lastChange == 0, lastChange <= held.StoredForAll() && verdictAt(lastChange) == lineage.Same:
		return behindBucket, nil
	case lastChange > needed && atBucket == lineage.Same:
		return holdsBucket, nil // The commit's record is damaged or trimmed, and recovery says whether that matters.
	}
	return diverged, nil
}

// relationToBucket is compareWithBucket for the HEAD that was last loaded.
func (s *Store) relationToBucket() (relation, error) {
	return s.compareWithBucket(s.packs.Latest())
}

func (s *Store) errDiverged() error {
	readOnly := "--read-only"
	if s.dir.cluster != nil {
		readOnly = "--alone --read-only"
	}
	return errs.New(errs.ErrFenced, "%s has diverged from %s: the bucket has changes that this data directory lacks, "+
		"and the directory may have some that the bucket lacks. Neither has been changed. To export what the "+
		"directory holds, start it with %s. To go on from the bucket, start an empty data directory with --take-over",
		s.dir.root, s.opts.BucketName, readOnly)
}

// requireNoLostFiles tells a journal that is merely behind the bucket from one that has lost its last files, which may
// yet be put back.
func (s *Store) requireNoLostFiles() error {
	if s.opts.Salvage {
		return nil
	}
	if s.packs.HasResidentPacks() {
		return errs.New(errs.ErrDamaged, "%s has lost files, which held the only copy of some data; put them back, or "+
			"start with --salvage to go on without them, and check will name what is lost", s.dir.path(journalDir))
	}
	var committedOps uint64
	if err := s.openIndex(); err == nil { // An index that does not open is about to be dropped.
		committedOps = s.index.Applied().GetPosition().GetOps()
		if err := s.index.Close(); err != nil {
			return err
		}
	}
	s.index = nil
	if s.dir.used && committedOps <= s.packs.Contents().Position.Ops {
		return nil
	}
	return errs.New(errs.ErrDamaged, "%s has lost files, which may hold changes that %s lacks; put them back, or "+
		"start with --salvage to go on from the bucket", s.dir.path(journalDir), s.opts.BucketName)
}

// continueFromBucket makes the journal go on from the bucket's commit, past whatever its files hold. The index is
// dropped, and the next recovery starts it from the bucket.
func (s *Store) continueFromBucket() error {
	d, held := s.dir, s.packs.Contents()
	head, _ := s.packs.Head()
	files, err := journal.OpenCopy(d.journalOptions())
	if err != nil {
		return err
	}
	defer files.Close()
	end, err := files.End()
	if err != nil {
		return err
	}
	if err := s.packs.ForgetMirror(); err != nil { // The journal will no longer go on from the commit that it has.
		return err
	}
	d.continueAfter(head.Journal, journal.Position{Byte: max(end, held.End.Byte, d.id.Start)})
	return d.save()
}

// beginRunFromBucket records the run of a journal that is to go on from the bucket's commit.
func (s *Store) beginRunFromBucket() error {
	head, _ := s.packs.Head()
	s.dir.lastEpoch, s.dir.runBegun = s.lastEpoch(), true
	return s.dir.owner.beginRun(head.Lineage, s.dir.lastEpoch+1, s.packs.Contents().Position.Byte)
}

// beginRun records the run that opening the journal has started, before that run writes any change.
func (s *Store) beginRun() error {
	if s.opts.ReadOnly || s.dir.runBegun {
		return nil
	}
	began := s.journal.Began()
	return s.dir.owner.beginRun(s.dir.lineage(), uint32(began.Epoch), began.Byte)
}

// lastEpoch returns the highest epoch that any copy of the journal is known to have used. Starting above it keeps
// addresses unique when a backup is restored.
func (s *Store) lastEpoch() uint32 {
	head, _ := s.packs.Head()
	return max(head.LastEpoch, uint32(termIn(head)), s.dir.lineage().Last().GetEpoch())
}
