package memoryfile

import (
	"cmp"
	"io"
	"math"
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// handler answers the kernel's requests about a File. It refuses every change.
type handler struct {
	fuse.RawFileSystem
	file    *File
	content io.ReaderAt
	size    int64
}

func (h *handler) GetAttr(_ <-chan struct{}, _ *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Size: uint64(h.size), Mode: mode, Nlink: 1}
	out.AttrValid = math.MaxInt32
	return fuse.OK
}

func (h *handler) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	out.Bsize = uint32(os.Getpagesize())
	return fuse.OK
}

func (h *handler) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	return fuse.OK
}

// Read never gives a short reply within the file, since the kernel would fill the rest with zeros.
func (h *handler) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	if h.file.Err() != nil {
		return nil, fuse.EIO
	}
	offset := int64(in.Offset)
	buffer = buffer[:max(0, min(int64(in.Size), h.size-offset))]
	if n, err := h.content.ReadAt(buffer, offset); n < len(buffer) {
		h.file.fail(cmp.Or(err, io.ErrUnexpectedEOF))
		return nil, fuse.EIO
	}
	return fuse.ReadResultData(buffer), fuse.OK
}
