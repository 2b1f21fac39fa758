package engine

import (
	"io"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// growingFS is a vfs.MemFS whose files grow in one step. Left to itself, WriteAt extends a file one byte at a time,
// which is slow. A file that is written with WriteAt must not also be used with Read or Write.
type growingFS struct {
	*vfs.MemFS
	growing sync.Mutex
}

func (g *growingFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return g.wrap(g.MemFS.Create(name, category))
}

func (g *growingFS) OpenReadWrite(name string, kind vfs.DiskWriteCategory, opts ...vfs.OpenOption) (vfs.File, error) {
	return g.wrap(g.MemFS.OpenReadWrite(name, kind, opts...))
}

func (g *growingFS) wrap(f vfs.File, err error) (vfs.File, error) {
	if err != nil {
		return nil, err
	}
	return growingFile{f, &g.growing}, nil
}

type growingFile struct {
	vfs.File
	growing *sync.Mutex
}

func (f growingFile) WriteAt(p []byte, offset int64) (int, error) {
	if end := offset + int64(len(p)); end > f.size() {
		f.growTo(end)
	}
	return f.File.WriteAt(p, offset)
}

func (f growingFile) size() int64 { return must(f.Stat()).Size() }

func (f growingFile) growTo(size int64) {
	f.growing.Lock()
	defer f.growing.Unlock()
	must(io.Copy(io.Discard, f.File)) // This is the only way to seek to the end.
	if missing := size - f.size(); missing > 0 {
		must(f.Write(make([]byte, missing)))
	}
}
