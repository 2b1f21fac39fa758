package catalog

import (
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// Change builds one op, with the catalog locked. Nothing changes until the op has been appended and applied.
type Change struct {
	catalog *Catalog
	caller  *auth.Caller
	// Op is what has been built so far.
	Op record.Op
	// Now is the op's time, in Unix nanoseconds.
	Now int64
	// Privileged lets the op use the last of the catalog's room. It starts true for an administrator.
	Privileged bool
	// SavesState is set for a rollback or the end of a try, whose checkpoint may take the catalog past its limit.
	SavesState bool
	// PastLimit lets the op take the catalog past its limit. It is for a sealed tenant, which has nowhere else to go.
	PastLimit bool
	// After, if it is set, runs once the op has been applied, with the catalog still locked.
	After func()

	newestID      uint64            // the catalog's lastID, once the op is applied
	skipped       int               // the ids up to newestID that no new entry takes
	purgeLogs     []func()          // for the entries that the op purges to make room
	endedSessions []*volume.Session // those on the entries that the op removes
}

// NewestID returns the highest id that has been given out, with those of this op. The next entry gets the one after it.
func (ch *Change) NewestID() uint64 { return ch.newestID }

// SkipIDs leaves n ids unused.
func (ch *Change) SkipIDs(n uint64) {
	ch.newestID += n
	ch.skipped += int(n)
}

// UseSkippedID is for an entry that the op puts under an id which this op, or an earlier one, has skipped.
func (ch *Change) UseSkippedID() { ch.skipped-- }

// Add has the op add an entry to the caller's tenant, and returns its record to fill in. The entry is of the same kind
// as the source, and gets a copy of its tree. A source with no id only gives the kind and the size.
func (ch *Change) Add(name string, source *record.Entry) *record.Entry {
	ch.newestID++
	info := &record.Entry{
		Id: ch.newestID, Tenant: ch.caller.Tenant().ID(), Name: name, CreatedUnixNano: ch.Now,
		Kind: source.GetKind(), Size: source.GetSize(),
		Versioning: source.GetVersioning(), VersionedUnixNano: source.GetVersionedUnixNano(),
	}
	ch.PutCopy(info, source)
	return info
}

// Put has the op replace an entry's record. The record may still be changed until the op is built.
func (ch *Change) Put(info *record.Entry) { ch.Op.Puts = append(ch.Op.Puts, &record.Put{Entry: info}) }

// PutCopy is Put, and also gives the entry a copy of the source's tree, and its view of any linked bucket.
func (ch *Change) PutCopy(info, source *record.Entry) {
	ch.catalog.Links.Inherit(info, source)
	ch.Op.Puts = append(ch.Op.Puts, &record.Put{Entry: info, CopyOf: source.GetId()})
}

// Edit has the op change an entry's record, and returns the copy to change.
func (ch *Change) Edit(e *Entry) *record.Entry {
	info := e.CopyInfo()
	ch.Put(info)
	return info
}

// Drop has the op remove an entry for good, with no checks.
func (ch *Change) Drop(id uint64) { ch.Op.Removes = append(ch.Op.Removes, id) }

// EditTree has the op edit one tree, and returns the edits. Unless the tree is empty, the caller must prepare them.
func (ch *Change) EditTree(id uint64, t *filesys.Txn) tree.Batch {
	ch.Op.Edit = &record.Edit{Disk: id, Batch: t.Finish(), Totals: volume.EncodeTotals(t.Totals), UnixNano: ch.Now}
	return ch.Op.GetEdit().GetBatch()
}

// isEmpty reports whether the op would change nothing. Its other parts come only with one of these.
func (ch *Change) isEmpty() bool {
	return len(ch.Op.GetPuts()) == 0 && len(ch.Op.GetRemoves()) == 0 && ch.Op.GetResume() == nil
}

// changesStateOf reports whether the op changes anything of a disk that a try's rollback would undo, other than by
// beginning or ending the try.
func (ch *Change) changesStateOf(disk *Entry) bool {
	if ch.Op.GetResume().GetTry() != nil {
		return false
	}
	merges := slices.ContainsFunc(ch.Op.GetPuts(), func(put *record.Put) bool {
		return put.GetEntry().GetId() == disk.ID() && !SameAncestors(put.GetEntry(), disk.Info())
	})
	return merges || ch.Op.GetEdit() != nil || ch.Op.GetRollback() != nil
}

// namespace returns that of the caller's tenant.
func (ch *Change) namespace() *namespace { return ch.catalog.namespaces[ch.caller.Tenant().ID()] }
