package replica

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxRepair bounds the memory of one repair. A replica with a longer hole rejoins instead.
const maxRepair = 256 << 20

// Repair is part of journal.Replicas. It mends only committed batches, which nothing can be erasing.
func (g *Group) Repair(place int64) error {
	g.mu.Lock()
	before := g.log.endingBy(place)
	prev, members := g.log.at(before), g.members
	if place < prev.End || before >= g.applied {
		g.mu.Unlock()
		return ErrCompacted
	}
	damaged := g.log.at(before + 1)
	g.mu.Unlock()
	return g.node.mend(g.life, g.files, members, prev, damaged)
}

// mend replaces the batches after prev, up to last, with a peer's. Each seal names the term before it, so
// a run that ends with the right one is the right run, whatever else the peer's files hold.
func (n *Node) mend(ctx context.Context, files *journal.Copy, members roster, prev, last journal.Batch) error {
	failure := errs.New(errs.ErrDamaged, "no other replica has a sound copy")
	if last.End-prev.End > maxRepair {
		return failure
	}
	bytes := make([]byte, last.End-prev.End)
	for _, m := range members {
		if m.GetName() == n.opts.Name || n.fetch(ctx, m.GetAddress(), bytes, prev.End) != nil {
			continue
		}
		batches, err := files.Verify(bytes, prev.End)
		if err == nil && batches[0].Follows(prev) && batches[len(batches)-1].Index == last.Index && batches[len(batches)-1].Term == last.Term {
			n.opts.Log.Warn("repairing damage in the journal from another replica", "place", prev.End, "bytes", len(bytes), "from", m.GetName())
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
			if whole = whole && sound && b.Follows(l.last); whole {
				l.append(b)
			} else if b.End <= synced.End {
				anchor = b
				return errDamageFound
			}
			return nil
		})
		if err != nil && !errors.Is(err, errDamageFound) {
			return nil, err
		} else if l.last.End >= synced.End {
			return l, files.Resume(synced.End, l.last.End)
		}

		members, err := l.membersAt(l.last.Index)
		if err != nil {
			return nil, err
		}
		members = slices.Concat(members, n.opts.Peers)
		if err := n.mend(ctx, files, members, l.last, anchor); err == nil {
			continue
		} else if !errors.Is(err, errs.ErrDamaged) {
			return nil, err
		}
		if slices.ContainsFunc(n.greetAll(ctx, members), func(a answer) bool { return a.GetLeads() && a.inCluster(state) }) {
			return nil, errLostLog
		}
		n.warn("the journal is damaged, and this replica waits for another that can repair it", "place", l.last.End)
		if !pause(ctx, time.Second) {
			return nil, context.Cause(ctx)
		}
	}
}
