package volume

import (
	"errors"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file journals what sessions do to the resume record. A session that may write is in the journal before its first
// write, and its ending follows its last write. So a session that a start finds with no ending has crashed, and an
// ending that survives has all of its session's writes before it.
//
// Unless it says otherwise, each function here needs the volume's lock and the barrier, or the exclusive barrier.

// maxListedPath bounds the size of the record. A longer path is looked up again for each report.
const maxListedPath = 256

// Truncate cuts text to at most n bytes, and drops whatever is not UTF-8, so that a record can hold it.
func Truncate(text string, n int) string { return strings.ToValidUTF8(text[:min(len(text), n)], "") }

// note journals and applies a change to the resume record. If the journal refuses the change, it is kept only in
// memory: such a journal refuses writes too, and must not stop reads.
func (v *Volume) note(priority journal.Priority, change *record.ResumeChange) {
	if v.Removed() {
		return
	}
	change.Entry = v.ID()
	if !v.group.ReadOnly {
		end, err := v.group.Store.AppendOp(&record.Op{Resume: change}, priority)
		if err == nil {
			v.lastNote.Store(end.Byte)
		}
	}
	v.ApplyResume(change)
}

// NoteBeginning records that a session which may write has begun. It also marks a checkpoint as visited.
func (s *Session) NoteBeginning() {
	v := s.volume
	if v.IsUnvisitedCheckpoint() {
		v.note(journal.Freeing, &record.ResumeChange{Visited: true})
	}
	if s.readOnly {
		return
	}
	var lease uint64
	if s.remote != nil {
		lease = s.remote.ID()
	}
	w := v.findRemoteWriter(lease) // A lease is one writer, however often it connects.
	if w == nil {
		w = &record.Writer{
			Id: v.resume.GetEvents() + 1, Lease: lease, Holder: Truncate(s.holder, vfs.MaxHolder),
			BeganUnixNano: v.group.Now().UnixNano(),
		}
		v.note(journal.Freeing, &record.ResumeChange{Begins: w})
	}
	s.writerID = w.GetId()
}

// noteEnding records how a session in this process has ended.
func (s *Session) noteEnding(how record.How) {
	v := s.volume
	if w := v.findWriter(s.writerID); w != nil {
		v.endWriters([]*record.Writer{w}, how, v.group.Now().UnixNano())
	}
}

// NoteRemoteEnding records how the lease of a remote session has ended. If it has lapsed, its client may return.
func (s *Session) NoteRemoteEnding(how record.How, lapsed bool) {
	v := s.volume
	w := v.findRemoteWriter(s.remote.ID())
	if w == nil {
		return
	}
	survived := max(w.GetBeganUnixNano(), w.GetWrittenUnixNano())
	_, mayHaveWritesToReplay := v.reconnecting[s]
	switch {
	case how == record.How_HOW_CLEAN:
		survived = v.group.Now().UnixNano()
	case !mayHaveWritesToReplay:
		survived = max(survived, v.group.Now().Add(-s.remote.Silence()).UnixNano())
	}
	change := v.endingOf([]*record.Writer{w}, how, survived)
	if lapsed && v.group.Store.Format() >= lapseFormat {
		change.Lapsed = s.remote.ID()
	}
	v.note(journal.Freeing, change)
}

// EndWritersOfLastRun records how the sessions ended that a start has found in the resume record, except for those that
// go on. Every write from before the time survived is known to be there.
func (v *Volume) EndWritersOfLastRun(how record.How, survived int64, goesOn func(*record.Writer) bool) {
	ended := slices.DeleteFunc(slices.Clone(v.resume.GetWriters()), goesOn)
	if len(ended) > 0 {
		v.endWriters(ended, how, max(survived, ended[len(ended)-1].GetBeganUnixNano()))
	}
}

// EndLocalWriters records that a shutdown has interrupted the sessions in this process. The caller holds no lock.
func (v *Volume) EndLocalWriters() {
	v.Lock()
	defer v.Unlock()
	v.group.Barrier.RLock()
	defer v.group.Barrier.RUnlock()
	local := slices.DeleteFunc(slices.Clone(v.resume.GetWriters()), func(w *record.Writer) bool {
		return w.GetLease() != 0
	})
	if len(local) > 0 {
		v.endWriters(local, record.How_HOW_INTERRUPTED, v.group.Now().UnixNano())
	}
}

func (v *Volume) endWriters(writers []*record.Writer, how record.How, survived int64) {
	v.note(journal.Freeing, v.endingOf(writers, how, survived))
}

// FenceWriters returns the part of an op that ends all of the volume's writers as fenced, or nil if it has none.
func (v *Volume) FenceWriters(survived int64) *record.ResumeChange {
	if len(v.resume.GetWriters()) == 0 {
		return nil
	}
	return v.endingOf(v.resume.GetWriters(), record.How_HOW_FENCED, survived)
}

// endingOf returns the change that ends one or more writers.
func (v *Volume) endingOf(writers []*record.Writer, how record.How, survived int64) *record.ResumeChange {
	newest := writers[len(writers)-1]
	ending := &record.Ending{
		Event: v.resume.GetEvents() + 1, How: how, Holder: newest.GetHolder(),
		Breaks:        v.group.lastBreak.GetEnding().GetBreaks(),
		BeganUnixNano: newest.GetBeganUnixNano(), EndedUnixNano: v.group.Now().UnixNano(), SurvivedUnixNano: survived,
	}
	change := &record.ResumeChange{Entry: v.ID(), Ending: ending}
	for _, w := range writers {
		change.Ends = append(change.Ends, w.GetId())
		if len(w.GetOpen()) > 0 && how == record.How_HOW_CLEAN {
			ending.How = record.How_HOW_INTERRUPTED
		}
		v.listOpenFiles(ending, w)
	}
	return change
}

// listOpenFiles adds to an ending the files that a writer has open for writing.
func (v *Volume) listOpenFiles(ending *record.Ending, w *record.Writer) {
	room := MaxOpenListed - len(ending.GetOpen())
	ending.MoreOpen = ending.GetMoreOpen() || w.GetMoreOpen() || len(w.GetOpen()) > room
	for _, ino := range w.GetOpen()[:min(room, len(w.GetOpen()))] {
		file := &record.OpenFile{Inode: ino}
		if v.Ready() == nil {
			path, err := v.View(false).Path(vfs.Ino(ino))
			if errors.Is(err, errs.ErrNotFound) { // A file with no name is gone after a restart anyway.
				continue
			}
			if err == nil && len(path) <= maxListedPath {
				file.Path = []byte(path)
			}
		}
		ending.Open = append(ending.Open, file)
	}
}

// noteOpenFile brings the record into line with whether the session has a file open for writing. It needs the volume
// locked for writing, and takes the barrier itself.
func (s *Session) noteOpenFile(ino vfs.Ino) {
	v, g := s.volume, s.volume.group
	w := v.findWriter(s.writerID)
	if w == nil || v.IsBlock() {
		return
	}
	open := slices.ContainsFunc(v.open[ino], func(f *File) bool { return f.session == s && f.writable })
	if open == slices.Contains(w.GetOpen(), uint64(ino)) {
		return
	}
	change := &record.ResumeChange{Writer: s.writerID, Closed: uint64(ino)}
	if open {
		listIsFull := len(w.GetOpen()) == MaxOpenListed && w.GetMoreOpen()
		journalIsFull := g.Store.Unflushed() >= g.JournalSize // The file cannot be written then.
		if listIsFull || journalIsFull {
			return
		}
		change = &record.ResumeChange{Writer: s.writerID, Opened: uint64(ino)}
	}
	g.Barrier.RLock()
	defer g.Barrier.RUnlock()
	if s.Err() == nil {
		v.note(journal.Metadata, change)
	}
}

// A break is a start that may have lost synced changes, such as a take-over. It is recorded once for the whole store,
// so that it takes no time for each disk, and each disk's report takes it from there.

// LastBreak returns the store's last break, or nil. It needs the barrier.
func (g *Group) LastBreak() *record.Break { return g.lastBreak }

// SetLastBreak is called during recovery.
func (g *Group) SetLastBreak(b *record.Break) { g.lastBreak = b }

// LastEnding returns how the volume's last writer ended, or nil if none has.
func (v *Volume) LastEnding() *record.Ending {
	g, last := v.group, v.resume.GetLast()
	if errors.Is(g.Store.Halted(), errs.ErrFenced) {
		if fenced := v.FenceWriters(max(0, g.Store.Flushed().Time.UnixNano())); fenced != nil {
			return fenced.GetEnding()
		}
	}
	existedAtBreak := v.ID() <= g.lastBreak.GetLastId()
	if existedAtBreak && last.GetBreaks() < g.lastBreak.GetEnding().GetBreaks() {
		return g.lastBreak.GetEnding()
	}
	return last
}

// Holders returns who may write now, and then who had the last session that ended here, even if the store has been
// restored since. It needs the volume's lock, or the barrier held exclusively.
func (v *Volume) Holders() (holders []string) {
	for _, w := range v.resume.GetWriters() {
		holders = append(holders, w.GetHolder())
	}
	return append(holders, v.resume.GetLast().GetHolder())
}
