package fuse

import (
	"bytes"
	"context"
	"io"
	"math"
	"sync"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

// The kernel keeps one size and one page cache for each node, and sendfile and mmap go by those. But the report in
// .coppice/status.json changes. So a lookup reads the report, and each version of it is a node of its own, which
// never changes. They all show one inode number, or cp would take the file to have been replaced under it.

// The node ids of reports are a range of virtual numbers that the engine does not use.
const (
	firstReportNode = vfs.StatusIno + 1<<8
	reportNodes     = 1 << 31
)

func isReport(id uint64) bool { return id-uint64(firstReportNode) < reportNodes }

// report is one version of status.json, and also an open file of it.
type report struct {
	*bytes.Reader
	content []byte
	attr    vfs.Attr
	id      uint64
	lookups uint64 // those that the kernel has yet to forget
}

// reportTable holds the reports that the kernel knows.
type reportTable struct {
	mu     sync.Mutex
	byID   map[uint64]*report
	latest *report
	made   uint64
}

// add counts a lookup of a report, and returns the report's node. That is a new one unless the report is the same as
// the last.
func (t *reportTable) add(attr vfs.Attr, content []byte) *report {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.latest == nil || !bytes.Equal(t.latest.content, content) {
		attr.Size, attr.Allocated = int64(len(content)), int64(len(content))
		id := uint64(firstReportNode) + t.made%reportNodes
		t.latest = &report{Reader: bytes.NewReader(content), content: content, attr: attr, id: id}
		t.made++
	}
	if t.byID == nil {
		t.byID = map[uint64]*report{}
	}
	t.byID[t.latest.id] = t.latest
	t.latest.lookups++
	return t.latest
}

// get returns the report with a node id, or nil if the node is not a report.
func (t *reportTable) get(id uint64) *report {
	if !isReport(id) {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

func (t *reportTable) forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.byID[id]; r != nil {
		r.lookups -= min(lookups, r.lookups)
		if r.lookups == 0 {
			delete(t.byID, id)
		}
	}
}

func (h *handler) lookUpReport(attr vfs.Attr, out *gofuse.EntryOut) error {
	f, err := h.fs.Open(attr.Ino, false)
	if err != nil {
		return err
	}
	defer f.Close()
	content, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	if err != nil {
		return err
	}
	r := h.reports.add(attr, content)
	h.fillEntry(out, r.attr)
	out.NodeId = r.id
	return nil
}

func (r *report) Stat() (vfs.Attr, error) { return r.attr, nil }
func (*report) Sync() error               { return nil }
func (*report) Close() error              { return nil }

func (r *report) SeekData(offset int64) (int64, error) {
	if offset >= r.Size() {
		return 0, vfs.ErrNoData
	}
	return offset, nil
}

func (r *report) SeekHole(offset int64) (int64, error) {
	_, err := r.SeekData(offset)
	return r.Size(), err
}

func (*report) SetAttr(vfs.AttrChange) (vfs.Attr, error) {
	return vfs.Attr{}, vfs.ErrReadOnly
}
func (*report) Write([]byte, int64, vfs.WriteOptions) error      { return vfs.ErrReadOnly }
func (*report) Punch(_, _ int64) error                           { return vfs.ErrReadOnly }
func (*report) Allocate(_, _ int64, _ vfs.AllocateOptions) error { return vfs.ErrReadOnly }

// Every lock is granted, since nobody can write a report.

func (*report) TestLock(vfs.Lock) (vfs.Lock, bool, error) { return vfs.Lock{}, false, nil }
func (*report) TryLock(vfs.Lock) error                    { return nil }
func (*report) Lock(context.Context, vfs.Lock) error      { return nil }

func (h *handler) openReport(r *report, in *gofuse.OpenIn, out *gofuse.OpenOut) gofuse.Status {
	if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY {
		return gofuse.EROFS
	}
	out.Fh = h.files.add(r, vfs.StatusIno, out.OpenFlags)
	return gofuse.OK
}
