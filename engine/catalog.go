package engine

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// entry is a disk, a checkpoint or a link, or a tenant or a token with an empty tree.
type entry struct {
	info      atomic.Pointer[record.Entry] // replaced, never changed
	written   atomic.Int64                 // for a block disk, a time that stands for its content
	account   *account                     // its tenant's
	lastWrite atomic.Int64                 // how far the journal must be synced, or flushed, to hold its changes
	lastNote  atomic.Int64                 // likewise to hold what is known of its sessions
	edited    atomic.Bool                  // for a disk, it may differ from its parent
	try       atomic.Pointer[tryRun]       // set while one is running
	loader    atomic.Pointer[loader]       // set if it shows a linked bucket
	pins      atomic.Int32                 // calls and open files that keep a checkpoint from being purged for room

	// Guarded by Engine.mu.
	checkpoints        map[string]*entry
	deletedCheckpoints map[uint64]*entry // those that were deleted by themselves
	sessions           []*Files
	removed            bool
	life               *tokenLife        // a token's
	receipts           []*record.Receipt // a tenant's, oldest first

	// Changing the tree or the totals takes mu and Engine.mu. Reading them takes mu, or Engine.mu
	// held for writing.
	mu       sync.RWMutex
	tree     tree.Tree
	deferred [][]byte // batches that the tree still lacks
	totals   filesys.Totals
	open     map[Ino][]*File
	unlinked map[Ino]*Files // nameless inodes that a session's cache may still ask about
	leases   leaseTable
	resume   *record.Resume

	turn   lifetime.LongMutex    // held from before a change waits for the last author's sync until it is made
	author *lease                // who last took the turn; nil for everyone in this process
	grace  atomic.Pointer[grace] // set after a start, while clients may still replay

	locks locks.Table
	slots slotTable
}

func (d *entry) id() uint64    { return d.info.Load().GetId() }
func (d *entry) isBlock() bool { return d.info.Load().GetKind() == record.Kind_KIND_BLOCK }

func byID(a, b *entry) int { return cmp.Compare(a.id(), b.id()) }

// allCheckpoints yields a disk's checkpoints, with the deleted ones. It needs Engine.mu.
func (d *entry) allCheckpoints(yield func(*entry) bool) {
	for _, checkpoint := range d.checkpoints {
		if !yield(checkpoint) {
			return
		}
	}
	for _, checkpoint := range d.deletedCheckpoints {
		if !yield(checkpoint) {
			return
		}
	}
}

// copyInfo returns a description to change and put back.
func (d *entry) copyInfo() *record.Entry { return proto.CloneOf(d.info.Load()) }

// catalog is every entry. Engine.mu guards it.
type catalog struct {
	trees    *tree.Store
	byID     map[uint64]*entry
	e        *Engine
	disks    map[uint64]map[string]*entry // by tenant
	tenants  map[string]*entry
	tokens   map[string]*entry
	images   map[uint64]*entry
	origins  map[uint64]*origin
	held     map[uint64]int // entries, by tenant
	lastID   uint64
	frozenID uint64 // lastID, when a commit last froze the trees

	timetable    timetable
	reclaimOrder reclaimOrder
	tokensMade   int // since the expired ones were last removed

	requests sync.Map // for each receipt's key that a call is using, a channel that is closed after it

	// Writers of different disks share Engine.mu, so these have a lock of their own.
	changesMu sync.Mutex
	changed   map[uint64]struct{} // since the last commit
	unswept   map[*entry]struct{} // disks that may have orphans which nobody holds
}

func (c *catalog) init(e *Engine) {
	c.e, c.byID, c.disks = e, map[uint64]*entry{}, map[uint64]map[string]*entry{}
	c.tenants, c.tokens, c.images = map[string]*entry{}, map[string]*entry{}, map[uint64]*entry{}
	c.origins, c.timetable.scheduled = map[uint64]*origin{}, map[*entry]int64{}
	c.held, c.changed, c.unswept = map[uint64]int{}, map[uint64]struct{}{}, map[*entry]struct{}{}
	c.reclaimOrder = newReclaimOrder()
}

// start adds the default tenant, which every catalog has.
func (c *catalog) start(trees *tree.Store) *account {
	c.trees = trees
	tenant, _ := c.set(&record.Entry{Id: defaultTenantID, Name: DefaultTenant, Kind: record.Kind_KIND_TENANT}) // it refers to nothing
	return tenant.account
}

// holdsFiles reports whether an entry is a disk or a checkpoint.
func holdsFiles(info *record.Entry) bool {
	return info.GetKind() == record.Kind_KIND_FILES || info.GetKind() == record.Kind_KIND_BLOCK
}

// isNamed reports whether an entry can be found by its name.
func isNamed(info *record.Entry) bool {
	return info.GetName() != "" && info.GetKind() != record.Kind_KIND_LINK
}

func (c *catalog) find(tenant uint64, ref Ref) (*entry, error) {
	d := c.disks[tenant][ref.Disk]
	switch {
	case d == nil:
		return nil, errs.New(ErrNotFound, "there is no disk %.80q", ref.Disk)
	case ref.Checkpoint == "":
		return d, nil
	case d.checkpoints[ref.Checkpoint] == nil:
		return nil, errs.New(ErrNotFound, "disk %q has no checkpoint %.80q", ref.Disk, ref.Checkpoint)
	}
	return d.checkpoints[ref.Checkpoint], nil
}

// those returns the entries that match, oldest first.
func (c *catalog) those(match func(*entry) bool) (found []*entry) {
	for _, d := range c.byID {
		if match(d) {
			found = append(found, d)
		}
	}
	slices.SortFunc(found, byID)
	return found
}

// refOf names an entry. It is zero if the entry has no name or was removed.
func (c *catalog) refOf(id uint64) Ref {
	d := c.visible(id)
	if d == nil {
		return Ref{}
	}
	return c.lastRefOf(d)
}

func (c *catalog) markChanged(id uint64) {
	c.changesMu.Lock()
	defer c.changesMu.Unlock()
	c.changed[id] = struct{}{}
}

func (c *catalog) markUnswept(d *entry) {
	if len(d.deferred) > 0 || d.totals.Orphans > 0 && d.info.Load().GetDisk() == 0 && d.info.Load().GetName() != "" {
		c.changesMu.Lock()
		defer c.changesMu.Unlock()
		c.unswept[d] = struct{}{}
	}
}

// set adds an entry with an empty tree, or replaces an entry's description.
func (c *catalog) set(info *record.Entry) (*entry, error) {
	disk := c.byID[info.GetDisk()]
	if info.GetId() == 0 || disk == nil && info.GetDisk() != 0 {
		return nil, missingEntry(info.GetDisk())
	}
	d := c.byID[info.GetId()]
	if d == nil {
		d = &entry{tree: c.trees.Open(tree.Ref{}), turn: lifetime.NewLongMutex()}
		if tenant := c.byID[info.GetTenant()]; info.GetKind() == record.Kind_KIND_TENANT {
			d.info.Store(info)
			d.account = c.e.newAccount(d)
		} else if tenant != nil {
			d.account = tenant.account
		} else {
			return nil, missingEntry(info.GetTenant())
		}
		c.byID[info.GetId()], c.lastID = d, max(c.lastID, info.GetId())
		c.held[info.GetTenant()]++
	}
	was := d.info.Swap(info)
	if c.timetable.note(d, was); d.written.Load() == 0 {
		d.noteWrite()
	}
	c.reclaimOrder.update(was, info)
	c.noteDeletion(d, was)
	if info.GetSettings().GetLeaving() {
		c.dropName(d)
	} else if isNamed(info) && !isDeleted(info) {
		c.namesFor(info)[info.GetName()] = d
	}
	if delete(c.images, info.GetId()); info.GetImage() {
		c.images[info.GetId()] = d
	}
	if info.GetKind() == record.Kind_KIND_TOKEN && d.life == nil {
		d.life = newTokenLife(c.e.life, info.GetToken())
	}
	return d, c.setLink(d, was)
}

// namesFor returns the names among which an entry has its own.
func (c *catalog) namesFor(info *record.Entry) map[string]*entry {
	switch disk := c.byID[info.GetDisk()]; {
	case info.GetKind() == record.Kind_KIND_TENANT:
		return c.tenants
	case info.GetKind() == record.Kind_KIND_TOKEN:
		return c.tokens
	case disk != nil:
		if disk.checkpoints == nil {
			disk.checkpoints = map[string]*entry{}
		}
		return disk.checkpoints
	case c.disks[info.GetTenant()] == nil:
		c.disks[info.GetTenant()] = map[string]*entry{}
	}
	return c.disks[info.GetTenant()]
}

// dropName leaves alone another entry that has taken the name since.
func (c *catalog) dropName(d *entry) {
	if info := d.info.Load(); isNamed(info) && c.namesFor(info)[info.GetName()] == d {
		delete(c.namesFor(info), info.GetName())
	}
}

func (c *catalog) remove(d *entry) {
	if files := c.imageCopy(d); files != nil {
		c.remove(files)
	}
	for checkpoint := range d.allCheckpoints {
		c.remove(checkpoint)
	}
	info := d.info.Load()
	c.dropName(d)
	c.reclaimOrder.update(info, nil)
	if isDeleted(info) {
		c.forgetDeleted(d)
	}
	if d == d.account.tenant {
		d.account.Close()
	}
	if d.life != nil {
		d.life.end()
	}
	if c.held[info.GetTenant()]--; c.held[info.GetTenant()] == 0 {
		delete(c.held, info.GetTenant())
	}
	delete(c.disks, info.GetId())
	delete(c.images, info.GetId())
	delete(c.byID, info.GetId())
	c.retire(d)
	c.markChanged(info.GetId())
}

// retire tells whoever still holds an entry that the catalog no longer does.
func (c *catalog) retire(d *entry) {
	if disk := c.byID[d.info.Load().GetDisk()]; disk != nil {
		disk.slots.drop(d)
	} else if run := d.try.Swap(nil); run != nil {
		close(run.over)
	}
	delete(c.timetable.scheduled, d)
	d.removed = true
	c.dropLink(d)
}

// apply makes the change that an op describes, in normal running and in replay alike. It fails
// only on an op that was not checked and prepared first.
func (c *catalog) apply(op *record.Op) error {
	for _, put := range op.GetPuts() {
		if err := c.put(put); err != nil {
			return err
		}
	}
	c.adoptOrphans(op.GetRemoves())
	for _, id := range op.GetRemoves() {
		if d := c.byID[id]; d != nil {
			c.remove(d)
		}
	}
	c.keepReceipt(op.GetReceipt())
	c.applyToResume(op.GetResume())
	if err := c.applyToLeases(op); err != nil {
		return err
	}
	edit := op.GetEdit()
	if edit == nil {
		return nil
	}
	d := c.byID[edit.GetDisk()]
	if d == nil {
		return missingEntry(edit.GetDisk())
	} else if err := d.prepare(edit); d.mayDefer(err) {
		d.deferEdit(edit)
	} else if err != nil {
		return err
	} else {
		d.applyEdit(edit)
	}
	c.markChanged(d.id())
	return nil
}

func (c *catalog) put(put *record.Put) error {
	source := c.byID[put.GetCopyOf()]
	if source == nil && put.GetCopyOf() != 0 {
		return missingEntry(put.GetCopyOf())
	}
	if old := c.byID[put.GetEntry().GetId()]; old != nil && isDeleted(put.GetEntry()) && !isDeleted(old.info.Load()) {
		c.cutOff(old)
	}
	d, err := c.set(put.GetEntry())
	if err != nil {
		return err
	}
	if source != nil {
		was := d.totals
		d.tree, d.totals, d.deferred = c.trees.Open(source.tree.Freeze()), source.totals, slices.Clip(source.deferred)
		d.totals.NextIno, d.totals.Written = max(was.NextIno, d.totals.NextIno), was.Written || d.totals.Written // these never rewind
		d.noteWrite()
		c.markUnswept(d)
		if info := put.GetEntry(); info.GetDisk() == source.id() {
			source.edited.Store(false)
		} else {
			d.edited.Store(info.GetParent() != source.id())
		}
	}
	c.markChanged(d.id())
	return nil
}

func (d *entry) prepare(edit *record.Edit) error {
	if err := cmp.Or(tree.Batch(edit.GetBatch()).Check(), d.ready()); err != nil {
		return err
	}
	return d.tree.Prepare(edit.GetBatch())
}

func (d *entry) applyEdit(edit *record.Edit) {
	d.tree.Apply(edit.GetBatch())
	d.noteEdit(edit)
	d.noteWrite()
	if edit.GetTotals() != nil {
		d.totals = decodeTotals(edit.GetTotals())
	}
}

func missingEntry(id uint64) error {
	return errs.New(ErrDamaged, "a record refers to catalog entry %d, which does not exist", id)
}

func encodeTotals(t filesys.Totals) *record.Totals {
	return &record.Totals{NextInode: uint64(t.NextIno), Inodes: t.Inodes, Orphans: t.Orphans, Visited: t.Imported, Written: t.Written}
}

func decodeTotals(t *record.Totals) filesys.Totals {
	return filesys.Totals{
		NextIno: Ino(t.GetNextInode()), Inodes: t.GetInodes(), Orphans: t.GetOrphans(), Imported: t.GetVisited(), Written: t.GetWritten(),
	}
}
