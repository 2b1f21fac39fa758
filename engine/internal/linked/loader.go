package linked

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxChecks is how many directories, and how many names, a tree remembers having checked.
const maxChecks = 8192

// Loader imports into one tree, on demand, what it lacks of the bucket. A checkpoint or a branch keeps what it first
// finds, with the linked disk's later changes undone. The linked disk asks again once its answers are older than the
// link's refresh time.
type Loader struct {
	link    *Link
	ownTree Tree   // nil for the linked disk
	asOf    uint64 // zero for the linked disk

	mu         sync.Mutex
	generation uint64 // rises at each Expire; earlier checks no longer count
	dirs       *simplelru.LRU[filesys.Ino, *dirCheck]
	names      *simplelru.LRU[dirent, check]
	pending    map[importRequest]*pendingImport
	retried    time.Time // when the Loader last asked a bucket that was failing

	misses struct{ reads, traits, listings accessPattern }
	walk   walk
	// describing has the inodes whose metadata is being fetched in case it is wanted.
	describing locks[filesys.Ino]
}

// dirent is a name in a directory. With no name, it is the directory itself.
type dirent struct {
	dir  filesys.Ino
	name string
}

// check records a time at which the tree was known to match the bucket.
type check struct {
	at         time.Time
	generation uint64
}

type dirCheck struct {
	check
	pages  int // the pages that the directory's listing takes, as far as is known
	probes int // the requests for single names since the last listing
	// firstImport is when a directory that has yet to be listed to its end got its first names.
	firstImport check
}

// Loader returns the Loader for a tree whose entry has the given AsOf. The linked disk always gets the same one.
func (l *Link) Loader(t Tree, asOf uint64) *Loader {
	if asOf == 0 {
		return l.diskLoader()
	}
	return &Loader{link: l, ownTree: t, asOf: asOf}
}

func (ld *Loader) isLinkedDisk() bool { return ld.ownTree == nil }

func (ld *Loader) tree() Tree {
	if !ld.isLinkedDisk() {
		return ld.ownTree
	}
	if disk := ld.link.host.Disk(); disk != nil {
		return disk
	}
	return removed{}
}

type removed struct{}

var errRemoved = errs.New(errs.ErrStale, "the linked disk was removed")

func (removed) Read(func(filesys.View) error) error                          { return errRemoved }
func (removed) Edit(context.Context, Change, func(*filesys.Txn) error) error { return errRemoved }

// lock takes mu. It makes the tables on first use, since many Loaders are never used.
func (ld *Loader) lock() {
	ld.mu.Lock()
	if ld.dirs == nil {
		ld.dirs, _ = simplelru.NewLRU[filesys.Ino, *dirCheck](maxChecks, nil)
		ld.names, _ = simplelru.NewLRU[dirent, check](maxChecks, nil)
		ld.pending = map[importRequest]*pendingImport{}
	}
}

// dir returns what is known of a directory's last listing. The caller holds mu.
func (ld *Loader) dir(ino filesys.Ino) *dirCheck {
	d, ok := ld.dirs.Get(ino)
	if !ok {
		d = &dirCheck{}
		ld.dirs.Add(ino, d)
	}
	return d
}

func (ld *Loader) beginCheck() check {
	ld.lock()
	defer ld.mu.Unlock()
	return check{ld.link.now(), ld.generation}
}

// Expire makes the linked disk ask the bucket again before it gives any answer.
func (ld *Loader) Expire() {
	ld.lock()
	defer ld.mu.Unlock()
	ld.generation++
}

// Refresh calls Expire, and returns once no kernel has an older answer cached either. It fails if the bucket does.
func (ld *Loader) Refresh(ctx context.Context) error {
	ld.Expire()
	cached := time.After(ld.link.CacheTime())
	if err := ld.list(ctx, filesys.Root, 1); err != nil {
		return err
	}
	select {
	case <-cached:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// fresh reports whether, at a given time, a check is younger than some quarters of the link's refresh time. The caller
// holds mu.
func (ld *Loader) fresh(c check, at time.Time, quarters time.Duration) bool {
	return c.generation == ld.generation && at.Sub(c.at) < ld.link.Refresh()/4*quarters
}

// isFresh reports whether a directory's listing is as recent as the link demands.
func (ld *Loader) isFresh(dir filesys.Ino) bool {
	ld.lock()
	defer ld.mu.Unlock()
	return ld.fresh(ld.dir(dir).check, ld.link.now(), 4)
}

// Operation is one file system operation's use of a Loader. Whatever was fresh when the operation began stays fresh for
// it, or it might never finish.
type Operation struct {
	*Loader
	began time.Time
	// Replay is set for a change that is being replayed, and so has already met this same state.
	Replay       bool
	asked        map[dirent]bool
	bucketFailed bool // set once a request to the bucket has failed
	restarted    bool // set once the operation has started over
	// answered is the argument of the last call of Due.
	answered bool
}

// Begin starts an Operation.
func (ld *Loader) Begin() *Operation { return &Operation{Loader: ld, began: ld.link.now()} }

// Due is part of linkfs.Freshness. A kernel may cache an answer for a quarter of the refresh time, so the Loader uses
// one for only three quarters. During the third quarter, a directory that is in use is listed in the background, so
// that nobody has to wait.
func (op *Operation) Due(dir filesys.Ino, name string, answered bool) bool {
	op.answered = answered
	if op.Replay || answered && (!op.isLinkedDisk() || op.bucketFailed) {
		return false
	}
	if name == "" && !answered {
		return true
	}
	if op.asked[dirent{dir, name}] {
		return false
	}
	op.lock()
	defer op.mu.Unlock()
	named, checked := op.names.Get(dirent{dir, name})
	if !op.isLinkedDisk() {
		return !checked
	}
	if checked && op.fresh(named, op.began, 3) {
		return false
	}
	if !answered {
		return true
	}
	d, failing := op.dir(dir), op.link.bucket.readError() != nil
	switch {
	case op.fresh(d.check, op.began, 2):
	case failing && op.began.Sub(op.retried) >= time.Second:
		op.retried = op.began
		op.listInBackground(dir)
	case failing:
	case !op.fresh(d.check, op.began, 3):
		return true
	case d.pages <= 1:
		op.listInBackground(dir)
	}
	return false
}

// Import imports what the operation has failed for lack of.
func (op *Operation) Import(ctx context.Context, need filesys.NotImported) error {
	switch need.Need {
	case filesys.NeedBytes:
		return op.CopyIn(ctx, need.Ino, need.From, need.To)
	case filesys.NeedAttrs:
		generation := op.beginCheck().generation
		err := op.await(ctx, importRequest{need: need.Need, dirent: dirent{dir: need.Ino}}, op.link.bucket.timeout())
		if op.beginCheck().generation != generation && !op.restarted { // The object has changed since it was listed.
			op.asked, op.restarted = nil, true
		}
		return err
	}
	if op.asked == nil {
		op.asked = map[dirent]bool{}
	}
	if need.Need == filesys.NeedMoreNames {
		return op.importMoreNames(ctx, need.Ino, filesys.Cookie(need.From))
	}
	at := dirent{need.Ino, need.Name}
	if !op.answered {
		op.asked[at] = true
		return op.importDirent(ctx, at, op.link.bucket.timeout())
	}
	op.refreshNeighbours(at.dir)
	err := op.importDirent(ctx, at, shortTimeout)
	op.asked[at], op.bucketFailed = true, err != nil
	if ctx.Err() != nil || errors.Is(err, errs.ErrUnavailable) {
		return err
	}
	return nil // An old answer is better than none, and the link's status shows the failure.
}

// importRequest is a request to the bucket that several operations may be waiting for.
type importRequest struct {
	need filesys.Need
	dirent
	pages int // the most pages that a listing may take, or zero for no limit
}

func wholeListing(dir filesys.Ino) importRequest {
	return importRequest{need: filesys.NeedListing, dirent: dirent{dir: dir}}
}

func firstPageOf(dir filesys.Ino) importRequest {
	return importRequest{need: filesys.NeedListing, dirent: dirent{dir: dir}, pages: 1}
}

type pendingImport struct {
	began check
	done  chan struct{}
	// advanced is closed after done. A listing also closes it after each page, and replaces it under the Loader's mu.
	advanced chan struct{}
	err      error
}

// start runs a request in the background, unless it is already running. The caller holds mu.
func (ld *Loader) start(request importRequest) *pendingImport {
	if pending := ld.pending[request]; pending != nil {
		return pending
	}
	pending := &pendingImport{
		began: check{ld.link.now(), ld.generation}, done: make(chan struct{}), advanced: make(chan struct{}),
	}
	ld.pending[request] = pending
	if !ld.link.Go(func() {
		pending.err = ld.run(request)
		ld.lock()
		defer ld.mu.Unlock()
		delete(ld.pending, request)
		close(pending.done)
		close(pending.advanced)
	}) {
		pending.err = errs.ErrClosed
		close(pending.done)
		close(pending.advanced)
	}
	return pending
}

func (ld *Loader) run(request importRequest) error {
	switch ctx := ld.link.ended; request.need {
	case filesys.NeedAttrs:
		return ld.describe(ctx, request.dir)
	case filesys.NeedName:
		return ld.probe(ctx, request.dirent)
	default:
		return ld.list(ctx, request.dir, request.pages)
	}
}

// await runs a request, or joins one that began since the last Expire.
func (ld *Loader) await(ctx context.Context, request importRequest, timeout time.Duration) error {
	for generation := ld.beginCheck().generation; ; {
		ld.lock()
		pending := ld.start(request)
		ld.mu.Unlock()
		if err := ld.link.bucket.await(ctx, pending.done, timeout); err != nil {
			return err
		}
		if pending.err != nil || pending.began.generation >= generation {
			return pending.err
		}
	}
}

// listInBackground starts to list a directory's first page. The caller holds mu.
func (ld *Loader) listInBackground(dir filesys.Ino) {
	ld.start(firstPageOf(dir))
}

// Listing a directory's first page costs no more than a request for one name. If there are more pages, names are asked
// for one by one, until that has cost as much as a listing would. A huge directory is listed only when somebody reads
// it.
const (
	firstGuess     = 8
	maxProbedPages = 64
)

func (ld *Loader) importDirent(ctx context.Context, at dirent, timeout time.Duration) error {
	if at.name == "" {
		ld.misses.traits.walk()
		return ld.await(ctx, wholeListing(at.dir), timeout)
	}
	ld.lock()
	d := ld.dir(at.dir)
	d.probes++
	pages := max(d.pages, 1)
	worthListing := pages <= min(d.probes, maxProbedPages)
	ld.mu.Unlock()
	if worthListing {
		err := ld.await(ctx, importRequest{
			need: filesys.NeedListing, dirent: dirent{dir: at.dir}, pages: pages,
		}, timeout)
		ld.lock()
		whole := ld.dir(at.dir).pages <= pages
		ld.mu.Unlock()
		if err != nil || whole {
			return err
		}
	}
	return ld.await(ctx, importRequest{need: filesys.NeedName, dirent: at}, timeout)
}

// listed records how many pages a listing took, and whether it was complete. A huge listing that took much of the
// refresh time stays fresh for as long again as it took, or every use of it would start another.
func (ld *Loader) listed(dir filesys.Ino, began check, pages int, whole bool) {
	if took := ld.link.now().Sub(began.at); pages > maxProbedPages && took > ld.link.Refresh()/2 {
		began.at = began.at.Add(2 * took)
	}
	ld.lock()
	defer ld.mu.Unlock()
	d := ld.dir(dir)
	if whole {
		*d = dirCheck{check: began, pages: pages}
	} else {
		d.pages, d.probes = max(d.pages, firstGuess, 2*pages), 0
	}
}

// refreshNeighbours lists other stale directories in the background, so that walking a tree again does not take a round
// trip for each. The more directories a program has just waited for, the more it lists.
func (ld *Loader) refreshNeighbours(dir filesys.Ino) {
	const pathDepth, most = 4, 64
	n := ld.misses.listings.count() - pathDepth
	if ld.walk.isUnderWay(ld.link.now()) {
		n = max(n, pathDepth)
	}
	if n <= 0 {
		return
	}
	ld.lock()
	defer ld.mu.Unlock()
	now, dirs := ld.link.now(), ld.dirs.Keys()
	for i, left := len(dirs)-1, min(most, 4<<min(n, 8))-len(ld.pending); i >= 0 && left > 0; i-- {
		_, running := ld.pending[firstPageOf(dirs[i])]
		if d, _ := ld.dirs.Peek(dirs[i]); dirs[i] != dir && !running && d.pages == 1 && !ld.fresh(d.check, now, 2) {
			ld.listInBackground(dirs[i])
			left--
		}
	}
}
