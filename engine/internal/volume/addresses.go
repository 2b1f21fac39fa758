package volume

import (
	"errors"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is for a client that caches keys and data. It learns the addresses of what its session can read, and is
// never given bytes for an address alone.

// pastEveryKey sorts after the keys of all stored inodes.
var pastEveryKey = []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// Keys is a range of a tree.
type Keys struct {
	// Items puts each item of the range, in order.
	Items tree.Batch
	// Until is the end of the range.
	Until []byte
}

// ReadKeys returns about limit bytes of the tree's items, from a key on. It waits for a bucket only for the first.
func (s *Session) ReadKeys(from []byte, limit int) (Keys, error) {
	return read(s.ended, s, func(view filesys.View) (keys Keys, err error) {
		var last []byte
		err = view.Tree.Scan(from, pastEveryKey, func(item tree.Item) bool {
			keys.Items.Put(item)
			last = item.Key
			return len(keys.Items) < limit
		})
		switch {
		case err == nil && len(keys.Items) < limit:
			keys.Until = pastEveryKey
		case last != nil: // An error is left for whoever needs the next key.
			keys.Until, err = tree.KeyAfter(last), nil
		}
		return keys, err
	})
}

// Location is where a part of a file is stored.
type Location struct {
	// Size is the file's.
	Size int64
	// Extents are those that overlap the part.
	Extents []filesys.Extent
}

// ErrNoAddresses is for a part of a file that can only be read, because it is in a linked bucket, is virtual, or is in
// too many pieces.
var ErrNoAddresses = errs.New(errs.ErrInvalid, "that part of the file has no addresses to give")

// Locate returns where n bytes of the file are, if they are in at most limit extents.
func (f *File) Locate(offset, n int64, limit int) (Location, error) {
	if err := filesys.CheckSpan(offset, n); err != nil {
		return Location{}, err
	}
	if f.virtual != nil {
		return Location{}, ErrNoAddresses
	}
	return read(f.ended, f.session, func(view filesys.View) (Location, error) {
		size, err := f.size(view)
		if err != nil {
			return Location{}, err
		}
		at, err := f.locate(view, offset, n)
		if err == nil && (at.source != nil || len(at.extents) > limit) {
			return Location{}, ErrNoAddresses
		}
		return Location{Size: size, Extents: at.extents}, err
	})
}

// ReadExtent fills p from an offset of a file, and reports true, if the file has those bytes at an address. Unless it
// may wait, it also reports false for bytes that are only in a bucket. The bytes at an address never change, so the
// read needs no quorum.
func (s *Session) ReadExtent(p []byte, ino vfs.Ino, offset int64, addr address.Addr, wait bool) (bool, error) {
	n := int64(len(p))
	if err := filesys.CheckSpan(offset, n); err != nil {
		return false, err
	}
	mode := store.WaitForHost
	if wait {
		mode = store.WaitForBucket
	}
	var found bool
	err := retryIfMoved(func() error {
		stored, err := readUnconfirmed(s.ended, s, func(view filesys.View) (stored address.Range, err error) {
			err = view.Extents(ino, offset, offset+n, func(e filesys.Extent) bool {
				stored = e.Clip(offset, offset+n).Data
				return false
			})
			return stored, err
		})
		found = err == nil && n > 0 && stored.Len == n && stored.Compare(addr) == 0
		if !found {
			return err
		}
		return s.volume.group.Store.Reader(mode).ReadAt(p, stored.Addr)
	})
	if !wait && errors.Is(err, errs.ErrCold) {
		return false, nil
	}
	return found && err == nil, err
}

// NoteRead says that the client is reading a part of the file by its extents, so that the server can read ahead.
func (f *File) NoteRead(offset, n int64) {
	if f.virtual == nil && filesys.CheckSpan(offset, n) == nil {
		f.noteRead(offset, n)
	}
}
