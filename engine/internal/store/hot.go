package store

import (
	"encoding/binary"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/hot"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// This file keeps what is read repeatedly on the host, when the segment or the chunk that holds it goes.

// In each hotUpkeepInterval, the copies that are still in memory are stored, so that a crash loses few. Some slabs are
// also searched for data that has died, so that each is about once in hotPruneInterval.
const (
	hotUpkeepInterval = time.Minute
	hotPruneInterval  = time.Hour
)

// hotRanges opens a store's hot.Set at its first use. By then the store knows which history it continues.
type hotRanges struct {
	once     sync.Once
	set      *hot.Set
	keptUpAt atomic.Int64 // in Unix nanoseconds
}

// hotSet returns nil if the bucket is the folder, which is on the host already, and may do so once the store is closed.
func (s *Store) hotSet() *hot.Set {
	s.hot.once.Do(func() {
		if !s.InFolder() {
			s.hot.set = hot.Open(hot.Options{
				Cache: s.cache, Limit: hotShare(s.opts.CacheSize), Memory: s.opts.Memory / 16,
				History: s.flushedHistory, Continues: s.continuesHistory,
			})
			s.hot.keptUpAt.Store(s.opts.Now().UnixNano())
		}
	})
	return s.hot.set
}

// closeCache stores the hot copies that are still in memory, and closes the cache.
func (s *Store) closeCache() {
	s.hot.once.Do(func() {})
	if s.hot.set != nil {
		s.hot.set.Close()
	}
	s.cache.Close()
}

// flushedHistory names what the bucket holds: the place that it reaches, and the run that wrote up to there. An address
// alone does not name bytes across restarts, since a restored backup or bucket may use it again. The journal's identity
// is included because its start moves whenever the data directory gives up its own history for the bucket's.
func (s *Store) flushedHistory() (history []byte) {
	head, held := s.packs.Latest()
	run := head.Lineage.Before(held.End.Byte).Last()
	for _, n := range [...]uint64{
		uint64(s.dir.id.Journal), uint64(s.dir.id.Start), uint64(held.End.Byte), uint64(run.GetEpoch()), run.GetId(),
	} {
		history = binary.AppendUvarint(history, n)
	}
	return history
}

// continuesHistory reports whether the bucket is known to hold all that it held when flushedHistory named it.
func (s *Store) continuesHistory(history []byte) bool {
	in := wire.NewReader(history)
	id, start, place := journal.ID(in.Uint32()), in.Size(math.MaxInt64), in.Size(math.MaxInt64)
	run := &lineage.Run{Epoch: in.Uint32(), Id: in.Uint()}
	head, held := s.packs.Latest()
	return in.Finish("a slab's history") == nil && id == s.dir.id.Journal && start == s.dir.id.Start &&
		held.End.Byte >= place && run.GetId() != 0 && head.Lineage.Before(place).Last().GetId() == run.GetId()
}

func hotRange(lane record.Lane, p []byte, addr journal.Addr) hot.Range {
	return hot.Range{Range: journal.Range{Addr: addr, Len: int64(len(p))}, Lane: lane}
}

// isFlushed reports whether all of a range is from before the bucket's commit.
func (s *Store) isFlushed(r hot.Range) bool { return r.Next().Compare(s.Flushed().Limit(r.Lane)) <= 0 }

// copyHotRanges copies the hot ranges that a trim of the journal is about to leave only in the bucket.
func (s *Store) copyHotRanges(set *hot.Set, before int64, keep map[int64]bool) {
	before = max(s.wholeSegments(before), s.wholeSegments(s.journal.Floor()))
	if before == 0 || s.group != nil && s.divergesBefore(s.Flushed().End.Byte) {
		return
	}
	end := address.FromFileOffset(before + address.HeaderSize)
	s.markNodesInMemory(set, end)
	var leaving []hot.Range
	for _, r := range set.Uncopied(end) {
		first, last := address.ToFileOffset(r.Offset), address.ToFileOffset(r.End()-1)
		stays := keep[s.wholeSegments(first)] && keep[s.wholeSegments(last)]
		if !stays && s.journal.HoldsOffset(first) {
			leaving = append(leaving, r)
		}
	}
	if len(leaving) == 0 {
		return
	}
	s.withLiveness(func(isLive func(hot.Range) bool) {
		for _, r := range leaving {
			if !s.isFlushed(r) || !isLive(r) || copyHotRange(set, r, s.journal.ReadOnce) != nil {
				set.Forget(r)
			}
		}
	})
}

// copyHotRange reads a hot range that has no copy, and copies it if there is room.
func copyHotRange(set *hot.Set, r hot.Range, read func([]byte, journal.Addr) error) error {
	if !set.Admit(r) {
		return nil
	}
	data := bufpool.Get(int(r.Len))
	defer bufpool.Put(data)
	if err := read(data, r.Addr); err != nil {
		return err
	}
	set.Copy(r, data)
	return nil
}

// markNodesInMemory counts the tree nodes that were used last, and lie before an offset, as hot. Memory answers their
// reads, so they would never become hot otherwise, and hot data is of no use without them.
func (s *Store) markNodesInMemory(set *hot.Set, before int64) {
	room := hotShare(s.opts.CacheSize) / 8
	for _, addr := range s.trees.RecentlyUsed() {
		if room <= 0 {
			return
		}
		if addr.Offset >= before {
			continue
		}
		size := set.Touch(record.Nodes, addr)
		if size == 0 {
			node := s.trees.Encoded(addr)
			r := hotRange(record.Nodes, node, addr)
			size = r.Len
			set.Mark(r)
			if !s.journal.Holds(addr) && s.isFlushed(r) { // Otherwise it is copied with the rest of its segment.
				set.Copy(r, node)
			}
		}
		room -= size
	}
}

// withLiveness gives work a way to ask whether the last commit refers to any of a range. If the index cannot tell, the
// range counts as live.
func (s *Store) withLiveness(work func(isLive func(hot.Range) bool)) {
	commit, err := s.index.Snapshot()
	if err != nil {
		return
	}
	defer func() { _ = commit.Close() }() // The index reports its own failure at its next use.
	counting := commit.Applied.GetUncounted().Journal() != journal.Addr{}
	work(func(r hot.Range) bool { return counting || refersTo(commit, r) })
}

var errFound = errors.New("found") // ends a scan early

func refersTo(commit *index.Snapshot, r hot.Range) bool {
	from := r.Addr
	if r.Lane == record.Nodes { // The index finds a node by its start, and a hot range may be only the rest of one.
		from.Offset = max(0, from.Offset-hot.MaxRange)
	}
	partition := record.Partition{Home: r.Account.Home(), Lane: r.Lane}
	return commit.Live(partition, from, r.Next(), func(live journal.Range) error {
		if live.Overlaps(r.Range) {
			return errFound
		}
		return nil
	}) != nil
}

func (s *Store) keepUpHotSetIfDue(set *hot.Set) {
	now := s.opts.Now().UnixNano()
	if now-s.hot.keptUpAt.Load() < int64(hotUpkeepInterval) {
		return
	}
	s.hot.keptUpAt.Store(now)
	s.withLiveness(func(isLive func(hot.Range) bool) {
		set.PruneSome(isLive, int(hotPruneInterval/hotUpkeepInterval))
	})
	set.Store()
}
