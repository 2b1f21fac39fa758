package volume

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides who may write a disk while a try is running on it. A rollback undoes every write since the try
// began, so only the try's own writers are admitted: the one mount that the disk had when the try began, and the
// requests and new mounts that carry the try's key.

// TryKeys are the keys of the tries that a request is part of.
type TryKeys []string

type tryKeysKey struct{}

// WithinTries returns a context for a request that is part of some tries. Keys lists theirs, with commas between them.
func WithinTries(ctx context.Context, keys string) context.Context {
	if keys == "" {
		return ctx
	}
	return context.WithValue(ctx, tryKeysKey{}, TryKeys(strings.Fields(strings.ReplaceAll(keys, ",", " "))))
}

// TryKeysOf returns the keys that WithinTries put in a context.
func TryKeysOf(ctx context.Context) TryKeys {
	keys, _ := ctx.Value(tryKeysKey{}).(TryKeys)
	return keys
}

// Include reports whether the request is part of a try on a disk. The try may be nil.
func (keys TryKeys) Include(disk *Volume, try *record.Try) bool {
	return len(keys) > 0 && try != nil && slices.Contains(keys, disk.TryKey(try))
}

// TryKey returns the key of a try on the disk. It is no secret, since whoever may write the disk may end its try too.
// The time in it tells servers apart.
func (v *Volume) TryKey(try *record.Try) string {
	return fmt.Sprintf("%d-%d-%x", v.ID(), try.GetId(), try.GetBeganUnixNano())
}

// AdmitRequest refuses a change from outside any session if a try could undo it, or if it is the late work of a try
// that has been undone. It needs the volume's lock, or the exclusive barrier.
func (v *Volume) AdmitRequest(keys TryKeys) error {
	running, last := v.resume.GetRunning(), v.resume.GetLastTry()
	if last.GetRolledBack() && keys.Include(v, last) {
		return errs.New(errs.ErrStale, "the try on %s that this request is part of has been rolled back", v.Name())
	}
	if running != nil && !keys.Include(v, running) {
		return errs.New(errs.ErrTryRunning,
			"a try is running on %s, and its rollback would undo this change; send it again once the try has ended, "+
				"or if it is part of the try, send $COPPICE_TRY in the header Coppice-Try", v.Name())
	}
	return nil
}

// AwaitAdmission is AdmitRequest for a transient session whose user holds no lock. It lets a rollback that is on its
// way happen first.
func (s *Session) AwaitAdmission() error {
	v := s.volume
	if err := v.AwaitOrphanedTry(s.ended); err != nil {
		return err
	}
	v.RLock()
	defer v.RUnlock()
	return v.AdmitRequest(s.tryKeys)
}

// AdmitMergeFrom refuses to merge the disk's state into another disk while a try may yet undo that state, unless the
// merge is part of the try. It needs the same locks as AdmitRequest.
func (v *Volume) AdmitMergeFrom(keys TryKeys) error {
	running := v.resume.GetRunning()
	if running == nil || keys.Include(v, running) {
		return nil
	}
	return errs.New(errs.ErrTryRunning, "a try is running on %s, and the merge would take its unfinished work; "+
		"merge again once the try has ended, or merge a checkpoint", v.Name())
}

// AdmitTry refuses a new try from a machine, unless its rollback would take only its own writes. It needs the volume's
// lock and the barrier.
func (v *Volume) AdmitTry(machine string) error {
	if running := v.resume.GetRunning(); running != nil {
		return errs.New(errs.ErrBusy, "another try is running on %s, since %s: %.200s; wait for it, or use a branch",
			v.Name(), time.Unix(0, running.GetBeganUnixNano()).Format(time.DateTime), commandOf(running))
	}
	if v.Info().GetObjectLock() != nil {
		return errs.New(errs.ErrInvalid,
			"Object Lock could keep %q from being rolled back; try on a branch, and merge that", v.Name())
	}
	if writer := v.ImageWriter(); writer != nil {
		return errs.New(errs.ErrBusy,
			"%s is being written by %s, whose cache a rollback would corrupt; connect to it from within the command",
			v.Name(), writer.holder)
	}
	mounts := v.writableMounts()
	for _, s := range mounts {
		if !strings.HasPrefix(s.machine, machine) {
			return errs.New(errs.ErrBusy,
				"another machine can write %s, through %s, and a rollback would take its writes too; "+
					"run the try where that is mounted, or on a branch", v.Name(), s.holder)
		}
	}
	if len(mounts) > 1 {
		return errs.New(errs.ErrBusy,
			"%s can be written through both %s and %s, and a rollback would take the writes of "+
				"both; unmount one, mount it with --read-only, or run the try on a branch",
			v.Name(), mounts[0].holder, mounts[1].holder)
	}
	return nil
}

// writableMounts returns the sessions that may write and that name their machine. It needs the barrier.
func (v *Volume) writableMounts() []*Session {
	return slices.DeleteFunc(slices.Clone(v.sessions), func(s *Session) bool { return s.readOnly || s.machine == "" })
}

// admitDuringTry refuses a new session that may write, unless it can be the running try's own.
func (v *Volume) admitDuringTry(a Applicant) error {
	try := v.Try()
	if try == nil {
		return nil
	}
	machine := try.Begun.GetMachine()
	if v.IsBlock() { // A block disk's writer comes from within the command, by any protocol.
		machine, _, _ = strings.Cut(machine, "/")
	}
	caller := a.Caller.Identity()
	if a.Machine == "" && caller == try.caller { // An NBD client cannot name its machine.
		return nil
	}
	otherToken := caller.Token != 0 && try.caller.Token != 0 && caller.Token != try.caller.Token
	if a.Machine != "" && strings.HasPrefix(a.Machine, machine) && !otherToken {
		return v.admitMountDuringTry(a)
	}
	return errs.New(errs.ErrBusy, "a try from another machine or caller is running on %s, and could roll this one's "+
		"writes back; connect again once it has ended: %.200s", v.Name(), commandOf(try.Begun))
}

// commandOf returns a try's command, for a message.
func commandOf(try *record.Try) string { return cmp.Or(try.GetCommand(), "its command is not known") }

// admitMountDuringTry decides on a writable mount from the machine of the running try.
func (v *Volume) admitMountDuringTry(a Applicant) error {
	if a.TryKeys.Include(v, v.resume.GetRunning()) {
		return nil
	}
	if a.Resuming && len(v.writableMounts()) == 0 { // It is the disk's one mount, whose lease had lapsed.
		return nil
	}
	kind := errs.ErrBusy
	if a.Resuming {
		kind = errs.ErrTryRunning // ErrBusy would end the mount for good. With this error, it keeps asking.
	}
	return errs.New(kind, "a try is running on %s, and its rollback would undo this mount's writes; mount it once "+
		"the try has ended, with --read-only, or from the try's own command", v.Name())
}
