// Package nullfs is a FUSE server that does as little as untar and git allow: files in memory, one
// lock, long cache times, and ENOSYS for flushes, xattrs and locks so that the kernel stops asking.
// What it costs is the cost of FUSE itself.
package nullfs

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// With mounts an empty file system at dir while use runs.
func With(dir string, use func()) (err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	fs := &memFS{RawFileSystem: fuse.NewDefaultRawFileSystem(), nodes: []*node{nil}}
	fs.add(syscall.S_IFDIR|0o755, *fuse.CurrentOwner())
	server, err := fuse.NewServer(fs, dir, &fuse.MountOptions{
		Options: []string{"default_permissions"}, DirectMount: true, MaxWrite: 1 << 20, SingleThreaded: true,
		ExplicitDataCacheControl: true, DisableSplice: true, DisableReadDirPlus: true,
	})
	if err != nil {
		return err
	}
	go server.Serve()
	defer func() { err = errors.Join(err, server.Unmount()) }()
	if err := server.WaitMount(); err != nil {
		return err
	}
	use()
	return nil
}

type node struct {
	attr     fuse.Attr
	data     []byte
	children map[string]*node
	names    []string // in the order that they were added; some may be gone
}

type memFS struct {
	fuse.RawFileSystem
	nodes []*node
}

type cancel = <-chan struct{}

func (fs *memFS) add(mode uint32, owner fuse.Owner) *node {
	n := &node{attr: fuse.Attr{Ino: uint64(len(fs.nodes)), Mode: mode, Nlink: 1, Owner: owner, Blksize: 128 << 10}}
	n.attr.Mtime = uint64(time.Now().Unix())
	fs.nodes = append(fs.nodes, n)
	return n
}

func (n *node) link(name string, child *node) {
	if n.children == nil {
		n.children = map[string]*node{}
	}
	if _, listed := n.children[name]; !listed {
		n.names = append(n.names, name)
	}
	n.children[name] = child
}

func (n *node) resize(size uint64) {
	n.data = append(n.data, make([]byte, max(0, int(size)-len(n.data)))...)[:size]
	n.attr.Size = size
}

func entry(n *node, out *fuse.EntryOut) fuse.Status {
	*out = fuse.EntryOut{}
	out.SetEntryTimeout(time.Hour)
	out.SetAttrTimeout(time.Hour)
	if n != nil {
		out.NodeId, out.Attr = n.attr.Ino, n.attr
	}
	return fuse.OK
}

func (fs *memFS) make(in *fuse.InHeader, name string, mode uint32, out *fuse.EntryOut) fuse.Status {
	n := fs.add(mode, in.Owner)
	fs.nodes[in.NodeId].link(name, n)
	return entry(n, out)
}

func (fs *memFS) Lookup(_ cancel, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return entry(fs.nodes[in.NodeId].children[name], out)
}

func (fs *memFS) GetAttr(_ cancel, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.SetTimeout(time.Hour)
	out.Attr = fs.nodes[in.NodeId].attr
	return fuse.OK
}

func (fs *memFS) SetAttr(_ cancel, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := fs.nodes[in.NodeId]
	if size, ok := in.GetSize(); ok {
		n.resize(size)
	}
	if mode, ok := in.GetMode(); ok {
		n.attr.Mode = n.attr.Mode&syscall.S_IFMT | mode
	}
	if modified, ok := in.GetMTime(); ok {
		n.attr.SetTimes(nil, &modified, nil)
	}
	out.SetTimeout(time.Hour)
	out.Attr = n.attr
	return fuse.OK
}

func (fs *memFS) Mkdir(_ cancel, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(&in.InHeader, name, syscall.S_IFDIR|in.Mode, out)
}

func (fs *memFS) Create(_ cancel, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	return fs.make(&in.InHeader, name, in.Mode, &out.EntryOut)
}

func (fs *memFS) Link(_ cancel, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	n := fs.nodes[in.Oldnodeid]
	n.attr.Nlink++
	fs.nodes[in.NodeId].link(name, n)
	return entry(n, out)
}

func (fs *memFS) Unlink(_ cancel, in *fuse.InHeader, name string) fuse.Status {
	dir := fs.nodes[in.NodeId]
	dir.children[name].attr.Nlink--
	dir.children[name] = nil
	return fuse.OK
}

func (fs *memFS) Rename(_ cancel, in *fuse.RenameIn, from, to string) fuse.Status {
	dir := fs.nodes[in.NodeId]
	fs.nodes[in.Newdir].link(to, dir.children[from])
	dir.children[from] = nil
	return fuse.OK
}

func (fs *memFS) Open(_ cancel, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	return fuse.OK
}

func (fs *memFS) Fsync(cancel, *fuse.FsyncIn) fuse.Status { return fuse.OK }

func (fs *memFS) Flush(cancel, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (fs *memFS) Read(_ cancel, in *fuse.ReadIn, _ []byte) (fuse.ReadResult, fuse.Status) {
	n := fs.nodes[in.NodeId]
	rest := n.data[min(in.Offset, n.attr.Size):]
	return fuse.ReadResultData(slices.Clip(rest[:min(int(in.Size), len(rest))])), fuse.OK
}

func (fs *memFS) Write(_ cancel, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	n := fs.nodes[in.NodeId]
	n.resize(max(n.attr.Size, in.Offset+uint64(len(data))))
	return uint32(copy(n.data[in.Offset:], data)), fuse.OK
}

func (fs *memFS) ReadDir(_ cancel, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	dir := fs.nodes[in.NodeId]
	for i := in.Offset; i < uint64(len(dir.names)); i++ {
		n := dir.children[dir.names[i]]
		if n != nil &&
			!out.AddDirEntry(fuse.DirEntry{Name: dir.names[i], Ino: n.attr.Ino, Mode: n.attr.Mode, Off: i + 1}) {
			break
		}
	}
	return fuse.OK
}
