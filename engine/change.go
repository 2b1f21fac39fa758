package engine

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file holds the two ways in which anything changes: changeCatalog and editTree.

// catalogChange builds one op while Engine.mu is held for writing.
type catalogChange struct {
	*catalog
	tenant   uint64 // the caller's
	op       record.Op
	now      int64
	newestID uint64 // the catalog's lastID, once the op is applied
	admin    bool   // it may use the last of the catalog's room
	// savesState is set for a rollback or the end of a try, whose checkpoint may take the catalog past its limit.
	savesState    bool
	purgeLogs     []func() // for the entries that the op purges to make room
	endedSessions []*Files // those on the entries that the op removes
	// after runs once the op has been applied, still under the lock.
	after func()
}

// add returns the description of a new entry that the op will put, holding source's tree.
func (c *catalogChange) add(name string, source *record.Entry) *record.Entry {
	c.newestID++
	info := &record.Entry{
		Id: c.newestID, Tenant: c.tenant, Name: name, CreatedUnixNano: c.now, Kind: source.GetKind(), Size: source.GetSize(),
		Versioning: source.GetVersioning(), VersionedUnixNano: source.GetVersionedUnixNano(),
	}
	c.inheritLink(info, source)
	c.put(info, source.GetId())
	return info
}

func (c *catalogChange) put(info *record.Entry, copyOf uint64) {
	c.op.Puts = append(c.op.Puts, &record.Put{Entry: info, CopyOf: copyOf})
}

// edit adds a change to one tree, which must be empty or prepared.
func (c *catalogChange) edit(id uint64, t *filesys.Txn) tree.Batch {
	c.op.Edit = &record.Edit{Disk: id, Batch: t.Finish(), Totals: encodeTotals(t.Totals), UnixNano: c.now}
	return c.op.GetEdit().GetBatch()
}

// changeCatalog journals and applies the op that build makes, and returns once it is durable. If
// the op replaces or edits the tree of an existing disk, that disk must be given, and is locked.
func (a *Access) changeCatalog(
	ctx context.Context, want right, priority journal.Priority, disk *entry, build func(*catalogChange) error,
) error {
	return a.changeCatalogAfter(ctx, want, priority, disk, nil, build)
}

// changeCatalogAfter first runs prepare, if it is set, with only the disk locked.
func (a *Access) changeCatalogAfter(
	ctx context.Context, want right, priority journal.Priority, disk *entry, prepare func() error, build func(*catalogChange) error,
) error {
	end, err := a.beginChange(ctx, want, priority, disk, prepare, build)
	if err != nil {
		return err
	}
	return a.account.Sync(end.Byte)
}

// beginChange is all of that but the sync, which must reach the place that it returns.
func (a *Access) beginChange(
	ctx context.Context, want right, priority journal.Priority, disk *entry, prepare func() error, build func(*catalogChange) error,
) (end journal.Position, err error) {
	err = cmp.Or(a.require(ctx, want), requireNoLostReceipt(ctx))
	if err == nil {
		err = a.e.store.AdmitCatalogChange(priority)
	}
	if err == nil && priority == journal.UserData && want < mayAdminister {
		err = cmp.Or(a.account.Bucket.AwaitClaim(), a.account.requireQuota(priority, 0))
	}
	if err == nil && disk != nil {
		err = disk.awaitGrace(ctx)
	}
	if err != nil {
		return end, err
	}
	submit := func(bool) (err error) {
		end, err = a.submit(ctx, priority, disk, prepare, build)
		return err
	}
	err = a.e.warming(submit)
	if errors.Is(err, ErrNoSpace) && priority == journal.Metadata && a.e.store.RequireHostSpace() == nil {
		err = a.e.warming(submit) // Such a change is admitted without a look at the host, which may now have room.
	}
	if err == nil {
		a.account.NoteChange(0)
	}
	return end, err
}

func (a *Access) submit(
	ctx context.Context, priority journal.Priority, disk *entry, prepare func() error, build func(*catalogChange) error,
) (journal.Position, error) {
	e := a.e
	if disk != nil {
		if err := disk.takeTurn(nil); err != nil {
			return journal.Position{}, err
		}
		defer disk.turn.Unlock()
		disk.mu.Lock()
		defer disk.mu.Unlock()
	}
	if prepare != nil {
		if err := prepare(); err != nil {
			return journal.Position{}, err
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := a.valid(ctx); err != nil {
		return journal.Position{}, err
	} else if e.catalog.tenants[a.tenantName] != a.account.tenant {
		return journal.Position{}, errs.New(ErrNotFound, "tenant %q was just removed", a.tenantName)
	} else if disk != nil && disk.removed {
		return journal.Position{}, errs.New(ErrNotFound, "disk %q was just removed", disk.info.Load().GetName())
	}

	c := &catalogChange{catalog: &e.catalog, tenant: a.tenant, now: e.opts.now().UnixNano(), newestID: e.catalog.lastID, admin: a.Admin()}
	if err := build(c); err != nil {
		return journal.Position{}, err
	}
	if disk != nil && c.changesStateOf(disk) {
		if err := disk.admitRequest(tryKeysOf(ctx)); err != nil {
			return journal.Position{}, err
		}
	}
	c.purgeForDisks()
	if err := c.fitEntries(); err != nil {
		return journal.Position{}, err
	}
	if len(c.op.GetPuts())+len(c.op.GetRemoves()) > 0 || c.op.GetResume() != nil { // every other part comes with one of those
		if err := a.record(ctx, c, priority); err != nil {
			return journal.Position{}, err
		}
	}
	if c.after != nil {
		c.after()
	}
	return journal.Position{Byte: e.catalogWritten.Load()}, nil
}

func (a *Access) record(ctx context.Context, c *catalogChange, priority journal.Priority) error {
	a.addReceipt(ctx, c)
	end, err := a.e.store.AppendOp(&c.op, priority)
	if err == nil {
		err = c.apply(&c.op)
	}
	if err != nil {
		return err
	}
	a.e.catalogWritten.Store(end.Byte)
	for _, put := range c.op.GetPuts() {
		c.byID[put.GetEntry().GetId()].lastWrite.Store(end.Byte)
	}
	for _, s := range c.endedSessions {
		s.end(errRemoved)
	}
	for _, log := range c.purgeLogs {
		log()
	}
	return nil
}

// editTree runs one file system operation on a disk whose mu the caller holds for writing. The
// session is nil for the engine's own upkeep.
func (e *Engine) editTree(t *filesys.Txn, d *entry, by *Files, priority journal.Priority, operate func(*filesys.Txn) error) error {
	if by != nil && by.cache != nil {
		t.InUse = func(Ino) bool { return true } // until the cache forgets it
	}
	t.Queues = by != nil && d.isLinkedDisk()
	making := by.making()
	if err := making.begin(t, by); err != nil {
		return err
	} else if err := operate(t); err != nil {
		return err
	}
	edit := d.finishEdit(t, by == nil)
	if len(edit.GetBatch()) == 0 {
		return nil
	}
	edit.Step = making.step(t, by)

	e.mu.RLock()
	defer e.mu.RUnlock()
	if by != nil {
		if err := by.kind.admitEdit(d); err != nil {
			return err
		}
	}
	if err := e.storeEdit(t, d, edit, priority, true); err != nil {
		return err
	} else if by != nil {
		making.made(t)
		by.edited(edit.GetBatch(), t.Orphaned)
	}
	if t.Queues {
		d.loader.Load().origin.wake()
	}
	return nil
}

func (d *entry) finishEdit(t *filesys.Txn, upkeep bool) *record.Edit {
	edit := &record.Edit{Disk: d.id(), Batch: t.Finish(), Upkeep: upkeep}
	if !upkeep {
		edit.UnixNano = t.Now.UnixNano()
	}
	if t.Totals != d.totals {
		edit.Totals = encodeTotals(t.Totals)
	}
	return edit
}

// storeEdit applies an edit, which goes in the journal first unless no restart will see its tree. It needs
// entry.mu and Engine.mu.
func (e *Engine) storeEdit(t *filesys.Txn, d *entry, edit *record.Edit, priority journal.Priority, recorded bool) error {
	if err := e.life.Check(context.Background()); err != nil {
		return err
	} else if d.removed {
		return errRemoved
	} else if t.Fresh.Len > 0 && t.Fresh.Compare(e.frozenAt) < 0 {
		return errCommitCameFirst
	}
	e.catalog.markChanged(d.id()) // even if the rest fails, a commit must take what Prepare copied
	if err := d.tree.Prepare(edit.GetBatch()); err != nil {
		return err
	} else if recorded {
		end, err := e.store.AppendOp(&record.Op{Edit: edit}, priority)
		if err != nil {
			return err
		}
		defer d.lastWrite.Store(end.Byte)
	}
	d.applyEdit(edit)
	d.account.NoteChange(len(edit.GetBatch()))
	return nil
}

var errRemoved = errs.New(ErrStale, "the disk or checkpoint was removed")

func (e *Engine) newTxn(d *entry, wait bool) *filesys.Txn {
	t := &filesys.Txn{View: e.view(&d.tree, wait), Data: d.account, Totals: d.totals, Now: e.opts.now(), InUse: d.inUse}
	if !d.isBlock() {
		t.Limit = d.info.Load().GetSize()
	}
	return t
}

// view reads a tree. Unless it may wait for the bucket, a node that is only there fails with tree.Cold.
func (e *Engine) view(t *tree.Tree, wait bool) filesys.View {
	if wait {
		t = t.Waiting()
	}
	return filesys.View{Tree: t}
}

// errCommitCameFirst is for an edit whose new data is older than the last commit. That commit found the data
// dead, so its flush leaves it out, and it must not come to life again.
var errCommitCameFirst = errors.New("a commit overtook the write")

// retryIfCommitCameFirst tries an edit again, with commits held off, if one overtakes it. Then renew, if set, adds
// its data to the journal again.
func (e *Engine) retryIfCommitCameFirst(renew, try func() error) error {
	if err := try(); !errors.Is(err, errCommitCameFirst) {
		return err
	}
	e.freezeMu.RLock()
	defer e.freezeMu.RUnlock()
	if renew != nil {
		if err := renew(); err != nil {
			return err
		}
	}
	return try()
}
