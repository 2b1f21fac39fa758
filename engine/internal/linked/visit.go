package linked

import (
	"context"
	"errors"
	"iter"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxChecks is for how many directories, and how many names, a tree knows when it last asked.
	maxChecks = 8192
	// burstTime is how close together needs must come to be taken for one program's walk.
	burstTime = 2 * time.Second
)

// Visitor gives one tree what it lacks of the bucket. A checkpoint or a branch keeps what it first finds, less the
// linked disk's own changes. The linked disk asks again once its answers are older than the link allows.
type Visitor struct {
	link *Link
	own  Tree   // nil for the linked disk
	asOf uint64 // likewise zero

	mu      sync.Mutex
	era     uint64 // checks from an earlier one no longer count
	dirs    *simplelru.LRU[filesys.Ino, *dirCheck]
	names   *simplelru.LRU[place, check]
	errands map[errand]*outcome
	retried time.Time // when it last asked a bucket that is failing

	misses struct{ reads, traits, listings burst }
}

// place is a name in a directory, or with no name the directory.
type place struct {
	dir  filesys.Ino
	name string
}

// check is a time at which the bucket was as the tree shows it.
type check struct {
	at  time.Time
	era uint64
}

type dirCheck struct {
	check
	pages  int // that its listing takes, as far as that is known
	probes int // for single names, since it was last listed
}

// Visitor returns one for a tree whose entry has the given AsOf. The linked disk's is always the same.
func (l *Link) Visitor(t Tree, asOf uint64) *Visitor {
	if asOf == 0 {
		return l.diskVisitor()
	}
	return &Visitor{link: l, own: t, asOf: asOf}
}

func (v *Visitor) live() bool { return v.own == nil }

func (v *Visitor) tree() Tree {
	if !v.live() {
		return v.own
	} else if disk := v.link.host.Disk(); disk != nil {
		return disk
	}
	return removed{}
}

type removed struct{}

var errRemoved = errs.New(errs.ErrStale, "the linked disk was removed")

func (removed) Read(func(filesys.View) error) error                          { return errRemoved }
func (removed) Edit(context.Context, Change, func(*filesys.Txn) error) error { return errRemoved }

// lock makes what a visitor that is never used can do without.
func (v *Visitor) lock() {
	if v.mu.Lock(); v.dirs == nil {
		v.dirs, _ = simplelru.NewLRU[filesys.Ino, *dirCheck](maxChecks, nil)
		v.names, _ = simplelru.NewLRU[place, check](maxChecks, nil)
		v.errands = map[errand]*outcome{}
	}
}

// dir needs mu.
func (v *Visitor) dir(ino filesys.Ino) *dirCheck {
	d, ok := v.dirs.Get(ino)
	if !ok {
		d = &dirCheck{}
		v.dirs.Add(ino, d)
	}
	return d
}

func (v *Visitor) beginCheck() check {
	v.lock()
	defer v.mu.Unlock()
	return check{v.link.now(), v.era}
}

// Expire has the linked disk ask again before it gives any answer.
func (v *Visitor) Expire() {
	v.lock()
	defer v.mu.Unlock()
	v.era++
}

// Refresh is Expire, and returns once no kernel has an older answer either. It fails if the bucket does.
func (v *Visitor) Refresh(ctx context.Context) error {
	v.Expire()
	cached := time.After(v.link.CacheTime())
	if err := v.list(ctx, filesys.Root, 1); err != nil {
		return err
	}
	select {
	case <-cached:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// fresh reports whether a check is good at a time, for a share of what the link allows. It needs mu.
func (v *Visitor) fresh(c check, at time.Time, quarters time.Duration) bool {
	return c.era == v.era && at.Sub(c.at) < v.link.Refresh()/4*quarters
}

// isFresh reports whether a directory's listing is as recent as the link demands.
func (v *Visitor) isFresh(dir filesys.Ino) bool {
	v.lock()
	defer v.mu.Unlock()
	return v.fresh(v.dir(dir).check, v.link.now(), 4)
}

// Visit is one operation's use of a Visitor. What was fresh when it began stays so, or it might never end.
type Visit struct {
	*Visitor
	began time.Time
	// Replay is set for a change that has met this very state before.
	Replay bool
	asked  map[place]bool
	stale  bool // the bucket has failed it once
	again  bool // it has started over once
	// answered is what Due was last told.
	answered bool
}

// Begin starts one.
func (v *Visitor) Begin() *Visit { return &Visit{Visitor: v, began: v.link.now()} }

// Due is part of linkfs.Freshness. A kernel may keep an answer for a quarter of what the link allows. In the quarter
// before the rest runs out, a directory that is in use is listed in the background, so that nobody waits.
func (v *Visit) Due(dir filesys.Ino, name string, answered bool) bool {
	v.answered = answered
	if v.Replay || answered && (!v.live() || v.stale) {
		return false
	} else if name == "" && !answered {
		return true
	} else if v.asked[place{dir, name}] {
		return false
	}
	v.lock()
	defer v.mu.Unlock()
	named, checked := v.names.Get(place{dir, name})
	if !v.live() {
		return !checked
	} else if checked && v.fresh(named, v.began, 3) {
		return false
	} else if !answered {
		return true
	}
	d, failing := v.dir(dir), v.link.bucket.trouble() != nil
	switch {
	case v.fresh(d.check, v.began, 2):
	case failing && v.began.Sub(v.retried) >= time.Second:
		v.retried = v.began
		v.listInBackground(dir)
	case failing:
	case !v.fresh(d.check, v.began, 3):
		return true
	case d.pages <= 1:
		v.listInBackground(dir)
	}
	return false
}

// Provide gets what an operation has failed for lack of.
func (v *Visit) Provide(ctx context.Context, need filesys.NotImported) error {
	switch need.Need {
	case filesys.NeedBytes:
		return v.TakeIn(ctx, need.Ino, need.From, need.To)
	case filesys.NeedAttrs:
		era := v.beginCheck().era
		err := v.await(ctx, errand{need: need.Need, place: place{dir: need.Ino}}, v.link.bucket.patience())
		if v.beginCheck().era != era && !v.again { // the object has changed since it was listed
			v.asked, v.again = nil, true
		}
		return err
	}
	if v.asked == nil {
		v.asked = map[place]bool{}
	}
	at := place{need.Ino, need.Name}
	if !v.answered {
		v.asked[at] = true
		return v.ask(ctx, at, v.link.bucket.patience())
	}
	v.refreshNeighbours(at.dir)
	err := v.ask(ctx, at, shortPatience)
	v.asked[at], v.stale = true, err != nil
	if ctx.Err() != nil || errors.Is(err, errs.ErrUnavailable) {
		return err
	}
	return nil // an old answer is better than none, and the link's status says why
}

// errand is a request that several may be waiting for.
type errand struct {
	need filesys.Need
	place
	pages int // the most that a listing may take, or zero
}

type outcome struct {
	began check
	done  chan struct{}
	err   error
}

// start needs mu.
func (v *Visitor) start(e errand) *outcome {
	if o := v.errands[e]; o != nil {
		return o
	}
	o := &outcome{began: check{v.link.now(), v.era}, done: make(chan struct{})}
	v.errands[e] = o
	if !v.link.Go(func() {
		o.err = v.run(e)
		v.lock()
		defer v.mu.Unlock()
		delete(v.errands, e)
		close(o.done)
	}) {
		o.err = errs.ErrClosed
		close(o.done)
	}
	return o
}

func (v *Visitor) run(e errand) error {
	switch ctx := v.link.ended; e.need {
	case filesys.NeedAttrs:
		return v.describe(ctx, e.dir)
	case filesys.NeedName:
		return v.probe(ctx, e.place)
	default:
		return v.list(ctx, e.dir, e.pages)
	}
}

// await runs an errand, or joins one that began since the last Expire.
func (v *Visitor) await(ctx context.Context, e errand, silence time.Duration) error {
	for era := v.beginCheck().era; ; {
		v.lock()
		o := v.start(e)
		v.mu.Unlock()
		if err := v.link.bucket.await(ctx, o.done, silence); err != nil {
			return err
		} else if o.err != nil || o.began.era >= era {
			return o.err
		}
	}
}

// listInBackground needs mu.
func (v *Visitor) listInBackground(dir filesys.Ino) {
	v.start(errand{filesys.NeedListing, place{dir: dir}, 1})
}

// A directory's first page costs no more than a request for one name. If it has more, names are asked for one
// by one, until that has cost as much as a listing would. A huge one is listed only when somebody reads it.
const (
	firstGuess = 8
	mostPages  = 64
)

func (v *Visitor) ask(ctx context.Context, at place, silence time.Duration) error {
	if at.name == "" {
		v.misses.traits.walk()
		return v.await(ctx, errand{filesys.NeedListing, at, 0}, silence)
	}
	v.lock()
	d := v.dir(at.dir)
	d.probes++
	pages := max(d.pages, 1)
	worthListing := pages <= min(d.probes, mostPages)
	v.mu.Unlock()
	if worthListing {
		err := v.await(ctx, errand{filesys.NeedListing, place{dir: at.dir}, pages}, silence)
		v.lock()
		whole := v.dir(at.dir).pages <= pages
		if v.mu.Unlock(); err != nil || whole {
			return err
		}
	}
	return v.await(ctx, errand{need: filesys.NeedName, place: at}, silence)
}

// listed notes how many pages a listing took, and whether they were all. A huge one that outlasted what the link
// allows stays good for as long again, or every use of it would start another.
func (v *Visitor) listed(dir filesys.Ino, began check, pages int, whole bool) {
	if took := v.link.now().Sub(began.at); pages > mostPages && took > v.link.Refresh()/2 {
		began.at = began.at.Add(2 * took)
	}
	v.lock()
	defer v.mu.Unlock()
	if d := v.dir(dir); whole {
		*d = dirCheck{check: began, pages: pages}
	} else {
		d.pages, d.probes = max(d.pages, firstGuess, 2*pages), 0
	}
}

// refreshNeighbours lists other old directories in the background, more as more are waited for, so that
// walking a tree again does not take a round trip for each.
func (v *Visitor) refreshNeighbours(dir filesys.Ino) {
	const pathDepth, most = 4, 64
	n := v.misses.listings.count() - pathDepth
	if n <= 0 {
		return
	}
	v.lock()
	defer v.mu.Unlock()
	now, dirs := v.link.now(), v.dirs.Keys()
	for i, left := len(dirs)-1, min(most, 4<<min(n, 8))-len(v.errands); i >= 0 && left > 0; i-- {
		_, running := v.errands[errand{filesys.NeedListing, place{dir: dirs[i]}, 1}]
		if d, _ := v.dirs.Peek(dirs[i]); dirs[i] != dir && !running && d.pages == 1 && !v.fresh(d.check, now, 2) {
			v.listInBackground(dirs[i])
			left--
		}
	}
}

// burst tells a program that goes through many files from one that wants a few.
type burst struct {
	mu      sync.Mutex
	last    time.Time
	ino     filesys.Ino
	n       int
	walking time.Time
}

// count notes a need, and returns how many have come close together.
func (b *burst) count() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.last) > burstTime {
		b.n = 0
	}
	b.last, b.n = time.Now(), b.n+1
	return b.n
}

// walk notes that a directory has been read.
func (b *burst) walk() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.walking = time.Now()
}

// near notes a need, and reports whether more are likely beside it.
func (b *burst) near(ino filesys.Ino) bool {
	const few = 8
	n := b.count()
	b.mu.Lock()
	defer b.mu.Unlock()
	last := b.ino
	b.ino = ino
	return time.Since(b.walking) < burstTime || n > few && max(ino, last)-min(ino, last) <= 4*neighbourhood
}

// around yields the inode numbers beside one.
func around(ino filesys.Ino) iter.Seq[filesys.Ino] {
	return func(yield func(filesys.Ino) bool) {
		for i := filesys.Ino(1); i <= neighbourhood; i++ {
			if ino > i && !yield(ino-i) || !yield(ino+i) {
				return
			}
		}
	}
}
