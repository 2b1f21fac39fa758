package engine

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides who may write a disk while a try is running on it. A rollback undoes every write since the try
// began, so only the try's own writers are admitted: the one mount that the disk had when the try began, and the
// requests and new mounts that carry its key.

type tryKeysKey struct{}

// WithinTries returns a context for a request that is part of some tries. Keys lists theirs, with commas between them.
func WithinTries(ctx context.Context, keys string) context.Context {
	if keys == "" {
		return ctx
	}
	return context.WithValue(ctx, tryKeysKey{}, tryKeys(strings.Fields(strings.ReplaceAll(keys, ",", " "))))
}

// tryKeys are those that a request carries.
type tryKeys []string

func tryKeysOf(ctx context.Context) tryKeys {
	keys, _ := ctx.Value(tryKeysKey{}).(tryKeys)
	return keys
}

// include reports whether the request is part of a try on a disk. The try may be nil.
func (keys tryKeys) include(d *entry, try *record.Try) bool {
	return len(keys) > 0 && try != nil && slices.Contains(keys, tryKey(d, try))
}

// tryKey is no secret, since whoever may write the disk may end its try too. The time tells servers apart.
func tryKey(d *entry, try *record.Try) string {
	return fmt.Sprintf("%d-%d-%x", d.id(), try.GetId(), try.GetBeganUnixNano())
}

// admitRequest refuses a change from outside any session, if a try could undo it, or if it is the late work of a try
// that has been undone. It needs entry.mu, or Engine.mu held for writing.
func (d *entry) admitRequest(keys tryKeys) error {
	name, running, last := d.info.Load().GetName(), d.resume.GetRunning(), d.resume.GetLastTry()
	if last.GetRolledBack() && keys.include(d, last) {
		return errs.New(ErrStale, "the try on %s that this request is part of has been rolled back", name)
	}
	if running != nil && !keys.include(d, running) {
		return errs.New(ErrTryRunning,
			"a try is running on %s, and its rollback would undo this change; send it again once the try has ended, "+
				"or if it is part of the try, send $COPPICE_TRY in the header Coppice-Try", name)
	}
	return nil
}

// admitMergeFrom refuses to merge a disk's state into another disk while a try may yet undo that state, unless the
// merge is part of the try. It needs entry.mu, or Engine.mu held for writing.
func (d *entry) admitMergeFrom(keys tryKeys) error {
	running := d.resume.GetRunning()
	if running == nil || keys.include(d, running) {
		return nil
	}
	return errs.New(ErrTryRunning, "a try is running on %s, and the merge would take its unfinished work; "+
		"merge again once the try has ended, or merge a checkpoint", d.info.Load().GetName())
}

// awaitAdmission is admitRequest for a caller that holds no lock. It lets a rollback that is on its way happen first.
func (d *entry) awaitAdmission(ctx context.Context, keys tryKeys) error {
	if err := d.awaitOrphanedTry(ctx); err != nil {
		return err
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.admitRequest(keys)
}

// changesStateOf reports whether the op changes anything of a disk that a rollback would undo, other than by ending
// the disk's try.
func (c *catalogChange) changesStateOf(d *entry) bool {
	if c.op.GetResume().GetTry() != nil {
		return false
	}
	merges := slices.ContainsFunc(c.op.GetPuts(), func(put *record.Put) bool {
		return put.GetEntry().GetId() == d.id() && !sameAncestors(put.GetEntry(), d.info.Load())
	})
	return merges || c.op.GetEdit() != nil || c.op.GetRollback() != nil
}

// admitTry needs entry.mu and Engine.mu.
func (d *entry) admitTry(machine string) error {
	info := d.info.Load()
	if running := d.resume.GetRunning(); running != nil {
		return errs.New(ErrBusy, "another try is running on %s, since %s: %.200s; wait for it, or use a branch",
			info.GetName(), timeOf(running.GetBeganUnixNano()).Format(time.DateTime), running.GetCommand())
	}
	if info.GetObjectLock() != nil {
		return errs.New(ErrInvalid,
			"Object Lock could keep %q from being rolled back; try on a branch, and merge that", info.GetName())
	}
	if writer := d.writer(); writer != nil && d.isBlock() {
		return errs.New(ErrBusy,
			"%s is being written by %s, whose cache a rollback would corrupt; connect to it from within the command",
			info.GetName(), writer.holder)
	}
	mounts := d.writableMounts()
	for _, s := range mounts {
		if !strings.HasPrefix(s.machine, machine) {
			return errs.New(ErrBusy, "another machine can write %s, through %s, and a rollback would take its writes too; "+
				"run the try where that is mounted, or on a branch", info.GetName(), s.holder)
		}
	}
	if len(mounts) > 1 {
		return errs.New(ErrBusy, "%s can be written through both %s and %s, and a rollback would take the writes of "+
			"both; unmount one, mount it with --read-only, or run the try on a branch",
			info.GetName(), mounts[0].holder, mounts[1].holder)
	}
	return nil
}

// writableMounts returns the sessions that may write and that name their machine. It needs Engine.mu.
func (d *entry) writableMounts() []*Files {
	return slices.DeleteFunc(slices.Clone(d.sessions), func(s *Files) bool { return s.readOnly || s.machine == "" })
}

// awaitTryBeforeWriting lets a rollback that is on its way happen before a new session that may write begins. It
// leaves a bad ref for the caller to report.
func (a *Access) awaitTryBeforeWriting(ctx context.Context, ref Ref, opts OpenOptions) error {
	d, _ := a.lookUp(ctx, ref, mayWrite)
	if d == nil || opts.ReadOnly || opts.Frozen {
		return nil
	}
	return d.awaitOrphanedTry(ctx)
}

// admitDuringTry refuses a session that may write, unless it can be the try's own. It needs the locks of
// lockToOpen.
func (a *Access) admitDuringTry(d *entry, opts *OpenOptions) error {
	try, run := d.resume.GetRunning(), d.try.Load()
	if run == nil || opts.ReadOnly {
		return nil
	}
	machine := try.GetMachine()
	if d.isBlock() { // Its writer comes from within the command, by any way.
		machine, _, _ = strings.Cut(machine, "/")
	}
	caller := a.identity()
	if opts.Machine == "" && caller == run.caller { // An NBD client cannot name its machine.
		return nil
	}
	otherToken := caller.token != 0 && run.caller.token != 0 && caller.token != run.caller.token
	if opts.Machine != "" && strings.HasPrefix(opts.Machine, machine) && !otherToken {
		return d.admitMount(opts)
	}
	return errs.New(ErrBusy, "a try from another machine or caller is running on %s, and could roll this one's writes "+
		"back; connect again once it has ended: %.200s", d.info.Load().GetName(), try.GetCommand())
}

// admitMount decides on a writable mount from the machine of the running try.
func (d *entry) admitMount(opts *OpenOptions) error {
	if opts.tryKeys.include(d, d.resume.GetRunning()) {
		return nil
	}
	if opts.resumes && len(d.writableMounts()) == 0 { // It is the disk's one mount, whose lease had lapsed.
		return nil
	}
	kind := ErrBusy
	if opts.resumes {
		kind = ErrTryRunning // ErrBusy would end the mount for good. With this, it keeps asking.
	}
	return errs.New(kind, "a try is running on %s, and its rollback would undo this mount's writes; mount it once "+
		"the try has ended, with --read-only, or from the try's own command", d.info.Load().GetName())
}

// callerIdentity is a token, and the host from which it was used.
type callerIdentity struct {
	token uint64
	host  netip.Addr // zero for the server's own machine
}

func (a *Access) identity() callerIdentity {
	id := callerIdentity{token: a.token.GetId()}
	if from, err := netip.ParseAddrPort(a.from); err == nil && !from.Addr().IsLoopback() {
		id.host = from.Addr().Unmap()
	}
	return id
}
