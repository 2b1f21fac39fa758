// Package fstest gives tests a file system in memory, with no engine around it.
package fstest

import (
	"path"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// FS is a formatted file system. Its clock advances by a second with each edit.
type FS struct {
	T      testing.TB
	Trees  *tree.Store
	Data   *Data
	Tree   tree.Tree
	Totals filesys.Totals
	Now    time.Time
	// Limit and Queues are passed on to each transaction, and Open says which inodes are in use.
	Limit  int64
	Queues bool
	Open   map[vfs.Ino]bool
	// Rules says what kind of tree an audit should expect. Its trees and totals are ignored.
	Rules filesys.Change

	audited Snapshot // the last state that passed Audit
}

// Data stands in for the journal.
type Data struct {
	mu    sync.Mutex
	bytes []byte
	// Reads counts the calls of ReadAt.
	Reads int
}

// Put is part of filesys.Data.
func (d *Data) Put(p []byte) (address.Range, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	addr := address.Addr{Epoch: 1, Offset: int64(len(d.bytes))}
	d.bytes = append(d.bytes, p...)
	return address.Range{Addr: addr, Len: int64(len(p))}, nil
}

// ReadAt is part of filesys.Data.
func (d *Data) ReadAt(p []byte, addr address.Addr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.Reads++
	copy(p, d.bytes[addr.Offset:])
	return nil
}

// New returns an empty file system.
func New(t testing.TB) *FS {
	trees := tree.NewStore(nil, 0)
	fs := &FS{
		T: t, Trees: trees, Data: &Data{}, Tree: trees.Open(tree.Ref{}),
		Now: time.Unix(1_700_000_000, 0), Open: map[vfs.Ino]bool{},
	}
	fs.MustEdit(func(txn *filesys.Txn) error {
		txn.Format(0, 0)
		return nil
	})
	return fs
}

// Branch returns a copy that shares the data, and that changes independently.
func (fs *FS) Branch() *FS {
	branch := *fs
	branch.Tree, branch.Open = fs.Trees.Open(fs.Tree.Freeze()), map[vfs.Ino]bool{}
	branch.Now = fs.Now.Add(time.Millisecond) // This keeps the birth times of the two copies' inodes apart.
	return &branch
}

// View reads the file system.
func (fs *FS) View() filesys.View { return filesys.View{Tree: &fs.Tree} }

// Edit runs one operation, and applies its edits unless it fails.
func (fs *FS) Edit(operate func(*filesys.Txn) error) error {
	fs.Now = fs.Now.Add(time.Second)
	isOpen := func(ino vfs.Ino) bool { return fs.Open[ino] }
	txn := &filesys.Txn{
		View: fs.View(), Data: fs.Data, Totals: fs.Totals, Now: fs.Now,
		Limit: fs.Limit, Queues: fs.Queues, InUse: isOpen, BeingWritten: isOpen,
	}
	if err := operate(txn); err != nil {
		return err
	}
	batch := txn.Finish()
	if err := fs.Tree.Prepare(batch); err != nil {
		return err
	}
	fs.Tree.Apply(batch)
	fs.Totals = txn.Totals
	return nil
}

// MustEdit is like Edit, for an operation that must succeed.
func (fs *FS) MustEdit(operate func(*filesys.Txn) error) {
	if err := fs.Edit(operate); err != nil {
		fs.T.Helper()
		fs.T.Fatal(err)
	}
}

// Snapshot is a frozen state of a file system. The zero Snapshot is the empty tree.
type Snapshot struct {
	Root   tree.Ref
	Totals filesys.Totals
}

// Snapshot returns the present state.
func (fs *FS) Snapshot() Snapshot { return Snapshot{fs.Tree.Freeze(), fs.Totals} }

// AuditSince checks the change from a sound state to the present one.
func (fs *FS) AuditSince(before Snapshot) error {
	c := fs.Rules
	c.Trees, c.Before, c.BeforeTotals = fs.Trees, before.Root, before.Totals
	c.After, c.AfterTotals = fs.Tree.Freeze(), fs.Totals
	return filesys.AuditChange(fs.T.Context(), c)
}

// Audit checks the whole tree. It fails the test unless an audit of the change since the last sound state agrees.
func (fs *FS) Audit() error {
	fs.T.Helper()
	whole, change := fs.AuditSince(Snapshot{}), fs.AuditSince(fs.audited)
	require.Equal(fs.T, whole == nil, change == nil, "the whole tree: %v; the change: %v", whole, change)
	if whole == nil {
		fs.audited = fs.Snapshot()
	}
	return whole
}

// Lookup returns the attributes at a path. The root's path is ".".
func (fs *FS) Lookup(name string) (vfs.Attr, error) {
	if name == "." {
		return fs.View().Stat(vfs.Root)
	}
	dir, err := fs.Lookup(path.Dir(name))
	if err != nil {
		return vfs.Attr{}, err
	}
	return fs.View().Lookup(dir.Ino, path.Base(name))
}

// Stat is like Lookup, for a path that must exist.
func (fs *FS) Stat(name string) vfs.Attr {
	fs.T.Helper()
	attr, err := fs.Lookup(name)
	require.NoError(fs.T, err, name)
	return attr
}

// Dentry returns the directory and the last name of a path.
func (fs *FS) Dentry(name string) (vfs.Ino, string) {
	return fs.Stat(path.Dir(name)).Ino, path.Base(name)
}

// Make adds an inode at a path.
func (fs *FS) Make(name string, spec vfs.Spec) (attr vfs.Attr) {
	fs.T.Helper()
	dir, base := fs.Dentry(name)
	fs.MustEdit(func(t *filesys.Txn) (err error) {
		attr, err = t.Make(dir, base, spec)
		return err
	})
	return attr
}

// Mkdir adds directories.
func (fs *FS) Mkdir(names ...string) {
	for _, name := range names {
		fs.Make(name, vfs.Spec{Mode: syscall.S_IFDIR | 0o755})
	}
}

// WriteAt writes to a file.
func (fs *FS) WriteAt(ino vfs.Ino, p []byte, offset int64) error {
	return fs.Edit(func(t *filesys.Txn) error {
		content, err := t.EditFile(ino, false)
		if err != nil {
			return err
		}
		stored, err := t.PutData(p)
		if err != nil {
			return err
		}
		return content.Write(offset, []address.Range{stored})
	})
}

// WriteFile gives a file new text, and makes the file if it is missing.
func (fs *FS) WriteFile(name, text string) vfs.Ino {
	fs.T.Helper()
	attr, err := fs.Lookup(name)
	if err != nil {
		attr = fs.Make(name, vfs.Spec{Mode: 0o644})
	}
	fs.SetAttr(attr.Ino, vfs.AttrChange{Size: new(int64(0))})
	if text != "" {
		require.NoError(fs.T, fs.WriteAt(attr.Ino, []byte(text), 0))
	}
	return attr.Ino
}

// SetAttr changes an inode's attributes.
func (fs *FS) SetAttr(ino vfs.Ino, change vfs.AttrChange) {
	fs.MustEdit(func(t *filesys.Txn) error {
		_, err := t.SetAttr(ino, change)
		return err
	})
}

// ReadAt fills p from a file.
func (fs *FS) ReadAt(ino vfs.Ino, p []byte, offset int64) error {
	return fs.View().ReadLocal(fs.Data, ino, p, offset)
}

// Text returns all of an inode's bytes.
func (fs *FS) Text(ino vfs.Ino) string {
	fs.T.Helper()
	attr, err := fs.View().Stat(ino)
	require.NoError(fs.T, err)
	p := make([]byte, attr.Size)
	require.NoError(fs.T, fs.ReadAt(ino, p, 0))
	return string(p)
}

// ReadFile returns the text at a path.
func (fs *FS) ReadFile(name string) string { return fs.Text(fs.Stat(name).Ino) }

// Rename moves a path, and replaces whatever is at the new one.
func (fs *FS) Rename(from, to string) error {
	fromDir, fromName := fs.Dentry(from)
	toDir, toName := fs.Dentry(to)
	return fs.Edit(func(t *filesys.Txn) error { return t.Rename(fromDir, fromName, toDir, toName, vfs.RenameReplace) })
}

// Remove removes a file or an empty directory.
func (fs *FS) Remove(name string) error {
	dir, base := fs.Dentry(name)
	attr := fs.Stat(name)
	return fs.Edit(func(t *filesys.Txn) error { return t.Remove(dir, base, attr.IsDir()) })
}

// Must returns a value, and panics if it comes with an error.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
