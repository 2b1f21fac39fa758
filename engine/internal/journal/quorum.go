package journal

import (
	"cmp"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// batchSize is the size at which a batch is sealed and proposed without waiting for a sync.
const batchSize = 512 << 10

// Replicas is what any replica's journal needs from the cluster.
type Replicas interface {
	// Repair replaces the batch that holds a file offset with another replica's copy.
	Repair(fileOffset int64) error
	// Fail reports that a write to the host disk has failed. It must not block.
	Fail(error)
}

// Quorum is what a leader's journal needs from the cluster during one term.
type Quorum interface {
	// Propose receives each batch, in order, once the files hold it. It must not block. If awaited is set, a call of
	// Await follows at once, and Propose may leave work to that call.
	Propose(b Batch, awaited bool) error
	// Await returns once a batch is durable, here and on a majority.
	Await(index uint64) error
	// Confirm returns once a majority has agreed, since the call, that the term goes on.
	Confirm() error
}

// Lead lets a journal from Copy.Reader write, in the term that the given batch opened. Only reads may run concurrently
// with Lead.
func (j *Journal) Lead(q Quorum, opening Batch) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.quorum, j.failure, j.epoch, j.ops = q, nil, address.MakeEpoch(j.opts.ID, uint32(opening.Term)), opening.Ops
	j.sealed, j.lastRecordEnd, j.space.allocated = opening, opening.End, opening.End
	j.bufStart = opening.End
	j.written.Store(opening.End)
	j.synced.Store(opening.End)
}

// Replicated reports whether a sync waits for a majority of replicas.
func (j *Journal) Replicated() bool { return j.replicas != nil }

// Confirm returns once a majority has agreed, since the call, that this node still leads. On a single server it returns
// at once.
func (j *Journal) Confirm() error {
	if j.quorum == nil {
		return nil
	}
	return j.quorum.Confirm()
}

// SyncNote closes the present batch with a note, and returns once it is durable.
func (j *Journal) SyncNote(note []byte) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure == nil {
		if err := j.reserveSpace(framedSize(len(note)), Freeing); err != nil {
			return err
		}
		j.seal(note, false)
		j.lastRecordEnd = j.sealed.End
	}
	j.syncTo(j.lastRecordEnd)
	return j.failure
}

// seal closes the present batch, and proposes it.
func (j *Journal) seal(note []byte, awaited bool) {
	b := j.sealed.next(j.sealed.Term)
	b.Ops, b.Note, b.HasCommit = j.ops, note, j.lastCommit > b.Start
	j.buf = b.appendSeal(j.buf, j.writeOffset(), j.opts.ID)
	j.flushBuffer()
	if j.failure == nil {
		j.sealed, j.failure = b, j.quorum.Propose(b, awaited)
	}
}

// awaitQuorum seals any open batch and waits until a majority has stored it. It is a cluster's form of syncLocally.
func (j *Journal) awaitQuorum() {
	if j.lastRecordEnd > j.sealed.End {
		j.seal(nil, true)
	}
	if j.failure != nil {
		return
	}
	b := j.sealed
	err := j.waitUnlocked(func() error { return j.quorum.Await(b.Index) })
	j.failure = cmp.Or(j.failure, err)
	if err == nil {
		j.synced.Store(b.End)
	}
}
