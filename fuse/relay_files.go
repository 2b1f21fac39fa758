package fuse

import (
	"bytes"
	"context"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/vfs"
)

// trackedSession is a session that remembers what another would need in order to open its files again.
type trackedSession struct {
	vfs.FileSystem
	locks *heldLocks
}

type trackedFile struct {
	vfs.File
	ino      vfs.Ino
	writable bool
	locks    *heldLocks
}

func (s trackedSession) Open(ino vfs.Ino, writable bool) (vfs.File, error) {
	f, err := s.FileSystem.Open(ino, writable)
	if err != nil {
		return nil, err
	}
	return &trackedFile{f, ino, writable, s.locks}, nil
}

func (s trackedSession) Create(dir vfs.Ino, name string, spec vfs.Spec) (vfs.File, vfs.Attr, error) {
	f, attr, err := s.FileSystem.Create(dir, name, spec)
	if err != nil {
		return nil, attr, err
	}
	return &trackedFile{f, attr.Ino, true, s.locks}, attr, nil
}

func (s trackedSession) Copy(to vfs.File, offset int64, source vfs.File, from, n int64) (int64, error) {
	a, hasTarget := to.(*trackedFile)
	b, hasSource := source.(*trackedFile)
	if !hasTarget || !hasSource {
		return 0, vfs.ErrStale
	}
	return s.FileSystem.Copy(a.File, offset, b.File, from, n)
}

func (f *trackedFile) TryLock(l vfs.Lock) error {
	return f.locks.record(f, l, f.File.TryLock(l))
}

func (f *trackedFile) Lock(ctx context.Context, l vfs.Lock) error {
	return f.locks.record(f, l, f.File.Lock(ctx, l))
}

func (f *trackedFile) Close() error {
	f.locks.release(f)
	return f.File.Close()
}

// heldLocks lists the locks that a session has been granted.
type heldLocks struct {
	mu    sync.Mutex
	byIno map[vfs.Ino][]heldLock
}

type heldLock struct {
	vfs.Lock
	through *trackedFile
}

// record notes a request to lock or unlock, unless it has failed. It returns the request's error.
func (t *heldLocks) record(f *trackedFile, l vfs.Lock, err error) error {
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	var kept []heldLock
	for _, held := range t.byIno[f.ino] {
		if held.Owner != l.Owner || held.Flock != l.Flock || held.Last < l.First || held.First > l.Last {
			kept = append(kept, held)
			continue
		}
		before, after := held, held
		if held.First < l.First {
			before.Last = l.First - 1
			kept = append(kept, before)
		}
		if held.Last > l.Last {
			after.First = l.Last + 1
			kept = append(kept, after)
		}
	}
	if l.Mode != vfs.LockNone {
		kept = append(kept, heldLock{l, f})
	}
	t.store(f.ino, kept)
	return nil
}

func (t *heldLocks) release(f *trackedFile) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.store(f.ino, slices.DeleteFunc(t.byIno[f.ino], func(held heldLock) bool { return held.through == f }))
}

// store needs mu.
func (t *heldLocks) store(ino vfs.Ino, locks []heldLock) {
	if len(locks) == 0 {
		delete(t.byIno, ino)
	} else {
		t.byIno[ino] = locks
	}
}

// takenThrough returns the locks that would end with a file.
func (t *heldLocks) takenThrough(f *trackedFile) (locks []vfs.Lock) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, held := range t.byIno[f.ino] {
		if held.through == f {
			locks = append(locks, held.Lock)
		}
	}
	return locks
}

// staleFile is an open file that could not be opened again. It can be closed and unlocked.
type staleFile struct{ *report }

func newStaleFile() staleFile { return staleFile{&report{Reader: bytes.NewReader(nil)}} }

func (staleFile) ReadAt([]byte, int64) (int, error)           { return 0, vfs.ErrStale }
func (staleFile) Write([]byte, int64, vfs.WriteOptions) error { return vfs.ErrStale }
func (staleFile) Stat() (vfs.Attr, error)                     { return vfs.Attr{}, vfs.ErrStale }
func (staleFile) SetAttr(vfs.AttrChange) (vfs.Attr, error)    { return vfs.Attr{}, vfs.ErrStale }
func (staleFile) SeekData(int64) (int64, error)               { return 0, vfs.ErrStale }
func (staleFile) SeekHole(int64) (int64, error)               { return 0, vfs.ErrStale }
func (staleFile) Sync() error                                 { return vfs.ErrStale }
