package remote

import (
	"time"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// This file and files.go implement vfs.FileSystem.

func target(ino vfs.Ino, name string) *wire.Place {
	return &wire.Place{Ino: uint64(ino), Name: []byte(name)}
}

// noteCached records whatever a request and its outcome may leave in the kernel's cache.
func (s *session) noteCached(c *call) {
	at, from := c.request.GetAt(), c.request.GetFrom()
	s.cache.note(vfs.Notice{Ino: at.Inode(), Name: at.Text()}, vfs.Notice{Ino: from.Inode(), Name: from.Text()},
		vfs.Notice{Ino: vfs.Ino(c.reply.GetAttr().GetIno())})
}

// read makes a request whose answer the kernel may keep.
func (s *session) read(op wire.Op, at *wire.Place) (*call, error) {
	c := &call{request: &wire.Request{Op: op, At: at}}
	defer s.noteCached(c)
	return c, s.do(c)
}

func attrOf(c *call, err error) (vfs.Attr, error) {
	if err != nil {
		return vfs.Attr{}, err
	}
	return c.reply.GetAttr().VFS(), nil
}

func (s *session) edit(r *wire.Request, payload []byte) error {
	c := &change{call: call{request: r, payload: payload}}
	defer s.noteCached(&c.call)
	return s.change(c)
}

// editAttr makes a change that answers with the attributes of an inode, which is the one that it creates if ino is
// zero.
func (s *session) editAttr(c *change, ino vfs.Ino) (vfs.Attr, error) {
	defer s.noteCached(&c.call)
	if err := s.change(c); err != nil || !c.survived {
		return attrOf(&c.call, err)
	}
	if ino == 0 {
		ino = vfs.Ino(c.result)
	}
	return s.Stat(ino)
}

func (s *session) ReadOnly() bool { return s.readOnly }

func (s *session) CacheTime() time.Duration { return s.cacheTime }

// Shared reports whether the disk may have another writer. It does not wait for one to appear, since that writer's
// first append could come before the server says so.
func (s *session) Shared() bool { return !s.opts.Exclusive }

func (s *session) Usage() (vfs.Usage, error) {
	c, err := s.read(wire.Op_OP_USAGE, nil)
	u := c.reply.GetUsage()
	return vfs.Usage{Used: u.GetUsed(), Free: u.GetFree(), Inodes: u.GetInodes()}, err
}

func (s *session) Sync() error {
	if s.readOnly {
		return nil
	}
	return s.sync(&call{request: &wire.Request{Op: wire.Op_OP_SYNC}})
}

func (s *session) Stat(ino vfs.Ino) (vfs.Attr, error) {
	return attrOf(s.read(wire.Op_OP_STAT, target(ino, "")))
}

func (s *session) SetAttr(ino vfs.Ino, c vfs.AttrChange) (vfs.Attr, error) {
	return s.editAttr(
		newChange(&wire.Request{Op: wire.Op_OP_SET_ATTR, At: target(ino, ""), Change: wire.NewAttrChange(c)}),
		ino,
	)
}

func newChange(r *wire.Request) *change { return &change{call: call{request: r}} }

func (s *session) Readlink(ino vfs.Ino) (string, error) {
	c, err := s.read(wire.Op_OP_READLINK, target(ino, ""))
	return string(c.data), err
}

func (s *session) Paths(inos []vfs.Ino) (paths []vfs.Path, err error) {
	c := &call{request: &wire.Request{Op: wire.Op_OP_PATHS}}
	for _, ino := range inos {
		c.request.Inos = append(c.request.Inos, uint64(ino))
	}
	err = s.do(c)
	for _, p := range c.reply.GetPaths() {
		paths = append(paths, vfs.Path{Ino: vfs.Ino(p.GetIno()), Dir: vfs.Ino(p.GetDir()), Path: string(p.GetPath())})
	}
	return paths, err
}

func (s *session) Lookup(dir vfs.Ino, name string) (vfs.Attr, error) {
	return attrOf(s.read(wire.Op_OP_LOOKUP, target(dir, name)))
}

// listingEnd is the last entry of a directory on a linked disk. A kernel always asks what follows that, and the answer
// stays empty: no entry is ever added at the end of a listing, and such a disk cannot be rolled back.
type listingEnd struct {
	dir  vfs.Ino
	last vfs.Cookie
}

func (s *session) ReadDirPage(dir vfs.Ino, after vfs.Cookie, limit int, withAttrs bool) (page vfs.DirPage, err error) {
	if end := s.listingEnd.Load(); end != nil && *end == (listingEnd{dir, after}) && s.ended.Err() == nil {
		return page, nil
	}
	c := &call{request: &wire.Request{
		Op: wire.Op_OP_READ_DIR, At: &wire.Place{Ino: uint64(dir), Offset: int64(after)}, Count: int64(limit),
		WithAttrs: withAttrs,
	}}
	if err := s.do(c); err != nil {
		return page, err
	}
	told := []vfs.Notice{{Ino: dir}}
	for _, e := range c.reply.GetEntries() {
		entry := vfs.DirEntry{
			Name:   string(e.GetName()),
			Ino:    vfs.Ino(e.GetIno()),
			Type:   e.GetType(),
			Cookie: vfs.Cookie(e.GetCookie()),
		}
		page.Entries = append(page.Entries, entry)
		if withAttrs {
			page.Attrs = append(page.Attrs, e.GetAttr().VFS())
			told = append(told, vfs.Notice{Ino: dir, Name: entry.Name}, vfs.Notice{Ino: entry.Ino})
		}
	}
	s.cache.note(told...)
	s.noteListing(page)
	if n := len(page.Entries); s.cacheTime > 0 && 0 < n && n < c.request.Entries() && !vfs.IsVirtual(dir) {
		s.listingEnd.Store(&listingEnd{dir, page.Entries[n-1].Cookie})
	}
	page.Parent = vfs.Ino(c.reply.GetCount())
	return page, nil
}

func (s *session) Make(dir vfs.Ino, name string, spec vfs.Spec) (vfs.Attr, error) {
	return s.editAttr(newChange(&wire.Request{Op: wire.Op_OP_MAKE, At: target(dir, name), Spec: wire.NewSpec(spec)}), 0)
}

func (s *session) Link(ino, dir vfs.Ino, name string) (vfs.Attr, error) {
	return s.editAttr(newChange(&wire.Request{Op: wire.Op_OP_LINK, At: target(dir, name), From: target(ino, "")}), ino)
}

func (s *session) Unlink(dir vfs.Ino, name string) error {
	return s.edit(&wire.Request{Op: wire.Op_OP_UNLINK, At: target(dir, name)}, nil)
}

func (s *session) Rmdir(dir vfs.Ino, name string) error {
	return s.edit(&wire.Request{Op: wire.Op_OP_RMDIR, At: target(dir, name)}, nil)
}

func (s *session) Rename(fromDir vfs.Ino, from string, toDir vfs.Ino, to string, mode vfs.RenameMode) error {
	return s.edit(
		&wire.Request{Op: wire.Op_OP_RENAME, At: target(toDir, to), From: target(fromDir, from), Mode: uint32(mode)},
		nil,
	)
}

// The kernel keeps no extended attributes, and their names are not those of files.

func (s *session) Xattr(ino vfs.Ino, name string) ([]byte, error) {
	c := &call{request: &wire.Request{Op: wire.Op_OP_XATTR, At: target(ino, name)}}
	err := s.do(c)
	return c.data, err
}

func (s *session) Xattrs(ino vfs.Ino) (names []string, err error) {
	c, err := s.read(wire.Op_OP_XATTRS, target(ino, ""))
	for _, name := range c.reply.GetNames() {
		names = append(names, string(name))
	}
	return names, err
}

func (s *session) SetXattr(ino vfs.Ino, name string, value []byte, mode vfs.XattrMode) error {
	c := newChange(&wire.Request{Op: wire.Op_OP_SET_XATTR, At: target(ino, name), Mode: uint32(mode)})
	c.payload = value
	return s.change(c)
}

func (s *session) RemoveXattr(ino vfs.Ino, name string) error {
	return s.change(newChange(&wire.Request{Op: wire.Op_OP_REMOVE_XATTR, At: target(ino, name)}))
}
