package engine

import (
	"context"
	"io"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// This file adapts sessions and open files to the interfaces of package objects, which documents their methods.

// objectTree is an objects.Tree.
type objectTree struct{ s *Files }

func (t objectTree) Read(get func(filesys.View) error) error { return t.s.readTree(t.s.ended, get) }

func (t objectTree) Image() *objects.Image {
	d := t.s.d
	if !d.isBlock() {
		return nil
	}
	return &objects.Image{Size: d.info.Load().GetSize(), Written: d.written.Load()}
}

// noteWrite updates the time that stands for a block disk's content. A checkpoint's content is as old as it is.
func (d *entry) noteWrite() {
	info := d.info.Load()
	switch {
	case info.GetKind() != record.Kind_KIND_BLOCK:
	case info.GetDisk() != 0:
		d.written.Store(info.GetCreatedUnixNano())
	default:
		d.written.Store(max(d.written.Load()+1, d.account.e.opts.now().UnixNano()))
	}
}

// objectDisk is an objects.Disk. Its session is a transient one.
type objectDisk struct {
	objectTree
	access *Access
}

func (o *objectDisk) Info() *record.Entry      { return o.s.d.info.Load() }
func (o *objectDisk) Context() context.Context { return o.s.ended }

func (o *objectDisk) Confirm() error {
	return o.s.e.settle(max(o.s.d.lastWrite.Load(), o.s.e.catalogWritten.Load()))
}

func (o *objectDisk) ReadData(read func(filesys.Reader) error) error {
	return rereading(func() error { return read(o.s.e.store.Reader(store.WaitForBucket)) })
}

func (o *objectDisk) Snapshot() (objects.Snapshot, error) {
	e := o.s.e
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := o.s.err(); err != nil {
		return nil, err
	}
	if o.s.d.removed {
		return nil, errRemoved
	}
	pinned, err := e.pin(o.s.d, true)
	if err != nil {
		return nil, err
	}
	return objectSnapshot{objectTree{o.access.newSession(pinned, OpenOptions{ReadOnly: true, Frozen: true})}}, nil
}

func (o *objectDisk) CreateUnnamed(size int64) (objects.File, error) {
	if err := o.s.d.account.requireCouldFit(size); err != nil {
		return nil, err
	}
	if err := o.s.d.account.requireQuota(journal.UserData, size); err != nil {
		return nil, err
	}
	f, _, err := o.s.Create(Root, "", Spec{Mode: 0o600})
	if err != nil {
		return nil, err
	}
	return objectFile{f}, nil
}

func (o *objectDisk) Owns(f objects.File) (sameTenant, sameDisk bool) {
	other := f.(objectFile).s.d
	return other.account == o.s.d.account, other == o.s.d
}

func (o *objectDisk) Admit(alive context.Context, priority journal.Priority, n int64) error {
	return o.s.admit(alive, priority, n)
}

func (o *objectDisk) Put(p []byte) (journal.Range, error) { return o.s.d.account.Put(p) }

func (o *objectDisk) Edit(
	alive context.Context, priority journal.Priority, putAgain func() error, edit func(*filesys.Txn) error,
) error {
	return o.s.changeAdmitted(alive, priority, putAgain, edit)
}

// objectSnapshot is an objects.Snapshot. Its session is a frozen one.
type objectSnapshot struct{ objectTree }

func (o objectSnapshot) Close() error { return o.s.Close() }

func (o objectSnapshot) Open(ino Ino) objects.File {
	o.s.d.mu.Lock()
	defer o.s.d.mu.Unlock()
	f := o.s.openFile(Attr{Ino: ino}, false)
	f.ownsSession = true
	return objectFile{f}
}

// objectFile is an objects.File.
type objectFile struct{ *File }

func (f objectFile) Uncached() io.ReaderAt    { return streamed{f.File} }
func (f objectFile) Context() context.Context { return f.ended }

func (f objectFile) Locate(locate func(filesys.View, Ino) error) error {
	_, err := read(f.ended, f.s, func(v filesys.View) (struct{}, error) { return struct{}{}, locate(v, f.ino) })
	return err
}
