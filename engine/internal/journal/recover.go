package journal

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// Replayer receives the records that recovery finds.
type Replayer interface {
	// Op receives an op and the number of ops before it.
	Op(number uint64, payload []byte) error
	// Commit receives a commit record and the position after it.
	Commit(payload []byte, end Position) error
}

// Open recovers the journal in opts.Dir, which must exist, and starts a new epoch. It passes every
// op and commit after from to replay. The caller vouches that the journal was durable up to known.
//
// Bytes that do not verify are a torn tail, and are cut, unless a later mark says that they had been synced. Then they
// are damage, and stay in place: damaged data fails when it is read, and a damaged op shows as a gap in the numbers
// that replay receives.
func Open(opts Options, from, known Position, replay Replayer) (*Journal, error) {
	j := &Journal{opts: opts, files: newSegments(opts)}
	j.syncDone.L = &j.mu
	if from.Byte < opts.Start { // The previous owner's writes since its last flush are not in this directory.
		from = Position{Epoch: max(from.Epoch, known.Epoch), Byte: opts.Start, Ops: from.Ops}
		known = from
	}
	r := recovery{j: j, replay: replay, writeOffset: from.Byte, ops: from.Ops, durable: known.Byte}
	latest, err := r.scan(from, known)
	if err == nil {
		err = j.startEpoch(latest+1, min(r.durable, r.writeOffset), r.writeOffset, r.ops)
	}
	if err != nil {
		j.files.close()
		return nil, err
	}
	return j, nil
}

// recovery decides which of the scanned records count.
type recovery struct {
	j      *Journal
	replay Replayer

	durable     int64     // every byte before this file offset had been synced
	undecided   []scanned // a gap that may yet prove to be damage, and what follows it
	writeOffset int64     // the end of the last accepted record
	ops         uint64
}

// scan replays the records from a position on, and returns the latest epoch that may have written anything.
func (r *recovery) scan(from, known Position) (Epoch, error) {
	files := r.j.files
	end, err := files.findFloor(r.j.opts)
	switch {
	case err != nil:
		return 0, err
	case end < known.Byte:
		return 0, errs.New(errs.ErrDamaged,
			"the journal ends before %s, which had been synced; restore the missing files", files.describe(known.Byte))
	}
	s := scanner{files: files, id: r.j.opts.ID, emit: r.consider, epoch: from.Epoch}
	if err := s.scanFiles(from.Byte, end); err != nil {
		return 0, err
	}
	r.writeOffset, r.ops = max(r.writeOffset, known.Byte), max(r.ops, known.Ops)
	return max(s.epoch, known.Epoch, address.MakeEpoch(r.j.opts.ID, r.j.opts.LastEpoch)), nil
}

func (r *recovery) consider(f scanned) error {
	if f.kind == mark {
		_, rest := cutUvarint(f.payload)
		synced, _ := cutUvarint(rest)
		r.durable = max(r.durable, int64(synced))
	}
	r.undecided = append(r.undecided, f)
	for len(r.undecided) > 0 {
		next := r.undecided[0]
		if next.kind == gap && next.end > r.durable {
			break
		}
		r.undecided = r.undecided[1:]
		if err := r.accept(next); err != nil {
			return err
		}
	}
	return nil
}

func (r *recovery) accept(f scanned) error {
	var err error
	switch f.kind {
	case Op:
		number, payload := cutUvarint(f.payload)
		r.ops, err = number+1, r.replay.Op(number, payload)
	case mark, seal:
		r.ops, _ = cutUvarint(f.payload)
	case Commit:
		err = r.replay.Commit(f.payload, Position{Epoch: f.epoch, Byte: f.end, Ops: r.ops})
	case Data:
	default:
		return nil
	}
	r.writeOffset = f.end
	return err
}

func cutUvarint(b []byte) (uint64, []byte) {
	v, n := binary.Uvarint(b)
	return v, b[max(n, 0):]
}

// startEpoch makes the recovered tail durable, then opens the epoch with a mark that is synced
// before any address is handed out. So an epoch that left a trace is never used again.
func (j *Journal) startEpoch(epoch Epoch, durable, writeOffset int64, ops uint64) error {
	if err := j.files.rewrite(durable, writeOffset); err != nil {
		return err
	}
	if err := j.files.syncer(writeOffset)(); err != nil {
		return errs.New(errs.ErrFailed, "sync the journal: %w", err)
	}
	if err := j.files.renewKey(writeOffset, j.opts); err != nil {
		return err
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	j.epoch, j.ops, j.space.allocated = epoch, ops, writeOffset
	j.began, j.bufStart = writeOffset, writeOffset
	j.written.Store(writeOffset)
	j.synced.Store(writeOffset)
	j.appendMark()
	j.syncLocally()
	return j.failure
}

// rewrite reads and writes again the bytes that may be only in the host's page cache. A failed fdatasync leaves such
// pages marked clean, so the next fdatasync covers them only if they are written again.
func (s *segments) rewrite(from, to int64) error {
	chunk := make([]byte, max(0, min(scanChunk, to-from)))
	for fileOffset := from; fileOffset < to; fileOffset += scanChunk {
		part := chunk[:min(scanChunk, to-fileOffset)]
		if err := s.readAt(part, fileOffset, keepCached); err != nil {
			return errs.New(errs.ErrFailed, "read the journal: %w", err)
		}
		if err := s.writeAt(part, fileOffset, keepCached); err != nil {
			return errs.New(errs.ErrFailed, "rewrite the journal's tail: %w", err)
		}
	}
	return nil
}
