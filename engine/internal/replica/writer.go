package replica

import (
	"errors"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// markInterval is how often the replica file learns how far the log is durable and committed.
const markInterval = time.Second

// write is one step of storage work. Its parts happen in the order of its fields.
type write struct {
	deposed *Term
	vote    *pb.HardState
	keep    *journal.Batch // what follows it is erased
	base    *Base          // from a snapshot: the journal goes on from there
	place   int64
	bytes   []byte
	done    func() // with bytes
	last    *journal.Batch
	// responses are delivered once all that is durable.
	responses []*pb.Message
}

// writer is Raft's append thread. It alone changes the replica file, and the journal but for a leader's appends.
// Any goroutine may be that thread, for as long as it has the turn.
type writer struct {
	g     *Group
	queue []write // guarded by Group.mu
	wake  chan struct{}
	turn  chan struct{}
	// A turn that is waiting for room takes compactions, since they may be what makes it.
	compactions chan compaction

	state   *State
	written journal.Batch // the last in the files
	dirty   bool          // it may not be durable
	failed  bool
}

func (w *writer) add(work write) {
	if w.queue = append(w.queue, work); !w.g.errand.stores() {
		signal(w.wake)
	}
}

func (w *writer) run() {
	marks := time.NewTicker(markInterval)
	defer marks.Stop()
	for {
		select {
		case <-w.wake:
			w.inTurn(func() error { return w.drain(nil) })
		case <-marks.C:
			w.inTurn(w.mark)
		case <-w.g.life.Done():
			if w.turn <- struct{}{}; !w.failed { // and it keeps the turn
				_ = w.mark() // it only helps the next start tell damage from a torn tail
			}
			return
		}
	}
}

func (w *writer) inTurn(work func() error) {
	select {
	case w.turn <- struct{}{}:
		w.endTurn(work)
	case <-w.g.life.Done():
	}
}

// endTurn does the work of a turn that has been taken. A failure is final.
func (w *writer) endTurn(work func() error) {
	if !w.failed {
		if err := work(); err != nil {
			w.failed = true
			w.g.fail(err)
		}
	}
	<-w.turn
}

// drain lets all the queued writes share one sync.
func (w *writer) drain(own *errand) error {
	g := w.g
	g.mu.Lock()
	queue := w.queue
	w.queue = nil
	g.mu.Unlock()
	for _, work := range queue {
		if err := w.do(work); err != nil {
			return err
		}
	}
	if err := w.sync(); err != nil {
		return err
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	g.errand = own
	for _, work := range queue {
		if work.base != nil {
			g.applied = work.base.GetPoint().GetIndex()
			signal(g.news)
		}
		g.deliver(work.responses)
	}
	g.errand = nil
	g.advance(storedLocally)
	return nil
}

// storedLocally stands for a leader's answer to itself.
var storedLocally = &arrival{message: &pb.Message{Type: pb.MsgAppResp.Enum()}}

func (w *writer) do(work write) (err error) {
	if t := work.deposed; t != nil {
		w.g.files.Depose(t.journal, t.err)
	}
	if work.vote != nil {
		w.state.Term, w.state.Vote = work.vote.GetTerm(), work.vote.GetVote()
		err = w.save()
	}
	if err == nil && work.base != nil {
		err = w.skipTo(work.base, *work.keep)
	} else if err == nil && work.keep != nil {
		err = w.erase(*work.keep, work.keep.End)
	}
	if err == nil && work.bytes != nil {
		err = w.append(work.bytes, work.place)
		work.done()
	}
	if err == nil && work.last != nil {
		w.written, w.dirty = *work.last, true
	}
	return err
}

// erase takes back the bytes from a place on. Only the batches up to keep are sure to stay.
func (w *writer) erase(keep journal.Batch, from int64) error {
	if w.written = keep; keep.End < w.state.GetSynced().GetPlace() {
		w.state.Synced = pointOf(keep)
		if err := w.save(); err != nil {
			return err
		}
	}
	return w.g.files.Erase(from)
}

// skipTo starts the log afresh. What this replica holds past the new base lost out to the leader's log.
func (w *writer) skipTo(base *Base, committed journal.Batch) error {
	p := base.GetPoint()
	if err := w.erase(committed, p.GetPlace()); err != nil {
		return err
	}
	w.state.Base, w.state.Start, w.state.Synced, w.state.Commit = base, p.GetPlace(), p, p.GetIndex()
	w.written = p.batch()
	w.g.node.opts.Log.Info("this replica is too far behind the leader's journal, and starts again from the bucket")
	if err := w.save(); err != nil {
		return err
	}
	return w.g.files.Skip(p.GetPlace())
}

// append waits for room on a full host disk. The others go on without this replica meanwhile.
func (w *writer) append(bytes []byte, place int64) error {
	for warned := false; ; warned = true {
		err := w.g.files.Write(bytes, place)
		if !errors.Is(err, errs.ErrNoSpace) {
			return err
		} else if !warned {
			w.g.node.opts.Log.Error("this replica has stopped following, until it has room", "error", err)
		}
		select {
		case c := <-w.compactions:
			if err := w.compact(c); err != nil {
				return err
			}
		case <-time.After(time.Second):
		case <-w.g.life.Done():
			return err
		}
	}
}

func (w *writer) sync() error {
	if !w.dirty {
		return nil
	}
	w.dirty = false
	return w.g.files.Sync(w.written.End)
}

func (w *writer) mark() error {
	w.g.mu.Lock()
	applied, members, runs := w.g.applied, w.g.members, w.g.log.lineage.Before(w.written.End)
	w.g.mu.Unlock()
	caughtUp := !w.g.node.restored.Load() && w.g.node.opts.Locate().IsCopyOf(w.state.GetLocation())
	if applied <= w.state.GetCommit() && w.written.End == w.state.GetSynced().GetPlace() && !caughtUp {
		return nil
	}
	w.state.Version = max(w.state.GetVersion(), w.g.Settings().StoreFormat())
	w.state.Lineage, w.state.LastMembers = runs, members
	w.state.Commit, w.state.Synced = max(applied, w.state.GetCommit()), pointOf(w.written)
	return w.save()
}

// compact ignores a base that a snapshot has overtaken.
func (w *writer) compact(c compaction) error {
	defer close(c.done)
	p := c.base.GetPoint()
	if p.GetIndex() <= w.state.GetBase().GetPoint().GetIndex() {
		return nil
	}
	if w.state.Base = c.base; p.GetPlace() > w.state.GetSynced().GetPlace() {
		w.state.Synced = p
	}
	return w.save()
}

func (w *writer) save() error { return w.g.node.save(w.state) }
