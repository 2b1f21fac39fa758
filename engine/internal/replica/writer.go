package replica

import (
	"errors"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// progressInterval is how often the replica file learns how far the log is durable and committed.
const progressInterval = time.Second

// write is one step of storage work. Its parts happen in the order of its fields.
type write struct {
	deposed *Term
	vote    *pb.HardState
	keep    *journal.Batch // what follows it is erased
	base    *Base          // from a snapshot: the journal goes on from there
	offset  int64
	bytes   []byte
	done    func() // releases bytes
	last    *journal.Batch
	// responses are delivered once all that is durable.
	responses []*pb.Message
}

// writer is Raft's append thread. Only it changes the replica file, and only it and a leader's appends change the
// journal. Any goroutine may act as that thread while it holds lock.
type writer struct {
	g     *Group
	queue []write // guarded by Group.mu
	wake  chan struct{}
	lock  chan struct{}
	// A goroutine that holds lock while it waits for disk space takes compactions from here, since they may free that
	// space.
	compactions chan compaction

	state   *State
	written journal.Batch // the last batch in the files
	dirty   bool          // written may not be durable yet
	failed  bool
}

func (w *writer) add(work write) {
	w.queue = append(w.queue, work)
	if !w.g.inline.takeStore() {
		signal(w.wake)
	}
}

func (w *writer) run() {
	ticker := time.NewTicker(progressInterval)
	defer ticker.Stop()
	for {
		select {
		case <-w.wake:
			w.withLock(func() error { return w.drain(nil) })
		case <-ticker.C:
			w.withLock(w.saveProgress)
		case <-w.g.life.Done():
			w.lock <- struct{}{}
			if !w.failed { // The lock is never released, so nothing is written after this.
				_ = w.saveProgress() // This only helps the next start to tell damage from a torn tail.
			}
			return
		}
	}
}

func (w *writer) withLock(work func() error) {
	select {
	case w.lock <- struct{}{}:
		w.runAndUnlock(work)
	case <-w.g.life.Done():
	}
}

// runAndUnlock does some work and releases lock, which the caller holds. A failure ends the group.
func (w *writer) runAndUnlock(work func() error) {
	if !w.failed {
		if err := work(); err != nil {
			w.failed = true
			w.g.fail(err)
		}
	}
	<-w.lock
}

// drain lets all the queued writes share one sync.
func (w *writer) drain(own *inlineWork) error {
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
	g.inline = own
	for _, work := range queue {
		if work.base != nil {
			g.applied = work.base.GetPoint().GetIndex()
			signal(g.news)
		}
		g.deliver(work.responses)
	}
	g.inline = nil
	g.advance(storedLocally)
	return nil
}

// storedLocally stands for a leader's answer to itself.
var storedLocally = &incoming{message: &pb.Message{Type: pb.MsgAppResp.Enum()}}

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
		err = w.append(work.bytes, work.offset)
		work.done()
	}
	if err == nil && work.last != nil {
		w.written, w.dirty = *work.last, true
	}
	return err
}

// erase takes back the journal's bytes from an offset on. Only the batches up to keep are sure to stay.
func (w *writer) erase(keep journal.Batch, from int64) error {
	w.written = keep
	if keep.End < w.state.GetSynced().GetPlace() {
		w.state.Synced = pointOf(keep)
		if err := w.save(); err != nil {
			return err
		}
	}
	return w.g.files.Erase(from)
}

// skipTo starts the log afresh from a snapshot's base. Whatever this replica holds past that base has lost to the
// leader's log.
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

// append writes batches to the journal. On a full host disk it waits for space, and the other nodes go on without this
// one.
func (w *writer) append(bytes []byte, offset int64) error {
	for warned := false; ; warned = true {
		err := w.g.files.Write(bytes, offset)
		if !errors.Is(err, errs.ErrNoSpace) {
			return err
		}
		if !warned {
			w.g.node.opts.Log.Error("this replica's disk is full, so it stores nothing more until space is freed",
				"error", err)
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

// saveProgress records in the replica file how far the log is durable and committed.
func (w *writer) saveProgress() error {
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

// compact stores a new base, unless a snapshot has overtaken it.
func (w *writer) compact(c compaction) error {
	defer close(c.done)
	p := c.base.GetPoint()
	if p.GetIndex() <= w.state.GetBase().GetPoint().GetIndex() {
		return nil
	}
	w.state.Base = c.base
	if p.GetPlace() > w.state.GetSynced().GetPlace() {
		w.state.Synced = p
	}
	return w.save()
}

func (w *writer) save() error { return w.g.node.save(w.state) }
