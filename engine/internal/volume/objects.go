package volume

import (
	"context"
	"io"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

// This file adapts sessions and open files to the interfaces of package objects, which documents their methods.

// AsObjects returns the volume as an objects.Disk, and the transient session through which that works. Confirm is to
// return once the volume's present state would survive a failover.
func (v *Volume) AsObjects(caller *auth.Caller, keys TryKeys, confirm func() error) (objects.Disk, *Session) {
	s := v.Transient(caller.Context(), keys)
	s.readOnly = v.IsCheckpoint() || v.group.ReadOnly || !caller.Has(auth.MayWrite)
	return &objectDisk{objectTree{s}, caller, confirm}, s
}

// objectTree is an objects.Tree.
type objectTree struct{ session *Session }

func (t objectTree) Read(get func(filesys.View) error) error { return t.session.ReadTree(get) }

func (t objectTree) Image() *objects.Image {
	v := t.session.volume
	if !v.IsBlock() {
		return nil
	}
	return &objects.Image{Size: v.Info().GetSize(), Written: v.contentTime.Load()}
}

// objectDisk is an objects.Disk.
type objectDisk struct {
	objectTree
	caller  *auth.Caller
	confirm func() error
}

func (o *objectDisk) Info() *record.Entry      { return o.session.volume.Info() }
func (o *objectDisk) Context() context.Context { return o.session.ended }
func (o *objectDisk) Confirm() error           { return o.confirm() }

func (o *objectDisk) drain() error { return o.session.volume.leases.Drain(o.session.ended) }

func (o *objectDisk) Read(get func(filesys.View) error) error {
	if err := o.drain(); err != nil {
		return err
	}
	return o.objectTree.Read(get)
}

func (o *objectDisk) ReadData(read func(filesys.Reader) error) error {
	return retryIfMoved(func() error { return read(o.session.volume.group.Store.Reader(store.WaitForBucket)) })
}

func (o *objectDisk) Snapshot() (objects.Snapshot, error) {
	if err := o.drain(); err != nil {
		return nil, err
	}
	v := o.session.volume
	v.group.Barrier.Lock()
	defer v.group.Barrier.Unlock()
	if err := o.session.Err(); err != nil {
		return nil, err
	}
	pinned, err := v.group.Catalog.Pin(v, true)
	if err != nil {
		return nil, err
	}
	return objectSnapshot{objectTree{pinned.Register(o.caller, OpenOptions{ReadOnly: true, Frozen: true})}}, nil
}

func (o *objectDisk) CreateUnnamed(size int64) (objects.File, error) {
	tenant := o.session.volume.tenant
	if err := tenant.RequireCouldFit(size); err != nil {
		return nil, err
	}
	if err := tenant.RequireQuota(journal.UserData, size); err != nil {
		return nil, err
	}
	f, _, err := o.session.Create(vfs.Root, "", vfs.Spec{Mode: 0o600})
	if err != nil {
		return nil, err
	}
	return objectFile{f}, nil
}

func (o *objectDisk) Owns(f objects.File) (sameTenant, sameDisk bool) {
	other := f.(objectFile).session.volume
	return other.tenant == o.session.volume.tenant, other == o.session.volume
}

func (o *objectDisk) Admit(alive context.Context, priority journal.Priority, n int64) error {
	return o.session.admit(alive, priority, n)
}

func (o *objectDisk) Put(p []byte) (journal.Range, error) { return o.session.volume.tenant.Put(p) }

func (o *objectDisk) Edit(
	alive context.Context, priority journal.Priority, putAgain func() error, edit func(*filesys.Txn) error,
) error {
	return o.session.changeAdmitted(alive, priority, putAgain, edit)
}

// objectSnapshot is an objects.Snapshot. Its session is a frozen one.
type objectSnapshot struct{ objectTree }

func (o objectSnapshot) Close() error {
	o.session.Close()
	return nil
}

func (o objectSnapshot) Open(ino vfs.Ino) objects.File {
	o.session.volume.Lock()
	defer o.session.volume.Unlock()
	f := o.session.openFile(vfs.Attr{Ino: ino}, false)
	f.ownsSession = true
	return objectFile{f}
}

// objectFile is an objects.File.
type objectFile struct{ *File }

func (f objectFile) Uncached() io.ReaderAt    { return readOnceFile{f.File} }
func (f objectFile) Context() context.Context { return f.ended }

func (f objectFile) Locate(locate func(filesys.View, vfs.Ino) error) error {
	_, err := read(f.ended, f.session, func(view filesys.View) (struct{}, error) {
		return struct{}{}, locate(view, f.ino)
	})
	return err
}
