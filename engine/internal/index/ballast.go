package index

import (
	"errors"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/errs"
)

// Ballast is a file that holds host space for the index. It is deleted when the index finds the
// host disk full, so that commits and restarts still work there.
type Ballast struct {
	FS   vfs.FS
	Path string
	Size int64

	mu   sync.Mutex
	held bool
}

// Hold takes the space if it is not held. Users' writes must not grow the journal until this succeeds.
func (b *Ballast) Hold() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held {
		return nil
	}
	// Failing to allocate would, for a moment, take what the index was just given.
	if _, err := b.FS.Stat(b.Path); err != nil {
		if usage, err := b.FS.GetDiskUsage(b.FS.PathDir(b.Path)); err == nil && usage.AvailBytes < 2*uint64(b.Size) {
			return errs.New(errs.ErrNoSpace, "the host disk that holds %s is full", b.FS.PathDir(b.Path))
		}
	}
	f, err := b.FS.OpenReadWrite(b.Path, vfs.WriteCategoryUnspecified)
	if err == nil {
		err = errors.Join(f.Preallocate(0, b.Size), f.Close())
	}
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return errs.New(errs.ErrNoSpace, "set aside host space: %w", err)
	}
	b.held = true
	return nil
}

func (b *Ballast) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held = false
	_ = b.FS.Remove(b.Path) // if it stays, the write that needed room fails and says so
}
