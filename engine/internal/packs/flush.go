package packs

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Flushed is the outcome of a flush.
type Flushed struct {
	// Damage is set if live data was damaged in the journal. It is left out, and goes on failing when
	// it is read, since waiting for it would keep all the rest from the bucket. A damaged node fails the
	// flush instead, since everything below it would be lost to the bucket too.
	Damage error
}

// Flush makes the bucket hold a commit, which includes every write before the given time. The commit's
// nodes must have been counted as far down as the bucket's limit. As each pack is stored, progress is
// told how much of the journal it stands for.
func (s *Store) Flush(ctx context.Context, commit *index.Snapshot, asOf time.Time, progress func(int64)) (done Flushed, err error) {
	var last Contents
	next := Contents{
		Position: commit.Applied.GetPosition().Journal(), End: commit.Applied.GetEnd().Journal(),
		LastID: commit.Applied.GetLastId(), Time: asOf, States: map[uint64]string{},
	}
	err = s.exclusively(ctx, func(e *edition) error {
		last = e.Contents
		return nil
	})
	if err != nil || next.Position == last.Position {
		return done, err
	} else if next.Position.Byte <= last.Position.Byte {
		return done, errs.New(errs.ErrDamaged, "%s is ahead of this data directory", s.opts.Name)
	}
	if err := commit.EncodedStates(func(id uint64, state []byte) {
		if next.States[id] = last.States[id]; last.States[id] != string(state) { // most are shared
			next.States[id] = string(state)
		}
	}); err != nil {
		return done, err
	}

	u := s.newUpload(ctx)
	defer func() { u.close(err == nil) }()
	u.stored = func(p *record.Pack) {
		if span := p.GetTo().GetOffset() - p.GetFrom().GetOffset(); p.GetLane() == record.Data {
			progress(span)
		} else {
			progress(0)
		}
	}
	for _, lane := range slices.Backward(record.Lanes[:]) { // nodes first, since they may fail it
		read := func(p []byte, addr journal.Addr) error {
			err := s.opts.Local(lane, p, addr)
			if lane == record.Data && errors.Is(err, errs.ErrDamaged) {
				done.Damage, err = err, errSkip
			}
			return err
		}
		add := func(r journal.Range) error { return u.add(lane, r, read) }
		if err := commit.Live(lane, last.Limit(lane), next.Limit(lane), add); err != nil {
			return done, err
		}
		u.cut()
	}
	if err := u.finish(); err != nil {
		return done, err
	}
	return done, s.publish(ctx, func(e *edition) {
		e.Contents = next
		e.replace(nil, u.packs)
	})
}
