package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what callers can do with a linked disk: a files disk that shows an existing bucket, and writes
// its changes back to that as plain objects.

// The default and the least of LinkOptions.Refresh.
const (
	DefaultRefresh = 5 * time.Second
	MinRefresh     = 100 * time.Millisecond
)

// LinkOptions name the bucket of a linked disk.
type LinkOptions struct {
	URL string
	// Refresh is how long a change in the bucket may take to show.
	Refresh time.Duration
	// ReadOnly never writes the bucket. It is implied if the credentials may not.
	ReadOnly bool
}

// LinkedBucket is what Options.OpenOrigin is asked to open.
type LinkedBucket struct {
	URL string
	// CredentialsFile is the tenant's. With none, the server's own credentials apply.
	CredentialsFile string
	// Public is set if the URL must lead to a provider's own servers, since no administrator chose it.
	Public bool
	// TenantBucketURL is that of the tenant's own store, if it has one. A link must keep clear of it.
	TenantBucketURL string
}

// Link describes the bucket that a disk shows.
type Link struct {
	LinkOptions
	// Private is set for a branch, which never writes the bucket and does not follow it.
	Private bool

	// Only Access.Disk sets the rest. Pending counts the files and directories that wait for write-back.
	Pending   int64
	Conflicts []Conflict
	// Skipped are the latest keys that listings have left out.
	Skipped []SkippedKey
	// Fault is why the bucket cannot be read, or why a change is not reaching it.
	Fault error
}

type (
	// Conflict is a Key that an outsider changed first, and the Time when that was found. Their version has
	// the key, and the disk's own, if it had one, is KeptAs another path.
	Conflict = linkfs.Conflict
	// SkippedKey is a Key that cannot be a path, and Why.
	SkippedKey = linked.SkippedKey
)

func linkName(url string) string {
	name, _, _ := strings.Cut(url, "?")
	return name
}

func (a *account) linkCredentials() string {
	return cmp.Or(a.Settings().GetLinkCredentialsFile(), a.Settings().GetBucket().GetCredentialsFile())
}

func (a *account) openOrigin(link *record.Link, public bool) (backends.Origin, error) {
	b := LinkedBucket{URL: link.GetUrl(), Public: public, TenantBucketURL: a.Settings().GetBucket().GetUrl()}
	if a.e.opts.OpenOrigin == nil {
		return nil, errs.New(ErrInvalid, "this engine was opened without a way to reach linked buckets")
	}
	if link.GetServerCredentials() {
		return a.e.opts.OpenOrigin(b)
	}
	b.CredentialsFile = a.linkCredentials()
	if b.CredentialsFile == "" {
		return nil, errs.New(ErrDenied,
			"the tenant has no credentials for linked buckets; an administrator can give it some")
	}
	return a.e.opts.OpenOrigin(b)
}

// tryLink returns the settings for a bucket, once it has proved to be there.
func (a *Access) tryLink(ctx context.Context, opts LinkOptions) (*record.Link, error) {
	link := &record.Link{
		Url: strings.TrimSpace(opts.URL), RefreshNanos: int64(cmp.Or(opts.Refresh, DefaultRefresh)),
		ReadOnly: opts.ReadOnly, ServerCredentials: a.Admin() && a.account.linkCredentials() == "",
		Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid()),
	}
	if err := a.require(ctx, mayManage); err != nil {
		return nil, err
	}
	if a.e.opts.ReadOnly {
		return nil, store.ErrReadOnlyServer
	}
	if link.GetRefreshNanos() < int64(MinRefresh) {
		return nil, errs.New(ErrInvalid, "the refresh time must be at least %v", MinRefresh)
	}
	bucket, err := a.account.openOrigin(link, !a.Admin())
	if errors.Is(err, ErrDenied) {
		return nil, err
	}
	if err != nil {
		return nil, errs.New(ErrInvalid, "%w", err)
	}
	defer bucket.Close()

	ctx, cancel := context.WithTimeoutCause(ctx, store.StartTimeout, errors.New("the bucket does not answer"))
	defer cancel()
	_, err = bucket.Browse(ctx, backends.Query{Limit: 1})
	if err == nil && !link.GetReadOnly() {
		err = backends.Probe(ctx, bucket)
		if errors.Is(err, backends.ErrDenied) {
			link.ReadOnly, err = true, nil
		}
	}
	if err != nil {
		return nil, errs.New(ErrBucket, "%s: %w", linkName(link.GetUrl()), cmp.Or(context.Cause(ctx), err))
	}
	return link, nil
}

// Refresh has a linked disk show the bucket as it is now.
func (a *Access) Refresh(ctx context.Context, disk string) (err error) {
	defer a.auditRead(&err, "refresh", disk)
	d, err := a.lookUp(ctx, Ref{Disk: disk}, mayRead)
	if err != nil {
		return err
	}
	if d.loader.Load() == nil {
		return errs.New(ErrInvalid, "disk %q is not linked to a bucket", disk)
	}
	if !d.isLinkedDisk() {
		return errs.New(ErrInvalid,
			"%q is a branch, which keeps what it first saw of the bucket; branch the linked disk again", disk)
	}
	return d.loader.Load().Refresh(ctx)
}

// WriteBack returns once a linked disk's bucket has every change that returned before the call. That happens by
// itself within seconds. A disk that is attached first gets what its host's kernel holds back. With no name, it is for
// every disk that the caller may see. Other disks have nothing to do.
func (a *Access) WriteBack(ctx context.Context, disk string) (err error) {
	defer a.auditRead(&err, "write back", disk)
	if err := a.require(ctx, mayWrite); err != nil {
		return err
	}
	if disk != "" {
		if _, err := a.lookUp(ctx, Ref{Disk: disk}, mayWrite); err != nil {
			return err
		}
	}
	ctx, done, err := a.e.life.BeginCall(ctx)
	if err != nil {
		return err
	}
	defer done()
	err = a.drainDevices(ctx, disk)
	for _, d := range a.linkedDisks(false) {
		if name := d.info.Load().GetName(); (disk == "" || name == disk) && !a.e.opts.ReadOnly {
			failure := d.awaitGrace(ctx)
			if failure == nil {
				failure = d.loader.Load().origin.Flush(ctx)
			}
			if failure != nil && err == nil && !a.e.isRemoved(d) {
				err = errs.New(ErrBucket, "disk %q keeps changes that its bucket has not taken: %w", name, failure)
			}
		}
	}
	return cmp.Or(a.e.life.Check(ctx), err)
}

// linkedDisks returns the linked disks that the caller may see, or with everywhere set those of every tenant.
func (a *Access) linkedDisks(everywhere bool) (disks []*entry) {
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, o := range a.e.catalog.origins {
		if d := o.disk.Load(); d != nil && (everywhere || a.covers(d)) {
			disks = append(disks, d)
		}
	}
	return disks
}

// Materialize copies into a checkpoint all that it shows of a linked bucket, which it then no longer needs.
// It takes as long as that does, and goes on from where it was stopped.
func (a *Access) Materialize(ctx context.Context, ref Ref) (_ Checkpoint, err error) {
	defer a.audit(&err, "materialize", ref)
	d, err := a.lookUp(ctx, ref, mayWrite)
	if err != nil {
		return Checkpoint{}, err
	}
	if ref.Checkpoint == "" {
		return Checkpoint{}, errs.New(ErrInvalid, "only a checkpoint can be materialized")
	}
	ctx, done, err := a.e.life.BeginCall(ctx)
	if err != nil {
		return Checkpoint{}, err
	}
	defer done()
	if v := d.loader.Load(); v != nil {
		if err := v.Materialize(ctx); err != nil {
			return Checkpoint{}, cmp.Or(a.e.life.Check(ctx), err)
		}
		err = a.changeCatalog(ctx, mayWrite, journal.Metadata, d, func(c *catalogChange) error {
			info, t := d.copyInfo(), a.e.newTxn(d, false)
			info.LinkedTo, info.AsOf = 0, 0
			c.put(info, 0)
			linkfs.ForgetBucket(t)
			return d.tree.Prepare(c.edit(d.id(), t))
		})
	}
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	return a.describeCheckpoint(d), err
}

// describeLink returns nil for an entry that shows no bucket. Only an administrator sees a URL's endpoint.
func (a *Access) describeLink(d *entry) *Link {
	v := d.loader.Load()
	if v == nil {
		return nil
	}
	s := v.origin.settings()
	link := &Link{
		LinkOptions: LinkOptions{s.GetUrl(), time.Duration(s.GetRefreshNanos()), s.GetReadOnly()},
		Private:     !d.isLinkedDisk(),
	}
	if !a.Admin() && strings.Contains(link.URL, "endpoint=") {
		link.URL = linkName(link.URL)
	}
	return link
}

func (l *Link) addStatus(d *entry) error {
	v := d.loader.Load()
	if l == nil || v == nil {
		return nil
	}
	s, err := v.Status()
	l.Pending, l.Conflicts, l.Skipped, l.Fault = s.Pending, s.Conflicts, s.Skipped, s.Fault
	return err
}

// requireWrittenBack refuses to drop a linked disk that has data which is not safe in its bucket. It needs Engine.mu
// held for writing.
func (d *entry) requireWrittenBack() error {
	if !d.isLinkedDisk() {
		return nil
	}
	if err := d.ready(); err != nil {
		return err
	}
	v, name := filesys.View{Tree: &d.tree}, d.info.Load().GetName()
	queued, err := linkfs.Queued(v, 0, 1)
	if err != nil {
		return err
	}
	if len(queued) > 0 {
		return errs.New(ErrWouldLose, "disk %q has changes that are still pending for its bucket; flush it first", name)
	}
	uncertain, err := linkfs.FirstAtRisk(v)
	if err == nil && uncertain.Key != "" {
		return errs.New(ErrWouldLose, "disk %q has the only safe copy of %.200q, since its bucket may yet carry out "+
			"a delete that failed; flush it after %s",
			name, uncertain.Key, uncertain.Until.Format(time.RFC3339))
	}
	return err
}
