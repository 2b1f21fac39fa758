package packs

import (
	"maps"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Mark is a commit's place in the journal: where it froze the trees, and where its record ends.
type Mark struct{ Position, End journal.Position }

// MarkOf returns the Mark of an index's commit.
func MarkOf(commit *index.Snapshot) Mark {
	return Mark{commit.Applied.GetPosition().Journal(), commit.Applied.GetEnd().Journal()}
}

// Limit is the address before which lies every byte of a lane that the commit needs. Its nodes lie
// between its position and its end, among data that only later commits hold.
func (m Mark) Limit(lane record.Lane) journal.Addr {
	if lane == record.Nodes {
		return m.End.Addr()
	}
	return m.Position.Addr()
}

// Contents is the commit that a bucket holds. It is zero before the first flush. Its maps must not
// be changed.
type Contents struct {
	Mark
	// Nonce is the last bytes of the commit's record. A journal that has them at End holds this very commit.
	Nonce  string
	LastID uint64
	// Time is a moment before which every write is included.
	Time time.Time
	// States are the catalog's entries, encoded.
	States map[uint64]string
	Homes  map[journal.Home]Home
	// Waiting has the homes that are behind, and some of whose bytes only the journal holds.
	Waiting map[journal.Home]*Waiting
	// Rewinds are the times that waiting data was given up, oldest first.
	Rewinds []Rewind
	// Basis is set in a tenant's own bucket.
	Basis Basis
	Upkeep
}

// Basis is what the server's bucket knew of a tenant's own when that was written.
type Basis struct {
	// Bucket tells the server's bucket from a copy of it.
	Bucket uint64
	// Place is that of the last flush to the tenant's bucket that it had recorded.
	Place int64
}

// Home is what the server's bucket knows of a tenant's own.
type Home struct {
	// Flushed is the position of the last manifest that was stored there.
	Flushed   journal.Position
	Encrypted bool
	// Behind is set while the tenant's bytes after Since wait in the server's bucket, or in the journal.
	Behind bool
	Since  Mark
	// Released is set if a clean stop may have marked the HEAD of the tenant's bucket as released.
	Released bool
}

// Reach returns how far a tenant's own bucket has everything of the tenant's.
func (c Contents) Reach(home journal.Home) Mark {
	if h := c.Homes[home]; h.Behind {
		return h.Since
	}
	return c.Mark
}

// Next returns the contents of a later commit, which includes every write before the given time. It
// has its own Homes and Waiting. The caller sets the Nonce of a new commit.
func (c Contents) Next(commit *index.Snapshot, asOf time.Time) (Contents, error) {
	next := Contents{
		Mark: MarkOf(commit), LastID: commit.Applied.GetLastId(), Time: asOf, States: c.States,
		Homes: map[journal.Home]Home{}, Waiting: map[journal.Home]*Waiting{}, Rewinds: c.Rewinds,
	}
	maps.Copy(next.Homes, c.Homes)
	maps.Copy(next.Waiting, c.Waiting)
	if next.Position == c.Position {
		next.Nonce = c.Nonce
		return next, nil
	}
	next.States = make(map[uint64]string, len(c.States))
	err := commit.EncodedStates(func(id uint64, state []byte) {
		next.States[id] = c.States[id]
		if c.States[id] != string(state) { // most are shared
			next.States[id] = string(state)
		}
	})
	next.dropRemovedHomes()
	return next, err
}

func (c Contents) dropRemovedHomes() {
	maps.DeleteFunc(c.Homes, func(tenant journal.Home, _ Home) bool { return c.States[uint64(tenant)] == "" })
	maps.DeleteFunc(c.Waiting, func(tenant journal.Home, _ *Waiting) bool { return c.States[uint64(tenant)] == "" })
}

func (h Home) encode(tenant journal.Home, waiting *Waiting) *record.Home {
	m := &record.Home{
		Tenant: uint64(tenant), Flushed: record.NewPosition(h.Flushed), Encrypted: h.Encrypted, Released: h.Released,
		Waiting: waiting.encode(),
	}
	if h.Behind {
		m.Since, m.SinceEnd = record.NewPosition(h.Since.Position), record.NewPosition(h.Since.End)
	}
	return m
}

func decodeHome(m *record.Home) Home {
	return Home{
		Flushed: m.GetFlushed().Journal(), Encrypted: m.GetEncrypted(), Released: m.GetReleased(),
		Behind: m.GetSince() != nil, Since: Mark{m.GetSince().Journal(), m.GetSinceEnd().Journal()},
	}
}
