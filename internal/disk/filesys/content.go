package filesys

import (
	"cmp"
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxExtentsAtOnce bounds the record of one copy or allocation. The caller goes on from where it stops.
const maxExtentsAtOnce = 1024

// Content changes the bytes of one file.
type Content struct {
	t *Txn
	n *Inode
	// fixed is set for a block disk's image, whose size is a limit and whose inode is not updated, so that a write
	// dirties only the leaf of its extent.
	fixed bool
	// DroppedSetID is set if the change cleared a setuid or setgid bit.
	DroppedSetID bool
}

// EditFile starts a change to a regular file, which sets its times and drops its privileges.
func (t *Txn) EditFile(ino Ino, dropSetID bool) (Content, error) {
	n, err := t.Edit(ino)
	if err != nil {
		return Content{}, err
	}
	if err := RequireFile(n.Attr); err != nil {
		return Content{}, err
	}
	if err := t.CheckGrow(n); err != nil {
		return Content{}, err
	}
	n.noteWrite(t.Now)
	mode := n.Mode
	if dropSetID {
		n.dropSetID()
	}
	return Content{t: t, n: n, DroppedSetID: n.Mode != mode}, t.dropCapabilities(n)
}

// Overwrite replaces all of a regular file's bytes with extents, and returns its inode. Like any write, it sets the
// file's times and drops its privileges.
func (t *Txn) Overwrite(ino Ino, size int64, extents []Extent) (*Inode, error) {
	file, err := t.EditFile(ino, true)
	if err != nil {
		return nil, err
	}
	if err := t.CheckChange(file.n); err != nil {
		return nil, err
	}
	file.n.noteSpan(0)
	file.n.Size = size
	return file.n, t.Splice(file.n, 0, MaxFileSize, extents)
}

// EditImage starts a change to a block disk's image.
func (t *Txn) EditImage(ino Ino, size int64) Content {
	return Content{t: t, n: &Inode{Attr: Attr{Ino: ino, Size: size}}, fixed: true}
}

// ResizeImage sets the size of a block disk's image.
func (t *Txn) ResizeImage(ino Ino, size int64) error {
	n, err := t.Edit(ino)
	if err != nil {
		return err
	}
	n.Size = size
	// Punching one byte splits the extent at the new end, so that the extents after it can be dropped unread.
	err = t.EditImage(ino, size).Punch(size, size+1)
	t.Batch.DeleteRange(extentKey(ino, size+1), fskey.End(ino, fskey.Extent))
	return err
}

// Size returns the file's size, with the changes so far.
func (c Content) Size() int64 { return c.n.Size }

// Extend makes the file at least size bytes long.
func (c Content) Extend(size int64) error {
	if c.fixed && size > c.n.Size {
		return errs.New(errs.ErrNoSpace, "the write goes past the end of the block disk")
	}
	c.n.Size = max(c.n.Size, size)
	return CheckSpan(size, 0)
}

// changeFrom says where a change starts. It must be called before the size changes.
func (c Content) changeFrom(offset int64) error {
	if offset >= c.n.Size {
		return nil
	}
	c.n.noteSpan(offset)
	return c.t.CheckChange(c.n)
}

// Write places data that was just added to the journal at offset.
func (c Content) Write(offset int64, data []address.Range) error {
	extents := c.place(offset, data)
	end := extents[len(extents)-1].To
	if err := c.changeFrom(offset); err != nil {
		return err
	}
	if err := c.Extend(end); err != nil {
		return err
	}
	return c.t.Splice(c.n, offset, end, extents)
}

// place returns the extents that fresh data has at offset.
func (c Content) place(offset int64, data []address.Range) []Extent {
	c.t.Fresh = data[0]
	extents := make([]Extent, len(data))
	for i, r := range data {
		extents[i] = Extent{From: offset, To: offset + r.Len, Data: r}
		offset += r.Len
	}
	return extents
}

// WriteAround is like Write, but leaves the file's size and some of its spans as they are. Those may overlap.
func (c Content) WriteAround(offset int64, data []address.Range, kept []FileSpan) error {
	fresh := c.place(offset, data)
	end := min(fresh[len(fresh)-1].To, c.n.Size)
	if end <= offset {
		return nil
	}
	var extents []Extent
	reached := offset
	writeUntil := func(until int64) {
		for _, e := range fresh {
			if max(e.From, reached) < min(e.To, until) {
				extents = append(extents, e.Clip(reached, until))
			}
		}
	}
	byStart := func(a, b FileSpan) int { return cmp.Compare(a.From, b.From) }
	for _, s := range slices.SortedFunc(slices.Values(kept), byStart) {
		from, to := max(s.From, reached), min(s.To, end)
		if from >= to {
			continue
		}
		writeUntil(from)
		err := c.t.Extents(c.n.Ino, from, to, func(e Extent) bool {
			extents = append(extents, e.Clip(from, to))
			return true
		})
		if err != nil {
			return err
		}
		reached = to
	}
	writeUntil(end)
	if err := c.changeFrom(offset); err != nil {
		return err
	}
	return c.t.Splice(c.n, offset, end, extents)
}

// Punch makes a span a hole.
func (c Content) Punch(from, to int64) error {
	if err := c.changeFrom(from); err != nil {
		return err
	}
	return c.t.Splice(c.n, from, to, nil)
}

// Allocate turns the holes in a span, or the whole span if all is set, into allocated zeros, which take no space. It
// may stop early, and returns the offset that it has reached.
func (c Content) Allocate(from, to int64, all bool) (int64, error) {
	if err := c.checkRoom(from, to); err != nil {
		return from, err
	}
	if all {
		if err := c.changeFrom(from); err != nil {
			return from, err
		}
		return to, c.t.Splice(c.n, from, to, []Extent{{From: from, To: to}})
	}
	holes := 0
	fill := func(until int64) {
		if from < until {
			c.t.PutExtent(c.n.Ino, Extent{From: from, To: until})
			c.n.Allocated += until - from
			holes++
		}
	}
	err := c.t.Extents(c.n.Ino, from, to, func(e Extent) bool {
		fill(e.From)
		from = e.To
		return holes < maxExtentsAtOnce
	})
	if holes >= maxExtentsAtOnce {
		return min(from, to), err
	}
	fill(to)
	return to, err
}

// checkRoom refuses to allocate a span if the disk's size would not let the span be written now, or would never let all
// that the file has allocated be written.
func (c Content) checkRoom(from, to int64) error {
	t := c.t
	unwritten, holes := to-from, to-from
	fits := func() bool {
		return (unwritten == 0 || t.Tree.Mapped()+unwritten <= t.Limit) &&
			(holes == 0 || c.n.Allocated+holes <= t.Limit)
	}
	if t.Limit == 0 || fits() {
		return nil
	}
	err := t.Extents(c.n.Ino, from, to, func(e Extent) bool {
		e = e.Clip(from, to)
		unwritten -= e.Data.Len
		holes -= e.To - e.From
		return !fits()
	})
	if err == nil && !fits() {
		return errs.New(errs.ErrNoSpace, "the disk has no room for that allocation; resize it or delete files")
	}
	return err
}

// Copy makes up to n bytes at offset share the extents of a span of source, and returns how many bytes it has shared.
func (c Content) Copy(offset int64, source Ino, from, n int64) (int64, error) {
	span, err := c.t.SharedSpan(source, from, n)
	if err != nil {
		return 0, err
	}
	return span.Length, c.Share(offset, span)
}

// SharedSpan is a span of a file, as the extents that another file can share. Their offsets count from its start.
type SharedSpan struct {
	Length  int64
	extents []Extent
}

// SharedSpan returns as much of n bytes at an offset as one edit can share.
func (v View) SharedSpan(source Ino, from, n int64) (SharedSpan, error) {
	span := SharedSpan{Length: n}
	var notImported error
	err := v.Extents(source, from, from+n, func(e Extent) bool {
		e = e.Clip(from, from+n)
		if e.Remote && e.From == from {
			notImported = e.NotImported(source)
		}
		if len(span.extents) == maxExtentsAtOnce || e.Remote {
			span.Length = e.From - from
			return false
		}
		span.extents = append(span.extents, e.Shifted(-from))
		return true
	})
	if err != nil {
		return span, err
	}
	return span, notImported
}

// Share puts a span at an offset.
func (c Content) Share(offset int64, span SharedSpan) error {
	if err := c.changeFrom(offset); err != nil {
		return err
	}
	if err := c.Extend(offset + span.Length); err != nil {
		return err
	}
	extents := make([]Extent, len(span.extents))
	for i, e := range span.extents {
		extents[i] = e.Shifted(offset)
	}
	return c.t.Splice(c.n, offset, offset+span.Length, extents)
}

// A log that is written one line at a time would keep one extent for each line. So when a small write
// finishes a chunk that is in many pieces, the chunk is written again as one extent.
const (
	// SmallWrite is the size below which a write counts as small.
	SmallWrite     = 4 << 10
	chunkSize      = 32 << 10
	maxChunkPieces = chunkSize/SmallWrite + 1
)

// FinishedChunk reports whether a write of n bytes at offset is small and finishes a chunk, and returns where that
// chunk ends.
func FinishedChunk(offset, n int64) (int64, bool) {
	end := (offset + n) / chunkSize * chunkSize
	return end, n < SmallWrite && end > offset
}

// Coalesce rewrites the chunk that ends at end as one extent, if it is in many pieces and has no holes. The file's
// content does not change.
func (t *Txn) Coalesce(ino Ino, end int64) error {
	from := end - chunkSize
	var pieces []Extent
	var held int64
	err := t.Extents(ino, from, end, func(e Extent) bool {
		pieces = append(pieces, e)
		held += e.Clip(from, end).Data.Len
		return true
	})
	if err != nil || len(pieces) <= maxChunkPieces || held < chunkSize {
		return err
	}
	chunk := make([]byte, chunkSize)
	if err := ReadExtents(t.Data, chunk, from, pieces); err != nil {
		return err
	}
	stored, err := t.PutData(chunk)
	if err != nil {
		return err
	}
	return t.Remap(ino, from, end, []Extent{{From: from, To: end, Data: stored}})
}
