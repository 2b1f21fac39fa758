package replica

import (
	"cmp"
	"context"
	"encoding/binary"
	"sync"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// commitTimeout is how long a leader whose followers answer, but store nothing, keeps its syncs waiting.
	commitTimeout = 10 * time.Second
	// transferTimeout is how long a successor has to catch up, and then to be elected.
	transferTimeout = 2 * time.Second
)

// Term is one period as leader. It is the Quorum of exactly one Journal, since an address names its term.
type Term struct {
	*Group
	number       uint64
	opening      journal.Batch
	openingBytes []byte
	ended        context.Context
	end          context.CancelFunc
	retiring     chan struct{}
	stopRequests chan struct{}
	changing     chan struct{} // held to change the members

	// Guarded by Group.mu.
	err             error
	journal         *journal.Journal
	proposed        journal.Batch
	deferred        *inlineWork
	progress        time.Time
	asked, answered uint64 // rounds of Confirm
	stored, agreed  sync.Cond
}

func (g *Group) beginTerm(number uint64) {
	t := &Term{
		Group: g, number: number, progress: time.Now(), retiring: make(chan struct{}, 1),
		stopRequests: make(chan struct{}, 1), changing: make(chan struct{}, 1),
	}
	t.opening, t.openingBytes = g.files.Opening(g.log.last, number, lineage.NewID())
	t.ended, t.end = context.WithCancel(context.Background())
	t.stored.L, t.agreed.L = &g.mu, &g.mu
	g.term, g.lastLed = t, number
	g.reconnect()
}

func (g *Group) endTerm(reason error) {
	t := g.term
	if t == nil {
		return
	}
	g.term, t.err = nil, reason
	t.end()
	t.stored.Broadcast()
	t.agreed.Broadcast()
	if t.journal != nil { // What the journal has written past its last batch must be erased.
		g.writer.add(write{deposed: t, keep: new(g.log.last)})
	}
}

// Elected returns the term that this node leads, once its log is all committed. Otherwise it is nil.
func (g *Group) Elected() *Term {
	g.mu.Lock()
	defer g.mu.Unlock()
	if t := g.term; t != nil && g.applied >= t.opening.Index {
		return t
	}
	return nil
}

// Lead gives the term its one journal, which must be from Reader, and starts to reconcile the members.
func (t *Term) Lead(j *journal.Journal) error {
	j.Lead(t.node.opts.Environment.Quorum(t), t.opening)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err != nil {
		return t.err
	}
	t.journal = j
	t.tasks.Go(t.reconcileMembers)
	t.tasks.Go(t.watchWaiting)
	return nil
}

// Number rises with each term.
func (t *Term) Number() uint64 { return t.number }

// Ended is closed once the node has stopped leading.
func (t *Term) Ended() <-chan struct{} { return t.ended.Done() }

// Err is why the term ended, if it has.
func (t *Term) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

// Retiring is signalled when the node is to stop voting, and so should hand over.
func (t *Term) Retiring() <-chan struct{} { return t.retiring }

// Propose is part of journal.Quorum.
func (t *Term) Propose(b journal.Batch, awaited bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err != nil {
		return t.err
	}
	if t.applied == t.log.last.Index {
		t.progress = time.Now()
	}
	t.proposed = b
	err := t.raft.Step(&pb.Message{Type: pb.MsgProp.Enum(), From: &t.id, Entries: []*pb.Entry{entryOf(b)}})
	if awaited && b.End-b.Start < smallBatch {
		t.inline = &inlineWork{batch: b}
		t.deferred = t.inline
	}
	t.advance(nil)
	t.inline = nil
	if err != nil {
		t.resign(errs.New(errs.ErrUnavailable, "this node is giving up the lead"))
	}
	return t.err
}

// Await is part of journal.Quorum.
func (t *Term) Await(index uint64) error {
	t.mu.Lock()
	own := t.deferred
	t.deferred = nil
	t.mu.Unlock()
	t.doInline(own)

	t.mu.Lock()
	defer t.mu.Unlock()
	for t.err == nil && t.applied < index {
		t.stored.Wait()
	}
	return t.err
}

func (t *Term) noteApplied(before uint64) {
	t.progress = time.Now()
	if before < t.opening.Index {
		signal(t.news)
	}
	t.stored.Broadcast()
}

// Confirm is part of journal.Quorum. It asks the others each time, and trusts no clock, since a paused
// machine's may have stood still. Callers that arrive during a round share the next.
func (t *Term) Confirm() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for round := t.asked + 1; t.err == nil && t.answered < round; {
		if t.asked > t.answered {
			t.agreed.Wait()
			continue
		}
		t.asked++
		t.raft.ReadIndex(binary.AppendUvarint(nil, t.asked))
		t.advance(nil)
	}
	return t.err
}

func (t *Term) noteConfirmed(round []byte) {
	if t != nil {
		t.answered, _ = binary.Uvarint(round)
		t.agreed.Broadcast()
	}
}

// resignIfStalled ends a term in which batches have waited too long for a majority. A nil Term does nothing.
func (t *Term) resignIfStalled() {
	if t != nil && t.applied < t.log.last.Index && time.Since(t.progress) > commitTimeout {
		t.resign(errs.New(errs.ErrUnavailable, "a majority of the cluster has stored nothing for %v; check the "+
			"nodes' disks", commitTimeout))
	}
}

// Resign ends the term, if it has not ended.
func (t *Term) Resign() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.resign(errs.New(errs.ErrUnavailable, "this node has given up the lead"))
}

// resign tells Raft of a later term, which is always safe, and is its only way to step down.
func (t *Term) resign(reason error) {
	if t.err == nil {
		t.endTerm(reason)
		_ = t.raft.Step(&pb.Message{Type: pb.MsgAppResp.Enum(), From: &t.id, Term: new(t.number + 1)})
		t.advance(nil)
	}
}

// Successor returns the voter with the given name, or with none the best one, once it has caught up.
func (t *Term) Successor(ctx context.Context, name string) (*Member, error) {
	t.mu.Lock()
	target, next := t.applied, t.members.named(name)
	for _, m := range t.members.staying() {
		if name == "" && m.GetVotes() && m.GetId() != t.id && t.isUp(m) && (next == nil || t.isAhead(m, next)) {
			next = m
		}
	}
	t.mu.Unlock()
	switch {
	case next == nil && name == "":
		return nil, errs.New(errs.ErrBusy, "no other voting node is up")
	case next == nil:
		return nil, errs.New(errs.ErrNotFound, "the cluster has no node %.80q", name)
	case !next.GetVotes():
		return nil, errs.New(errs.ErrInvalid, "node %s does not vote, so it cannot lead", name)
	}
	for began := time.Now(); time.Since(began) < transferTimeout; {
		t.mu.Lock()
		p := t.peers[next.GetId()]
		ready := p != nil && began.Sub(p.answered) < 2*heartbeatTicks*tick && t.match(next) >= target &&
			t.lacksWaiting(next) == 0
		t.mu.Unlock()
		if ready {
			return next, nil
		}
		if !sleep(ctx, time.Millisecond) {
			return nil, context.Cause(ctx)
		}
	}
	return nil, errs.New(errs.ErrBusy, "node %s is down or behind, so it cannot take the lead", next.GetName())
}

// isAhead reports whether one member is nearer than another to being able to lead. The caller holds mu.
func (t *Term) isAhead(m, other *Member) bool {
	return cmp.Or(cmp.Compare(t.lacksWaiting(other), t.lacksWaiting(m)), cmp.Compare(t.match(m), t.match(other))) > 0
}

// Transfer ends the term in favour of a successor. The term's journal must be closed.
func (t *Term) Transfer(to *Member) {
	defer t.Resign()
	t.mu.Lock()
	if t.err == nil {
		t.raft.TransferLeader(to.GetId())
		t.advance(nil)
	}
	t.mu.Unlock()
	sleep(t.ended, electionTicks*tick)
}

// sleep waits for the given time, and reports whether that passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool { return backoff.Sleep(ctx, d) == nil }
