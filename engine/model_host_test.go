package engine

import (
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
)

// faultyHost is a disk in memory that can fail one call, or lose power just before one.
type faultyHost struct {
	mem         *vfs.MemFS
	ignoreSyncs bool
	place       place

	mu           sync.Mutex
	rng          *rand.Rand
	countdown    int // calls until the trouble, plus one
	powerCut     bool
	failed       bool
	requests     int // likewise, to the bucket
	cutsAtBucket bool
	meanwhile    func()
	outage       *network
	survivor     *vfs.MemFS // what the disk held when the power went
}

func newFaultyHost(mem *vfs.MemFS, seed uint64, ignoreSyncs bool) *faultyHost {
	return &faultyHost{mem: smallHost(mem), rng: rand.New(rand.NewPCG(seed, 1)), ignoreSyncs: ignoreSyncs}
}

func (f *faultyHost) fs() vfs.FS {
	var fs vfs.FS = &growingFS{MemFS: f.mem}
	if f.ignoreSyncs {
		fs = hookFS{fs, func(file vfs.File) vfs.File { return unsyncedFile{file} }}
	}
	return errorfs.Wrap(fs, errorfs.InjectorFunc(f.inject))
}

type unsyncedFile struct{ vfs.File }

func (unsyncedFile) SyncData() error { return nil }

func (f *faultyHost) inject(op errorfs.Op) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Pebble ends the process, by design, if it cannot sync its own directory.
	if op.Path == "data/index" || op.Kind == errorfs.OpFileClose || f.countdown == 0 {
		return nil
	}
	if f.countdown--; f.countdown > 0 {
		return nil
	} else if f.powerCut {
		f.cut()
		return nil
	}
	f.failed = true
	return []error{syscall.EIO, syscall.ENOSPC}[f.rng.IntN(2)]
}

func (f *faultyHost) cut() {
	if f.survivor == nil {
		f.survivor = f.mem.CrashClone(
			vfs.CrashCloneCfg{UnsyncedDataPercent: []int{0, 50, 95, 100}[f.rng.IntN(4)], RNG: f.rng},
		)
	}
}

func (f *faultyHost) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *faultyHost) planTrouble(afterCalls int, powerCut bool) {
	f.locked(func() { f.countdown, f.powerCut = afterCalls+1, powerCut })
}

func (f *faultyHost) cancelTrouble() {
	f.locked(func() { f.countdown, f.requests, f.outage = 0, 0, nil })
}
func (f *faultyHost) cutPower()             { f.locked(f.cut) }
func (f *faultyHost) lostPower() (yes bool) { f.locked(func() { yes = f.survivor != nil }); return yes }
func (f *faultyHost) injected() (yes bool)  { f.locked(func() { yes = f.failed }); return yes }

// reboot returns the host for the next run. Unless the power goes, it keeps everything written.
func (f *faultyHost) reboot(losePower bool) (next *faultyHost) {
	f.locked(func() {
		if f.countdown, f.requests = 0, 0; losePower {
			f.cut()
		} else if f.survivor == nil {
			f.survivor = f.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: f.rng})
		}
		next = newFaultyHost(f.survivor, f.rng.Uint64(), f.ignoreSyncs)
		if next.place = f.place; losePower {
			next.place = f.place.rebooted()
		}
	})
	return next
}

// network is what lies between every host and the bucket. It outlives them.
type network struct {
	bucket *memoryBucket
	// slow lets a request that failed arrive later after all. Otherwise it is a folder, and may be full.
	slow bool

	packsSent atomic.Int64 // whether or not they arrived

	mu      sync.Mutex
	delayed []func() error
}

// deliver lets the oldest delayed request arrive.
func (n *network) deliver() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.delayed) > 0 {
		_, n.delayed = n.delayed[0](), n.delayed[1:]
	}
}

// link is the host's way to the bucket. Its trouble is a power cut, a request that is lost or late,
// a reply that is lost, or whatever the test wants to happen just then.
func (f *faultyHost) link(n *network) *link {
	l := &link{memoryBucket: n.bucket}
	l.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && strings.HasPrefix(key, "packs/") {
			n.packsSent.Add(1)
		}
		var trouble, late, dead, cuts bool
		var fate int
		var meanwhile func()
		f.locked(func() {
			f.requests--
			trouble, fate, late = f.requests == 0, f.rng.IntN(4), f.rng.IntN(6) == 0
			if trouble && f.meanwhile != nil {
				trouble, meanwhile, f.meanwhile = false, f.meanwhile, nil
			}
			dead, cuts, f.failed = f.survivor != nil || f.outage == n, f.cutsAtBucket, f.failed || trouble
		})
		if late {
			n.deliver()
		}
		if meanwhile != nil {
			// Another server needs a goroutine of its own, since this one holds the first server's ranked locks.
			var otherServer sync.WaitGroup
			otherServer.Go(meanwhile)
			otherServer.Wait()
		}
		switch {
		case dead:
		case !trouble:
			return do()
		case fate < 2:
			_ = do()
		case fate == 2 && n.slow:
			n.mu.Lock()
			n.delayed = append(n.delayed, do)
			n.mu.Unlock()
		}
		if trouble && cuts {
			f.cutPower()
		}
		if !n.slow {
			return syscall.ENOSPC
		}
		return errUnplugged
	})
	return l
}

func (f *faultyHost) planBucketTrouble(afterRequests int, powerCut bool, meanwhile func()) {
	f.locked(func() { f.requests, f.cutsAtBucket, f.meanwhile = afterRequests+1, powerCut, meanwhile })
}

// toggleOutage cuts the host off from a bucket, or lets it back.
func (f *faultyHost) toggleOutage(n *network) {
	f.locked(func() { f.outage, f.failed = map[bool]*network{true: n}[f.outage == nil], true })
}
