package volume

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// Defragmentation writes runs of small extents again as one, in file order. What must hold:
//
//   - It moves only bytes that nothing else refers to. A block disk's diff goes by addresses, and a shared byte that
//     moved would also be stored twice. The index says what was shared at a commit, and defragState.shares says whether
//     anything has been shared since.
//   - It is not a write. Its op is an ordinary edit that is marked as upkeep, and changes no inode and no time. Nobody
//     waits for that op to be synced or flushed, since a crash that loses it loses no data.

const (
	// defragInterval is the time between rounds, and so the least time for which an extent is left as it was written.
	defragInterval = 30 * time.Second
	// rescanInterval is how often a whole tree is scanned again for what was shared or out of reach before.
	rescanInterval = time.Hour
)

// defragState is what a volume remembers for its defragmentation.
type defragState struct {
	// shares counts the times that any of the volume's data may have gained a reference. It rises under the barrier.
	shares atomic.Uint64
	// allowance is how many bytes may still be written again. It starts at the size of the tree's data, and each byte
	// that a user writes adds one. That bounds the write amplification.
	allowance atomic.Int64

	// Defragmenter.running guards the rest. A scan goes through the tree once, and may take many rounds.
	cursor    []byte           // the key at which the present scan goes on, or nil between scans
	since     journal.Position // Older nodes are skipped, since an earlier scan has dealt with them.
	nextSince journal.Position // the value of since after the present scan

	// These tell when the whole tree is worth scanning again.
	fullScanAt     time.Time
	fullScanShares uint64
	skipped        bool // A scan has since passed over something that was shared, or could not be read.
}

// inherit notes that the volume has been given a tree with so many bytes of data.
func (d *defragState) inherit(bytes int64) {
	d.shares.Add(1)
	d.allowance.Store(bytes)
}

// noteEdit is told of each operation that a session has applied.
func (d *defragState) noteEdit(t *filesys.Txn) {
	d.allowance.Add(t.FreshBytes)
	if t.SharesData {
		d.shares.Add(1)
	}
}

// planScan starts a scan if one is due, and reports whether one is under way.
func (d *defragState) planScan(lastWrite int64, settled journal.Position, now time.Time) bool {
	if d.cursor != nil {
		return true
	}
	shares := d.shares.Load()
	mayFindMore := d.skipped || shares != d.fullScanShares
	if d.fullScanAt.IsZero() || mayFindMore && now.Sub(d.fullScanAt) >= rescanInterval {
		d.since, d.fullScanAt, d.fullScanShares, d.skipped = journal.Position{}, now, shares, false
	} else if lastWrite <= d.since.Byte {
		return false
	}
	d.cursor, d.nextSince = []byte{}, settled
	return true
}

// Defragmenter defragments the disks of one group.
type Defragmenter struct {
	group   *Group
	disks   func() []*Volume
	running sync.Mutex // lets one round run at a time
}

// NewDefragmenter takes a function that lists the disks to work on. None of them may show a linked bucket.
func (g *Group) NewDefragmenter(disks func() []*Volume) *Defragmenter {
	return &Defragmenter{group: g, disks: disks}
}

// Run defragments in the background, until the store closes.
func (d *Defragmenter) Run() {
	g := d.group
	tick := time.NewTicker(defragInterval)
	defer tick.Stop()
	settled := g.Store.Position()
	for failing := false; g.life.Await(tick.C, nil); {
		next := g.Store.Position()
		ctx, cancel := context.WithTimeout(g.life, defragInterval) // A round's counts go out of date.
		_, err := d.Round(ctx, settled, g.Store.RunWhenIdle)
		cancel()
		if err != nil && !failing && !store.IsEnding(err) {
			g.Log.Warn("defragmentation failed, and will be retried", "error", err)
		}
		settled, failing = next, err != nil
	}
}

// Round joins the fragments that were written before a position, until there are no more or ctx ends. The disks take
// turns, and pace is given each step to run. It returns how many bytes it has written again. It does nothing if
// another round is running.
func (d *Defragmenter) Round(
	ctx context.Context, settled journal.Position, pace func(context.Context, func()),
) (rewritten int64, err error) {
	if !d.running.TryLock() {
		return 0, nil
	}
	defer d.running.Unlock()
	var jobs []*defragJob
	for _, v := range d.disks() {
		if v.defrag.planScan(v.LastWrite(), settled, d.group.Now()) && v.tenant.HasRoomToRewrite() {
			jobs = append(jobs, &defragJob{volume: v, settled: settled.Addr(), shares: v.defrag.shares.Load()})
		}
	}
	if len(jobs) == 0 {
		return 0, nil
	}
	counts, err := d.group.Store.CountReferences() // This must come after shares has been read.
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, counts.Close()) }()

	for len(jobs) > 0 && ctx.Err() == nil && err == nil {
		job := jobs[0]
		jobs = jobs[1:]
		pace(ctx, func() {
			var n int64
			n, err = job.step(counts)
			rewritten += n
		})
		if errors.Is(err, errPostponed) {
			err = nil
		} else if job.volume.defrag.cursor != nil {
			jobs = append(jobs, job)
		}
	}
	return rewritten, err
}

// errPostponed ends a disk's part in a round. Its scan goes on from the same place in the next.
var errPostponed = errors.New("the disk cannot be defragmented now")

// defragJob is one disk's part in a round.
type defragJob struct {
	volume  *Volume
	settled journal.Addr
	shares  uint64 // the volume's count of those before the round's commit
}

// step scans a little of the tree, and joins what it finds there.
func (j *defragJob) step(counts *index.Snapshot) (rewritten int64, err error) {
	v, state := j.volume, &j.volume.defrag
	scan := fragmentScan{counts: counts, account: v.tenant.Account.ID, since: state.since.Addr(), settled: j.settled}
	if err := scan.run(v.group.trees, v.ID(), state.cursor); err != nil {
		return 0, err
	}
	state.skipped = state.skipped || scan.skipped
	for _, fragments := range scan.found {
		n, err := j.join(fragments)
		rewritten += n
		switch {
		case errors.Is(err, errs.ErrCold) || errors.Is(err, errs.ErrDamaged):
			state.skipped = true // Damage is for reads and checks to report.
		case errors.Is(err, errs.ErrNoSpace):
			return rewritten, errPostponed
		case err != nil:
			return rewritten, err
		}
	}
	state.cursor = slices.Clone(scan.next)
	if state.cursor == nil {
		state.since = state.nextSince
	}
	if rewritten == 0 {
		return 0, nil
	}
	return rewritten, v.group.Store.SyncAll() // A user's next sync would otherwise have to write the copies.
}

// join replaces fragments with one extent, unless they have changed. It reads and appends with no lock held.
func (j *defragJob) join(fragments filesys.Fragments) (rewritten int64, err error) {
	v, n := j.volume, fragments.Len()
	v.RLock()
	ok, err := j.canJoin(fragments)
	v.RUnlock()
	if err != nil || !ok {
		return 0, err
	}
	if v.defrag.allowance.Load() < n || !v.tenant.HasRoomToRewrite() {
		return 0, errPostponed
	}

	data := bufpool.Get(int(n))
	defer bufpool.Put(data)
	for _, e := range fragments.Extents {
		at := e.From - fragments.Extents[0].From
		if err := v.tenant.ReadToRewrite(data[at:at+e.Data.Len], e.Data.Addr); err != nil {
			return 0, err
		}
	}
	var joined journal.Range
	put := func() (err error) {
		joined, err = v.tenant.PutRewritten(data)
		v.defrag.allowance.Add(-joined.Len)
		rewritten += joined.Len
		return err
	}
	if err := put(); err != nil {
		return 0, err
	}
	err = v.group.retryIfCommitCameFirst(put, func() error { return j.replace(fragments, joined) })
	return rewritten, err
}

// canJoin needs the volume's lock.
func (j *defragJob) canJoin(fragments filesys.Fragments) (bool, error) {
	v := j.volume
	if v.defrag.shares.Load() != j.shares || v.Removed() || v.Ready() != nil {
		return false, errPostponed
	}
	return v.View(false).CanJoin(fragments)
}

// replace journals and applies the edit, unless the fragments have changed while they were being copied.
func (j *defragJob) replace(fragments filesys.Fragments, joined journal.Range) error {
	v := j.volume
	v.Lock()
	defer v.Unlock()
	v.group.Barrier.RLock() // Nothing can share the tree from here on.
	defer v.group.Barrier.RUnlock()
	ok, err := j.canJoin(fragments)
	if err != nil || !ok {
		return err
	}
	t := v.NewTxn(false)
	t.Join(fragments, joined)
	edit := v.finishEdit(t, true)
	if err := v.prepareToStore(t, edit); err != nil {
		return err
	}
	if _, err := v.group.Store.AppendOp(&record.Op{Edit: edit}, journal.UserData); err != nil {
		return err
	}
	v.tree.ApplyWithoutCopying(edit.GetBatch())
	return nil
}
