package fuse

import (
	"errors"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/vfs"
)

func (h *handler) Lookup(_ <-chan struct{}, in *gofuse.InHeader, name string, out *gofuse.EntryOut) gofuse.Status {
	if name == "." || name == ".." {
		return h.status(h.lookUpHandle(node(in), name == "..", out))
	}
	attr, err := h.fs.Lookup(node(in), name)
	if errors.Is(err, vfs.ErrNotFound) {
		*out = gofuse.EntryOut{}
		// An entry with no node is a missing name that the kernel may cache.
		out.SetEntryTimeout(h.cacheTimeOf(node(in)))
		return gofuse.OK
	}
	if err == nil && attr.Ino == vfs.StatusIno {
		return h.status(h.lookUpReport(attr, out))
	}
	h.echo.dirs.note(node(in), name, attr)
	h.fillEntry(out, attr)
	return h.status(err)
}

// lookUpHandle finds the inode of a file handle, or the directory above it, for open_by_handle_at(2). The kernel may
// never have seen that inode, and it checks the handle's generation itself.
func (h *handler) lookUpHandle(ino vfs.Ino, parent bool, out *gofuse.EntryOut) error {
	if parent {
		page, err := h.fs.ReadDirPage(ino, 0, 1, false)
		if err != nil {
			return err
		}
		ino = page.Parent
	}
	attr, err := h.fs.Stat(ino)
	if err != nil {
		return err
	}
	// Nothing keeps an inode that has no links for this kernel, and one that has no type is not a file of the mount.
	if attr.Links == 0 || attr.Type() == 0 || ino == vfs.StatusIno {
		return vfs.ErrStale
	}
	h.fillEntry(out, attr)
	return nil
}

// specOf describes an inode that the caller of a request is making.
func specOf(in *gofuse.InHeader, mode, umask uint32) vfs.Spec {
	return vfs.Spec{Mode: mode &^ umask, Masked: mode & umask, UID: in.Uid, GID: in.Gid}
}

func (h *handler) make(in *gofuse.InHeader, name string, spec vfs.Spec, out *gofuse.EntryOut) gofuse.Status {
	attr, err := h.fs.Make(node(in), name, spec)
	h.echo.dirs.note(node(in), name, attr)
	h.fillEntry(out, attr)
	return h.status(err)
}

func (h *handler) Mknod(_ <-chan struct{}, in *gofuse.MknodIn, name string, out *gofuse.EntryOut) gofuse.Status {
	spec := specOf(&in.InHeader, in.Mode, in.Umask)
	spec.Device = in.Rdev
	return h.make(&in.InHeader, name, spec, out)
}

func (h *handler) Mkdir(_ <-chan struct{}, in *gofuse.MkdirIn, name string, out *gofuse.EntryOut) gofuse.Status {
	return h.make(&in.InHeader, name, specOf(&in.InHeader, syscall.S_IFDIR|in.Mode, in.Umask), out)
}

func (h *handler) Symlink(
	_ <-chan struct{},
	in *gofuse.InHeader,
	target, name string,
	out *gofuse.EntryOut,
) gofuse.Status {
	spec := specOf(in, syscall.S_IFLNK|0o777, 0)
	spec.Target = target
	return h.make(in, name, spec, out)
}

func (h *handler) Link(_ <-chan struct{}, in *gofuse.LinkIn, name string, out *gofuse.EntryOut) gofuse.Status {
	attr, err := h.fs.Link(vfs.Ino(in.Oldnodeid), node(&in.InHeader), name)
	h.fillEntry(out, attr)
	return h.status(err)
}

func (h *handler) Unlink(_ <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	return h.status(h.fs.Unlink(node(in), name))
}

func (h *handler) Rmdir(_ <-chan struct{}, in *gofuse.InHeader, name string) gofuse.Status {
	return h.status(h.fs.Rmdir(node(in), name))
}

var renameModes = map[uint32]vfs.RenameMode{
	0:                     vfs.RenameReplace,
	unix.RENAME_NOREPLACE: vfs.RenameNoReplace,
	unix.RENAME_EXCHANGE:  vfs.RenameExchange,
	unix.RENAME_WHITEOUT:  vfs.RenameWhiteout,

	unix.RENAME_WHITEOUT | unix.RENAME_NOREPLACE: vfs.RenameWhiteoutNoReplace,
}

func (h *handler) Rename(_ <-chan struct{}, in *gofuse.RenameIn, from, to string) gofuse.Status {
	mode, ok := renameModes[in.Flags]
	if !ok {
		return gofuse.EINVAL
	}
	err := h.fs.Rename(node(&in.InHeader), from, vfs.Ino(in.Newdir), to, mode)
	if err == nil {
		h.echo.dirs.rename(vfs.Notice{Ino: node(&in.InHeader), Name: from},
			vfs.Notice{Ino: vfs.Ino(in.Newdir), Name: to})
	}
	return h.status(err)
}

// OpenDir answers ENOSYS if it can, which makes the kernel open directories by itself and cache their listings. That
// works because cookies need no state here. The kernel would keep a listing until it is invalidated, which a linked
// disk cannot do, so such a disk answers OK.
func (h *handler) OpenDir(<-chan struct{}, *gofuse.OpenIn, *gofuse.OpenOut) gofuse.Status {
	if h.fs.CacheTime() > 0 {
		return gofuse.OK
	}
	return gofuse.ENOSYS
}

func (h *handler) FsyncDir(<-chan struct{}, *gofuse.FsyncIn) gofuse.Status {
	return h.status(h.fs.Sync())
}

func (h *handler) ReadDir(_ <-chan struct{}, in *gofuse.ReadIn, out *gofuse.DirEntryList) gofuse.Status {
	const smallestEntry = 32
	page, err := h.list(in, smallestEntry, false)
	for _, e := range page.Entries {
		if !out.AddDirEntry(dirEntry(e)) {
			break
		}
	}
	return h.status(err)
}

func (h *handler) ReadDirPlus(_ <-chan struct{}, in *gofuse.ReadIn, out *gofuse.DirEntryList) gofuse.Status {
	const smallestEntry = 160
	page, err := h.list(in, smallestEntry, true)
	for i, e := range page.Entries {
		entry := out.AddDirLookupEntry(dirEntry(e))
		if entry == nil {
			break
		}
		*entry = gofuse.EntryOut{} // Given no node, the kernel looks the name up when it needs to.
		if attr := page.Attrs[i]; attr.Ino != 0 {
			h.echo.dirs.note(node(&in.InHeader), e.Name, attr)
			h.fillEntry(entry, attr)
		}
	}
	return h.status(err)
}

const dotCookie, dotDotCookie = 1, 2

// list returns at least as many entries as fit the reply, unless the directory ends first.
func (h *handler) list(in *gofuse.ReadIn, smallestEntry uint32, withAttrs bool) (vfs.DirPage, error) {
	dir, after := node(&in.InHeader), vfs.Cookie(in.Offset)
	page, err := h.fs.ReadDirPage(dir, after, int(in.Size/smallestEntry)+1, withAttrs)
	if err != nil {
		return vfs.DirPage{}, err
	}
	if after >= dotDotCookie {
		return page, nil
	}
	dots := []vfs.DirEntry{
		{Name: ".", Ino: dir, Type: syscall.S_IFDIR, Cookie: dotCookie},
		{Name: "..", Ino: page.Parent, Type: syscall.S_IFDIR, Cookie: dotDotCookie},
	}[after:]
	page.Entries, page.Attrs = append(dots, page.Entries...), append(make([]vfs.Attr, len(dots)), page.Attrs...)
	return page, nil
}

func dirEntry(e vfs.DirEntry) gofuse.DirEntry {
	return gofuse.DirEntry{Name: e.Name, Ino: uint64(e.Ino), Mode: e.Type, Off: uint64(e.Cookie)}
}
