package compare

import (
	"errors"
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// A Footprint looks at no more than maxFootprintKeys keys, and keeps no more than maxFootprintRanges ranges, which
// take 8 MiB.
const (
	maxFootprintKeys   = 1 << 21
	maxFootprintRanges = 1 << 18
)

// ErrFootprintFull means that a Footprint has reached its limit on time or on memory.
var ErrFootprintFull = errors.New("the trees are too large to measure in full")

// Footprint measures how much of one account's data some trees refer to. Data that they share counts once.
type Footprint struct {
	Trees   *tree.Store
	Account address.Account

	ranges []address.Range
	keys   int
}

// Add counts a tree. It skips what that shares with counted, which is either empty or a tree that has been added.
// After a failure, Bytes is still a lower bound.
func (f *Footprint) Add(root, counted tree.Ref) error {
	opened := f.Trees.Open(root)
	items := opened.Waiting()
	return f.Trees.Diff(counted, root, func(key []byte) error {
		f.keys++
		if f.keys > maxFootprintKeys || len(f.ranges) == maxFootprintRanges {
			return ErrFootprintFull
		}
		item, _, err := items.Get(key)
		if item.Data.Len > 0 && item.Data.Account == f.Account {
			f.ranges = append(f.ranges, item.Data)
		}
		return err
	})
}

// Bytes returns the size of the data that has been counted.
func (f *Footprint) Bytes() (total int64) {
	slices.SortFunc(f.ranges, func(a, b address.Range) int { return a.Compare(b.Addr) })
	var countedTo address.Addr
	for _, r := range f.ranges {
		fresh := r.Clip(countedTo, address.Last)
		if fresh.Len > 0 {
			total += fresh.Len
			countedTo = fresh.Next()
		}
	}
	return total
}
