// Package journal is the append-only, checksummed log that all disks share. It owns the segment
// files, hands out addresses, and turns many syncs into one fdatasync.
//
// What must hold:
//   - An append that succeeds has host space set aside, so a full disk refuses appends but never
//     fails a sync.
//   - The first failed write or sync is final. The host may have dropped the pages, so a second
//     fdatasync could succeed over bytes that are gone.
//   - A read returns verified bytes or an error.
//
// In a cluster the files belong to a Copy, and a Journal lasts for one term as leader.
//
// Lock order: Journal.mu or segments.trimMu, then segments.mu or whatever a Quorum has. An fdatasync
// runs with none held.
package journal

import (
	"cmp"
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/internal/errs"
)

// Options say where a journal lives and how it is bounded.
type Options struct {
	FS          vfs.FS
	Dir         string
	ID          ID
	SegmentSize int64 // a multiple of 4 KiB, fixed for the journal's life
	// Start is the file offset at which this directory's part of the journal begins. It is zero unless
	// the store was taken over, or the directory joined a cluster.
	Start int64
	// GapsBefore is set if trims may have kept some segments. Those that lie before a missing one, which in turn lies
	// before this file offset, are then taken for kept. Otherwise a missing segment is damage.
	GapsBefore int64
	// SparseBefore is the file offset before which Thin may have punched holes. There may be holes before Start too.
	SparseBefore int64
	// Keys encrypt the files, unless it is nil.
	Keys *Keys
	// OnlyCopy is set if no bucket has what the segments hold. One that is missing may then be put back from a backup,
	// so its keys are not forgotten.
	OnlyCopy bool
	// LastEpoch is the highest epoch that any copy of the journal is known to have used. Open starts a higher one.
	LastEpoch uint32
	// Reserve is how much host space is kept allocated past the tail. UserData appends may not use it.
	Reserve int64
	// MayGrow, if set, is called before a UserData append allocates more host space. Its error refuses the append.
	MayGrow func() error
	// OnSync, if set, receives the duration of each Sync that had to wait.
	OnSync func(time.Duration)
}

// Priority says how far into the reserve an append may reach.
type Priority uint8

const (
	// UserData is the priority of users' writes, which leave the whole reserve.
	UserData Priority = iota
	// Metadata is the priority of a change to something that exists, such as a name or a mode. It leaves half of the
	// reserve.
	Metadata
	// Maintenance is the priority of the store's own work, such as commits. It leaves a quarter of the reserve.
	Maintenance
	// Freeing is the priority of deletes, which leave only room for marks.
	Freeing
)

// Journal is safe for concurrent use.
type Journal struct {
	opts     Options
	files    *segments
	epoch    Epoch
	began    int64    // the file offset at which Open started the epoch
	replicas Replicas // nil on a single node
	quorum   Quorum   // nil unless this node leads a cluster

	appended atomic.Int64 // every record of this epoch, except for marks, ends by this file offset
	written  atomic.Int64 // the files hold every byte before this file offset
	synced   atomic.Int64 // every byte before this file offset is durable

	mu       sync.Mutex
	syncDone sync.Cond
	buffer
	scratch       []byte
	ops           uint64 // op records so far
	lastRecordEnd int64  // the end of the last record that is not a mark
	space         space
	syncing       bool
	failure       error
	refusal       error // why ops are refused for now

	sealed     Batch // the last batch that was sealed, in a cluster
	lastCommit int64 // the end of the last commit record
}

// Append adds a record, and returns its payload's range and the position after it. The payload
// must not be empty. It is not durable until a sync.
func (j *Journal) Append(kind Kind, priority Priority, payload []byte) (Range, Position, error) {
	return j.append(kind, priority, payload, keepCached)
}

// AppendBulk adds user data that should stay out of the host's page cache.
func (j *Journal) AppendBulk(payload []byte) (Range, Position, error) {
	return j.append(Data, UserData, payload, bypassCache)
}

func (j *Journal) append(kind Kind, priority Priority, payload []byte, policy cachePolicy) (Range, Position, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure != nil {
		return Range{}, Position{}, j.failure
	}
	if kind == Op && j.refusal != nil {
		return Range{}, Position{}, j.refusal
	}
	if kind == Op {
		j.scratch = append(binary.AppendUvarint(j.scratch[:0], j.ops), payload...)
		payload = j.scratch
	}
	if err := j.reserveSpace(framedSize(len(payload)), priority); err != nil {
		return Range{}, Position{}, err
	}

	var stored Range
	j.buf, stored = appendRecord(j.buf, j.writeOffset(), j.epoch, kind, payload)
	j.lastRecordEnd = j.writeOffset()
	j.appended.Store(j.lastRecordEnd)
	switch kind {
	case Op:
		j.ops++
	case Commit:
		j.lastCommit = j.lastRecordEnd
	}
	end := j.position()
	switch {
	case j.quorum != nil && j.lastRecordEnd-j.sealed.End >= batchSize:
		j.seal(nil, false)
	case j.quorum != nil && len(j.buf) >= bufferSize:
		j.flushBuffer() // The bytes stay cached, since they are about to be read for the followers.
	case len(j.buf) >= bufferSize:
		j.writeInBackground(policy)
	}
	return stored, end, j.failure
}

// Position returns the position at which the next record will go.
func (j *Journal) Position() Position {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.position()
}

// Err returns the failure that stopped the journal, if any.
func (j *Journal) Err() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failure
}

// Written returns the file offset up to which the files are written, which may trail Position. It takes no lock.
func (j *Journal) Written() int64 { return j.written.Load() }

// Appended returns the file offset at which the last record that Append added ends. It takes no lock.
func (j *Journal) Appended() int64 { return j.appended.Load() }

// Began returns the position at which Open started this journal's epoch. Its Ops is not set.
func (j *Journal) Began() Position { return Position{Epoch: j.epoch, Byte: j.began} }

// RefuseOps fails every later op with the reason, until it is called with nil. Commits and syncs go on.
func (j *Journal) RefuseOps(reason error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.refusal = reason
}

// OpsErr returns why an op would now be refused, whatever its size, or nil.
func (j *Journal) OpsErr() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return cmp.Or(j.failure, j.refusal)
}

// Stop makes what was appended durable, then fails every later append and sync with the reason.
func (j *Journal) Stop(reason error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncTo(j.lastRecordEnd)
	j.flushBuffer()
	j.failure = cmp.Or(j.failure, reason)
}

// Close syncs the journal and closes its files.
func (j *Journal) Close() error {
	err := j.SyncAll()
	j.mu.Lock()
	defer j.mu.Unlock()
	for j.syncing {
		j.syncDone.Wait()
	}
	j.awaitBackgroundWrite()
	j.failure = errs.ErrClosed
	if j.replicas == nil {
		j.files.close()
	}
	return err
}

func (j *Journal) position() Position {
	return Position{Epoch: j.epoch, Byte: j.writeOffset(), Ops: j.ops}
}

// reserveSpace allocates host space for n more bytes, and for the reserve that priority must leave.
func (j *Journal) reserveSpace(n int64, priority Priority) error {
	fraction := [...]int64{UserData: 1, Metadata: 2, Maintenance: 4, Freeing: 64}
	need := j.writeOffset() + n + j.opts.Reserve/fraction[priority]
	if need > j.space.allocated && priority == UserData && j.opts.MayGrow != nil {
		if err := j.opts.MayGrow(); err != nil {
			return err
		}
	}
	return j.space.grow(j.files, need)
}

func (j *Journal) fail(cause error) {
	if j.failure == nil {
		j.failure = errs.New(errs.ErrFailed,
			"the journal takes no more writes, because a write to the host disk failed (%w); "+
				"fix the host disk and restart", cause)
	}
	if j.replicas != nil {
		j.replicas.Fail(j.failure)
	}
}
