package engine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A mount of a disk also shows a read-only directory, DotDir, which no listing has and no tree holds:
//
//	.coppice/status.json
//	.coppice/checkpoints/NAME/...
//
// A checkpoint's inodes are numbered apart from the disk's. The high half of such a number is a slot, which stands
// for the checkpoint and for the high half of the real number. The low halves are the same.

// DotDir is that directory's name. A real file of that name in the root takes its place.
const DotDir = ".coppice"

// Slot zero has the fixed part: these two directories, and StatusIno between them.
const (
	dotDirIno      = StatusIno - 1
	checkpointsIno = StatusIno + 1
)

type slot struct {
	checkpoint *entry
	high       Ino
}

// slotTable is a disk's. A slot's number is a hash, so that a restart seldom gives it to another.
type slotTable struct {
	mu    sync.Mutex
	slots map[Ino]slot
	held  map[*entry][]Ino // the slots of each checkpoint
	// listed is the disk's checkpoints, newest first, as they were when a listing of them last began.
	listed []listedCheckpoint
}

type listedCheckpoint struct {
	name   string
	cookie Cookie
}

const lowHalf Ino = 1<<32 - 1

func (t *slotTable) number(checkpoint *entry, ino Ino) Ino {
	s, h := slot{checkpoint, ino &^ lowHalf}, fnv.New32a()
	_, _ = h.Write(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, checkpoint.id()), uint64(s.high)))
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.slots == nil {
		t.slots, t.held = map[Ino]slot{}, map[*entry][]Ino{}
	}
	for n := h.Sum32(); ; n++ {
		high := vfs.FirstVirtual | Ino(n)<<32
		other, taken := t.slots[high]
		if high == vfs.FirstVirtual || taken && other != s {
			continue
		}
		if !taken {
			t.slots[high], t.held[checkpoint] = s, append(t.held[checkpoint], high)
		}
		return high | ino&lowHalf
	}
}

// drop is for a checkpoint that has been removed.
func (t *slotTable) drop(checkpoint *entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, high := range t.held[checkpoint] {
		delete(t.slots, high)
	}
	delete(t.held, checkpoint)
}

// shown is a checkpoint, as one session shows it. It keeps nobody from removing that.
type shown struct {
	*Files
	outer *Files
}

func (s *Files) show(checkpoint *entry) (shown, error) {
	err := s.e.warming(func(bool) error {
		s.e.mu.RLock()
		defer s.e.mu.RUnlock()
		if checkpoint.removed {
			return errRemoved
		}
		return checkpoint.ready()
	})
	inner := s.e.transientSession(s.ended, checkpoint, nil)
	inner.readOnly = true
	return shown{inner, s}, err
}

// inside returns the checkpoint that a virtual inode is in, and its number there.
func (s *Files) inside(ino Ino) (shown, Ino, error) {
	s.d.slots.mu.Lock()
	found, ok := s.d.slots.slots[ino&^lowHalf]
	s.d.slots.mu.Unlock()
	if !ok || !s.hasDotDir() {
		return shown{}, 0, errs.New(ErrStale, "inode %d is gone", ino)
	}
	in, err := s.show(found.checkpoint)
	return in, found.high | ino&lowHalf, err
}

func (s shown) number(ino Ino) Ino { return s.outer.d.slots.number(s.d, ino) }

// attr drops setuid and setgid, which may have been taken from a program since for good reason.
func (s shown) attr(a Attr, err error) (Attr, error) {
	if a.Ino != 0 {
		a.Ino = s.number(a.Ino)
	}
	if !a.IsDir() {
		a.Mode &^= syscall.S_ISUID | syscall.S_ISGID
	}
	return a, err
}

func (s *Files) hasDotDir() bool {
	return s.cache != nil && s.d.info.Load().GetDisk() == 0 && !s.frozen
}

func isFixed(ino Ino) bool { return dotDirIno <= ino && ino <= checkpointsIno }

// statVirtual gives a fixed inode the present time, from which a kernel knows not to keep its listing.
func (s *Files) statVirtual(ino Ino) (Attr, error) {
	if !isFixed(ino) || !s.hasDotDir() {
		in, real, err := s.inside(ino)
		if err != nil {
			return Attr{}, err
		}
		return in.attr(in.Stat(real))
	}
	now := s.e.opts.now()
	a := Attr{Ino: ino, Mode: syscall.S_IFDIR | 0o555, Links: 1, Accessed: now, Modified: now, Changed: now, Born: timeOf(s.d.info.Load().GetCreatedUnixNano())}
	if ino == StatusIno {
		a.Mode = syscall.S_IFREG | 0o444
	}
	if ino == checkpointsIno {
		// Programs cannot see Born through FUSE. "coppice try" reads this to tell apart disks of one name.
		a.Accessed = a.Born
	}
	return a, s.err()
}

// lookUpDotDir asks no linked bucket, so that the report can be read while that is down.
func (s *Files) lookUpDotDir() (Attr, error) {
	_, err := readUnconfirmed(s.ended, s, func(v filesys.View) (Attr, error) {
		v.Guard = nil
		return v.Lookup(Root, DotDir)
	})
	if errors.Is(err, ErrNotFound) {
		return s.statVirtual(dotDirIno)
	}
	return s.lookUpReal(Root, DotDir)
}

func (s *Files) lookUpVirtual(dir Ino, name string) (Attr, error) {
	switch {
	case dir == dotDirIno && name == "status.json" && s.e.opts.StatusFile != nil:
		return s.statVirtual(StatusIno)
	case dir == dotDirIno && name == "checkpoints":
		return s.statVirtual(checkpointsIno)
	case dir == checkpointsIno && s.hasDotDir():
		s.e.mu.RLock()
		checkpoint := s.d.checkpoints[name]
		if s.e.mu.RUnlock(); checkpoint != nil {
			return s.statVirtual(s.d.slots.number(checkpoint, Root))
		}
		return Attr{}, cmp.Or(s.Confirm(), ErrNotFound)
	case isFixed(dir):
		return Attr{}, ErrNotFound
	}
	in, real, err := s.inside(dir)
	if err != nil {
		return Attr{}, err
	}
	return in.attr(in.Lookup(real, name))
}

func (s *Files) readVirtualDir(dir Ino, after Cookie, limit int, withAttrs bool) (page DirPage, err error) {
	if isFixed(dir) && s.hasDotDir() {
		page = s.readFixedDir(dir, after, limit)
		if withAttrs {
			page.Attrs = make([]Attr, len(page.Entries))
		}
		return page, cmp.Or(s.err(), s.Confirm())
	}
	in, real, err := s.inside(dir)
	if err == nil {
		page, err = in.ReadDirPage(real, after, limit, withAttrs)
	}
	for i := range page.Entries {
		page.Entries[i].Ino = in.number(page.Entries[i].Ino)
	}
	for i := range page.Attrs {
		page.Attrs[i], _ = in.attr(page.Attrs[i], nil)
	}
	if real == Root {
		page.Parent = checkpointsIno
	} else if page.Parent != 0 {
		page.Parent = in.number(page.Parent)
	}
	return page, err
}

// firstFixedCookie is the least cookie of an entry. A fixed directory is listed in falling order of cookies.
const firstFixedCookie = 3

func checkpointCookie(checkpoint *entry) Cookie { return firstFixedCookie + Cookie(checkpoint.id()) }

func (s *Files) readFixedDir(dir Ino, after Cookie, limit int) DirPage {
	if dir == checkpointsIno {
		return s.readCheckpoints(after, limit)
	}
	page := DirPage{Parent: Root}
	add := func(name string, ino Ino, fileType uint32, cookie Cookie) {
		if len(page.Entries) < limit && (after < firstFixedCookie || cookie < after) {
			page.Entries = append(page.Entries, DirEntry{Name: name, Ino: ino, Type: fileType, Cookie: cookie})
		}
	}
	if s.e.opts.StatusFile != nil {
		add("status.json", StatusIno, syscall.S_IFREG, firstFixedCookie+1)
	}
	add("checkpoints", checkpointsIno, syscall.S_IFDIR, firstFixedCookie)
	return page
}

func (s *Files) readCheckpoints(after Cookie, limit int) DirPage {
	page := DirPage{Parent: dotDirIno}
	s.e.mu.RLock()
	defer s.e.mu.RUnlock()
	for _, listed := range s.d.slots.listAfter(s.d, after) {
		if len(page.Entries) == limit {
			break
		}
		if c := s.d.checkpoints[listed.name]; c != nil && checkpointCookie(c) == listed.cookie {
			page.Entries = append(page.Entries, DirEntry{
				Name: listed.name, Ino: s.d.slots.number(c, Root), Type: syscall.S_IFDIR, Cookie: listed.cookie,
			})
		}
	}
	return page
}

// listAfter returns the checkpoints that follow a cookie, some of which may have been removed. Only the first page
// of a listing sorts them: later ones are newer than any cookie that it has handed out. It needs Engine.mu.
func (t *slotTable) listAfter(disk *entry, after Cookie) []listedCheckpoint {
	t.mu.Lock()
	defer t.mu.Unlock()
	newestFirst := func(c listedCheckpoint, cookie Cookie) int { return cmp.Compare(cookie, c.cookie) }
	if after < firstFixedCookie || t.listed == nil {
		t.listed = make([]listedCheckpoint, 0, len(disk.checkpoints))
		for name, c := range disk.checkpoints {
			t.listed = append(t.listed, listedCheckpoint{name, checkpointCookie(c)})
		}
		slices.SortFunc(t.listed, func(a, b listedCheckpoint) int { return newestFirst(a, b.cookie) })
	}
	if after < firstFixedCookie {
		return t.listed
	}
	next, _ := slices.BinarySearchFunc(t.listed, after-1, newestFirst)
	return t.listed[next:]
}

// throughDotDir runs a read of a virtual inode in its checkpoint. A fixed one gives the answer that is passed.
func throughDotDir[T any](s *Files, ino Ino, fixed error, get func(*Files, Ino) (T, error)) (result T, err error) {
	if isFixed(ino) {
		return result, fixed
	}
	in, real, err := s.inside(ino)
	if err != nil {
		return result, err
	}
	return get(in.Files, real)
}

// virtualFile is what an open one has besides. Its File is in no table, and takes no lock.
type virtualFile struct {
	attr   Attr
	status []byte // set for StatusIno
}

func (s *Files) openVirtual(ino Ino, writable bool) (*File, error) {
	attr, err := s.statVirtual(ino)
	if err = cmp.Or(err, filesys.RequireFile(attr)); err != nil {
		return nil, err
	} else if writable {
		return nil, ErrReadOnly
	}
	f := &File{s: s, born: attr.Born, virtual: &virtualFile{attr: attr}}
	if ino != StatusIno {
		var in shown
		in, f.ino, err = s.inside(ino)
		f.s = in.Files
	} else if s.e.opts.StatusFile == nil {
		err = ErrNotFound
	} else {
		f.virtual.status, err = s.e.opts.StatusFile(s.ended, s.access, s.d.info.Load().GetName())
	}
	f.ended, f.end = context.WithCancelCause(s.ended)
	if err != nil {
		f.end(err)
		return nil, err
	}
	if ino != StatusIno { // A checkpoint is not purged for room while one of its files is open.
		context.AfterFunc(f.ended, f.s.d.pin())
	}
	return f, nil
}

// readVirtual fails as a stale file does once the checkpoint is gone, since its data then may be.
func (f *File) readVirtual(p []byte, offset int64) (int, error) {
	if f.virtual.status != nil {
		return bytes.NewReader(f.virtual.status).ReadAt(p, offset)
	}
	n, err := f.readAt(p, offset, f.s.e.store.Reader(store.WaitForBucket))
	if err != nil && f.s.e.isRemoved(f.s.d) && !errors.Is(err, io.EOF) {
		return 0, errRemoved
	}
	return n, err
}
