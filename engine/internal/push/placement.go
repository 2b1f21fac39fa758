package push

import (
	"cmp"
	"math"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// A disk's checkpoints are in order of id: that is how its log is sorted, and how its last good one and a merge's base
// are found. So a checkpoint that is pushed before older ones leaves some ids free below its own, for them to take.

// maxIDsLeftFree bounds the ids that one push can use up in that way.
const maxIDsLeftFree = 10_000

// slot is an offered checkpoint, as the receiver sees it.
type slot struct {
	*Offered
	// copy is the record of its copy in the receiver's disk, or nil.
	copy *record.Entry
	// requested is set if it is to be added, unless it has a copy.
	requested bool

	// The function place sets the rest. A slot that is added gets the given id, or a new one if that is zero.
	added         bool
	id            uint64
	idsFreeBefore uint64
	// inOrder is false if a later checkpoint has a lower id. A good mark would then make it the last good one.
	inOrder bool
}

// place decides which of a disk's checkpoints are added, and where. One that is older than a copy, and for which no id
// was left free, has been here before and was removed. It is not added again, unless it is the head.
func place(slots []*slot, head *slot) {
	newest := -1
	for i, s := range slots {
		s.added, s.id, s.idsFreeBefore = false, 0, s.copy.GetIdsFreeBefore()
		if s.copy != nil {
			newest, s.id = i, s.copy.GetId()
		}
	}
	placeOlder(slots[:newest+1])
	var passed, leftFree uint64
	for _, s := range slots[newest+1:] {
		if !s.requested {
			passed++
			continue
		}
		s.added, s.idsFreeBefore = true, min(passed, maxIDsLeftFree-leftFree)
		passed, leftFree = 0, leftFree+s.idsFreeBefore
	}
	head.added = head.copy == nil
	lowest := uint64(math.MaxUint64) // among the later ones
	for _, s := range slices.Backward(slots) {
		id := cmp.Or(s.id, math.MaxUint64)
		s.inOrder, lowest = id <= lowest, min(lowest, id)
	}
}

// placeOlder is given slots of which the last has a copy.
func placeOlder(slots []*slot) {
	var next *slot    // the nearest newer one that has an id
	var passed uint64 // those between this one and that
	for _, s := range slices.Backward(slots) {
		switch {
		case s.copy != nil:
		case s.requested && passed < next.idsFreeBefore:
			s.added, s.id = true, next.id-passed-1
			s.idsFreeBefore, next.idsFreeBefore = next.idsFreeBefore-passed-1, passed
		default:
			passed++
			continue
		}
		next, passed = s, 0
	}
}
