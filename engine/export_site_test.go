package engine

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Site is a host with a bucket, for simulations outside the package. Its engines do their background work, and its
// power can be cut from any goroutine. The caller keeps its other methods from overlapping with Unplug.
type Site struct {
	// IgnoresSyncs is a fault that a simulation must notice.
	IgnoresSyncs bool

	mem      *vfs.MemFS
	bucket   *memoryBucket
	link     *link
	takeOver bool
	offline  atomic.Bool
}

func NewSite() *Site { return &Site{mem: smallHost(vfs.NewCrashableMem()), bucket: newMemoryBucket()} }

// Open starts an engine. Step is called before and after each of its writes to the bucket.
func (s *Site) Open(step func()) (*Engine, error) {
	l := &link{memoryBucket: s.bucket}
	var intercept interceptor = func(verb, _ string, do func() error) error {
		if verb == "put" {
			step()
			defer step()
		}
		if s.offline.Load() {
			return errUnplugged
		}
		return do()
	}
	l.intercept(intercept)
	s.link = l
	fs := vfs.FS(&growingFS{MemFS: s.mem})
	if s.IgnoresSyncs {
		fs = hookFS{fs, func(file vfs.File) vfs.File { return unsyncedFile{file} }}
	}
	opts := simulated(fs, l)
	place{}.locate(&opts)
	remote(&opts)
	inBackground(&opts)
	opts.Memory, opts.TakeOver = MinMemory, s.takeOver
	e, err := Open("data", opts)
	s.takeOver = s.takeOver && err != nil
	return e, err
}

// Unplug decides what the next engine finds: everything that was synced, and the given share of the rest. The running
// engine can change that no more, and must be closed.
func (s *Site) Unplug(unsyncedPercent int, seed uint64) {
	s.link.fail(errUnplugged) // This comes first, or a flush could leave the bucket newer than what survives.
	rng := rand.New(rand.NewPCG(seed, 0))
	s.mem = smallHost(s.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: unsyncedPercent, RNG: rng}))
}

// LoseDisk has the next engine restore the store from the bucket.
func (s *Site) LoseDisk() { s.mem, s.takeOver = smallHost(vfs.NewCrashableMem()), true }

// SetOffline cuts the site off from its bucket, or mends that.
func (s *Site) SetOffline(offline bool) { s.offline.Store(offline) }

// BackUpBucket returns a function after which the next engine finds the bucket as it is now.
func (s *Site) BackUpBucket() (restore func()) {
	saved := s.bucket.clone()
	return func() { s.bucket = saved }
}

// Leftovers counts the entries that a push or a move has made for its own use. It first lets those expire that a
// push could resume from, as it could from part of an image.
func Leftovers(e *Engine) int {
	must(0, e.catalog.PurgeExpiredStaged(time.Now().Add(catalog.ResumeWindow+time.Hour).UnixNano()))
	return len(e.entries(func(info *record.Entry) bool { return info.GetStaging() != nil }))
}
