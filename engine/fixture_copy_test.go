package engine

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// place is where a simulated data directory is: in which boot of a machine, and in which copy of its files.
type place struct{ boot, files uint64 }

// rebooted is also the place of a snapshot, or of a cloned machine.
func (p place) rebooted() place { return place{rand.Uint64(), p.files} }

// copied is the place of what cp or tar makes.
func (p place) copied() place { return place{p.boot, rand.Uint64()} }

func (p place) locate(o *Options) {
	o.locate = func(string) *record.Location { return &record.Location{Boot: fmt.Sprint(p.boot), Inode: p.files} }
}

// asking has a start ask the owner, and wait as long as it does by default. It needs a fake clock.
func asking(o *Options) { o.TakeOverWait = 0 }

func salvage(o *Options) { o.Salvage = true }

// askingBriefly has a start ask an owner that has no background work, and makes that answer each question at once.
// The start keeps its host's way to the bucket, so that a host without power sends nothing.
func askingBriefly(owner *Engine) func(*Options) {
	return func(o *Options) {
		hosts := o.Bucket.(*link)
		l := &link{memoryBucket: hosts.memoryBucket}
		l.intercept(func(verb, key string, do func() error) error {
			err := hosts.request(context.Background(), verb, key, do)
			if verb == "put" && key == "QUESTION" {
				_ = owner.store.Probe().AnswerQuestion(context.Background())
			}
			return err
		})
		o.Bucket, o.TakeOverWait = l, time.Millisecond
	}
}

func cloneFS(mem *vfs.MemFS) *vfs.MemFS {
	return smallHost(mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: testRand()}))
}

// cloneTo returns a host that has the fixture's data directory as it is now, and has not started.
func (f *fixture) cloneTo(p place, adjust ...func(*Options)) *fixture {
	other := newHost(f.t, f.link.memoryBucket, append([]func(*Options){remote}, adjust...)...)
	other.mem, other.place = cloneFS(f.mem), p
	return other
}

// cloneTo returns a host that has this one's disk as it is now.
func (f *faultyHost) cloneTo(p place) (other *faultyHost) {
	f.locked(func() {
		disk := f.mem
		if f.survivor != nil {
			disk = f.survivor
		}
		other = newFaultyHost(cloneFS(disk), f.rng.Uint64(), f.ignoreSyncs)
	})
	other.place = p
	return other
}

func (b *memoryBucket) clone() *memoryBucket {
	other := newMemoryBucket()
	for _, o := range b.list("") {
		must(other.put(o.Key, o.content, backends.Condition{}))
	}
	return other
}

// head returns the bytes of HEAD, which change whenever the store or its owner does.
func (b *memoryBucket) head() string {
	o, _ := b.get("HEAD")
	return string(o.content)
}
