package engine

import (
	"cmp"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// This file keeps what the resume report is made from. A session that may write is in the journal before its first
// write, and its ending follows its last. So one that a start finds with no ending crashed, and an ending that
// survives has all of its session's writes before it. An entry's record is guarded as its tree is.

// MaxOpenListed is the most files that a report names as having been open for writing.
const MaxOpenListed = 1000

// story returns the entry's record, to change.
func (d *entry) story() *record.Resume {
	if d.resume == nil {
		d.resume = &record.Resume{}
	}
	return d.resume
}

func (d *entry) findWriter(match func(*record.Writer) bool) *record.Writer {
	if i := slices.IndexFunc(d.resume.GetWriters(), match); i >= 0 {
		return d.resume.GetWriters()[i]
	}
	return nil
}

func (d *entry) writerNumbered(id uint64) *record.Writer {
	return d.findWriter(func(w *record.Writer) bool { return w.GetId() == id })
}

func (d *entry) writerLeasing(id uint64) *record.Writer {
	return d.findWriter(func(w *record.Writer) bool { return id != 0 && w.GetLease() == id })
}

// noteEdit follows each of the entry's edits.
func (d *entry) noteEdit(edit *record.Edit) {
	if d.leases.noteEdit(edit); edit.GetUpkeep() || d.info.Load().GetDisk() != 0 {
		return
	}
	d.edited.Store(true)
	d.story().WrittenUnixNano = max(d.resume.GetWrittenUnixNano(), edit.GetUnixNano())
	if w := d.writerLeasing(edit.GetStep().GetLease()); w != nil {
		w.WrittenUnixNano = edit.GetUnixNano()
	}
}

// applyToResume is part of apply. It overlooks a writer whose beginning the journal had no room for.
func (c *catalog) applyToResume(change *record.ResumeChange) {
	d := c.byID[change.GetEntry()]
	if d == nil {
		return
	}
	r := d.story()
	r.Events = max(r.GetEvents(), change.GetBegins().GetId(), change.GetEnding().GetEvent(), change.GetTry().GetId(), change.GetTry().GetEvent())
	if w := change.GetBegins(); w != nil {
		r.Writers = append(r.Writers, w)
	}
	switch w := d.writerNumbered(change.GetWriter()); {
	case w == nil:
	case change.GetClosed() != 0:
		w.Open = slices.DeleteFunc(w.Open, func(ino uint64) bool { return ino == change.GetClosed() })
	case len(w.GetOpen()) < MaxOpenListed:
		w.Open = append(w.Open, change.GetOpened())
	default:
		w.MoreOpen = true
	}
	if change.GetEnding() != nil {
		applyEnding(r, change.GetEnds(), change.GetEnding())
	}
	if try := change.GetTry(); try != nil && try.GetOutcome() == "" {
		r.Running = try
	} else if try != nil {
		if r.Running, r.LastTry = nil, try; Outcome(try.GetOutcome()).interrupts() {
			r.InterruptedTry = try
		}
	}
	r.LastBreak, r.Visited = cmp.Or(change.GetBreak(), r.GetLastBreak()), r.GetVisited() || change.GetVisited()
	c.markChanged(d.id())
}

// applyEnding keeps bad news until a session ends that began after it. One that was running at the time only adds to it.
func applyEnding(r *record.Resume, writers []uint64, ending *record.Ending) {
	r.Writers = slices.DeleteFunc(r.Writers, func(w *record.Writer) bool { return slices.Contains(writers, w.GetId()) })
	newest, last := slices.Max(append([]uint64{0}, writers...)), r.GetLast()
	if newest > r.GetInterruptedTry().GetEvent() {
		r.InterruptedTry = nil
	}
	if newest > last.GetEvent() || last.GetHow() == record.How_HOW_CLEAN {
		r.Last = ending
	} else if ending.GetHow() != record.How_HOW_CLEAN {
		r.Last = proto.CloneOf(ending)
		open := slices.Concat(last.GetOpen(), ending.GetOpen())
		r.Last.How, r.Last.Open = max(last.GetHow(), ending.GetHow()), open[:min(len(open), MaxOpenListed)]
		r.Last.MoreOpen = last.GetMoreOpen() || ending.GetMoreOpen() || len(open) > MaxOpenListed
		r.Last.SurvivedUnixNano = min(last.GetSurvivedUnixNano(), ending.GetSurvivedUnixNano())
	}
}

// changeResume needs entry.mu and Engine.mu. A journal that refuses the change refuses writes too, and must not
// stop reads, so it is then kept in memory alone.
func (e *Engine) changeResume(d *entry, priority journal.Priority, change *record.ResumeChange) {
	change.Entry = d.id()
	if d.removed {
		return
	} else if !e.opts.ReadOnly {
		if end, err := e.store.AppendOp(&record.Op{Resume: change}, priority); err == nil {
			d.lastNote.Store(end.Byte)
		}
	}
	e.catalog.applyToResume(change)
}

// noteBeginning records, for the resume report, that a session which may write has begun. It also marks a checkpoint
// as visited by its first session. It needs entry.mu and Engine.mu, as do endWriting and endWriters.
func (s *Files) noteBeginning() {
	if s.d.isUnvisitedCheckpoint() {
		s.e.changeResume(s.d, journal.Freeing, &record.ResumeChange{Visited: true})
	}
	if s.readOnly {
		return
	}
	w := &record.Writer{Id: s.d.resume.GetEvents() + 1, Holder: validText(s.holder, MaxHolder), BeganUnixNano: s.e.opts.now().UnixNano()}
	if s.lease != nil {
		w.Lease = s.lease.id
	}
	if begun := s.d.writerLeasing(w.GetLease()); begun != nil {
		w = begun
	} else {
		s.e.changeResume(s.d, journal.Freeing, &record.ResumeChange{Begins: w})
	}
	s.writer = w.GetId()
}

func (d *entry) isUnvisitedCheckpoint() bool {
	return d.info.Load().GetDisk() != 0 && !d.resume.GetVisited()
}

func (s *Files) endWriting(how record.How) {
	if w := s.d.writerNumbered(s.writer); w != nil {
		s.e.endWriters(s.d, []*record.Writer{w}, how, s.e.opts.now().UnixNano())
	}
}

// endWriting knows that a client which is away may have had writes to replay.
func (l *lease) endWriting(how record.How) {
	e, w := l.d.account.e, l.d.writerLeasing(l.id)
	if w == nil {
		return
	}
	survived := max(w.GetBeganUnixNano(), w.GetWrittenUnixNano())
	if _, away := l.d.leases.away[l]; how == record.How_HOW_CLEAN {
		survived = e.opts.now().UnixNano()
	} else if !away {
		survived = max(survived, e.opts.now().Add(-l.silence()).UnixNano())
	}
	e.endWriters(l.d, []*record.Writer{w}, how, survived)
}

func (e *Engine) endWriters(d *entry, writers []*record.Writer, how record.How, survived int64) {
	if len(writers) > 0 {
		e.changeResume(d, journal.Freeing, e.endingOf(d, writers, how, survived))
	}
}

// endingOf returns the change that ends some of a disk's writers.
func (e *Engine) endingOf(d *entry, writers []*record.Writer, how record.How, survived int64) *record.ResumeChange {
	change := &record.ResumeChange{Entry: d.id(), Ending: e.describeEnding(d, writers, how, survived)}
	for _, w := range writers {
		change.Ends = append(change.Ends, w.GetId())
	}
	return change
}

func (e *Engine) describeEnding(d *entry, writers []*record.Writer, how record.How, survived int64) *record.Ending {
	newest := writers[len(writers)-1]
	ending := &record.Ending{
		Event: d.resume.GetEvents() + 1, How: how, Holder: newest.GetHolder(), Breaks: e.lastBreak.GetEnding().GetBreaks(),
		BeganUnixNano: newest.GetBeganUnixNano(), EndedUnixNano: e.opts.now().UnixNano(), SurvivedUnixNano: survived,
	}
	for _, w := range writers {
		if len(w.GetOpen()) > 0 && how == record.How_HOW_CLEAN {
			ending.How = record.How_HOW_INTERRUPTED
		}
		room := MaxOpenListed - len(ending.GetOpen())
		ending.MoreOpen = ending.GetMoreOpen() || w.GetMoreOpen() || len(w.GetOpen()) > room
		for _, ino := range w.GetOpen()[:min(room, len(w.GetOpen()))] {
			path, err := e.view(&d.tree, false).Path(Ino(ino))
			if err = cmp.Or(d.ready(), err); err == nil && len(path) <= maxListedPath {
				ending.Open = append(ending.Open, &record.OpenFile{Inode: ino, Path: []byte(path)})
			} else if !errors.Is(err, ErrNotFound) { // a file with no name is nobody's concern
				ending.Open = append(ending.Open, &record.OpenFile{Inode: ino})
			}
		}
	}
	return ending
}

// maxListedPath bounds the record. A longer one is found again for each report.
const maxListedPath = 256

// howEnded is given the cause of a session's end.
func howEnded(cause error) record.How {
	switch {
	case errors.Is(cause, errReleased):
		return record.How_HOW_CLEAN
	case errors.Is(cause, errLapsed), errors.Is(cause, errForfeited):
		return record.How_HOW_CRASH
	case errors.Is(cause, ErrClosed):
		return record.How_HOW_INTERRUPTED
	}
	return record.How_HOW_FENCED
}

// noteOpen brings the record into line with whether the session has a file open for writing. It needs entry.mu.
func (s *Files) noteOpen(ino Ino) {
	w := s.d.writerNumbered(s.writer)
	if w == nil || s.d.isBlock() {
		return
	}
	open := slices.ContainsFunc(s.d.open[ino], func(f *File) bool { return f.s == s && f.writable })
	change := &record.ResumeChange{Writer: s.writer, Closed: uint64(ino)}
	if open == slices.Contains(w.GetOpen(), uint64(ino)) {
		return
	} else if open {
		change.Opened, change.Closed = uint64(ino), 0
	}
	s.e.mu.RLock()
	defer s.e.mu.RUnlock()
	switch {
	case s.err() != nil, open && len(w.GetOpen()) == MaxOpenListed && w.GetMoreOpen():
	case open && s.e.store.Unflushed() >= s.e.opts.JournalSize: // it could not be written either
	default:
		s.e.changeResume(s.d, journal.Metadata, change)
	}
}

// endSessionsOfLastRun is part of a start. A session with a lease outlasts that, unless synced changes may be lost.
func (e *Engine) endSessionsOfLastRun(found *store.Recovered, salvaged bool) {
	e.mu.Lock() // which stands for every disk's own, since none has been given to anyone yet
	defer e.mu.Unlock()
	survived := e.store.Flushed().Time.UnixNano()
	if e.store.Flushed().Time.IsZero() {
		survived = 0
	}
	how, broken := e.noteBreak(found, salvaged, survived)
	for _, d := range e.catalog.byID {
		if !salvaged { // the journal holds every write that returned before anything else in it began
			survived = max(survived, d.resume.GetWrittenUnixNano(), d.info.Load().GetCreatedUnixNano())
		}
	}
	for _, d := range e.catalog.those(func(d *entry) bool { return len(d.resume.GetWriters()) > 0 }) {
		ended := slices.DeleteFunc(slices.Clone(d.resume.GetWriters()), func(w *record.Writer) bool {
			l := d.leases.byID[w.GetLease()]
			return l != nil && l.held() && !broken
		})
		if len(ended) > 0 {
			e.endWriters(d, ended, how, max(survived, ended[len(ended)-1].GetBeganUnixNano()))
		}
	}
}

// noteBreak returns how the last run's sessions ended, and whether there may have been more than the journal shows.
// That is recorded once for the whole store, so that a take-over does not cost what it holds.
func (e *Engine) noteBreak(found *store.Recovered, salvaged bool, survived int64) (how record.How, broken bool) {
	home := e.account.tenant
	e.lastBreak, how = home.resume.GetLastBreak(), record.How_HOW_CRASH
	switch restored := found.LeftCluster || !e.store.InCluster() && found.JournalStart != e.lastBreak.GetStart(); {
	case e.store.Deposed():
		return record.How_HOW_FENCED, true
	case restored:
		how = record.How_HOW_RESTORED
	case !salvaged:
		return how, false
	}
	e.lastBreak = &record.Break{LastId: e.catalog.lastID, Start: found.JournalStart, Ending: &record.Ending{
		How: how, EndedUnixNano: e.opts.now().UnixNano(), SurvivedUnixNano: survived, Breaks: e.lastBreak.GetEnding().GetBreaks() + 1,
	}}
	e.changeResume(home, journal.Freeing, &record.ResumeChange{Break: e.lastBreak})
	return how, true
}

// endOpenSessions is part of a shutdown, once nothing more can be written.
func (e *Engine) endOpenSessions() {
	e.mu.RLock()
	open := e.catalog.those(func(d *entry) bool { return len(d.sessions) > 0 })
	e.mu.RUnlock()
	for _, d := range open {
		d.mu.Lock()
		e.mu.RLock()
		local := slices.DeleteFunc(slices.Clone(d.resume.GetWriters()), func(w *record.Writer) bool { return w.GetLease() != 0 })
		e.endWriters(d, local, record.How_HOW_INTERRUPTED, e.opts.now().UnixNano())
		e.mu.RUnlock()
		d.mu.Unlock()
	}
}
