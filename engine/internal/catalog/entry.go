package catalog

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
)

// Entry is a disk, a checkpoint, a link's history, or a nameless copy of one of those. Its own methods need the catalog
// locked.
type Entry struct {
	*volume.Volume
	Leases *lease.Table
	// absence is set while it waits for the clients of an earlier run. It is stored in the resume record.
	absence *record.Absence

	namespace          *namespace
	checkpoints        map[string]*Entry // a disk's, by name
	deletedCheckpoints map[uint64]*Entry // those that were deleted by themselves, and not with the disk
}

func (c *Catalog) newEntry(info *record.Entry, tenant *auth.Tenant, ns *namespace) *Entry {
	e := &Entry{namespace: ns}
	e.Volume = c.Volumes.New(info, tenant, func(v *volume.Volume) volume.Leases {
		e.Leases = c.Leases.NewTable(v)
		return e.Leases
	})
	return e
}

// ByID orders entries from the oldest to the newest.
func ByID(a, b *Entry) int { return cmp.Compare(a.ID(), b.ID()) }

// Checkpoint returns the disk's checkpoint with a name, or nil.
func (e *Entry) Checkpoint(name string) *Entry { return e.checkpoints[name] }

// Checkpoints returns the disk's checkpoints, oldest first.
func (e *Entry) Checkpoints() []*Entry { return slices.SortedFunc(maps.Values(e.checkpoints), ByID) }

// AllCheckpoints yields the disk's checkpoints, with the deleted ones, in no order.
func (e *Entry) AllCheckpoints(yield func(*Entry) bool) {
	for _, checkpoint := range e.checkpoints {
		if !yield(checkpoint) {
			return
		}
	}
	for _, checkpoint := range e.deletedCheckpoints {
		if !yield(checkpoint) {
			return
		}
	}
}

// SameAncestors reports whether two states have merged the same checkpoints. It is false across a merge, even one that
// changed no file.
func SameAncestors(a, b *record.Entry) bool {
	return slices.EqualFunc(a.GetAncestors(), b.GetAncestors(), func(x, y *record.Ancestor) bool {
		return proto.Equal(x, y)
	})
}
