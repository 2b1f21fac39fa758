// Package lineage tells whether two copies of a journal hold the same history.
//
// A length cannot tell that. Two servers that start from the same backup write different bytes at the same places,
// and even under the same epoch. So each run draws a random id, and each copy of the journal lists the runs that wrote
// it. Two copies hold the same bytes up to a place if the same run wrote the last of those bytes in both.
package lineage

import (
	"cmp"
	"math/rand/v2"
	"slices"
)

// maxRuns bounds a Lineage. Nothing is known of the places before its first run.
const maxRuns = 64

// Lineage is the latest runs of one copy of a journal, oldest first. It is replaced, never changed.
type Lineage []*Run

// NewID returns a random id for a run. It is never zero.
func NewID() uint64 { return 1 + rand.Uint64()>>1 }

// Last returns the newest run, or nil.
func (l Lineage) Last() *Run {
	if len(l) == 0 {
		return nil
	}
	return l[len(l)-1]
}

// Before returns the runs that wrote anything before a place.
func (l Lineage) Before(place int64) Lineage {
	for len(l) > 0 && l.Last().GetStart() >= place {
		l = l[:len(l)-1]
	}
	return slices.Clip(l)
}

// With returns the lineage that a new run continues, with that run at its end.
func (l Lineage) With(run *Run) Lineage {
	l = append(l.Before(run.GetStart()), run)
	return l[max(0, len(l)-maxRuns):]
}

// OfEpoch returns the run with the given epoch, or nil.
func (l Lineage) OfEpoch(epoch uint32) *Run {
	for _, run := range l {
		if run.GetEpoch() == epoch {
			return run
		}
	}
	return nil
}

// Witness returns a run whose id identifies the bytes of an epoch, or nil if there is none. Any two journals that list
// that run agree on those bytes.
//
// It is the run that wrote the epoch, if that is listed and has an id. Otherwise any later run will do, since all that
// came before a run was settled when its id was drawn. The choice among those changes as seldom as it can.
func (l Lineage) Witness(epoch uint32) *Run {
	isUnfit := func(r *Run) bool { return r.GetId() == 0 || r.GetEpoch() < epoch }
	candidates := slices.DeleteFunc(slices.Clone(l), isUnfit)
	switch {
	case len(candidates) == 0:
		return nil
	case len(l) == maxRuns && epoch < l[0].GetEpoch():
		// Each new run now pushes the oldest out, whereas the lowest id lasts for about maxRuns/2 of them.
		return slices.MinFunc(candidates, func(a, b *Run) int { return cmp.Compare(a.GetId(), b.GetId()) })
	default:
		return candidates[0]
	}
}

// Is reports whether two runs are the same one. A run with no id is known only by its epoch.
func (r *Run) Is(other *Run) bool {
	return r.GetEpoch() == other.GetEpoch() && (r.GetId() == other.GetId() || r.GetId() == 0 || other.GetId() == 0)
}

// Verdict is the outcome of comparing two lineages.
type Verdict int

const (
	// Unknown means that one of the lineages does not reach back far enough.
	Unknown Verdict = iota
	// Same means that both journals hold the same bytes, as far as both of them go.
	Same
	// Different means that the journals have parted.
	Different
)

// Compare judges two journals up to a place.
func Compare(a, b Lineage, place int64) Verdict {
	first, second := a.Before(place).Last(), b.Before(place).Last()
	switch {
	case first == nil || second == nil:
		return Unknown
	case first.Is(second):
		return Same
	default:
		return Different
	}
}
