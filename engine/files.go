package engine

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// MaxDepth is how deeply directories may nest. A change that would pass it fails with ErrNameTooLong.
	MaxDepth = filesys.MaxDepth
	// DotDir is the name of the read-only directory in a mount's root that shows the disk's status and its checkpoints.
	// No listing has it, and a real file of that name takes its place.
	DotDir = volume.DotDir
)

// OpenOptions describe a session. It may be ReadOnly, Frozen at the present state, or the Exclusive writer, which it
// can become by Force. Holder and Machine say whose it is, and its Cache is told what other sessions change.
type OpenOptions = volume.OpenOptions

// Files is a session on a disk or a checkpoint, seen as a POSIX file system. It does not check permissions. A block
// disk shows as one file, ImageName, which cannot be renamed or removed.
type Files struct{ session *volume.Session }

// OpenFiles starts a session on a disk or a checkpoint of either kind. The session ends with the caller's token.
func (a *Access) OpenFiles(ctx context.Context, ref Ref, opts OpenOptions) (*Files, error) {
	session, err := a.engine.catalog.OpenSession(ctx, a.caller, ref, opts)
	if err != nil {
		a.auditRefusal(&err, "open", ref)
		return nil, err
	}
	if !session.ReadOnly() && a.caller.Token() != nil {
		a.audit(&err, "open for writing", ref)
	}
	return &Files{session}, nil
}

// Kind is the kind of the session's disk.
func (s *Files) Kind() Kind {
	if s.session.Volume().IsBlock() {
		return KindBlock
	}
	return KindFiles
}

// ReadOnly reports whether the session refuses writes.
func (s *Files) ReadOnly() bool { return s.session.ReadOnly() }

// Shared reports whether another session has been able to write the disk since this one began.
func (s *Files) Shared() bool { return s.session.Shared() }

// CacheTime is how long a Cache may keep an answer about a linked disk, which learns of changes in its bucket only when
// it is asked. Listings of such a disk may not be kept at all. For any other disk it is zero, and there is no limit.
func (s *Files) CacheTime() time.Duration { return s.session.CacheTime() }

// Sync returns once every write to the disk so far is durable, and shows in every other session.
func (s *Files) Sync() error { return s.session.Sync() }

// Confirm returns once the session is known not to have been stale at some moment since the call. Only File.TryReadAt
// and Lease.OpenCached need it, and only in a cluster.
func (s *Files) Confirm() error { return s.session.Confirm() }

// Close ends the session and closes its files. It syncs, but only Sync says whether that worked.
func (s *Files) Close() error {
	s.session.Close()
	return nil
}

// Forget says that the session's Cache no longer knows an inode.
func (s *Files) Forget(ino Ino) { s.session.Forget(ino) }

// Usage returns what the disk holds, and what more it can take.
func (s *Files) Usage() (Usage, error) { return s.session.Usage() }

// Stat returns an inode's attributes.
func (s *Files) Stat(ino Ino) (Attr, error) { return s.session.Stat(ino) }

// Lookup returns the attributes of a name in a directory.
func (s *Files) Lookup(dir Ino, name string) (Attr, error) { return s.session.Lookup(dir, name) }

// Resolve looks up each name of a slash-separated path from the root. It follows no symbolic link.
func (s *Files) Resolve(path string) (Attr, error) { return s.session.Resolve(path) }

// Paths returns the paths of some inodes, and leaves out those that have none.
func (s *Files) Paths(inos []Ino) ([]vfs.Path, error) { return s.session.Paths(inos) }

// ReadDir returns up to limit entries that follow the one with the given cookie, newest first, and none at the end. A
// name that exists throughout a listing is returned exactly once. An entry's Type is zero while only its object in a
// linked bucket can tell.
func (s *Files) ReadDir(dir Ino, after Cookie, limit int) ([]DirEntry, error) {
	page, err := s.session.ReadDirPage(dir, after, limit, false)
	return page.Entries, err
}

// ReadDirPage is ReadDir, Parent and perhaps a Stat of each entry, all at one moment.
func (s *Files) ReadDirPage(dir Ino, after Cookie, limit int, withAttrs bool) (DirPage, error) {
	return s.session.ReadDirPage(dir, after, limit, withAttrs)
}

// Parent returns the directory above a directory. The root is its own parent.
func (s *Files) Parent(dir Ino) (Ino, error) { return s.session.Parent(dir) }

// Readlink returns a symbolic link's target.
func (s *Files) Readlink(ino Ino) (string, error) { return s.session.Readlink(ino) }

// Xattr returns an extended attribute's value.
func (s *Files) Xattr(ino Ino, name string) ([]byte, error) { return s.session.Xattr(ino, name) }

// Xattrs returns the names of an inode's extended attributes, sorted.
func (s *Files) Xattrs(ino Ino) ([]string, error) { return s.session.Xattrs(ino) }

// Make adds a file, directory, symbolic link, device node, FIFO or socket.
func (s *Files) Make(dir Ino, name string, spec Spec) (Attr, error) {
	return s.session.Make(dir, name, spec)
}

// Link gives an inode another name.
func (s *Files) Link(ino, dir Ino, name string) (Attr, error) { return s.session.Link(ino, dir, name) }

// Unlink removes a name that is not a directory's. An open file lives on until it is closed.
func (s *Files) Unlink(dir Ino, name string) error { return s.session.Unlink(dir, name) }

// Rmdir removes an empty directory.
func (s *Files) Rmdir(dir Ino, name string) error { return s.session.Rmdir(dir, name) }

// Rename moves a name in one step.
func (s *Files) Rename(fromDir Ino, from string, toDir Ino, to string, mode RenameMode) error {
	return s.session.Rename(fromDir, from, toDir, to, mode)
}

// SetAttr changes an inode's attributes.
func (s *Files) SetAttr(ino Ino, c AttrChange) (Attr, error) { return s.session.SetAttr(ino, c) }

// SetXattr sets an extended attribute. Its value is at most 64 KiB.
func (s *Files) SetXattr(ino Ino, name string, value []byte, mode XattrMode) error {
	return s.session.SetXattr(ino, name, value, mode)
}

// RemoveXattr removes an extended attribute.
func (s *Files) RemoveXattr(ino Ino, name string) error { return s.session.RemoveXattr(ino, name) }

// Open opens a regular file.
func (s *Files) Open(ino Ino, writable bool) (*File, error) {
	return newFile(s.session.Open(ino, writable))
}

// Create makes a regular file and opens it for writing. With an empty name the file has none, and goes when it is
// closed unless it was linked first.
func (s *Files) Create(dir Ino, name string, spec Spec) (*File, Attr, error) {
	file, attr, err := s.session.Create(dir, name, spec)
	if err != nil {
		return nil, attr, err
	}
	return &File{file}, attr, nil
}
