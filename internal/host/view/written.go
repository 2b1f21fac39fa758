package view

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/lru"
)

// The client's own writes have no address in the journal that it knows. They get addresses in an epoch that no journal
// has, and their bytes stay in memory for a while, since a program often reads what another has just written.

const (
	writtenEpoch = address.Epoch(math.MaxUint64)
	// MaxWrite is the longest write that a view takes. Each write's addresses start at a multiple of it.
	MaxWrite = 1 << 20
	// writtenBytes bounds the memory that holds the writes of all the process's views.
	writtenBytes = 64 << 20
	// entryBytes is about what the cache needs for each write, besides its bytes.
	entryBytes = 160
)

// ErrNotKept means that the bytes at an address are not in memory, so only the server has them.
var ErrNotKept = errors.New("the client does not have those bytes")

type writeID struct {
	view  uint64
	start int64
}

var (
	recentWrites = lru.New[writeID, []byte](writtenBytes, nil)
	views        atomic.Uint64
)

// written is one view's filesys.Data.
type written struct {
	view uint64
	next int64
}

func newWritten() written { return written{view: views.Add(1)} }

// IsWritten reports whether an address is that of a view's own write.
func IsWritten(addr address.Addr) bool { return addr.Epoch == writtenEpoch }

// Reserve returns addresses for a write of n bytes that are not worth keeping.
func (d *Disk) Reserve(n int) address.Range { return d.written.reserve(n) }

// ReadAt reads what the view has written, or fails with ErrNotKept. It is safe for concurrent use.
func (d *Disk) ReadAt(p []byte, addr address.Addr) error { return d.written.ReadAt(p, addr) }

func (w *written) reserve(n int) address.Range {
	w.next += MaxWrite
	return address.Range{Addr: address.Addr{Epoch: writtenEpoch, Offset: w.next}, Len: int64(n)}
}

func (w *written) Put(p []byte) (address.Range, error) {
	r := w.reserve(len(p))
	kept := slices.Clone(p)
	recentWrites.Add(writeID{w.view, r.Offset}, kept, int64(cap(kept)+entryBytes))
	return r, nil
}

func (w *written) ReadAt(p []byte, addr address.Addr) error {
	if !IsWritten(addr) {
		return ErrNotKept
	}
	within := addr.Offset % MaxWrite
	kept, ok := recentWrites.Get(writeID{w.view, addr.Offset - within})
	if !ok || within+int64(len(p)) > int64(len(kept)) {
		return ErrNotKept
	}
	copy(p, kept[within:])
	return nil
}
