package linked

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file stays ahead of a program that walks a tree, such as grep -r. It prepares the directories that the program
// has seen but has yet to read, as far as the program has shown that it needs.

const (
	// A program that has read dirsBeforePrefetch directories in a row is walking.
	dirsBeforePrefetch = 2
	// dirsAhead is the most directories that are prepared ahead of it.
	dirsAhead = 12
	// Of each, the first filesAhead entries are prepared, with at most bytesAhead of their content.
	filesAhead = 128
	bytesAhead = 4 << 20
	// maxUpcoming is how many directories a walk remembers.
	maxUpcoming = 4096
)

// want is how much a walk needs of each file.
type want int

const (
	wantsNames want = iota
	wantsAttrs
	wantsBytes
)

// walk follows the directories that are being read. It starts afresh after a pause of burstWindow.
type walk struct {
	mu       sync.Mutex
	last     time.Time
	entered  map[filesys.Ino]bool
	want     want
	upcoming []upcomingDir // the next one is last
	// unexpanded are the directories that have been entered, and whose subdirectories are not yet in upcoming.
	unexpanded []filesys.Ino
	running    bool // set while a goroutine runs lead
}

type upcomingDir struct {
	ino      filesys.Ino
	prepared bool
}

func (w *walk) wants(now time.Time) want {
	w.mu.Lock()
	defer w.mu.Unlock()
	if now.Sub(w.last) > burstWindow {
		return wantsNames
	}
	return w.want
}

// isUnderWay reports whether a program has just read several directories.
func (w *walk) isUnderWay(now time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return now.Sub(w.last) <= burstWindow && len(w.entered) >= dirsBeforePrefetch
}

// Reading is part of linkfs.Freshness. It does not wait.
func (ld *Loader) Reading(dir filesys.Ino) {
	w, now := &ld.walk, ld.link.now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if now.Sub(w.last) > burstWindow {
		w.entered, w.want, w.upcoming, w.unexpanded = nil, wantsNames, nil, nil
	}
	w.last = now
	if w.entered[dir] {
		return
	}
	if w.entered == nil || len(w.entered) == maxUpcoming {
		w.entered, w.unexpanded = map[filesys.Ino]bool{}, nil
	}
	w.entered[dir] = true
	w.upcoming = slices.DeleteFunc(w.upcoming, func(d upcomingDir) bool { return d.ino == dir })
	w.unexpanded = append(w.unexpanded, dir)
	ld.wakeWalk()
}

// noteWant says that a program has had to wait for a file's attributes or bytes.
func (ld *Loader) noteWant(want want) {
	w, now := &ld.walk, ld.link.now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if now.Sub(w.last) > burstWindow {
		return
	}
	w.last = now
	if want > w.want {
		w.want = want
		for i := range w.upcoming {
			w.upcoming[i].prepared = false
		}
	}
	ld.wakeWalk()
}

// wakeWalk needs the walk's mu. A walk that has never had to wait for a file needs no help.
func (ld *Loader) wakeWalk() {
	if w := &ld.walk; !w.running && len(w.entered) >= dirsBeforePrefetch && w.want > wantsNames {
		w.running = ld.link.Go(ld.lead)
	}
}

// lead prepares directories until it is far enough ahead.
func (ld *Loader) lead() {
	for {
		entered, due, want := ld.walk.next()
		if len(entered)+len(due) == 0 {
			return
		}
		for _, dir := range due {
			ld.link.Go(func() { ld.prepare(dir, want) })
		}
		for _, dir := range entered {
			ld.walk.expect(ld.firstEntries(dir, pageSize))
		}
	}
}

// next returns the directories to expand, and those to prepare. If there are none, lead must end.
func (w *walk) next() (entered, due []filesys.Ino, _ want) {
	w.mu.Lock()
	defer w.mu.Unlock()
	entered, w.unexpanded = w.unexpanded, nil
	for i := len(w.upcoming) - 1; i >= max(0, len(w.upcoming)-min(dirsAhead, 2*len(w.entered))); i-- {
		if d := &w.upcoming[i]; !d.prepared {
			d.prepared, due = true, append(due, d.ino)
		}
	}
	w.running = len(entered)+len(due) > 0
	return entered, due, w.want
}

// expect adds the subdirectories of a directory that has been entered.
func (w *walk) expect(entries []filesys.DirEntry) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range slices.Backward(entries) {
		if e.IsDir() && !w.entered[e.Ino] {
			w.upcoming = append(w.upcoming, upcomingDir{ino: e.Ino})
		}
	}
	w.upcoming = w.upcoming[max(0, len(w.upcoming)-maxUpcoming):]
}

// firstEntries returns the first entries that a reader of a directory gets. It imports a page of them if the directory
// has none. Like all prefetching, it leaves any error for the real read to report.
func (ld *Loader) firstEntries(dir filesys.Ino, limit int) []filesys.DirEntry {
	p, err := ld.progressOf(dir)
	if err == nil && !p.Complete() && p.LastCookie == 0 && ld.link.bucket.readError() == nil {
		ld.lock()
		pending := ld.pending[wholeListing(dir)]
		if pending == nil {
			pending = ld.start(firstPageOf(dir))
		}
		advanced := pending.advanced
		ld.mu.Unlock()
		<-advanced
	}
	entries, _ := get(ld.tree(), func(v filesys.View) ([]filesys.DirEntry, error) { return v.ReadDir(dir, 0, limit) })
	return entries
}

// prepare fetches what a walk will want of a directory.
func (ld *Loader) prepare(dir filesys.Ino, want want) {
	l := ld.link
	if l.bucket.readError() != nil {
		return
	}
	ld.describeUnclaimed([]filesys.Ino{dir})
	entries := ld.firstEntries(dir, filesAhead)
	var files []filesys.Ino
	var small []*record.Plain
	_ = ld.tree().Read(func(v filesys.View) error {
		files, small = nil, nil
		budget := int64(bytesAhead)
		for _, e := range entries {
			source, err := linkfs.Source(v, e.Ino)
			if err != nil || budget <= 0 {
				return err
			}
			if source != nil && !e.IsDir() {
				files = append(files, e.Ino)
			}
			if o := source.GetObject(); want == wantsBytes && isSmall(o) {
				small, budget = append(small, o), budget-o.GetSize()
			}
		}
		return nil
	})
	ld.describeUnclaimed(files)
	for _, o := range small {
		l.prefetch(l.chunked(o), 0, 1)
	}
}

func (ld *Loader) describeUnclaimed(inodes []filesys.Ino) {
	inodes = ld.claim(inodes)
	defer ld.release(inodes)
	_, _ = ld.describeAll(ld.link.ended, inodes)
}

// describingObject is a small object whose download also describes it, if the provider can do that.
type describingObject struct {
	*chunkedObject
	described *backends.Entry
}

func (o *describingObject) Download(ctx context.Context, p []byte, offset int64) error {
	e, err := o.link.bucket.fetch(ctx, o.object, p)
	if err != nil {
		return o.chunkedObject.Download(ctx, p, offset)
	}
	o.described = &e
	return nil
}

// fetchAndDescribe puts a small object in the cache, and returns the description that came with it, or nil.
func (l *Link) fetchAndDescribe(object *record.Plain) *backends.Entry {
	o := &describingObject{chunkedObject: l.chunked(object)}
	if !isSmall(object) || l.fetcher.Missing(o, 0, 1) == 0 || !l.ahead.TryAcquire(smallObject) {
		return nil
	}
	defer l.ahead.Release(smallObject)
	ended := make(chan struct{})
	if l.fetcher.Prefetch(o, 0, 1, false, func(int64) { close(ended) }) == 0 {
		return nil
	}
	<-ended
	return o.described
}
