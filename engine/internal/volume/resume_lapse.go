package volume

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// A lease that expires is reported as a crash, but its client may come back and replay all that the volume lacks. Its
// session has then not ended after all, and this file takes the crash out of the resume record again.

const (
	// lapseFormat is the first storage format in which an ending can be taken back.
	lapseFormat = 2
	// maxLapses is how many endings of one volume can be.
	maxLapses = 8
)

// rememberLapse is called before a change's ending is applied. Any ending but a lapse makes the earlier ones final.
func rememberLapse(r *record.Resume, change *record.ResumeChange) {
	if change.GetLapsed() == 0 || len(r.GetLapses()) == maxLapses {
		r.Lapses, r.BeforeLapses = nil, nil
	}
	if change.GetLapsed() == 0 {
		return
	}
	if len(r.GetLapses()) == 0 {
		r.BeforeLapses = r.GetLast()
	}
	r.Lapses = append(r.Lapses, &record.Lapse{
		Lease: change.GetLapsed(), Writer: change.GetEnds()[0], Ending: change.GetEnding(),
	})
}

// withdrawLapse makes the last ending what it would have been if a lease had not expired.
func withdrawLapse(r *record.Resume, lease uint64) {
	i := findLapse(r, lease)
	if i < 0 {
		return
	}
	r.Last, r.Lapses = r.GetBeforeLapses(), slices.Delete(r.Lapses, i, i+1)
	for _, lapse := range r.GetLapses() {
		applyEnding(r, []uint64{lapse.GetWriter()}, lapse.GetEnding())
	}
	if len(r.GetLapses()) == 0 {
		r.BeforeLapses = nil
	}
}

func findLapse(r *record.Resume, lease uint64) int {
	return slices.IndexFunc(r.GetLapses(), func(lapse *record.Lapse) bool { return lapse.GetLease() == lease })
}

// noteRecovery records that the session's client has lost nothing by any expiry of its lease. It needs the volume
// locked for writing, and takes the barrier itself.
func (s *Session) noteRecovery() {
	v := s.volume
	v.group.Barrier.RLock()
	defer v.group.Barrier.RUnlock()
	if findLapse(v.resume, s.remote.ID()) >= 0 {
		v.note(journal.Freeing, &record.ResumeChange{Recovered: s.remote.ID()})
	}
}
