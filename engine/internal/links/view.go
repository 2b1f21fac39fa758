package links

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// View is one volume's view of its linked bucket, and its volume.Link.
type View struct {
	*linked.Loader
	link *link
}

// ViewOf returns nil for a volume that shows no bucket.
func ViewOf(v *volume.Volume) *View {
	view, _ := v.Link().(*View)
	return view
}

// CacheTime is part of volume.Link.
func (v *View) CacheTime() time.Duration { return v.link.CacheTime() }

// ReadOnly is part of volume.Link.
func (v *View) ReadOnly() bool { return v.link.settings().GetReadOnly() }

// Wake is part of volume.Link.
func (v *View) Wake() { v.link.worker.Wake() }

// Link returns the bucket's side of the link, which flushes and reports faults.
func (v *View) Link() *linked.Link { return v.link.Link }

// ReadHistory runs a read of the link's history.
func (v *View) ReadHistory(read func(filesys.View) error) error { return v.link.history.Read(read) }

// Info describes the bucket that a disk shows.
type Info struct {
	Options
	// Private is set for a branch, which never writes the bucket and does not follow it.
	Private bool
	// WasEmpty is set if the bucket had nothing under the URL when it was linked.
	WasEmpty bool
	// UID and GID own the objects whose metadata names no owner.
	UID, GID uint32

	// Only Access.Disk sets the rest. Pending counts the files and directories that wait for write-back.
	Pending   int64
	Conflicts []linkfs.Conflict
	// Skipped are the latest keys that listings have left out.
	Skipped []linked.SkippedKey
	// Fault is why the bucket cannot be read, or why a change is not reaching it.
	Fault error
}

// Describe returns nil for a volume that shows no bucket. Only an administrator sees a URL's endpoint.
func Describe(v *volume.Volume, caller *auth.Caller) *Info {
	view := ViewOf(v)
	if view == nil {
		return nil
	}
	s := view.link.settings()
	info := &Info{
		Options: Options{URL: s.GetUrl(), Refresh: time.Duration(s.GetRefreshNanos()), ReadOnly: s.GetReadOnly()},
		Private: !v.IsLinkedDisk(), WasEmpty: s.GetWasEmpty(), UID: s.GetUid(), GID: s.GetGid(),
	}
	if !caller.Admin() && strings.Contains(info.URL, "endpoint=") {
		info.URL = Name(info.URL)
	}
	return info
}

// AddStatus fills in the rest of what Describe returned, which may be nil. The caller holds no lock.
func AddStatus(info *Info, v *volume.Volume) error {
	view := ViewOf(v)
	if info == nil || view == nil {
		return nil
	}
	s, err := view.Status()
	info.Pending, info.Conflicts, info.Skipped, info.Fault = s.Pending, s.Conflicts, s.Skipped, s.Fault
	return err
}

// RequireWrittenBack refuses to drop a linked disk that has data which is not safe in its bucket. It needs the
// exclusive barrier.
func RequireWrittenBack(v *volume.Volume) error {
	if !v.IsLinkedDisk() {
		return nil
	}
	if err := v.Ready(); err != nil {
		return err
	}
	queued, err := linkfs.Queued(v.View(false), 0, 1)
	if err != nil {
		return err
	}
	if len(queued) > 0 {
		return errs.New(errs.ErrWouldLose,
			"disk %q has changes that are still pending for its bucket; flush it first", v.Name())
	}
	atRisk, err := linkfs.FirstAtRisk(v.View(false))
	if err == nil && atRisk.Key != "" {
		return errs.New(errs.ErrWouldLose,
			"disk %q has the only safe copy of %.200q, since its bucket may yet carry out "+
				"a delete that failed; flush it after %s", v.Name(), atRisk.Key, atRisk.Until.Format(time.RFC3339))
	}
	return err
}

// lastWriteBackTimeout is how long a shutdown waits for the changes that are pending for linked buckets.
const lastWriteBackTimeout = 10 * time.Second

// LastWriteBack sends the pending changes of every linked disk, as the first step of a shutdown. In a cluster that is
// left to the next leader.
func (t *Table) LastWriteBack() error {
	if !t.workersEnabled.Load() || t.Store.InCluster() {
		return nil
	}
	ctx, cancel := context.WithTimeout(t.Store.Lifetime(), lastWriteBackTimeout)
	defer cancel()
	var flushes sync.WaitGroup
	disks := t.Disks()
	failures := make([]error, len(disks))
	for i, disk := range disks {
		flushes.Go(func() { failures[i] = lastWriteBack(ctx, disk) })
	}
	flushes.Wait()
	return errors.Join(failures...)
}

func lastWriteBack(ctx context.Context, disk *volume.Volume) error {
	view := ViewOf(disk)
	flushErr := view.link.Flush(ctx)
	if flushErr == nil {
		return nil
	}
	status, err := view.Status()
	if err == nil && status.Pending == 0 {
		return nil
	}
	return errs.New(errs.ErrBucket, "%d changes are pending for the linked bucket of disk %q; "+
		"they are kept, and sent after the next start: %w", status.Pending, disk.Name(), flushErr)
}
