package standing

import (
	"context"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file makes and stops standing copies. Both take a token for the whole tenant, since a copy outlasts the token.

const (
	// MaxCopies is the most standing copies that one disk may have.
	MaxCopies = 8
	// firstFormat is the first format of the store in which a disk can have any.
	firstFormat = 2
)

// Options describe a new standing copy.
type Options struct {
	To Receiver
	// As is the disk's name at the receiver.
	As    string
	Every time.Duration
	// FirstPush runs once the options have been checked, and returns the checkpoint that it pushed. The copy is made
	// only if it succeeds.
	FirstPush func(context.Context) (vfs.Ref, error)
}

// Check refuses a Receiver that the caller may not name.
func (r Receiver) Check(caller *auth.Caller) error {
	switch {
	case !caller.Admin() && (r.TokenFile != "" || r.CAFile != ""):
		return errs.New(errs.ErrDenied, "only an administrator may name a file on the server")
	case !caller.Admin() && r.AllowPrivate:
		return errs.New(errs.ErrDenied, "only an administrator may push to an address that is not public")
	}
	return nil
}

// Add gives a disk a standing copy, in place of any with the same Destination.
func (t *Table) Add(ctx context.Context, caller *auth.Caller, name string, opts Options) error {
	disk, err := t.Catalog.LookUp(ctx, caller, vfs.Ref{Disk: name}, auth.MayManage)
	if err != nil {
		return err
	}
	if err := t.check(caller, opts); err != nil {
		return err
	}
	began := t.Now()
	stored := &record.StandingCopy{
		Url: opts.To.URL, Tenant: opts.To.Tenant, As: opts.As, EveryNanos: int64(opts.Every),
		TokenFile: opts.To.TokenFile, CaFile: opts.To.CAFile, Insecure: opts.To.Insecure,
		AllowPrivate: opts.To.AllowPrivate, CreatedUnixNano: began.UnixNano(), CopiedUnixNano: began.UnixNano(),
	}
	if _, err := withCopy(disk, stored); err != nil {
		return err
	}
	pushed, err := opts.FirstPush(ctx)
	if err != nil {
		return err
	}
	request := catalog.Request{Right: auth.MayManage, Priority: journal.Metadata}
	return t.secrets.save(opts.To, stored, func() error {
		return t.Catalog.Change(ctx, caller, request, func(ch *catalog.Change) (err error) {
			if disk.Removed() {
				return errs.New(errs.ErrNotFound, "disk %q was just removed", name)
			}
			ch.Edit(disk).StandingCopies, err = withCopy(disk, stored)
			ch.After = func() { t.jobFor(disk, stored).noteCopied(began, pushed) }
			return err
		})
	})
}

func (t *Table) check(caller *auth.Caller, opts Options) error {
	if err := opts.To.Check(caller); err != nil {
		return err
	}
	switch {
	case opts.Every < catalog.MinInterval || opts.Every > catalog.MaxTTL:
		return errs.New(errs.ErrInvalid, "a standing copy needs an interval from %v to 100 years", catalog.MinInterval)
	case t.Store.Format() < firstFormat:
		return errs.New(errs.ErrInvalid, "a cluster has standing copies only once every node has been upgraded")
	}
	return t.secrets.check(opts.To)
}

// withCopy returns the copies that a disk would have with one more.
func withCopy(disk *catalog.Entry, added *record.StandingCopy) ([]*record.StandingCopy, error) {
	others := slices.DeleteFunc(disk.CopyInfo().GetStandingCopies(), func(c *record.StandingCopy) bool {
		return destinationOf(c) == destinationOf(added)
	})
	if len(others) >= MaxCopies {
		return nil, errs.New(errs.ErrInvalid, "a disk has at most %d standing copies; stop one first", MaxCopies)
	}
	return append(others, added), nil
}

// jobFor returns the job of a copy that the disk has.
func (t *Table) jobFor(disk *catalog.Entry, stored *record.StandingCopy) *job {
	t.mu.Lock()
	defer t.mu.Unlock()
	jobs := t.jobsOf(disk)
	return jobs[slices.IndexFunc(jobs, func(j *job) bool { return j.isFor(stored) })]
}

// Stop ends the copies of a disk that match each field of the filter that is set, even in mid-push.
func (t *Table) Stop(ctx context.Context, caller *auth.Caller, name string, filter Destination) error {
	matches := func(c *record.StandingCopy) bool {
		return (filter.URL == "" || filter.URL == c.GetUrl()) && (filter.As == "" || filter.As == c.GetAs()) &&
			(filter.Tenant == "" || filter.Tenant == c.GetTenant())
	}
	request := catalog.Request{Right: auth.MayManage, Priority: journal.Freeing}
	return t.Catalog.Change(ctx, caller, request, func(ch *catalog.Change) error {
		disk, err := t.Catalog.Find(ctx, caller, vfs.Ref{Disk: name}, auth.MayManage)
		if err != nil {
			return err
		}
		var stopped []string
		for _, c := range disk.Info().GetStandingCopies() {
			if matches(c) {
				stopped = append(stopped, history.PushBaseName(destinationOf(c).String()))
			}
		}
		if len(stopped) == 0 {
			return errs.New(errs.ErrNotFound, "disk %q has no such standing copy", name)
		}
		info := ch.Edit(disk)
		info.StandingCopies = slices.DeleteFunc(info.GetStandingCopies(), matches)
		releaseBases(ch, disk, stopped)
		return nil
	})
}

// releaseBases lets the checkpoints that were kept for the next push to some destinations expire like any others.
func releaseBases(ch *catalog.Change, disk *catalog.Entry, destinations []string) {
	isReleased := func(destination string) bool { return slices.Contains(destinations, destination) }
	for checkpoint := range disk.AllCheckpoints {
		if slices.ContainsFunc(checkpoint.Info().GetPushBases(), isReleased) {
			info := ch.Edit(checkpoint)
			info.PushBases = slices.DeleteFunc(info.GetPushBases(), isReleased)
		}
	}
}
