package fuse

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/coppicefs/coppice/vfs"
)

// This file moves a relayed mount to a new session, on the same disk or on a branch of it. Any time may pass in
// between, and the disk may change.

// maxKeptBytes bounds the content of nameless files that a RelayState holds.
const maxKeptBytes = 64 << 20

// RelayState is what a relay's kernel depends on. It may be read by a later release, so add fields, and change none.
type RelayState struct {
	// Mount has the kernel's first request, its last handle, and the reports that it knows or has open.
	Mount State
	Files []RelayedFile
	// Nameless holds the data of open files that have no name, since a disk keeps those only while they are open.
	Nameless map[vfs.Ino][]Extent
	// Dirs has the name of each directory that the kernel knows.
	Dirs map[vfs.Ino]vfs.Notice
}

// RelayedFile is a file that a relay's kernel has open.
type RelayedFile struct {
	Handle uint64
	// Node is the kernel's id for the file. It differs from Attr.Ino if the file is a copy.
	Node             vfs.Ino
	Attr             vfs.Attr // zero if the file is stale
	Writable, Cached bool
	Locks            []vfs.Lock
}

// Extent is a run of a file's data.
type Extent struct {
	Offset int64
	Data   []byte
}

func isGone(err error) bool { return errors.Is(err, vfs.ErrStale) || errors.Is(err, vfs.ErrNotFound) }

// Export describes a suspended relay.
func (r *Relay) Export() (RelayState, error) {
	h := r.loop.handler
	state := RelayState{
		Mount:    State{Init: r.loop.init, LastHandle: h.files.last},
		Nameless: map[vfs.Ino][]Extent{}, Dirs: h.echo.dirs.all(),
	}
	h.reports.export(&state.Mount)
	room := int64(maxKeptBytes)
	for handle, open := range h.files.open {
		if report, isReport := open.File.(*report); isReport {
			state.Mount.Files = append(state.Mount.Files,
				FileState{Handle: handle, Ino: open.ino, Report: new(report.export())})
			continue
		}
		attr, err := open.Stat()
		file := RelayedFile{Handle: handle, Node: open.ino, Cached: open.cached}
		if f, isLive := open.File.(*trackedFile); isLive && err == nil {
			file.Attr, file.Writable, file.Locks = attr, f.writable, r.fs.locks.takenThrough(f)
			_, isKept := state.Nameless[attr.Ino]
			if attr.Links == 0 && !isKept && attr.Allocated <= room && !r.fs.ReadOnly() {
				room -= attr.Allocated
				state.Nameless[attr.Ino], err = extentsOf(f)
			}
		}
		if err != nil && !isGone(err) {
			return state, fmt.Errorf("read an open file: %w", err)
		}
		state.Files = append(state.Files, file)
	}
	return state, nil
}

// CloseFiles closes what the kernel has open, once an exported state has been stored. The session then ends with no
// file in use. The relay must stay suspended.
func (r *Relay) CloseFiles() (err error) {
	for _, open := range r.loop.handler.files.open {
		if closeErr := open.Close(); !isGone(closeErr) {
			err = errors.Join(err, closeErr)
		}
	}
	return err
}

func extentsOf(f vfs.File) (extents []Extent, err error) {
	err = eachExtent(f, func(e Extent) error {
		extents = append(extents, e)
		return nil
	})
	return extents, err
}

// eachExtent reads a file but for its holes.
func eachExtent(f vfs.File, visit func(Extent) error) error {
	for offset := int64(0); ; {
		start, err := f.SeekData(offset)
		if errors.Is(err, vfs.ErrNoData) {
			return nil
		}
		if err != nil {
			return err
		}
		end, err := f.SeekHole(start)
		if err != nil {
			return err
		}
		for offset = start; offset < end; offset += maxRequest {
			data := make([]byte, min(maxRequest, end-offset))
			if n, err := f.ReadAt(data, offset); n < len(data) {
				return err
			}
			if err := visit(Extent{offset, data}); err != nil {
				return err
			}
		}
		offset = end
	}
}

// Restore gives a new relay the state of an earlier one, opens its files, and takes its locks. A file that the disk has
// lost comes back as a nameless copy, from the state, or else from a checkpoint that was made with the state. Earlier
// returns a session on that checkpoint, or nil if there is none.
func (r *Relay) Restore(state RelayState, earlier func() vfs.FileSystem) error {
	h := r.loop.handler
	if state.Mount.Init != nil {
		if _, err := r.loop.negotiate(state.Mount.Init); err != nil {
			return err
		}
	}
	h.reports.inherit(state.Mount)
	if err := h.files.inherit(state.Mount, func(uint64) vfs.File { return nil }); err != nil {
		return err
	}
	for ino, at := range state.Dirs {
		h.echo.dirs.note(at.Ino, at.Name, vfs.Attr{Ino: ino, Mode: syscall.S_IFDIR})
	}
	for _, was := range state.Files {
		f, err := r.reopen(was, state, earlier)
		if isGone(err) || err != nil && vfs.IsVirtual(was.Node) {
			f, err = newStaleFile(), nil
		}
		if err != nil {
			return fmt.Errorf("open a file again: %w", err)
		}
		open := &openFile{File: f, ino: was.Node, cached: was.Cached}
		open.locked.Store(len(was.Locks) > 0)
		h.files.open[was.Handle] = open
		if err := r.relock(f, was); err != nil {
			return err
		}
	}
	return nil
}

func (r *Relay) reopen(was RelayedFile, state RelayState, earlier func() vfs.FileSystem) (vfs.File, error) {
	if was.Attr.Ino == 0 {
		return nil, vfs.ErrStale
	}
	if standIn, isCopied := r.copies[was.Node]; isCopied {
		return r.fs.Open(standIn, was.Writable)
	}
	f, err := openSame(r.fs, was.Attr, was.Writable)
	if err == nil && was.Attr.Ino != was.Node {
		r.copies[was.Node] = was.Attr.Ino
	}
	if !isGone(err) || r.fs.ReadOnly() || vfs.IsVirtual(was.Node) {
		return f, err
	}
	if extents, isKept := state.Nameless[was.Attr.Ino]; isKept {
		return r.openCopy(was, func(write func(Extent) error) error {
			for _, e := range extents {
				if err := write(e); err != nil {
					return err
				}
			}
			return nil
		})
	}
	checkpoint := earlier()
	if checkpoint == nil {
		return nil, vfs.ErrStale
	}
	original, err := openSame(checkpoint, was.Attr, false)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	return r.openCopy(was, func(write func(Extent) error) error { return eachExtent(original, write) })
}

// openSame opens a file, and not a later one that has its number.
func openSame(fs vfs.FileSystem, was vfs.Attr, writable bool) (vfs.File, error) {
	now, err := fs.Stat(was.Ino)
	if err != nil {
		return nil, err
	}
	if !now.Born.Equal(was.Born) {
		return nil, vfs.ErrStale
	}
	return fs.Open(was.Ino, writable)
}

// openCopy makes a nameless file that stands in for a lost one, and has fill write its data.
func (r *Relay) openCopy(was RelayedFile, fill func(write func(Extent) error) error) (vfs.File, error) {
	attr := was.Attr
	f, made, err := r.fs.Create(vfs.Root, "", vfs.Spec{Mode: attr.Mode, UID: attr.UID, GID: attr.GID})
	if err != nil {
		return nil, err
	}
	defer r.fs.Forget(made.Ino) // The kernel never will, and the copy must go with its last close.
	defer f.Close()
	if err := fill(func(e Extent) error { return f.Write(e.Data, e.Offset, vfs.WriteOptions{}) }); err != nil {
		return nil, err
	}
	if _, err := f.SetAttr(vfs.AttrChange{Size: &attr.Size, Modified: &attr.Modified}); err != nil {
		return nil, err
	}
	r.copies[was.Node] = made.Ino
	return r.fs.Open(made.Ino, was.Writable)
}

// relock takes a file's locks again. Where nothing can be written, as when forks share a disk, they guard nothing.
func (r *Relay) relock(f vfs.File, was RelayedFile) error {
	for _, l := range was.Locks {
		err := f.TryLock(l)
		if err == nil || r.fs.ReadOnly() {
			continue
		}
		name := "a file"
		if paths, _ := r.fs.Paths([]vfs.Ino{was.Attr.Ino}); len(paths) > 0 {
			name = paths[0].Path
		}
		return fmt.Errorf("process %d held a lock on %s, and cannot have it back: %w", l.PID, name, err)
	}
	return nil
}

// Invalidate tells the kernel to drop what an earlier session told it.
func (r *Relay) Invalidate(cached []vfs.Notice) {
	cache := (*relayCache)(r)
	isName := func(n vfs.Notice) bool { return n.Name != "" }
	for _, n := range slices.DeleteFunc(slices.Clone(cached), isName) {
		cache.InvalidateInode(n.Ino)
	}
	for _, n := range cached {
		if isName(n) {
			cache.InvalidateName(n.Ino, n.Name)
		}
	}
}
