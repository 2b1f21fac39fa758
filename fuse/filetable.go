package fuse

import (
	"sync"
	"sync/atomic"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

type openFile struct {
	vfs.File
	ino    vfs.Ino
	locked atomic.Bool // a lock was taken through it
	// releasing is set once the kernel has reported the file's last close.
	releasing atomic.Bool
	// cached is set if the file is known to use the page cache. The kernel then clears setuid bits before a write.
	cached bool
}

// fileTable maps the kernel's file handles to open files.
type fileTable struct {
	mu   sync.RWMutex
	last uint64
	open map[uint64]*openFile
	// closing holds the files that may have locks, and for which the kernel may be about to send a release.
	closing map[*openFile]struct{}
}

// add takes the flags of the reply that opens the file, and returns the file's handle.
func (t *fileTable) add(f vfs.File, ino vfs.Ino, replyFlags uint32) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil {
		t.open, t.closing = map[uint64]*openFile{}, map[*openFile]struct{}{}
	}
	t.last++
	t.open[t.last] = &openFile{File: f, ino: ino, cached: replyFlags&gofuse.FOPEN_DIRECT_IO == 0}
	return t.last
}

func (t *fileTable) get(fh uint64) *openFile {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.open[fh]
}

func (t *fileTable) remove(fh uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.closing, t.open[fh])
	delete(t.open, fh)
}

func (t *fileTable) markClosing(f *openFile) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closing[f] = struct{}{}
}

// isClosing reports whether a file that may have locks on an inode may be closing, and whether one certainly is.
func (t *fileTable) isClosing(ino vfs.Ino) (maybe, certainly bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for f := range t.closing {
		if f.ino == ino {
			maybe, certainly = true, certainly || f.releasing.Load()
		}
	}
	return maybe, certainly
}

// awaitClosed waits for an inode's closing files to drop their locks. It gives up after grace on those that the kernel
// has not released, since they may still be open through another descriptor.
func (t *fileTable) awaitClosed(ino vfs.Ino, grace time.Duration) {
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		maybe, certainly := t.isClosing(ino)
		if !maybe || !certainly && time.Since(began) >= grace {
			return
		}
	}
}
