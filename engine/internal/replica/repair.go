package replica

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxRepair bounds the memory of one repair. A replica with a longer hole rejoins instead.
const maxRepair = 256 << 20

// Repair is part of journal.Replicas. It mends only committed batches and waiting data, which nothing can be erasing.
func (g *Group) Repair(offset int64) error {
	g.mu.Lock()
	before := g.log.endingBy(offset)
	prev, members, runs := g.log.at(before), g.members, g.log.lineage
	if offset < prev.End {
		g.mu.Unlock()
		return g.repairWaiting(offset)
	}
	if before >= g.applied {
		g.mu.Unlock()
		return ErrCompacted
	}
	damaged := g.log.at(before + 1)
	g.mu.Unlock()
	return g.node.repairFromPeer(g.life, g.files, members, runs, prev, damaged)
}

// repairFromPeer replaces the batches after prev, up to last, with a peer's. Each seal names the term before it, so
// batches that end with the right one are the right ones, if that one's term is the same run in both lineages.
func (n *Node) repairFromPeer(
	ctx context.Context, files *journal.Copy, members memberList, runs lineage.Lineage, prev, last journal.Batch,
) error {
	failure := errs.New(errs.ErrDamaged, "no other replica has a sound copy")
	if last.End-prev.End > maxRepair {
		return failure
	}
	bytes := make([]byte, last.End-prev.End)
	for _, m := range members {
		if m.GetName() == n.opts.Name {
			continue
		}
		if err := n.fetch(ctx, m.GetAddress(), bytes, prev.End, runs.OfEpoch(uint32(last.Term))); err != nil {
			continue
		}
		batches, err := files.Verify(bytes, prev.End)
		if err != nil {
			continue
		}
		end := batches[len(batches)-1]
		if batches[0].Follows(prev) && end.Index == last.Index && end.Term == last.Term {
			n.opts.Log.Warn("repairing damage in the journal from another replica",
				"offset", prev.End, "bytes", len(bytes), "from", m.GetName())
			return files.Mend(bytes, prev.End)
		}
	}
	return failure
}

var errDamageFound = errors.New("damage") // ends a scan early

// recoverLog reads the log, and cuts a torn tail. It does not go on without what had been synced, since
// a leader may have counted on that: it repairs it, or waits until it can, or fails with errLostLog.
func (n *Node) recoverLog(ctx context.Context, state *State, files *journal.Copy) (*log, error) {
	l, synced := newLog(state.GetBase()), state.GetSynced().batch()
	for {
		anchor, whole := synced, true
		err := files.Scan(l.last.End, func(b journal.Batch, sound bool) error {
			whole = whole && sound && b.Follows(l.last)
			if whole {
				l.append(b)
			} else if b.End <= synced.End {
				anchor = b
				return errDamageFound
			}
			return nil
		})
		if err != nil && !errors.Is(err, errDamageFound) {
			return nil, err
		}
		if l.last.End >= synced.End {
			return l, files.Resume(synced.End, l.last.End)
		}

		known, err := l.membersAt(l.last.Index)
		if err != nil {
			return nil, err
		}
		members := slices.Concat(memberList(known.GetMembers()), n.opts.Peers, n.knownMembers(state)).distinct()
		if err := n.repairFromPeer(ctx, files, members, state.GetLineage(), l.last, anchor); err == nil {
			continue
		} else if !errors.Is(err, errs.ErrDamaged) {
			return nil, err
		}
		for _, a := range n.greetAll(ctx, members) {
			if a.GetLeads() && a.inCluster(state) {
				return nil, n.abandonLog(state, l, a.GetLineage())
			}
		}
		n.warn("the journal is damaged, and this replica waits for another that can repair it", "offset", l.last.End)
		if !sleep(ctx, time.Second) {
			return nil, context.Cause(ctx)
		}
	}
}

// abandonLog returns errLostLog for a damaged log. If the leader may lack what is still sound in it, that is kept
// first.
func (n *Node) abandonLog(state *State, sound *log, leaders lineage.Lineage) error {
	synced := state.GetSynced()
	if lineage.Compare(state.GetLineage(), leaders, synced.GetPlace()) != lineage.Same && !n.hasKept(synced) {
		return &uncertainTail{
			last: synced, base: sound.base.GetPoint().GetPlace(), committed: sound.base.GetPoint().GetPlace(),
		}
	}
	return errLostLog
}
