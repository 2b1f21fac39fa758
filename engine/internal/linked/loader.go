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
	// maxChecks is how many directories, and how many names, a tree remembers having checked.
	maxChecks = 8192
	// burstTime is how close together misses must come to count as one program's walk through the files.
	burstTime = 2 * time.Second
)

// Loader gives one tree what it lacks of the bucket. A checkpoint or a branch keeps what it first finds, less the
// linked disk's own changes. The linked disk asks again once its answers are older than the link allows.
type Loader struct {
	link *Link
	own  Tree   // nil for the linked disk
	asOf uint64 // zero for the linked disk

	mu         sync.Mutex
	generation uint64 // rises at each Expire; earlier checks no longer count
	dirs       *simplelru.LRU[filesys.Ino, *dirCheck]
	names      *simplelru.LRU[dirent, check]
	pending    map[importRequest]*pendingImport
	retried    time.Time // when it last asked a bucket that is failing

	misses struct{ reads, traits, listings accessPattern }
}

// dirent is a name in a directory. With no name, it is the directory itself.
type dirent struct {
	dir  filesys.Ino
	name string
}

// check is a time at which the bucket was as the tree shows it.
type check struct {
	at         time.Time
	generation uint64
}

type dirCheck struct {
	check
	pages  int // the pages that the directory's listing takes, as far as is known
	probes int // the requests for single names since the last listing
}

// Loader returns the Loader for a tree whose entry has the given AsOf. The linked disk always gets the same one.
func (l *Link) Loader(t Tree, asOf uint64) *Loader {
	if asOf == 0 {
		return l.diskLoader()
	}
	return &Loader{link: l, own: t, asOf: asOf}
}

func (v *Loader) live() bool { return v.own == nil }

func (v *Loader) tree() Tree {
	if !v.live() {
		return v.own
	}
	if disk := v.link.host.Disk(); disk != nil {
		return disk
	}
	return removed{}
}

type removed struct{}

var errRemoved = errs.New(errs.ErrStale, "the linked disk was removed")

func (removed) Read(func(filesys.View) error) error                          { return errRemoved }
func (removed) Edit(context.Context, Change, func(*filesys.Txn) error) error { return errRemoved }

// lock takes mu. It makes the tables on first use, since many Loaders are never used.
func (v *Loader) lock() {
	v.mu.Lock()
	if v.dirs == nil {
		v.dirs, _ = simplelru.NewLRU[filesys.Ino, *dirCheck](maxChecks, nil)
		v.names, _ = simplelru.NewLRU[dirent, check](maxChecks, nil)
		v.pending = map[importRequest]*pendingImport{}
	}
}

// dir returns what is known of a directory's last listing. The caller holds mu.
func (v *Loader) dir(ino filesys.Ino) *dirCheck {
	d, ok := v.dirs.Get(ino)
	if !ok {
		d = &dirCheck{}
		v.dirs.Add(ino, d)
	}
	return d
}

func (v *Loader) beginCheck() check {
	v.lock()
	defer v.mu.Unlock()
	return check{v.link.now(), v.generation}
}

// Expire has the linked disk ask again before it gives any answer.
func (v *Loader) Expire() {
	v.lock()
	defer v.mu.Unlock()
	v.generation++
}

// Refresh is Expire, and returns once no kernel has an older answer either. It fails if the bucket does.
func (v *Loader) Refresh(ctx context.Context) error {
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

// fresh reports whether a check is younger, at a given time, than so many quarters of the link's refresh time. The
// caller holds mu.
func (v *Loader) fresh(c check, at time.Time, quarters time.Duration) bool {
	return c.generation == v.generation && at.Sub(c.at) < v.link.Refresh()/4*quarters
}

// isFresh reports whether a directory's listing is as recent as the link demands.
func (v *Loader) isFresh(dir filesys.Ino) bool {
	v.lock()
	defer v.mu.Unlock()
	return v.fresh(v.dir(dir).check, v.link.now(), 4)
}

// Operation is one operation's use of a Loader. What was fresh when it began stays so, or it might never end.
type Operation struct {
	*Loader
	began time.Time
	// Replay is set for a change that has met this very state before.
	Replay bool
	asked  map[dirent]bool
	stale  bool // the bucket has failed this Operation once
	again  bool // this Operation has started over once
	// answered is what Due was last told.
	answered bool
}

// Begin starts an Operation.
func (v *Loader) Begin() *Operation { return &Operation{Loader: v, began: v.link.now()} }

// Due is part of linkfs.Freshness. A kernel may keep an answer for a quarter of what the link allows. In the quarter
// before the rest runs out, a directory that is in use is listed in the background, so that nobody waits.
func (v *Operation) Due(dir filesys.Ino, name string, answered bool) bool {
	v.answered = answered
	if v.Replay || answered && (!v.live() || v.stale) {
		return false
	}
	if name == "" && !answered {
		return true
	}
	if v.asked[dirent{dir, name}] {
		return false
	}
	v.lock()
	defer v.mu.Unlock()
	named, checked := v.names.Get(dirent{dir, name})
	if !v.live() {
		return !checked
	}
	if checked && v.fresh(named, v.began, 3) {
		return false
	}
	if !answered {
		return true
	}
	d, failing := v.dir(dir), v.link.bucket.readError() != nil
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
func (v *Operation) Provide(ctx context.Context, need filesys.NotImported) error {
	switch need.Need {
	case filesys.NeedBytes:
		return v.CopyIn(ctx, need.Ino, need.From, need.To)
	case filesys.NeedAttrs:
		generation := v.beginCheck().generation
		err := v.await(ctx, importRequest{need: need.Need, dirent: dirent{dir: need.Ino}}, v.link.bucket.timeout())
		if v.beginCheck().generation != generation && !v.again { // the object has changed since it was listed
			v.asked, v.again = nil, true
		}
		return err
	}
	if v.asked == nil {
		v.asked = map[dirent]bool{}
	}
	at := dirent{need.Ino, need.Name}
	if !v.answered {
		v.asked[at] = true
		return v.importDirent(ctx, at, v.link.bucket.timeout())
	}
	v.refreshNeighbours(at.dir)
	err := v.importDirent(ctx, at, shortTimeout)
	v.asked[at], v.stale = true, err != nil
	if ctx.Err() != nil || errors.Is(err, errs.ErrUnavailable) {
		return err
	}
	return nil // An old answer is better than none, and the link's status shows the failure.
}

// importRequest is a request to the bucket that several operations may be waiting for.
type importRequest struct {
	need filesys.Need
	dirent
	pages int // the most that a listing may take, or zero
}

type pendingImport struct {
	began check
	done  chan struct{}
	err   error
}

// start runs a request in the background, unless it is already running. The caller holds mu.
func (v *Loader) start(e importRequest) *pendingImport {
	if o := v.pending[e]; o != nil {
		return o
	}
	o := &pendingImport{began: check{v.link.now(), v.generation}, done: make(chan struct{})}
	v.pending[e] = o
	if !v.link.Go(func() {
		o.err = v.run(e)
		v.lock()
		defer v.mu.Unlock()
		delete(v.pending, e)
		close(o.done)
	}) {
		o.err = errs.ErrClosed
		close(o.done)
	}
	return o
}

func (v *Loader) run(e importRequest) error {
	switch ctx := v.link.ended; e.need {
	case filesys.NeedAttrs:
		return v.describe(ctx, e.dir)
	case filesys.NeedName:
		return v.probe(ctx, e.dirent)
	default:
		return v.list(ctx, e.dir, e.pages)
	}
}

// await runs a request, or joins one that began since the last Expire.
func (v *Loader) await(ctx context.Context, e importRequest, silence time.Duration) error {
	for generation := v.beginCheck().generation; ; {
		v.lock()
		o := v.start(e)
		v.mu.Unlock()
		if err := v.link.bucket.await(ctx, o.done, silence); err != nil {
			return err
		}
		if o.err != nil || o.began.generation >= generation {
			return o.err
		}
	}
}

// listInBackground starts to list a directory's first page. The caller holds mu.
func (v *Loader) listInBackground(dir filesys.Ino) {
	v.start(importRequest{filesys.NeedListing, dirent{dir: dir}, 1})
}

// A directory's first page costs no more than a request for one name. If it has more, names are asked for one
// by one, until that has cost as much as a listing would. A huge one is listed only when somebody reads it.
const (
	firstGuess     = 8
	maxProbedPages = 64
)

func (v *Loader) importDirent(ctx context.Context, at dirent, silence time.Duration) error {
	if at.name == "" {
		v.misses.traits.walk()
		return v.await(ctx, importRequest{filesys.NeedListing, at, 0}, silence)
	}
	v.lock()
	d := v.dir(at.dir)
	d.probes++
	pages := max(d.pages, 1)
	worthListing := pages <= min(d.probes, maxProbedPages)
	v.mu.Unlock()
	if worthListing {
		err := v.await(ctx, importRequest{filesys.NeedListing, dirent{dir: at.dir}, pages}, silence)
		v.lock()
		whole := v.dir(at.dir).pages <= pages
		v.mu.Unlock()
		if err != nil || whole {
			return err
		}
	}
	return v.await(ctx, importRequest{need: filesys.NeedName, dirent: at}, silence)
}

// listed notes how many pages a listing took, and whether they were all. A huge one that outlasted what the link
// allows stays good for as long again, or every use of it would start another.
func (v *Loader) listed(dir filesys.Ino, began check, pages int, whole bool) {
	if took := v.link.now().Sub(began.at); pages > maxProbedPages && took > v.link.Refresh()/2 {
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
func (v *Loader) refreshNeighbours(dir filesys.Ino) {
	const pathDepth, most = 4, 64
	n := v.misses.listings.count() - pathDepth
	if n <= 0 {
		return
	}
	v.lock()
	defer v.mu.Unlock()
	now, dirs := v.link.now(), v.dirs.Keys()
	for i, left := len(dirs)-1, min(most, 4<<min(n, 8))-len(v.pending); i >= 0 && left > 0; i-- {
		_, running := v.pending[importRequest{filesys.NeedListing, dirent{dir: dirs[i]}, 1}]
		if d, _ := v.dirs.Peek(dirs[i]); dirs[i] != dir && !running && d.pages == 1 && !v.fresh(d.check, now, 2) {
			v.listInBackground(dirs[i])
			left--
		}
	}
}

// accessPattern tells a program that goes through many files from one that wants only a few.
type accessPattern struct {
	mu      sync.Mutex
	last    time.Time
	ino     filesys.Ino
	n       int
	walking time.Time
}

// count notes a miss, and returns how many have come close together.
func (b *accessPattern) count() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.last) > burstTime {
		b.n = 0
	}
	b.last, b.n = time.Now(), b.n+1
	return b.n
}

// walk notes that a directory has been read.
func (b *accessPattern) walk() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.walking = time.Now()
}

// near notes a miss, and reports whether the inode's neighbours are likely to be wanted too.
func (b *accessPattern) near(ino filesys.Ino) bool {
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
