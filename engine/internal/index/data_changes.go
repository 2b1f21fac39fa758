package index

import (
	"cmp"
	"iter"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// lookAhead is how far a comparison of two leaves searches for the next range that they have in common.
const lookAhead = 4

// dataChange adds to the count of every byte in a range.
type dataChange struct {
	journal.Range
	by int64
}

// dataChanges adds up an update's changes to the counts of data.
//
// A small write makes a new leaf and releases the old one, and the two differ in one range of a hundred. So each leaf
// is held back until another version of it comes, and the two are compared in order. That costs far less than looking
// each range up in a table. The sum is right whichever leaves are compared; a poor match only cancels less.
type dataChanges struct {
	settled []dataChange
	held    [][]dataChange
	// heldWith finds a held leaf by the address of its first or its last range.
	heldWith map[journal.Addr]int
	spare    []dataChange
}

func (d *dataChanges) add(r journal.Range, by int64) { d.settle(dataChange{r, by}) }

func (d *dataChanges) settle(changes ...dataChange) {
	for _, c := range changes {
		if c.by != 0 {
			d.settled = append(d.settled, c)
		}
	}
}

// addLeaf adds to the counts of a leaf's ranges, which are in the order of their keys.
func (d *dataChanges) addLeaf(ranges []journal.Range, by int64) {
	if len(ranges) == 0 {
		return
	}
	first, last := ranges[0].Addr, ranges[len(ranges)-1].Addr
	at, found := d.heldWith[first]
	if !found {
		at, found = d.heldWith[last]
	}
	if !found {
		at, d.held = len(d.held), append(d.held, nil)
	}
	if d.heldWith == nil {
		d.heldWith = map[journal.Addr]int{}
	}
	d.heldWith[first], d.heldWith[last] = at, at

	earlier, sums := d.held[at], slices.Grow(d.spare[:0], len(ranges))
	missed := 0 // ranges since the last match, each of which may have replaced one
	for _, r := range ranges {
		sum := dataChange{r, by}
		for i := range min(lookAhead+missed, len(earlier)) {
			if earlier[i].Range == r {
				sum.by += earlier[i].by
				d.settle(earlier[:i]...)
				earlier, missed = earlier[i+1:], -1
				break
			}
		}
		missed++
		sums = append(sums, sum)
	}
	d.settle(earlier...)
	d.held[at], d.spare = sums, d.held[at]
}

// take returns all the changes, in no order. They may overlap.
func (d *dataChanges) take() []dataChange {
	n := 0
	for _, leaf := range d.held {
		for _, c := range leaf {
			if c.by != 0 {
				n++
			}
		}
	}
	d.settled = slices.Grow(d.settled, n+n/4) // Some will be cut where windows meet.
	for _, leaf := range d.held {
		d.settle(leaf...)
	}
	all := d.settled
	*d = dataChanges{}
	return all
}

// byWindow yields each window that the changes touch, in the order of the windows' keys, with its part of them. The
// runs are valid until the next window. It reuses the slice that it is given.
func byWindow(changes []dataChange) iter.Seq2[window, runs] {
	for i := 0; i < len(changes); i++ { // The rest of a range that crosses windows gets its own turn.
		c := changes[i]
		if fits := windowSize - c.Offset%windowSize; fits < c.Len {
			changes[i].Len = fits
			changes = append(changes, dataChange{c.Slice(fits, c.Len-fits), c.by})
		}
	}
	slices.SortFunc(changes, func(a, b dataChange) int {
		if a.Account != b.Account && a.Account.Home() != b.Account.Home() {
			return cmp.Compare(a.Account.Home(), b.Account.Home())
		}
		if a.Epoch != b.Epoch {
			return cmp.Compare(a.Epoch, b.Epoch)
		}
		return cmp.Compare(a.Offset/windowSize, b.Offset/windowSize)
	})
	return func(yield func(window, runs) bool) {
		var parts runs
		for i, c := range changes {
			w := c.window()
			parts = append(parts, run{c.Offset - w.start.Offset, c.End() - w.start.Offset, c.by, c.Account})
			if i+1 < len(changes) && changes[i+1].window() == w {
				continue
			}
			if !yield(w, parts) {
				return
			}
			parts = parts[:0]
		}
	}
}

func (c dataChange) window() window { return windowOf(c.Account.Home(), c.Addr) }
