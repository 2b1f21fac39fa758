package remote

import (
	"slices"
	"sync"
	"syscall"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// maxListed is how many files a session remembers from listings.
	maxListed = 1 << 14
	// A batch asks for at most maxWindow files, and none is worth a request for fewer than minWindow.
	minWindow, maxWindow = 4, 64
)

// walk follows a program that lists directories and opens their files, to tell which files it will open next.
type walk struct {
	mu sync.Mutex
	// listed has the page that listed each small file, until the file is opened.
	listed map[vfs.Ino]*listing
	last   *listing // the page of the last such file that was opened
	// window is how many files are worth opening at once. It doubles with each open that stays in a page, and halves
	// with each that does not.
	window int
}

// listing is the files in one page of a directory that may be small, in order.
type listing struct{ inos []vfs.Ino }

func (w *walk) noteListing(page vfs.DirPage) {
	files := &listing{}
	for i, e := range page.Entries {
		mayBeFile := e.Type == syscall.S_IFREG || e.Type == 0
		if mayBeFile && !vfs.IsVirtual(e.Ino) && (page.Attrs == nil || page.Attrs[i].Size <= wire.MaxAheadSize) {
			files.inos = append(files.inos, e.Ino)
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.listed == nil || len(w.listed)+len(files.inos) > maxListed {
		w.listed = map[vfs.Ino]*listing{}
	}
	for _, ino := range files.inos {
		w.listed[ino] = files
	}
}

// noteOpen returns the page that listed a file, and how many of its files are worth opening at once, which may be zero.
func (w *walk) noteOpen(ino vfs.Ino) (page *listing, count int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	page = w.listed[ino]
	if page == nil {
		return nil, 0
	}
	delete(w.listed, ino)
	if page == w.last {
		w.window = min(maxWindow, 2*w.window+1)
	} else {
		w.last, w.window = page, w.window/2
	}
	if w.window < minWindow {
		return page, 0
	}
	return page, w.window
}

// unopened returns the files of a page that have yet to be opened: those that follow an inode, and then those before
// it, nearest first.
func (w *walk) unopened(page *listing, ino vfs.Ino) []vfs.Ino {
	at := slices.Index(page.inos, ino)
	inos := slices.Concat(page.inos[at:], page.inos[:at])
	slices.Reverse(inos[len(inos)-at:])
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(inos, func(other vfs.Ino) bool { return w.listed[other] == nil })
}

// slowDown is for a file that the server would not open ahead, as it will not while the file is only in a bucket.
func (w *walk) slowDown() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.window = 0
}
