package packs

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Flushed is the outcome of a flush.
type Flushed struct {
	// Damage is set if live data was damaged in the journal. It is left out, and goes on failing when
	// it is read, since waiting for it would keep all the rest from the bucket. A damaged node fails the
	// flush instead, since everything below it would be lost to the bucket too.
	Damage error
}

// Flush is the work of one flush.
type Flush struct {
	// Commit's nodes must have been counted as far down as From.
	Commit *index.Snapshot
	// From is how far the bucket need take nothing. Any packs that it has beyond are dropped.
	From Mark
	// To is what it then holds. Packs are dropped too if they waited for a home that is no longer behind.
	To Contents
	// Homes are those whose bytes to copy, with any that have been waiting in the journal.
	Homes []journal.Home
	// Progress is told of each pack that is stored, and how much of the journal it stands for.
	Progress func(int64)
}

// Settled returns what the bucket holds, once the outcome of every swap is known.
func (s *Store) Settled(ctx context.Context) (held Contents, err error) {
	err = s.withHeadLocked(ctx, func(e *bucketState) error {
		held = e.Contents
		return nil
	})
	return held, err
}

// Flush makes the bucket hold a commit.
func (s *Store) Flush(ctx context.Context, f Flush) (done Flushed, err error) {
	if err := s.admitFlush(ctx); err != nil {
		return done, err
	}
	u := s.newUpload(ctx)
	defer func() { u.close(err == nil) }()
	u.stored = func(p *record.Pack) {
		if p.Partition() == (record.Partition{Lane: record.Data}) {
			f.Progress(p.GetTo().GetOffset() - p.GetFrom().GetOffset())
		} else {
			f.Progress(0)
		}
	}
	resident, waited := s.wantsResident(), s.Contents().Waiting
	var spans []residentSpan
	for _, lane := range slices.Backward(record.Lanes[:]) { // Nodes go first, since a damaged one fails the flush.
		read := func(p []byte, addr journal.Addr) error {
			err := s.opts.Local(lane, p, addr)
			if lane == record.Data && errors.Is(err, errs.ErrDamaged) {
				done.Damage, err = err, errSkip
			}
			return err
		}
		add := func(r journal.Range) error { return u.add(lane, r, read) }
		for _, home := range f.Homes {
			partition, from := record.Partition{Home: home, Lane: lane}, f.From
			if w := waited[home]; w != nil {
				from = w.Since
			}
			if resident && partition == residentPartition {
				spans, err = s.findResident(f)
			} else {
				err = f.Commit.Live(partition, from.Limit(lane), f.To.Limit(lane), add)
			}
			if err != nil {
				return done, err
			}
			u.finishPack()
		}
	}
	if err := u.finish(); err != nil {
		return done, err
	}
	if err := s.holdReserve(ctx, u.packs); err != nil {
		return done, err
	}
	if len(f.To.Waiting) < len(waited) { // The next cleaning must look again at the packs that were kept for a rewind.
		s.mu.Lock()
		s.cleaner.dead = 0
		s.mu.Unlock()
	}
	return done, s.publish(ctx, func(e *bucketState) {
		e.replace(f.outdated(e), u.packs)
		if resident {
			s.addResident(e, spans, f.To.Position.Byte)
		}
		e.Contents = f.To
	})
}

// NoteReleased records that some tenants' own buckets are about to be released. It counts as a Flush.
func (s *Store) NoteReleased(ctx context.Context, tenants []journal.Home) error {
	return s.publish(ctx, func(e *bucketState) {
		e.Homes = maps.Clone(e.Homes)
		for _, tenant := range tenants {
			home := e.Homes[tenant]
			home.Released = true
			e.Homes[tenant] = home
		}
	})
}

func (f Flush) outdated(e *bucketState) (names []string) {
	for key, t := range e.tables {
		if home, known := f.To.Homes[key.Home]; !known || home.Behind {
			t = t.from(f.From.Limit(key.Lane))
		}
		for _, p := range t {
			names = append(names, nameOf(p))
		}
	}
	return names
}
