package packs

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"strings"
	"sync"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/internal/errs"
)

// Nothing can be deleted from a store until HEAD no longer leads to it, and changing HEAD takes room. So a bucket holds
// two objects with no meaning, which can be deleted when it is full. New packs are published only while both are there.
const (
	// smallReserve gives way to any write but a pack's, so that a server can start, and can drop dead packs.
	smallReserve = "coppice-reserve-small"
	// largeReserve is lent to work that frees more than it writes.
	largeReserve = "coppice-reserve-large"

	// leastForReserve is the size below which a store has too little to give back.
	leastForReserve = 4 << 20
)

func isReserve(name string) bool { return name == smallReserve || name == largeReserve }

// reserve is a bucket that gives up its reserve objects when it must.
type reserve struct {
	backends.Bucket

	mu    sync.Mutex
	sizes map[string]int64 // of the reserve objects, as far as they are known; zero if one is absent
	lent  bool
}

// WithReserve returns a bucket in which a Store keeps room for cleaning. All of the server's writes must go through it.
func WithReserve(b backends.Bucket) backends.Bucket {
	return &reserve{Bucket: b, sizes: map[string]int64{}}
}

// Put is part of backends.Bucket.
func (r *reserve) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	version, err := r.Bucket.Put(ctx, key, body, when)
	if !errors.Is(err, backends.ErrFull) {
		return version, err
	}
	r.mu.Lock()
	clear(r.sizes) // Another server may have needed their room.
	r.mu.Unlock()
	for _, name := range reservesFor(key) {
		if r.remove(ctx, name) != nil {
			break
		}
		version, err = r.Bucket.Put(ctx, key, body, when)
		if !errors.Is(err, backends.ErrFull) {
			break
		}
	}
	return version, err
}

// reservesFor returns the reserve objects that give way to a write, in order.
func reservesFor(key string) []string {
	switch {
	case isReserve(key) || strings.HasPrefix(key, packFolder+"/"):
		return nil
	case strings.HasPrefix(key, manifestFolder+"/"):
		return []string{smallReserve}
	}
	return []string{smallReserve, largeReserve}
}

func (r *reserve) note(name string, size int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sizes[name] = size
}

func (r *reserve) knownSize(name string) (size int64, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	size, known = r.sizes[name]
	return size, known
}

func (r *reserve) remove(ctx context.Context, name string) error {
	r.note(name, 0) // Even a delete that fails may have happened.
	return r.Delete(ctx, name)
}

// hold makes sure that a reserve object is there. One that is too small will do if there is no room to replace it.
func (r *reserve) hold(ctx context.Context, name string, want int64) error {
	size, known := r.knownSize(name)
	if !known {
		found, err := r.Get(ctx, name, 0, nil)
		if err != nil && !errors.Is(err, backends.ErrNotFound) {
			return err
		}
		size = found.Size
	}
	if size < want {
		_, err := r.Put(ctx, name, io.NewSectionReader(noise{}, 0, want), backends.Condition{})
		if err == nil {
			size = want
		} else if size == 0 || !errors.Is(err, backends.ErrFull) {
			return err
		}
	}
	r.note(name, size)
	return nil
}

// noise is endless bytes, which a provider that compresses what it stores cannot shrink much.
type noise struct{}

var noiseBlock = sync.OnceValue(func() []byte {
	block := make([]byte, 1<<20-1) // With an odd length, no two blocks of a file system are alike.
	_, _ = rand.Read(block)        // It never fails.
	return block
})

func (noise) ReadAt(p []byte, offset int64) (n int, _ error) {
	for block := noiseBlock(); n < len(p); {
		n += copy(p[n:], block[(offset+int64(n))%int64(len(block)):])
	}
	return n, nil
}

// reserveSizes returns what suits the store once it has grown by so many bytes. They change rarely as it grows.
func (s *Store) reserveSizes(growth int64) (small, large int64) {
	stored := s.StoredBytes() + growth
	if s.reserve == nil || stored < leastForReserve || s.opts.Format() < firstFormatWithSpares {
		return 0, 0
	}
	powerOfTwoAbove := func(n int64) int64 { return 1 << bits.Len64(uint64(n)) }
	small = powerOfTwoAbove(maxHead + 2*s.current.Load().manifestBytes())
	return small, max(2*small, min(powerOfTwoAbove(stored/32), 2*s.opts.PackBytes))
}

// holdReserve comes between storing new packs and publishing them, so that they never take the reserve's room.
func (s *Store) holdReserve(ctx context.Context, added table) error {
	small, large := s.reserveSizes(sizeOf(added))
	if len(added) == 0 || small == 0 {
		return nil
	}
	err := s.reserve.hold(ctx, smallReserve, small)
	if err == nil && !s.ReserveIsLent() {
		err = s.reserve.hold(ctx, largeReserve, large)
	}
	return s.failed(err)
}

// ShrinkReserve deletes a reserve object that has become far too large for the store, and stores one that suits it.
func (s *Store) ShrinkReserve(ctx context.Context) error {
	if s.reserve == nil {
		return nil
	}
	small, large := s.reserveSizes(0)
	for name, want := range map[string]int64{smallReserve: small, largeReserve: large} {
		if size, _ := s.reserve.knownSize(name); size <= 4*want {
			continue
		}
		err := s.reserve.remove(ctx, name)
		if err == nil {
			err = s.reserve.hold(ctx, name, want)
		}
		if err != nil {
			return s.failed(err)
		}
	}
	return nil
}

// LendReserve deletes the large reserve object. Until EndLoan, packs are published without it, and Flush fails unless
// its context is from UsingReserve. Some providers take minutes to notice a delete, and a flush must not get in first.
func (s *Store) LendReserve(ctx context.Context) error {
	if s.reserve == nil {
		return nil
	}
	s.reserve.setLent(true)
	return s.failed(s.reserve.remove(ctx, largeReserve))
}

// EndLoan has the next new packs wait for the large reserve object again.
func (s *Store) EndLoan() {
	if s.reserve != nil {
		s.reserve.setLent(false)
	}
}

func (r *reserve) setLent(lent bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lent = lent
}

// ReserveIsLent reports whether LendReserve has been called since EndLoan.
func (s *Store) ReserveIsLent() bool {
	if s.reserve == nil {
		return false
	}
	s.reserve.mu.Lock()
	defer s.reserve.mu.Unlock()
	return s.reserve.lent
}

type usingReserveKey struct{}

// UsingReserve returns a context for a flush that may take the room of a reserve that has been lent.
func UsingReserve(ctx context.Context) context.Context {
	return context.WithValue(ctx, usingReserveKey{}, true)
}

// admitFlush refuses a flush that would take the room which has been lent to the cleaner.
func (s *Store) admitFlush(ctx context.Context) error {
	if s.ReserveIsLent() && ctx.Value(usingReserveKey{}) == nil {
		return s.failed(fmt.Errorf("%w, and its last room is kept for cleaning", backends.ErrFull))
	}
	return nil
}

// IsFull reports whether an error says that a bucket has no room.
func IsFull(err error) bool {
	return errors.Is(err, errs.ErrBucket) && errors.Is(err, backends.ErrFull)
}
