package volume

import (
	"bytes"
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A mount of a disk also shows a read-only directory, DotDir, which no listing has and no tree holds:
//
//	.coppice/status.json
//	.coppice/checkpoints/NAME/...
//
// The inodes in it are called virtual. Three are fixed, and the rest are those of the disk's checkpoints, which a
// slotTable numbers apart from the disk's own.

// DotDir is that directory's name. A real file of that name in the root takes its place.
const DotDir = vfs.DotDir

// The fixed inodes are these two directories, and vfs.StatusIno between them.
const (
	dotDirIno      = vfs.StatusIno - 1
	checkpointsIno = vfs.StatusIno + 1
)

func isFixed(ino vfs.Ino) bool { return dotDirIno <= ino && ino <= checkpointsIno }

func (s *Session) hasDotDir() bool { return s.cache != nil && !s.volume.IsCheckpoint() && !s.frozen }

// browsed is a checkpoint as a session of its disk shows it. It keeps nobody from removing the checkpoint.
type browsed struct {
	*Session
	disk *Volume
}

// resolveVirtual returns the checkpoint that a virtual inode is in, and the inode's number there.
func (s *Session) resolveVirtual(ino vfs.Ino) (browsed, vfs.Ino, error) {
	checkpoint, real := s.volume.slots.resolve(ino)
	if checkpoint == nil || !s.hasDotDir() {
		return browsed{}, 0, errs.New(errs.ErrStale, "inode %d is gone", ino)
	}
	g := s.volume.group
	err := g.RetryCold(func(bool) error {
		g.Barrier.RLock()
		defer g.Barrier.RUnlock()
		if checkpoint.Removed() {
			return ErrRemoved
		}
		return checkpoint.Ready()
	})
	reader := checkpoint.Transient(s.ended, nil)
	reader.readOnly = true
	return browsed{reader, s.volume}, real, err
}

func (b browsed) virtualIno(real vfs.Ino) vfs.Ino { return b.disk.slots.number(b.volume, real) }

// virtualAttr renumbers an inode. It also drops setuid and setgid, since the disk's owner may have had good reason to
// take those from a program after the checkpoint was made.
func (b browsed) virtualAttr(a vfs.Attr, err error) (vfs.Attr, error) {
	if a.Ino != 0 {
		a.Ino = b.virtualIno(a.Ino)
	}
	if !a.IsDir() {
		a.Mode &^= syscall.S_ISUID | syscall.S_ISGID
	}
	return a, err
}

// statVirtual gives a fixed inode the present time, from which a kernel knows not to keep its listing.
func (s *Session) statVirtual(ino vfs.Ino) (vfs.Attr, error) {
	if !isFixed(ino) || !s.hasDotDir() {
		checkpoint, real, err := s.resolveVirtual(ino)
		if err != nil {
			return vfs.Attr{}, err
		}
		return checkpoint.virtualAttr(checkpoint.Stat(real))
	}
	now := s.volume.group.Now()
	a := vfs.Attr{
		Ino: ino, Mode: syscall.S_IFDIR | 0o555, Links: 1, Accessed: now, Modified: now, Changed: now,
		Born: time.Unix(0, s.volume.Info().GetCreatedUnixNano()),
	}
	switch ino {
	case vfs.StatusIno:
		a.Mode = syscall.S_IFREG | 0o444
	case checkpointsIno:
		// Programs cannot see Born before Linux 6.6. "coppice try" reads this to tell apart disks of one name.
		a.Accessed = a.Born
	}
	return a, s.Err()
}

// lookUpDotDir asks no linked bucket, so that the status can be read while that bucket is down.
func (s *Session) lookUpDotDir() (vfs.Attr, error) {
	_, err := readUnconfirmed(s.ended, s, func(view filesys.View) (vfs.Attr, error) {
		view.Guard = nil
		return view.Lookup(vfs.Root, DotDir)
	})
	if errors.Is(err, errs.ErrNotFound) {
		return s.statVirtual(dotDirIno)
	}
	return s.lookUpReal(vfs.Root, DotDir)
}

func (s *Session) lookUpVirtual(dir vfs.Ino, name string) (vfs.Attr, error) {
	v := s.volume
	switch {
	case dir == dotDirIno && name == "status.json" && v.group.StatusFile != nil:
		return s.statVirtual(vfs.StatusIno)
	case dir == dotDirIno && name == "checkpoints":
		return s.statVirtual(checkpointsIno)
	case dir == checkpointsIno && s.hasDotDir():
		if checkpoint := v.group.Catalog.CheckpointOf(v, name); checkpoint != nil {
			return s.statVirtual(v.slots.number(checkpoint, vfs.Root))
		}
		return vfs.Attr{}, s.confirmFailure(errs.ErrNotFound)
	case isFixed(dir):
		return vfs.Attr{}, errs.ErrNotFound
	}
	checkpoint, real, err := s.resolveVirtual(dir)
	if err != nil {
		return vfs.Attr{}, err
	}
	return checkpoint.virtualAttr(checkpoint.Lookup(real, name))
}

func (s *Session) readVirtualDir(dir vfs.Ino, after vfs.Cookie, limit int, withAttrs bool) (vfs.DirPage, error) {
	if isFixed(dir) && s.hasDotDir() {
		page := s.readFixedDir(dir, after, limit)
		if withAttrs {
			page.Attrs = make([]vfs.Attr, len(page.Entries))
		}
		if err := s.Err(); err != nil {
			return page, err
		}
		return page, s.Confirm()
	}
	checkpoint, real, err := s.resolveVirtual(dir)
	if err != nil {
		return vfs.DirPage{}, err
	}
	page, err := checkpoint.ReadDirPage(real, after, limit, withAttrs)
	for i := range page.Entries {
		page.Entries[i].Ino = checkpoint.virtualIno(page.Entries[i].Ino)
	}
	for i := range page.Attrs {
		page.Attrs[i], _ = checkpoint.virtualAttr(page.Attrs[i], nil)
	}
	if real == vfs.Root {
		page.Parent = checkpointsIno
	} else if page.Parent != 0 {
		page.Parent = checkpoint.virtualIno(page.Parent)
	}
	return page, err
}

// readFixedDir lists a fixed directory, in falling order of cookies.
func (s *Session) readFixedDir(dir vfs.Ino, after vfs.Cookie, limit int) vfs.DirPage {
	if dir == checkpointsIno {
		return vfs.DirPage{Parent: dotDirIno, Entries: s.volume.listCheckpoints(after, limit)}
	}
	page := vfs.DirPage{Parent: vfs.Root}
	add := func(name string, ino vfs.Ino, fileType uint32, cookie vfs.Cookie) {
		if len(page.Entries) < limit && (after < firstCookie || cookie < after) {
			page.Entries = append(page.Entries, vfs.DirEntry{Name: name, Ino: ino, Type: fileType, Cookie: cookie})
		}
	}
	if s.volume.group.StatusFile != nil {
		add("status.json", vfs.StatusIno, syscall.S_IFREG, firstCookie+1)
	}
	add("checkpoints", checkpointsIno, syscall.S_IFDIR, firstCookie)
	return page
}

// readInCheckpoint runs a read of a virtual inode in its checkpoint. For a fixed inode it returns ifFixed instead.
func readInCheckpoint[T any](
	s *Session, ino vfs.Ino, ifFixed error, get func(*Session, vfs.Ino) (T, error),
) (result T, err error) {
	if isFixed(ino) {
		return result, ifFixed
	}
	checkpoint, real, err := s.resolveVirtual(ino)
	if err != nil {
		return result, err
	}
	return get(checkpoint.Session, real)
}

// virtualFile is the extra state of an open virtual file. Such a file is not among its volume's open files.
type virtualFile struct {
	attr   vfs.Attr
	status []byte // the content of status.json
}

func (s *Session) openVirtual(ino vfs.Ino, writable bool) (*File, error) {
	attr, err := s.statVirtual(ino)
	if err != nil {
		return nil, err
	}
	if err := filesys.RequireFile(attr); err != nil {
		return nil, err
	}
	if writable {
		return nil, errs.ErrReadOnly
	}
	f := &File{session: s, born: attr.Born, virtual: &virtualFile{attr: attr}}
	if ino == vfs.StatusIno {
		f.virtual.status, err = s.status()
		if err != nil {
			return nil, err
		}
		f.ended, f.end = context.WithCancelCause(s.ended)
		return f, nil
	}
	checkpoint, real, err := s.resolveVirtual(ino)
	if err != nil {
		return nil, err
	}
	f.session, f.ino = checkpoint.Session, real
	f.ended, f.end = context.WithCancelCause(s.ended)
	release := checkpoint.volume.Hold() // A checkpoint is not purged for room while one of its files is open.
	context.AfterFunc(f.ended, release)
	return f, nil
}

func (s *Session) status() ([]byte, error) {
	statusFile := s.volume.group.StatusFile
	if statusFile == nil {
		return nil, errs.ErrNotFound
	}
	return statusFile(s.ended, s.caller, s.volume.Name())
}

// readVirtual fails as a stale file does if the checkpoint is gone and its data cannot be read any more.
func (f *File) readVirtual(p []byte, offset int64) (int, error) {
	if f.virtual.status != nil {
		return bytes.NewReader(f.virtual.status).ReadAt(p, offset)
	}
	n, err := f.readAt(p, offset, store.WaitForBucket)
	if err != nil && !errors.Is(err, io.EOF) && f.session.volume.Removed() {
		return 0, ErrRemoved
	}
	return n, err
}
