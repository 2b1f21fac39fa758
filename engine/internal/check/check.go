// Package check audits a store: it has the store verify every live byte, walks the trees of one commit, and says which
// disks and files any damage is in.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// maxDamage is how many faults a Report lists.
const maxDamage = 1000

// Options adjust a check.
type Options struct {
	// Deep reads every pack from the bucket, and not only its footer and the trees. The folder in the data directory is
	// always read.
	Deep bool
	// Progress, if it is set, is told how many of the live bytes have been read.
	Progress func(done, total int64)
}

// Report is what a check found.
type Report struct {
	Disks, Checkpoints int
	// Bytes is the live data that was found sound, or without Deep found in a pack.
	Bytes int64
	// Damage holds the first thousand faults, and is empty for a sound store.
	Damage []Damage
}

// Damage is one fault.
type Damage struct {
	// Ref is the disk or checkpoint that the fault affects, or zero for the store's own records.
	Ref    vfs.Ref
	Tenant string
	// Path is the file that it affects, if that is known.
	Path string
	// Offset and Length are the bytes of the file or block disk that cannot be read.
	Offset, Length int64
	Problem        string
}

// leadsTo reports whether another fault starts in the same file where this one ends.
func (d Damage) leadsTo(next Damage) bool {
	sameFile := d.Tenant == next.Tenant && d.Ref == next.Ref && d.Path == next.Path
	return sameFile && d.Length > 0 && next.Length > 0 && d.Offset+d.Length == next.Offset
}

// Run checks a store. Damage is reported, and is not an error.
func Run(ctx context.Context, s *store.Store, opts Options) (Report, error) {
	c := &checker{
		trees: s.Trees(), names: map[uint64]string{record.DefaultTenant: auth.DefaultTenant},
		deletedAs: map[uint64]uint64{}, walked: map[journal.Range]bool{},
	}
	audit := store.AuditOptions{Deep: opts.Deep, Progress: opts.Progress, Problem: func(problem string) {
		c.add(Damage{Problem: problem})
	}}
	if err := s.Audit(ctx, audit, c.run); err != nil || len(c.report.Damage) == 0 {
		return c.report, err
	}
	// On a read-only server, what looks like damage may be data that the store's owner has cleaned away.
	moved, err := s.BucketMovedOn(ctx)
	if err == nil && moved {
		err = errs.New(errs.ErrStale,
			"the store's owner has changed it since this server started; restart this one, or check there")
	}
	return c.report, err
}

// checker walks the trees of an audited commit.
type checker struct {
	trees         *tree.Store
	audit         *store.Audit
	report        Report
	bucketFailure error // It says nothing about damage, so it ends the check.

	names map[uint64]string // those of the tenants and the disks so far, by id
	// for each deleted entry so far, its own id; its checkpoints are hidden under that id
	deletedAs map[uint64]uint64
	walked    map[journal.Range]bool // the roots of the disks that have been walked
}

// stopped returns why the check cannot go on, or nil.
func (c *checker) stopped() error { return cmp.Or(c.audit.Interrupted(), c.bucketFailure) }

func (c *checker) add(d Damage) {
	found := c.report.Damage
	switch {
	case len(found) > 0 && found[len(found)-1].leadsTo(d):
		found[len(found)-1].Length += d.Length
	case len(found) < maxDamage:
		c.report.Damage = append(found, d)
	}
}

func (c *checker) run(audit *store.Audit) error {
	c.audit, c.report.Bytes = audit, audit.SoundBytes
	foundBefore := len(c.report.Damage)
	// Walking every checkpoint costs their number times their size, so it is kept for a store that may have damage to
	// name.
	walkAll := len(audit.Damaged) > 0 || audit.Commit.Applied.GetUncounted().Journal() != journal.Addr{}
	err := audit.Commit.States(func(state *record.State) error {
		c.checkEntry(state, walkAll)
		return c.stopped()
	})
	if err != nil {
		return err
	}
	if len(audit.Damaged) > 0 && len(c.report.Damage) == foundBefore {
		cause := audit.Damaged[0].Cause
		c.add(Damage{Problem: fmt.Sprintf("%v; only an import, an export or a pending delete holds that data", cause)})
	}
	err = audit.Commit.Recount(c.trees, c.stopped)
	if errors.Is(err, index.ErrCorrupt) && len(audit.Damaged) > 0 { // An unreadable node explains the wrong counts.
		return nil
	}
	return err
}

// checkEntry is given the entries in order of id, so a tenant comes before its disks, and a disk before its
// checkpoints.
func (c *checker) checkEntry(state *record.State, walkAll bool) {
	info, root := state.GetEntry(), state.GetRoot().Journal()
	isCheckpoint := info.GetDisk() != 0
	if !isCheckpoint {
		c.names[info.GetId()] = info.GetName()
	}
	if info.GetName() == "" || !info.HoldsFiles() {
		return
	}
	ref, count := vfs.Ref{Disk: info.GetName()}, &c.report.Disks
	if isCheckpoint {
		ref, count = vfs.Ref{Disk: c.names[info.GetDisk()], Checkpoint: info.GetName()}, &c.report.Checkpoints
	}
	deletedAs := c.deletedAs[info.GetDisk()]
	if deletedAs == 0 && info.IsDeleted() {
		deletedAs, c.deletedAs[info.GetId()] = info.GetId(), info.GetId()
	}
	if deletedAs == 0 {
		*count++
	}

	namesDamage := walkAll && len(c.report.Damage) < maxDamage
	if !namesDamage && (isCheckpoint || c.walked[root]) {
		return
	}
	c.walked[root] = deletedAs == 0
	foundBefore := len(c.report.Damage)
	c.walk(ref, c.names[info.GetTenant()], state)
	if deletedAs != 0 { // Its name may be another disk's by now.
		for i := foundBefore; i < len(c.report.Damage); i++ {
			c.report.Damage[i].Problem += fmt.Sprintf("; it was deleted under the id %d, and can be purged", deletedAs)
		}
	}
}

// walk audits one tree as a file system, and names what its damaged bytes belong to.
func (c *checker) walk(ref vfs.Ref, tenant string, state *record.State) {
	info, root := state.GetEntry(), volume.StoredRoot(state)
	t, isBlock := c.trees.Open(root), info.GetKind() == record.Kind_KIND_BLOCK
	audit := filesys.NewAudit(filesys.Change{
		Trees: c.trees, After: root, AfterTotals: volume.DecodeTotals(state.GetTotals()),
		Fixed: isBlock, ImageSize: info.GetSize(), Linked: info.GetLinkedTo() != 0, HiddenInode: objectfs.HiddenInode,
	})
	blame := func(key []byte, d Damage) {
		d.Ref, d.Tenant = ref, tenant
		if !isBlock { // The path stays empty if it is itself what is damaged.
			d.Path, _ = filesys.View{Tree: t.Waiting()}.Path(max(vfs.Root, filesys.Owner(key)))
		}
		c.add(d)
	}
	readWhole := true
	unreadable := func(leastKey []byte, err error) {
		readWhole = false
		if errors.Is(err, errs.ErrBucket) {
			c.bucketFailure = err
			return
		}
		blame(leastKey, Damage{Problem: fmt.Sprintf("part of the disk's map cannot be read, from here on: %v", err)})
	}
	c.trees.Walk(root, tree.Walker{
		Unreadable: unreadable,
		Enter: func(node journal.Range, leastKey []byte) bool {
			if bad, damaged := c.audit.DamageIn(node); damaged { // Reading it might succeed, from the cache.
				unreadable(leastKey, bad.Cause)
				return false
			}
			return c.stopped() == nil
		},
		Item: func(item tree.Item) {
			audit.Item(item)
			bad, damaged := c.audit.DamageIn(item.Data)
			if !damaged {
				return
			}
			d := Damage{Problem: bad.Cause.Error()}
			if end, isExtent := filesys.ExtentEnd(item.Key); isExtent {
				d.Offset, d.Length = end-(item.Data.End()-bad.Offset), bad.Len
			}
			blame(item.Key, d)
		},
	})
	err := audit.Finish()
	if errors.Is(err, errs.ErrBucket) {
		c.bucketFailure = err
	}
	if err != nil && readWhole && len(state.GetDeferred()) == 0 && c.stopped() == nil {
		c.add(Damage{Ref: ref, Tenant: tenant, Problem: err.Error()})
	}
}
