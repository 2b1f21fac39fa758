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
// Lock order: Journal.mu or Journal.trimMu, then segments.mu. An fdatasync runs with neither held.
package journal

import (
	"cmp"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/errs"
)

const (
	bufferSize     = 256 << 10 // appended bytes gathered into one write
	allocationStep = 2 << 20
)

// Options say where a journal lives and how it is bounded.
type Options struct {
	FS          vfs.FS
	Dir         string
	ID          ID
	SegmentSize int64 // a multiple of 4 KiB, fixed for the journal's life
	// Start is the place at which this directory's part of the journal begins. It is a multiple of
	// SegmentSize, and zero unless the store was taken over.
	Start int64
	// Reserve is the host space held past the tail and closed to Ordinary appends.
	Reserve int64
	// MayGrow is asked before an Ordinary append takes more host space.
	MayGrow func() error
}

// Priority says how far into the reserve an append may reach.
type Priority uint8

const (
	// Ordinary appends are users' writes, which leave the whole reserve.
	Ordinary Priority = iota
	// Adjusting appends change what is there, such as a name or a mode, and leave half.
	Adjusting
	// Upkeep appends are commits, which leave a quarter of it.
	Upkeep
	// Freeing appends are deletes, which leave only room for marks.
	Freeing
)

// Journal is safe for concurrent use.
type Journal struct {
	opts  Options
	files *segments
	epoch Epoch

	floor   atomic.Int64 // the files before this are gone
	trimMu  sync.Mutex
	written atomic.Int64 // the files hold everything before this
	synced  atomic.Int64 // and everything before this is durable

	mu        sync.Mutex
	syncDone  sync.Cond
	buf       []byte // the bytes from written to the tail
	scratch   []byte
	ops       uint64 // op records so far
	recorded  int64  // the end of the last record that is not a mark
	allocated int64
	zeroed    int64
	syncing   bool
	failure   error
}

// Append adds a record, and returns its payload's range and the position after it. The payload
// must not be empty. It is not durable until a sync.
func (j *Journal) Append(kind Kind, priority Priority, payload []byte) (Range, Position, error) {
	return j.append(kind, priority, payload, kept)
}

// AppendBulk adds ordinary data that is not worth a place in the host's page cache.
func (j *Journal) AppendBulk(payload []byte) (Range, Position, error) {
	return j.append(Data, Ordinary, payload, passing)
}

func (j *Journal) append(kind Kind, priority Priority, payload []byte, how caching) (Range, Position, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure != nil {
		return Range{}, Position{}, j.failure
	}
	if kind == Op {
		j.scratch = append(binary.AppendUvarint(j.scratch[:0], j.ops), payload...)
		payload = j.scratch
	}
	if err := j.makeRoom(framedSize(len(payload)), priority); err != nil {
		return Range{}, Position{}, err
	}

	var stored Range
	j.buf, stored = appendRecord(j.buf, j.tail(), j.epoch, kind, payload)
	j.recorded = j.tail()
	if kind == Op {
		j.ops++
	}
	if len(j.buf) >= bufferSize {
		j.writeOutAs(how)
	}
	return stored, j.position(), j.failure
}

// Position returns the place where the next record will go.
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

// Written is about where the next record will go, and takes no lock.
func (j *Journal) Written() int64 { return j.written.Load() }

// Stop makes what was appended durable, then fails every later append and sync with the reason.
func (j *Journal) Stop(reason error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncTo(j.recorded)
	j.writeOut()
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
	j.failure = errs.ErrClosed
	j.files.close()
	return err
}

func (j *Journal) tail() int64 { return j.written.Load() + int64(len(j.buf)) }

func (j *Journal) position() Position { return Position{j.epoch, j.tail(), j.ops} }

// makeRoom allocates host space for n more bytes, and for the reserve that priority must leave.
func (j *Journal) makeRoom(n int64, priority Priority) error {
	fraction := [...]int64{Ordinary: 1, Adjusting: 2, Upkeep: 4, Freeing: 64}
	need := j.tail() + n + j.opts.Reserve/fraction[priority]
	if need > j.allocated && priority == Ordinary && j.opts.MayGrow != nil {
		if err := j.opts.MayGrow(); err != nil {
			return err
		}
	}
	// Steps end at the same places in every run, so after a restart on a full host disk they ask
	// only for space that the files already hold.
	step := min(allocationStep, j.opts.SegmentSize)
	for j.allocated < need {
		n := step - j.allocated%step
		err := j.files.allocate(j.allocated, n)
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			return errs.New(errs.ErrNoSpace, "the host disk that holds %s is full", j.opts.Dir)
		} else if err != nil {
			return errs.New(errs.ErrFailed, "extend the journal: %w", err)
		}
		j.allocated += n
	}
	return nil
}

// writeOut hands the buffer to the host.
func (j *Journal) writeOut() { j.writeOutAs(kept) }

func (j *Journal) writeOutAs(how caching) {
	if len(j.buf) == 0 || j.failure != nil {
		return
	}
	if err := j.files.writeAt(j.buf, j.written.Load(), how); err != nil {
		j.fail(err)
		return
	}
	j.written.Add(int64(len(j.buf)))
	j.buf = j.buf[:0]
}

func (j *Journal) fail(cause error) {
	if j.failure == nil {
		j.failure = errs.New(errs.ErrFailed,
			"the journal takes no more writes, because the host failed one (%w); fix the host disk and restart", cause)
	}
}
