package journal

import (
	"encoding/binary"

	"github.com/coppicefs/coppice/internal/disk/address"
)

// In a cluster the journal is also Raft's log. It is cut into batches, each of which is one entry, and
// lies at the same file offset on every replica. A batch ends with a seal, so one fdatasync stores both the
// records and what Raft must know of them. The term that wrote a batch is its fragments' epoch.

// Batch describes the records from one seal to the next.
type Batch struct {
	Index, Term uint64
	// PrevTerm is the term of the previous batch. As in Raft, two logs that agree on one batch agree on all before it.
	PrevTerm   uint64
	Start, End int64
	Ops        uint64 // the number of op records in the journal before End
	// Note is set on a batch that changes the cluster's members.
	Note      []byte
	HasCommit bool
	// RunID is set on the batch that opens a term. It distinguishes two terms that have the same number.
	RunID uint64
}

// Follows reports whether a batch is the one after prev.
func (b Batch) Follows(prev Batch) bool {
	return b.Index == prev.Index+1 && b.PrevTerm == prev.Term && b.Start == prev.End
}

// next returns the empty batch that follows b in the given term.
func (b Batch) next(term uint64) Batch {
	return Batch{Index: b.Index + 1, Term: term, PrevTerm: b.Term, Start: b.End, Ops: b.Ops}
}

// appendSeal frames the batch's seal onto buf, whose end lies at fileOffset, and sets its End.
func (b *Batch) appendSeal(buf []byte, fileOffset int64, id ID) []byte {
	var payload []byte
	for _, n := range [...]uint64{b.Ops, b.Index, b.PrevTerm} {
		payload = binary.AppendUvarint(payload, n)
	}
	sealed, _ := appendRecord(buf, fileOffset, address.MakeEpoch(id, uint32(b.Term)), seal, append(payload, b.Note...))
	b.End = fileOffset + int64(len(sealed)-len(buf))
	return sealed
}

// Opening returns the batch with which a term begins, and its bytes. The run's id is appended to a mark whose synced
// offset is zero, so a reader that does not know of runs ignores it.
func (c *Copy) Opening(prev Batch, term, runID uint64) (Batch, []byte) {
	b := prev.next(term)
	b.RunID = runID
	var payload []byte
	for _, n := range [...]uint64{b.Ops, 0, runID} {
		payload = binary.AppendUvarint(payload, n)
	}
	bytes, _ := appendRecord(nil, b.Start, address.MakeEpoch(c.opts.ID, uint32(term)), mark, payload)
	bytes = b.appendSeal(bytes, b.Start+int64(len(bytes)), c.opts.ID)
	return b, bytes
}

// batcher gathers scanned records into batches.
type batcher struct {
	// emit receives each batch, and whether all of its bytes verified. If they did not, the batch's Start is the last
	// file offset that is known to be sound.
	emit func(b Batch, sound bool) error

	next    Batch
	damaged bool
}

func (g *batcher) add(f scanned) error {
	term := uint64(f.epoch.Number())
	g.damaged = g.damaged || f.kind == gap || g.next.Term != 0 && g.next.Term != term
	g.next.Term, g.next.HasCommit = term, g.next.HasCommit || f.kind == Commit
	if f.kind == mark {
		_, rest := cutUvarint(f.payload)
		_, rest = cutUvarint(rest)
		g.next.RunID, _ = cutUvarint(rest)
	}
	if f.kind != seal {
		return nil
	}
	b, sound, rest := g.next, !g.damaged, f.payload
	for _, n := range [...]*uint64{&b.Ops, &b.Index, &b.PrevTerm} {
		*n, rest = cutUvarint(rest)
	}
	b.End = f.end
	if len(rest) > 0 {
		b.Note = rest
	}
	g.next, g.damaged = Batch{Start: f.end}, false
	return g.emit(b, sound)
}

// Verify checks and describes the batches in bytes, which lie at the file offset start. They must be whole and
// consecutive. If one is damaged, Verify returns the batches before it along with the error.
func (c *Copy) Verify(bytes []byte, start int64) (batches []Batch, err error) {
	g := batcher{next: Batch{Start: start}, emit: func(b Batch, sound bool) error {
		if !sound || len(batches) > 0 && !b.Follows(batches[len(batches)-1]) {
			return c.files.damageAt(b.Start)
		}
		batches = append(batches, b)
		return nil
	}}
	s := scanner{id: c.opts.ID, emit: g.add}
	err = s.scanBytes(bytes, start)
	if err == nil && (len(batches) == 0 || g.next.Start != start+int64(len(bytes))) {
		err = c.files.damageAt(g.next.Start)
	}
	return batches, err
}

// Replay passes on the ops and commits that end after a file offset, from verified batches that lie at start.
func (c *Copy) Replay(bytes []byte, start, after int64, replay Replayer) error {
	var records []scanned
	var ops uint64 // the number of ops in records
	s := scanner{id: c.opts.ID, emit: func(f scanned) error {
		if f.kind == Op {
			ops++
		}
		if f.kind == Op || f.kind == Commit {
			records = append(records, f)
		}
		if f.kind != seal {
			return nil
		}
		total, _ := cutUvarint(f.payload)
		err := replayRecords(records, total-ops, after, replay)
		records, ops = records[:0], 0
		return err
	}}
	return s.scanBytes(bytes, start)
}

func replayRecords(records []scanned, ops uint64, after int64, replay Replayer) (err error) {
	for i := 0; i < len(records) && err == nil; i++ {
		switch f := records[i]; {
		case f.kind == Op:
			ops++
			if f.end > after {
				err = replay.Op(cutUvarint(f.payload))
			}
		case f.end > after:
			err = replay.Commit(f.payload, Position{Epoch: f.epoch, Byte: f.end, Ops: ops})
		}
	}
	return err
}
