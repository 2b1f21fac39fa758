package index

import (
	"errors"
	"strconv"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/internal/errs"
)

// Whatever filled the host disk may also take the space that the ballast frees. So the ballast is freed one piece at a
// time, and a running index leaves startPieces of the pieces for later starts.
const (
	pieces      = 16
	startPieces = 8
)

// Ballast is a set of files that reserve space on the host disk for the index. They are deleted when the index finds
// that disk full, so that commits and restarts still work there.
type Ballast struct {
	FS   vfs.FS
	Dir  string
	Size int64

	mu    sync.Mutex
	whole bool
}

func (b *Ballast) piece(i int) string { return b.FS.PathJoin(b.Dir, strconv.Itoa(i)) }

// Hold reserves the space, unless it is reserved already. Users' writes must not grow the journal until this succeeds.
func (b *Ballast) Hold() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.whole || b.Size == 0 {
		return nil
	}
	// The free space is checked first, since an allocation that fails would briefly take the space that was just freed
	// for the index.
	held, _ := b.FS.List(b.Dir)
	missing := int64(pieces - len(held))
	usage, err := b.FS.GetDiskUsage(b.FS.PathDir(b.Dir))
	if err == nil && missing > 0 && int64(usage.AvailBytes) < (missing+1)*b.Size/pieces {
		return errs.New(errs.ErrNoSpace, "the host disk that holds %s is full", b.FS.PathDir(b.Dir))
	}
	err = b.FS.MkdirAll(b.Dir, 0o700)
	for i := 0; i < pieces && err == nil; i++ {
		err = b.allocate(i)
	}
	b.whole = err == nil
	if !b.whole {
		return errs.New(errs.ErrNoSpace, "reserve space on the host disk: %w", err)
	}
	return nil
}

func (b *Ballast) allocate(i int) error {
	f, err := b.FS.OpenReadWrite(b.piece(i), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Preallocate(0, b.Size/pieces), f.Close()); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// Spare frees one piece for some other use, and leaves what later starts need.
func (b *Ballast) Spare() { b.release(startPieces) }

// release frees one piece, if that leaves at least keep pieces. Otherwise it frees nothing, and the write that needed
// the space fails.
func (b *Ballast) release(keep int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.whole = false
	for i := pieces - 1; i >= keep; i-- {
		if b.FS.Remove(b.piece(i)) == nil {
			return
		}
	}
}
