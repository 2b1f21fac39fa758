package store

import (
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how changes enter the journal, and how they become durable. Data enters through an Account.

// AppendOp adds a change to the journal, and returns the position after it. It is durable once Sync has reached that.
func (s *Store) AppendOp(op *record.Op, priority journal.Priority) (journal.Position, error) {
	op.Version = record.Version
	payload, err := proto.Marshal(op)
	if err != nil {
		return journal.Position{}, errs.New(errs.ErrInvalid, "encode the change: %w", err)
	}
	_, end, err := s.journal.Append(journal.Op, priority, payload)
	if err == nil {
		s.backlog.add(1+len(op.GetPuts())+len(op.GetEdit().GetBatch())/editBytesPerOp, len(payload))
	}
	return end, err
}

// Sync returns once the journal is durable up to a place, which is a Position's Byte. Durable means on this host's
// disk, or in a cluster on the disks of a majority. In a cluster it also does what Confirm does.
func (s *Store) Sync(place int64) error {
	sync := func() error { return s.journal.Sync(journal.Position{Byte: place}) }
	if place <= s.synced() {
		return sync()
	}
	s.syncs.noteCallersSync()
	return s.measureSync(sync)
}

// SyncAll makes every record so far durable.
func (s *Store) SyncAll() error { return s.journal.SyncAll() }

// Confirm returns once this node is known to have led its cluster at some moment since the call. So whatever was read
// before the call was not stale. On a single server it returns at once.
func (s *Store) Confirm() error { return s.journal.Confirm() }

// Position returns the position at which the next record will go.
func (s *Store) Position() journal.Position { return s.journal.Position() }

// Halted returns why the store takes no more writes until it is opened again, or nil.
func (s *Store) Halted() error { return s.journal.Err() }
