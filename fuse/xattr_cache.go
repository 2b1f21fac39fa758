package fuse

import (
	"sync"

	"github.com/coppicefs/coppice/vfs"
)

// xattrCache is a session that remembers which inodes have lately been seen to have no extended attributes.
//
// The kernel asks for an inode's ACL whenever it has refreshed the inode for anybody but its owner, and for its
// capabilities before a write. Nearly every inode has neither, and each question could be a round trip to a server.
type xattrCache struct {
	vfs.FileSystem

	mu sync.Mutex
	// bare holds each such inode at the remainder of its number, until another takes its place.
	bare [2048]vfs.Ino
	// forgotten counts the calls of forget. An answer that overlaps one may be out of date, and is not remembered.
	forgotten uint64
}

// forget must be called after an inode may have gained an attribute, and before the kernel is told of that.
func (c *xattrCache) forget(ino vfs.Ino) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forgotten++
	if slot := c.slot(ino); *slot == ino {
		*slot = 0
	}
}

func (c *xattrCache) slot(ino vfs.Ino) *vfs.Ino { return &c.bare[ino%vfs.Ino(len(c.bare))] }

func (c *xattrCache) isBare(ino vfs.Ino) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *c.slot(ino) == ino
}

// begin is called before a request, and returns what remember needs.
func (c *xattrCache) begin() (forgotten uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.forgotten
}

// remember takes the attributes that a request has returned.
func (c *xattrCache) remember(forgotten uint64, attrs ...vfs.Attr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range attrs {
		slot := c.slot(a.Ino)
		if a.NoXattrs && c.forgotten == forgotten && !vfs.IsVirtual(a.Ino) {
			*slot = a.Ino
		} else if *slot == a.Ino {
			*slot = 0
		}
	}
}

// watch makes a request that returns an inode's attributes.
func (c *xattrCache) watch(request func() (vfs.Attr, error)) (vfs.Attr, error) {
	forgotten := c.begin()
	attr, err := request()
	if err == nil {
		c.remember(forgotten, attr)
	}
	return attr, err
}

func (c *xattrCache) Stat(ino vfs.Ino) (vfs.Attr, error) {
	return c.watch(func() (vfs.Attr, error) { return c.FileSystem.Stat(ino) })
}

func (c *xattrCache) Lookup(dir vfs.Ino, name string) (vfs.Attr, error) {
	return c.watch(func() (vfs.Attr, error) { return c.FileSystem.Lookup(dir, name) })
}

func (c *xattrCache) Make(dir vfs.Ino, name string, spec vfs.Spec) (vfs.Attr, error) {
	return c.watch(func() (vfs.Attr, error) { return c.FileSystem.Make(dir, name, spec) })
}

func (c *xattrCache) Create(dir vfs.Ino, name string, spec vfs.Spec) (f vfs.File, attr vfs.Attr, err error) {
	attr, err = c.watch(func() (vfs.Attr, error) {
		f, attr, err = c.FileSystem.Create(dir, name, spec)
		return attr, err
	})
	return f, attr, err
}

func (c *xattrCache) ReadDirPage(dir vfs.Ino, after vfs.Cookie, limit int, withAttrs bool) (vfs.DirPage, error) {
	forgotten := c.begin()
	page, err := c.FileSystem.ReadDirPage(dir, after, limit, withAttrs)
	if err == nil {
		c.remember(forgotten, page.Attrs...)
	}
	return page, err
}

func (c *xattrCache) Xattr(ino vfs.Ino, name string) ([]byte, error) {
	if c.isBare(ino) {
		return nil, vfs.ErrNoXattr
	}
	return c.FileSystem.Xattr(ino, name)
}

func (c *xattrCache) Xattrs(ino vfs.Ino) ([]string, error) {
	if c.isBare(ino) {
		return nil, nil
	}
	return c.FileSystem.Xattrs(ino)
}

func (c *xattrCache) SetXattr(ino vfs.Ino, name string, value []byte, mode vfs.XattrMode) error {
	defer c.forget(ino)
	return c.FileSystem.SetXattr(ino, name, value, mode)
}
