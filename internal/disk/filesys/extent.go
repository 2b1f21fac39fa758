package filesys

import (
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// Extent is an allocated part of a file. Extents never overlap, and each is keyed by its end, so
// the one that covers an offset is the first after it.
type Extent struct {
	From, To int64
	Data     address.Range // empty for zeros that were allocated but not written
	// Remote is set instead if the bytes are those at the same offsets in the file's object in a linked bucket.
	Remote bool
}

// IsData reports whether the extent is anything but allocated zeros.
func (e Extent) IsData() bool { return e.Data.Len > 0 || e.Remote }

// Shifted returns a local extent with the same data at another offset.
func (e Extent) Shifted(by int64) Extent {
	return Extent{From: e.From + by, To: e.To + by, Data: e.Data}
}

// Clip returns the part of e between two offsets, which must overlap it.
func (e Extent) Clip(from, to int64) Extent {
	from, to = max(from, e.From), min(to, e.To)
	if e.Data.Len > 0 {
		e.Data = e.Data.Slice(from-e.From, to-from)
	}
	return Extent{from, to, e.Data, e.Remote}
}

func decodeExtent(item tree.Item) (Extent, error) {
	in := wire.NewReader(item.Value)
	end, _ := ExtentEnd(item.Key)
	length, remote := item.Data.Len, false
	if length == 0 {
		length = in.Size(MaxFileSize)
		remote = in.More() && in.Require(in.Uint() == 1)
	}
	in.Require(0 < length && length <= end && end <= MaxFileSize)
	return Extent{end - length, end, item.Data, remote}, in.Finish("an extent")
}

// PutExtent adds an extent where a file has a hole. The caller must count it in the inode's Allocated.
func (t *Txn) PutExtent(ino Ino, e Extent) {
	item := tree.Item{Key: extentKey(ino, e.To), Data: e.Data}
	if e.Data.Len == 0 {
		item.Value = wire.AppendSize(nil, e.To-e.From)
	}
	if e.Remote {
		item.Value = append(item.Value, 1)
	}
	t.Batch.Put(item)
}

// DropExtents removes all of a file's extents, and leaves its inode to the caller.
func (t *Txn) DropExtents(ino Ino) {
	t.Batch.DeleteRange(fskey.New(ino, fskey.Extent), fskey.End(ino, fskey.Extent))
}

// Extents visits, whole and in order, a file's extents that overlap a span, until visit returns false.
func (v View) Extents(ino Ino, from, to int64, visit func(Extent) bool) error {
	var decodeErr error
	err := v.Tree.Scan(extentKey(ino, from+1), fskey.End(ino, fskey.Extent), func(item tree.Item) bool {
		var e Extent
		e, decodeErr = decodeExtent(item)
		return decodeErr == nil && e.From < to && visit(e) && e.To < to
	})
	if err != nil {
		return err
	}
	return decodeErr
}

// Remap is like Splice, for extents that hold the same bytes as those which they replace. The inode does not change.
func (t *Txn) Remap(ino Ino, from, to int64, extents []Extent) error {
	_, err := t.splice(&Inode{Attr: Attr{Ino: ino}}, from, to, extents)
	return err
}

// Splice replaces a span of a file with the given extents, which lie in order inside it.
func (t *Txn) Splice(n *Inode, from, to int64, extents []Extent) error {
	t.Replaced = FileSpan{n.Ino, from, to}
	_, err := t.splice(n, from, to, extents)
	return err
}

// span is the offsets from one up to another.
type span struct{ from, to int64 }

// splice also returns its reach, which is the span together with the old extents that it has cut.
func (t *Txn) splice(n *Inode, from, to int64, extents []Extent) (reach span, err error) {
	var first, last Extent
	var stale bool // whether the span has a key that no new extent will overwrite
	var growth int64
	err = t.Extents(n.Ino, from, to, func(e Extent) bool {
		if first.To == 0 {
			first = e
		}
		last = e
		stale = stale || e.To <= to && (len(extents) == 0 || e.To != extents[len(extents)-1].To)
		replaced := e.Clip(from, to)
		n.Allocated -= replaced.To - replaced.From
		growth -= replaced.Data.Len
		return true
	})
	if err != nil {
		return reach, err
	}

	reach = span{from, max(to, last.To)}
	if stale {
		t.Batch.DeleteRange(extentKey(n.Ino, from+1), extentKey(n.Ino, to+1))
	}
	if first.To != 0 && first.From < from {
		t.PutExtent(n.Ino, first.Clip(0, from))
		reach.from = first.From
	}
	for _, e := range extents {
		t.PutExtent(n.Ino, e)
		n.Allocated += e.To - e.From
		growth += e.Data.Len
		t.noteData(e.Data)
	}
	if last.To > to {
		t.PutExtent(n.Ino, last.Clip(to, last.To))
	}
	if t.Limit > 0 && growth > 0 && t.Tree.Mapped()+growth > t.Limit {
		return reach, errs.New(errs.ErrNoSpace, "the disk is full; resize it or delete files")
	}
	return reach, nil
}

// ReadExtents fills p, which starts at offset, from the extents that overlap it. It leaves the bytes of remote
// extents to the caller.
func ReadExtents(data Reader, p []byte, offset int64, extents []Extent) error {
	var filled int64
	for _, e := range extents {
		e = e.Clip(offset, offset+int64(len(p)))
		if !e.IsData() {
			continue
		}
		clear(p[filled : e.From-offset])
		filled = e.To - offset
		if e.Remote {
			continue
		}
		if err := data.ReadAt(p[e.From-offset:filled], e.Data.Addr); err != nil {
			return err
		}
	}
	clear(p[filled:])
	return nil
}

// SeekData returns the first offset from the given one on that holds data.
func (v View) SeekData(ino Ino, offset, size int64) (int64, error) {
	found := size
	err := v.Extents(ino, offset, size, func(e Extent) bool {
		if e.IsData() {
			found = max(offset, e.From)
		}
		return !e.IsData()
	})
	if err == nil && found == size {
		return 0, errs.ErrNoData
	}
	return found, err
}

// SeekHole returns the first offset from the given one on that holds no data.
func (v View) SeekHole(ino Ino, offset, size int64) (int64, error) {
	err := v.Extents(ino, offset, size, func(e Extent) bool {
		if e.From > offset || !e.IsData() {
			return false
		}
		offset = e.To
		return true
	})
	return min(offset, size), err
}

// ReadLocal fills p from a file that has no remote bytes. It is for a tree that needs no lock, since it reads the
// data too.
func (v View) ReadLocal(data Reader, ino Ino, p []byte, offset int64) error {
	var extents []Extent
	err := v.Extents(ino, offset, offset+int64(len(p)), func(e Extent) bool {
		extents = append(extents, e)
		return true
	})
	if err != nil {
		return err
	}
	return ReadExtents(data, p, offset, extents)
}
