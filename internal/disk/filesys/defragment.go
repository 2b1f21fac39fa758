package filesys

import (
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// These say which extents are worth writing again as one. A fragment is at most as large as the pages of common
// databases. An extent that has been joined from pages is larger, and so stays until writes split it again.
const (
	maxFragmentBytes = 32 << 10
	minFragments     = 8
	maxFragments     = 1024
	maxJoinedBytes   = 512 << 10
)

// Fragments are small extents of data that follow one another in a file, with no gap.
type Fragments struct {
	Ino     Ino
	Extents []Extent
}

// AsFragment returns the extent that an item holds, if it holds a small extent of data.
func AsFragment(item tree.Item) (Extent, bool) {
	_, isExtent := ExtentEnd(item.Key)
	if !isExtent || item.Data.Len == 0 || item.Data.Len > maxFragmentBytes {
		return Extent{}, false
	}
	e, err := decodeExtent(item)
	return e, err == nil
}

// Len returns how many bytes the fragments hold.
func (f Fragments) Len() int64 {
	if len(f.Extents) == 0 {
		return 0
	}
	return f.end() - f.Extents[0].From
}

func (f Fragments) end() int64 { return f.Extents[len(f.Extents)-1].To }

// Accepts reports whether a fragment of a file continues these, and can be joined with them.
func (f Fragments) Accepts(ino Ino, next Extent) bool {
	return len(f.Extents) > 0 && ino == f.Ino && next.From == f.end() &&
		len(f.Extents) < maxFragments && f.Len()+next.Data.Len <= maxJoinedBytes
}

// WorthJoining reports whether the fragments are many enough.
func (f Fragments) WorthJoining() bool { return len(f.Extents) >= minFragments }

// CanJoin reports whether a file still consists of the fragments, and has a name.
//
// A file with no name may be an upload's content. An operation may have looked its extents up, and be relying on the
// file to keep those very addresses alive.
func (v View) CanJoin(f Fragments) (bool, error) {
	var current []Extent
	err := v.Extents(f.Ino, f.Extents[0].From, f.end(), func(e Extent) bool {
		current = append(current, e)
		return len(current) < len(f.Extents)
	})
	if err != nil || !slices.Equal(current, f.Extents) {
		return false, err
	}
	var n Inode
	err = v.Load(f.Ino, &n)
	return n.Links > 0 && !n.isHidden(), err
}

// Join replaces fragments that CanJoin has accepted with a copy of their bytes, which was just added to the journal.
// The inode does not change. Its edits touch only the leaves that hold the fragments, so no shared leaf is copied.
func (t *Txn) Join(f Fragments, joined address.Range) {
	t.Fresh = joined
	t.Batch.DeleteRange(extentKey(f.Ino, f.Extents[0].To), extentKey(f.Ino, f.end()))
	t.PutExtent(f.Ino, Extent{From: f.Extents[0].From, To: f.end(), Data: joined})
}
