package replica

import (
	"slices"
	"sort"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
)

// Raft never sees a batch's bytes, so it never copies them or waits for a disk. An entry's data is a placeholder, with
// one byte for each placeholderScale bytes of the batch, so Raft's flow control still works.
const placeholderScale = 1 << 10

var placeholder [maxInflight / placeholderScale]byte

// log is where each batch lies in the journal. It includes those that are still to be written, and is
// Raft's Storage.
type log struct {
	base    *Base
	last    journal.Batch
	ends    []int64 // of each batch after the base
	terms   []termStart
	lineage lineage.Lineage
	commits []uint64          // the batches that hold commit records
	notes   map[uint64][]byte // by index
	hard    *pb.HardState     // at the start
}

// termStart is the first batch of a term.
type termStart struct{ first, term uint64 }

func newLog(base *Base) *log {
	p := base.GetPoint()
	return &log{
		base: base, last: p.batch(), terms: []termStart{{p.GetIndex(), p.GetTerm()}}, lineage: base.runs(),
		notes: map[uint64][]byte{},
	}
}

func (l *log) baseIndex() uint64 { return l.base.GetPoint().GetIndex() }

func (l *log) append(b journal.Batch) {
	if b.Term != l.last.Term {
		l.terms, l.lineage = append(l.terms, termStart{b.Index, b.Term}), l.lineage.With(runOf(b))
	}
	if b.HasCommit {
		l.commits = append(l.commits, b.Index)
	}
	if b.Note != nil {
		l.notes[b.Index] = b.Note
	}
	l.ends, l.last = append(l.ends, b.End), b
}

// at describes the base, or a batch after it. The result's Ops is not set.
func (l *log) at(index uint64) journal.Batch {
	later := sort.Search(len(l.terms), func(i int) bool { return l.terms[i].first > index })
	b := journal.Batch{Index: index, Term: l.terms[later-1].term, End: l.base.GetPoint().GetPlace()}
	if i := index - l.baseIndex(); i > 0 {
		b.Start, b.End = b.End, l.ends[i-1]
		if i > 1 {
			b.Start = l.ends[i-2]
		}
	}
	return b
}

// holds reports whether a batch after the base has the given index and term.
func (l *log) holds(index, term uint64) bool {
	return l.baseIndex() < index && index <= l.last.Index && l.at(index).Term == term
}

// endingBy returns the index of the last batch that ends at or before an offset, or else the base's index.
func (l *log) endingBy(offset int64) uint64 {
	return l.baseIndex() + uint64(sort.Search(len(l.ends), func(i int) bool { return l.ends[i] > offset }))
}

// truncate drops the batches after an index. More must be appended next.
func (l *log) truncate(index uint64) {
	l.last, l.ends = l.at(index), l.ends[:index-l.baseIndex()]
	l.terms = slices.DeleteFunc(l.terms, func(r termStart) bool { return r.first > index })
	l.lineage = l.lineage.Before(l.last.End)
	l.forget(func(i uint64) bool { return i > index })
}

// compact moves the base up.
func (l *log) compact(base *Base) {
	p := base.GetPoint()
	l.ends = slices.Clone(l.ends[p.GetIndex()-l.baseIndex():])
	later := slices.DeleteFunc(l.terms, func(r termStart) bool { return r.first <= p.GetIndex() })
	l.base, l.terms = base, slices.Insert(later, 0, termStart{p.GetIndex(), p.GetTerm()})
	l.forget(func(i uint64) bool { return i <= p.GetIndex() })
}

func (l *log) forget(gone func(index uint64) bool) {
	l.commits = slices.DeleteFunc(l.commits, gone)
	for index := range l.notes {
		if gone(index) {
			delete(l.notes, index)
		}
	}
}

// lastNote returns the index of the last change of members up to an index, or zero.
func (l *log) lastNote(upTo uint64) (last uint64) {
	for index := range l.notes {
		if index <= upTo {
			last = max(last, index)
		}
	}
	return last
}

// membersAt returns the members and the settings as of an index.
func (l *log) membersAt(index uint64) (*Members, error) {
	if last := l.lastNote(index); last != 0 {
		_, members, err := decodeChange(l.notes[last])
		return members, err
	}
	return l.base.members(), nil
}

func (b *Base) members() *Members {
	return &Members{Members: b.GetMembers(), Settings: b.GetSettings()}
}

func entryOf(b journal.Batch) *pb.Entry {
	if b.Note != nil {
		return &pb.Entry{Index: &b.Index, Term: &b.Term, Type: pb.EntryConfChangeV2.Enum(), Data: b.Note}
	}
	size := min(1+(b.End-b.Start)/placeholderScale, int64(len(placeholder)))
	return &pb.Entry{Index: &b.Index, Term: &b.Term, Data: placeholder[:size]}
}

// InitialState is part of raft.Storage, as are the rest.
func (l *log) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return l.hard, memberList(l.base.GetMembers()).confState(), nil
}

func (l *log) FirstIndex() (uint64, error) { return l.baseIndex() + 1, nil }
func (l *log) LastIndex() (uint64, error)  { return l.last.Index, nil }

func (l *log) Term(index uint64) (uint64, error) {
	if index < l.baseIndex() {
		return 0, raft.ErrCompacted
	}
	if index > l.last.Index {
		return 0, raft.ErrUnavailable
	}
	return l.at(index).Term, nil
}

func (l *log) Entries(lo, hi, maxSize uint64) (entries []*pb.Entry, err error) {
	if lo <= l.baseIndex() {
		return nil, raft.ErrCompacted
	}
	if hi > l.last.Index+1 {
		return nil, raft.ErrUnavailable
	}
	for size := uint64(0); lo < hi; lo++ {
		b := l.at(lo)
		b.Note = l.notes[lo]
		entry := entryOf(b)
		size += uint64(proto.Size(entry))
		if size > maxSize && len(entries) > 0 {
			break
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

func (l *log) Snapshot() (*pb.Snapshot, error) { return snapshotOf(l.base) }

func snapshotOf(base *Base) (*pb.Snapshot, error) {
	data, err := proto.Marshal(base)
	return &pb.Snapshot{Data: data, Metadata: &pb.SnapshotMetadata{
		Index: new(base.GetPoint().GetIndex()), Term: new(base.GetPoint().GetTerm()),
		ConfState: memberList(base.GetMembers()).confState(),
	}}, err
}
