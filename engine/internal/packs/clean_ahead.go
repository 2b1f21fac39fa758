package packs

import (
	"context"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// A bucket that has no room for the next commit can still give up what has been purged since its own. Those entries are
// first taken out of its catalog, and every other entry stays as it was flushed. Cleaning then goes by the later
// commit, since only that one has counts, and leaves alone each pack with bytes that only the bucket's catalog still
// needs.

// maxRememberedNodes bounds the memory of the search for such packs. Past it, a shared node may be read again.
const maxRememberedNodes = 1 << 18

// Ahead is a durable commit that the bucket may lack.
type Ahead struct {
	// Commit's nodes must all have been counted.
	Commit *index.Snapshot
	Nonce  string
	// Nodes reads the trees of the bucket's own catalog.
	Nodes index.Nodes
}

// CleanAhead is Clean for a full bucket, by a commit that it may lack. No Flush may run meanwhile.
func (s *Store) CleanAhead(ctx context.Context, a Ahead, published func() error) (Cleaned, error) {
	if err := requireCounted(a.Commit); err != nil {
		return Cleaned{}, err
	}
	held, err := s.Settled(ctx)
	if err != nil {
		return Cleaned{}, err
	}
	states, err := decodeStates(held.States)
	if err != nil {
		return Cleaned{}, err
	}
	if err := s.dropPurged(ctx, a, states); err != nil {
		return Cleaned{}, err
	}
	search := pinSearch{
		Ahead: a, tables: s.current.Load().tables, pinned: map[string]bool{}, seen: map[journal.Addr]bool{},
	}
	for _, state := range states {
		if err := search.addState(ctx, state); err != nil {
			return Cleaned{}, err
		}
	}
	return s.clean(ctx, guide{a.Commit, OutOfSpace, search.pinned}, published)
}

func decodeStates(encoded map[uint64]string) (map[uint64]*record.State, error) {
	states := map[uint64]*record.State{}
	for id, state := range encoded {
		states[id] = &record.State{}
		if err := record.Decode([]byte(state), states[id]); err != nil {
			return nil, err
		}
	}
	return states, nil
}

// dropPurged removes from the bucket's catalog, and from its decoded states, the entries that the commit lacks.
func (s *Store) dropPurged(ctx context.Context, a Ahead, states map[uint64]*record.State) error {
	purged, err := s.findPurged(a.Commit, states)
	if err != nil || len(purged) == 0 || s.opts.Format() < firstFormatWithSpares {
		return err
	}
	encoded := maps.Clone(s.Contents().States)
	for id, state := range states {
		if purged[id] != nil {
			delete(states, id)
			delete(encoded, id)
		} else if reparent(state, purged) {
			encoded[id] = string(record.Encode(state))
		}
	}
	return s.publish(ctx, func(e *bucketState) {
		e.States, e.CleanedBy = encoded, CommitID{MarkOf(a.Commit).End, a.Nonce}
	})
}

// findPurged returns the disks and checkpoints that a commit lacks, and that the rest of the states can do without.
func (s *Store) findPurged(commit *index.Snapshot, states map[uint64]*record.State) (map[uint64]*record.Entry, error) {
	purged, homes := map[uint64]*record.Entry{}, s.Contents().Homes
	for id, state := range states {
		entry := state.GetEntry()
		if entry.HoldsFiles() && entry.GetLinkedTo() == 0 && !homes[journal.Home(entry.GetTenant())].Behind {
			purged[id] = entry
		}
	}
	if err := commit.EncodedStates(func(id uint64, _ []byte) { delete(purged, id) }); err != nil {
		return nil, err
	}
	for id, state := range states { // A checkpoint needs its disk.
		if purged[id] == nil {
			delete(purged, state.GetEntry().GetDisk())
		}
	}
	for id, state := range states { // A start rolls a running try back.
		if purged[id] == nil {
			delete(purged, state.GetResume().GetRunning().GetBefore())
		}
	}
	return purged, nil
}

// reparent keeps a disk's history in one piece, as the purge did in the catalog. It reports whether it changed the
// state.
func reparent(state *record.State, purged map[uint64]*record.Entry) (changed bool) {
	entry := state.GetEntry()
	for {
		parent := purged[entry.GetParent()]
		if parent == nil || !slices.Contains([]uint64{entry.GetId(), entry.GetDisk()}, parent.GetDisk()) {
			return changed
		}
		entry.Parent, state.Edited, changed = parent.GetParent(), entry.GetDisk() == 0, true
	}
}

// pinSearch finds the packs with bytes that the bucket's catalog needs, and that are dead in a later commit. It reads
// only the nodes that have died, since all that lies below a live node is live.
type pinSearch struct {
	Ahead
	tables map[record.Partition]table
	pinned map[string]bool
	seen   map[journal.Addr]bool
}

func (p *pinSearch) addState(ctx context.Context, state *record.State) error {
	for _, batch := range state.GetDeferred() {
		for edit := range tree.Batch(batch).Edits() {
			if _, err := p.pinIfDead(record.Data, edit.Data); err != nil {
				return err
			}
		}
	}
	return p.addNode(ctx, state.GetRoot().Journal())
}

func (p *pinSearch) addNode(ctx context.Context, node journal.Range) error {
	if p.seen[node.Addr] || ctx.Err() != nil {
		return context.Cause(ctx)
	}
	dead, err := p.pinIfDead(record.Nodes, node)
	if err != nil || !dead {
		return err
	}
	if len(p.seen) < maxRememberedNodes {
		p.seen[node.Addr] = true
	}
	var children, data []journal.Range
	err = p.Nodes.Refs(node, true,
		func(r journal.Range) { children = append(children, r) }, func(r journal.Range) { data = append(data, r) })
	for i := 0; i < len(data) && err == nil; i++ {
		_, err = p.pinIfDead(record.Data, data[i])
	}
	for i := 0; i < len(children) && err == nil; i++ {
		err = p.addNode(ctx, children[i])
	}
	return err
}

// pinIfDead pins the packs that hold a range, unless all of it is live.
func (p *pinSearch) pinIfDead(lane record.Lane, r journal.Range) (dead bool, err error) {
	if r.Len == 0 {
		return false, nil
	}
	partition := record.Partition{Home: r.Account.Home(), Lane: lane}
	live, err := liveBytes(p.Commit, partition, r.Addr, r.Next())
	if err != nil || live == r.Len {
		return false, err
	}
	for _, pack := range p.tables[partition].from(r.Addr) {
		if pack.GetFrom().Journal().Compare(r.Next()) >= 0 {
			break
		}
		p.pinned[nameOf(pack)] = true
	}
	return true, nil
}

// Balance returns how many bytes the flush of a commit would add to the bucket, and how many cleaning could then free.
// Both are before compression.
func (s *Store) Balance(commit *index.Snapshot) (added, freed int64, err error) {
	held := s.Contents()
	for _, lane := range record.Lanes {
		partition := record.Partition{Home: s.opts.Tenant, Lane: lane}
		live, err := liveBytes(commit, partition, held.Limit(lane), MarkOf(commit).Limit(lane))
		if err != nil {
			return 0, 0, err
		}
		added += live
	}
	jobs, _, err := s.planJobs(guide{commit: commit, effort: OutOfSpace})
	for _, j := range jobs {
		freed += j.dead
	}
	return added, freed, err
}
