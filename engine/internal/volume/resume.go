package volume

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file applies ops to a volume's resume record, from which the resume report is made. The record lists the
// sessions that may be writing, called writers, and says how the last one ended and which tries have run.

// MaxOpenListed is the most files that a report names as having been open for writing.
const MaxOpenListed = 1000

// Resume returns the volume's resume record, which must not be changed and may be nil. It is guarded as the tree is.
func (v *Volume) Resume() *record.Resume { return v.resume }

// editResume returns the resume record, to change.
func (v *Volume) editResume() *record.Resume {
	if v.resume == nil {
		v.resume = &record.Resume{}
	}
	return v.resume
}

// IsUnvisitedCheckpoint reports whether the volume is a checkpoint on which no session has been opened.
func (v *Volume) IsUnvisitedCheckpoint() bool { return v.IsCheckpoint() && !v.resume.GetVisited() }

// findWriter returns the writer with an id, or nil.
func (v *Volume) findWriter(id uint64) *record.Writer {
	for _, w := range v.resume.GetWriters() {
		if w.GetId() == id {
			return w
		}
	}
	return nil
}

// findRemoteWriter returns the writer that has a lease, or nil.
func (v *Volume) findRemoteWriter(lease uint64) *record.Writer {
	for _, w := range v.resume.GetWriters() {
		if lease != 0 && w.GetLease() == lease {
			return w
		}
	}
	return nil
}

// noteWriteTime follows each edit that a user has made.
func (v *Volume) noteWriteTime(edit *record.Edit) {
	r := v.editResume()
	r.WrittenUnixNano = max(r.GetWrittenUnixNano(), edit.GetUnixNano())
	if w := v.findRemoteWriter(edit.GetStep().GetLease()); w != nil {
		w.WrittenUnixNano = edit.GetUnixNano()
	}
}

// ApplyResume applies the part of an op that changes the resume record.
func (v *Volume) ApplyResume(change *record.ResumeChange) {
	r, try := v.editResume(), change.GetTry()
	r.Events = max(r.GetEvents(), change.GetBegins().GetId(), change.GetEnding().GetEvent())
	r.Events = max(r.GetEvents(), try.GetId(), try.GetEvent())
	r.Visited = r.GetVisited() || change.GetVisited()
	if w := change.GetBegins(); w != nil {
		r.Writers = append(r.Writers, w)
	}
	// The writer is missing if the journal had no room for its beginning.
	if w := v.findWriter(change.GetWriter()); w != nil {
		applyOpenFile(w, change)
	}
	if change.GetEnding() != nil {
		rememberLapse(r, change)
		applyEnding(r, change.GetEnds(), change.GetEnding())
	}
	if lease := change.GetRecovered(); lease != 0 {
		withdrawLapse(r, lease)
	}
	if try != nil {
		applyTry(r, try)
	}
	v.group.MarkChanged(v.ID())
}

func applyOpenFile(w *record.Writer, change *record.ResumeChange) {
	switch {
	case change.GetClosed() != 0:
		w.Open = slices.DeleteFunc(w.Open, func(ino uint64) bool { return ino == change.GetClosed() })
	case len(w.GetOpen()) < MaxOpenListed:
		w.Open = append(w.Open, change.GetOpened())
	default:
		w.MoreOpen = true
	}
}

func applyTry(r *record.Resume, try *record.Try) {
	if try.GetOutcome() == "" {
		r.Running = try
		return
	}
	r.Running, r.LastTry = nil, try
	if Interrupted(Outcome(try.GetOutcome())) {
		r.InterruptedTry = try
	}
}

// applyEnding removes the writers that have ended. An earlier ending that was not clean stays in the report until a
// session ends that began after it. If a session that was already running at that time also ends badly, the two endings
// are combined.
func applyEnding(r *record.Resume, ended []uint64, ending *record.Ending) {
	r.Writers = slices.DeleteFunc(r.Writers, func(w *record.Writer) bool { return slices.Contains(ended, w.GetId()) })
	newest, last := slices.Max(append([]uint64{0}, ended...)), r.GetLast()
	if newest > r.GetInterruptedTry().GetEvent() {
		r.InterruptedTry = nil
	}
	switch {
	case newest > last.GetEvent() || last.GetHow() == record.How_HOW_CLEAN:
		r.Last = ending
	case ending.GetHow() != record.How_HOW_CLEAN:
		r.Last = combineEndings(last, ending)
	}
}

// combineEndings returns an ending with the worse news of each kind.
func combineEndings(earlier, later *record.Ending) *record.Ending {
	both, open := proto.CloneOf(later), slices.Concat(earlier.GetOpen(), later.GetOpen())
	both.How = max(earlier.GetHow(), later.GetHow())
	both.Open = open[:min(len(open), MaxOpenListed)]
	both.MoreOpen = earlier.GetMoreOpen() || later.GetMoreOpen() || len(open) > MaxOpenListed
	both.SurvivedUnixNano = min(earlier.GetSurvivedUnixNano(), later.GetSurvivedUnixNano())
	return both
}
