package linked

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

const maxReported = 20

// SkippedKey is a key that a linked disk does not show, and the reason.
type SkippedKey struct{ Key, Why string }

// skipped holds the latest keys that listings have left out.
type skipped struct {
	mu     sync.Mutex
	latest []SkippedKey
}

func (s *skipped) add(key, why string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := (SkippedKey{key, why}); !slices.Contains(s.latest, p) {
		s.latest = append(s.latest[max(0, len(s.latest)-maxReported+1):], p)
	}
}

// Status describes a link.
type Status struct {
	// Pending counts the changed files and directories that have yet to be written back.
	Pending   int64
	Conflicts []linkfs.Conflict
	Skipped   []SkippedKey
	Fault     error
}

// Status describes the link. Only the linked disk's status covers write-back.
func (ld *Loader) Status() (s Status, err error) {
	l := ld.link
	l.skipped.mu.Lock()
	s.Skipped = slices.Clone(l.skipped.latest)
	l.skipped.mu.Unlock()
	s.Fault = l.bucket.readError()
	if !ld.isLinkedDisk() {
		return s, nil
	}
	s.Fault = l.Fault()
	for _, failure := range l.queue(ld.tree(), ^filesys.Ino(0)) {
		err = failure
		if err == nil {
			s.Pending++
		}
	}
	if err != nil {
		return s, err
	}
	err = ld.tree().Read(func(view filesys.View) (err error) {
		s.Conflicts, _, err = linkfs.Conflicts(view, l.now())
		return err
	})
	return s, err
}

// Fault returns why a change is not reaching the bucket, or why the bucket cannot be read, or nil.
func (l *Link) Fault() error { return cmp.Or(l.writer.fault(), l.bucket.readError()) }

func (w *writer) fault() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.failedJobs) == 0 {
		return nil
	}
	first := w.failedJobs[slices.Min(slices.Collect(maps.Keys(w.failedJobs)))].cause
	if len(w.failedJobs) == 1 {
		return fmt.Errorf("a change is not reaching the bucket: %w", first)
	}
	return fmt.Errorf("%d or more changes are not reaching the bucket, such as %w", len(w.failedJobs), first)
}

// withPath adds a file's path to an error.
func withPath(s linkfs.InodeState, err error) error {
	switch {
	case err == nil:
		return nil
	case len(s.Routes) > 0:
		return fmt.Errorf("%.200q: %w", s.Routes[0].Path(), err)
	case len(s.Keys) > 0:
		return fmt.Errorf("%.200q: %w", s.Keys[0], err)
	}
	return err
}
