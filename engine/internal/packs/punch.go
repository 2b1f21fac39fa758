package packs

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
)

// The cleaner gives back the long dead runs of a resident pack by punching them out of its segment, which copies
// nothing. What must hold:
//   - Only whole blocks are punched, and each block verifies by itself.
//   - Only a segment that the flushes have passed is punched. So recovery never reads it, and it lacks the commit
//     record that holds the manifest's nonce.
//   - Nothing is punched while a tenant's own bucket is behind, since what that tenant needs may be in any segment.
//   - Live nodes stay, though they are in packs too, so that the journal can still refill a folder that has been lost.
//   - A manifest counts a hole only once it is durable. If a crash comes between, the next cleaning punches it again.

const (
	// holesPerSegment decides the shortest run that is punched, and so bounds how far a file is fragmented.
	holesPerSegment = 64
	// A punched segment is packed once less than this share of it is live, since each segment costs a file and an
	// entry.
	leastLiveShare = 1.0 / 16
)

// punchDeadRuns punches all resident packs that have new dead runs, and publishes their new sizes.
func (s *Store) punchDeadRuns(ctx context.Context, g guide) (punched int64, err error) {
	e := s.current.Load()
	if !s.wantsResident() || e.anyHomeIsBehind() {
		return 0, nil
	}
	var dropped []string
	var added table
	for i, p := range e.tables[residentPartition] {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		if !s.mayPunch(g.commit, p) {
			continue
		}
		total, err := s.punch(g, e.tables[residentPartition], i)
		if errors.Is(err, errors.ErrUnsupported) {
			break
		}
		if err != nil {
			return 0, err
		}
		if fresh := total - p.GetResidence().GetPunched(); fresh > 0 {
			dropped, added, punched = append(dropped, nameOf(p)), append(added, withPunched(p, total)), punched+fresh
		}
	}
	if len(added) == 0 {
		return 0, nil
	}
	return punched, s.publish(ctx, func(e *bucketState) { e.replace(dropped, added) })
}

func (e *bucketState) anyHomeIsBehind() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(e.Homes)), func(h Home) bool { return h.Behind })
}

// mayPunch leaves a damaged segment as it is, for its owner to restore.
func (s *Store) mayPunch(commit *index.Snapshot, p *record.Pack) bool {
	r := p.GetResidence()
	isWholeSegment := r.GetEnd()-r.GetStart() == s.opts.Segments.SegmentSize()
	return isWholeSegment && r.GetEnd() <= MarkOf(commit).Position.Byte && !s.isDamaged(nameOf(p))
}

// punch punches the table's pack with an index, and returns the size of all its holes. That is zero if it did nothing.
func (s *Store) punch(g guide, t table, i int) (total int64, err error) {
	p, r := t[i], t[i].GetResidence()
	live, err := liveBytes(g.commit, residentPartition, p.GetFrom().Journal(), p.GetTo().Journal())
	// A thorough cleaning does not trust the count, since a copy of the data directory may have filled the holes.
	again := g.effort == Thorough && r.GetPunched() > 0
	hasRoomForHole := p.GetBytes()-live >= (r.GetEnd()-r.GetStart())/holesPerSegment
	if err != nil || live == 0 || !hasRoomForHole && !again {
		return 0, err
	}
	holes, err := findHoles(g.commit, t, i)
	if err != nil {
		return 0, err
	}
	for _, hole := range holes {
		total += hole.Len
	}
	if total <= r.GetPunched() && !again {
		return 0, nil
	}
	err = s.opts.Segments.Punch(r.GetStart(), holes)
	if errors.Is(err, journal.ErrNotPunched) {
		return 0, nil
	}
	return total, err
}

// findHoles returns the long dead runs in the segment of a table's pack.
func findHoles(commit *index.Snapshot, t table, i int) (holes []journal.Hole, err error) {
	r := t[i].GetResidence()
	inUse := make([]bool, (r.GetEnd()-r.GetStart())/address.BlockSize)
	mark := func(live journal.Range) error {
		from := max(address.ToFileOffset(live.Offset), r.GetStart())
		to := min(address.ToFileOffset(live.End()-1)+1, r.GetEnd())
		for place := from - from%address.BlockSize; place < to; place += address.BlockSize {
			inUse[(place-r.GetStart())/address.BlockSize] = true
		}
		return nil
	}
	// The segment's bytes may be of any epoch between those of its neighbours.
	from, to := journal.Addr{}, journal.Last
	if i > 0 {
		from = t[i-1].GetFrom().Journal()
	}
	if i+1 < len(t) {
		to = t[i+1].GetTo().Journal()
	}
	for _, lane := range record.Lanes {
		if err := commit.Live(record.Partition{Lane: lane}, from, to, mark); err != nil {
			return nil, err
		}
	}

	shortest, run := max(1, len(inUse)/holesPerSegment), 0
	for block, used := range append(inUse, true) {
		if !used {
			run++
			continue
		}
		if run >= shortest {
			holes = append(holes, journal.Hole{
				Offset: int64(block-run) * address.BlockSize, Len: int64(run) * address.BlockSize,
			})
		}
		run = 0
	}
	return holes, nil
}

func withPunched(p *record.Pack, punched int64) *record.Pack {
	r := p.GetResidence()
	residence := &record.Residence{Start: r.GetStart(), End: r.GetEnd(), Punched: punched}
	return residentPack(residence, p.GetFrom().Journal(), p.GetTo().Journal(), p.GetTenants())
}

// isRemnant reports whether so little is live in a punched segment that it is not worth its file.
func isRemnant(p *record.Pack, live int64) bool {
	r := p.GetResidence()
	return r.GetPunched() > 0 && float64(live) < leastLiveShare*float64(r.GetEnd()-r.GetStart())
}
