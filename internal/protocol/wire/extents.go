package wire

import (
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// NewExtent converts an extent that has data.
func NewExtent(ino vfs.Ino, e filesys.Extent) *Extent {
	return &Extent{
		Ino: uint64(ino), Offset: e.From, Length: e.Data.Len, Epoch: uint64(e.Data.Epoch), EpochOffset: e.Data.Offset,
	}
}

// Filesys is the inverse of NewExtent, but for the address's account.
func (e *Extent) Filesys() filesys.Extent {
	addr := address.Addr{Epoch: address.Epoch(e.GetEpoch()), Offset: e.GetEpochOffset()}
	return filesys.Extent{
		From: e.GetOffset(), To: e.GetOffset() + e.GetLength(), Data: address.Range{Addr: addr, Len: e.GetLength()},
	}
}
