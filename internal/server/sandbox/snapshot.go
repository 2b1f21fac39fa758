package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// OwnLabel is on the checkpoints and the machine disks that a host makes. Its value is the sandbox's name.
const OwnLabel = "coppice.sandbox"

const captureTimeout = 10 * time.Minute

// capture stores a running sandbox's memory, checkpoints its disks, and passes the snapshot to commit. It leaves the
// guest stopped if it succeeds, and running if it fails.
func (s *session) capture(commit func(*record.Snapshot) error) error {
	snapshot := &record.Snapshot{Checkpoint: "pause-" + newID()[:12]}
	freezeErr := s.callAgent(guest.Request{Freeze: s.wakeID})
	snapshot.Synced = freezeErr == nil
	if freezeErr != nil {
		s.log.Warn("the guest did not write its page cache back, "+
			"so those writes are only in its stored memory", "error", freezeErr)
	}
	ctx, cancel := context.WithTimeout(context.Background(), captureTimeout)
	defer cancel()
	workspaces, err := s.suspendWorkspaces(ctx, snapshot)
	if err != nil {
		s.resumeAfterCapture()
		return fmt.Errorf("store the state of %s: %w", s.name, err)
	}
	err = s.vm.Capture(ctx, func(captured vmm.Capture) error {
		if err := s.storeCapture(ctx, captured, workspaces, snapshot); err != nil {
			// This comes before the guest runs, since its next write may need the space.
			s.logFailure(s.resetMachine(context.Background()))
			s.dropCheckpoints(s.mappedCheckpoint)
			return err
		}
		err := commit(snapshot)
		if err != nil {
			s.dropCheckpoints(snapshot.GetCheckpoint()) // A commit that has failed may yet take effect.
		}
		return err
	})
	if err == nil {
		return nil
	}
	s.resumeAfterCapture()
	if errors.Is(err, vmm.ErrUnsavableDevice) {
		return refused("%s cannot be paused or forked, since %w; stop it to keep its files", s.name, err)
	}
	return fmt.Errorf("store the memory of %s: %w", s.name, err)
}

// storeCapture writes the machine disk, checkpoints both disks, and completes the snapshot.
func (s *session) storeCapture(
	ctx context.Context, captured vmm.Capture, workspaces []byte, snapshot *record.Snapshot,
) error {
	digest := sha256.Sum256(captured.State)
	snapshot.StateSize, snapshot.StateSha256 = int64(len(captured.State)), digest[:]
	snapshot.VmmVersion, snapshot.WorkingSet = captured.Version, captured.Memory.WorkingSet
	var both errgroup.Group
	both.Go(func() (err error) {
		snapshot.RootCreated, err = s.checkpoint(ctx, s.name, snapshot.GetCheckpoint())
		return err
	})
	pages, err := s.storeMachine(ctx, captured, workspaces)
	if err == nil {
		snapshot.MachineCreated, err = s.checkpoint(ctx, s.machineDisk(), snapshot.GetCheckpoint())
	}
	if err = cmp.Or(both.Wait(), err); err != nil {
		return err
	}
	s.pages, s.pagesCheckpoint = pages, snapshot.GetCheckpoint()
	return nil
}

// resumeAfterCapture lets the guest run again after a capture. It kills a VM that cannot be resumed.
func (s *session) resumeAfterCapture() {
	ctx, cancel := context.WithTimeout(context.Background(), agentTimeout)
	defer cancel()
	if err := s.vm.Run(ctx); err != nil {
		s.logFailure(err)
		s.vm.Process().Kill()
	} else {
		s.logFailure(s.resumeWorkspaces())
		s.logFailure(s.callAgent(s.wakeRequest(nil)))
	}
}

func (b *box) checkpoint(ctx context.Context, disk, name string) (*timestamppb.Timestamp, error) {
	made, err := b.store.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{
		Disk: disk, Name: name, Message: "goes with a sandbox's memory", Labels: map[string]string{OwnLabel: b.name},
	})
	return made.GetCheckpoint().GetCreated(), err
}

// storeMachine writes a capture to the machine disk, and returns the sums of what that then holds.
func (s *session) storeMachine(
	ctx context.Context, captured vmm.Capture, workspaces []byte,
) (pages *pageSums, err error) {
	disk, err := s.store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: s.machineDisk()})
	if err := ignoreCode(connect.CodeNotFound, err); err != nil { // Opening a disk that has gone says what to do.
		return nil, err
	}
	if disk.GetDisk().GetEdited() || disk.GetDisk().GetParent() != s.machineDisk()+"@"+s.pagesCheckpoint {
		if err := s.resetMachine(ctx); err != nil {
			return nil, err
		}
	}
	image, err := s.openMachine(ctx, s.machineDisk())
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, image.Close()) }()
	if _, err := image.WriteAt(captured.State, stateAt); err != nil {
		return nil, err
	}
	if len(workspaces) > 0 {
		if _, err := image.WriteAt(workspaces, workspacesAt); err != nil {
			return nil, err
		}
	}
	pages = s.pages
	if pages == nil {
		pages = newPageSums(s.settings().GetMemory(), s.mappedCheckpoint != "")
	}
	s.pages, s.pagesCheckpoint = nil, ""
	return pages, pages.store(image, captured.Memory)
}

// resetMachine makes the machine disk hold only the memory that the VM has mapped, if any.
func (s *session) resetMachine(ctx context.Context) error {
	s.pages, s.pagesCheckpoint = nil, ""
	if s.mappedCheckpoint == "" {
		return s.clearMemory(ctx)
	}
	undone, err := s.store.Rollback(ctx,
		&coppicev1.RollbackRequest{Ref: s.machineDisk() + "@" + s.mappedCheckpoint, Force: true})
	if err != nil {
		return err
	}
	s.pagesCheckpoint = s.mappedCheckpoint
	_, err = s.store.Remove(ctx, &coppicev1.RemoveRequest{
		Ref: s.machineDisk() + "@" + undone.GetSaved().GetName(), Purge: true, NoWait: true,
	})
	return err
}

func (b *box) clearMemory(ctx context.Context) error {
	image, err := b.openMachine(ctx, b.machineDisk())
	if err != nil {
		return err
	}
	err = image.Punch(stateAt, memoryAt+b.settings().GetMemory()-stateAt)
	return errors.Join(err, image.Close())
}

// dropCheckpoints removes the checkpoints of earlier captures. One that is in use, such as the one that the VM has
// mapped, stays until the next call.
func (b *box) dropCheckpoints(keep string) {
	b.dropWorkspaceCheckpoints(keep)
	for _, disk := range []string{b.name, b.machineDisk()} {
		all, _ := b.store.ListCheckpoints(context.Background(), &coppicev1.ListCheckpointsRequest{Disk: disk})
		for _, c := range all.GetCheckpoints() {
			if c.GetLabels()[OwnLabel] == b.name && c.GetName() != keep && !c.GetGood() && !c.GetImage() {
				request := &coppicev1.RemoveRequest{Ref: disk + "@" + c.GetName(), Purge: true, NoWait: true}
				// With nothing to keep, no VM has its memory mapped, but one whose host died may still hold a lease.
				request.Force = keep == "" && disk == b.machineDisk()
				_, _ = b.store.Remove(context.Background(), request)
			}
		}
	}
}

// forgetMemory frees the space of the stored memory of a sandbox that has no snapshot.
func (b *box) forgetMemory(ctx context.Context) error {
	b.dropCheckpoints("")
	return b.clearMemory(ctx)
}

// coldStart says how to start a paused sandbox without its memory.
func (b *box) coldStart() string {
	if b.isTemplate() {
		return "Remove the template " + b.rec.GetTemplateName() + ", and create it again"
	}
	return fmt.Sprintf("To boot from its files and lose its processes, "+
		"run 'coppice sandbox stop %[1]s' and 'coppice sandbox start %[1]s'", b.name)
}

// explainVersion adds to the error of a resume that failed under another VMM than the one that saved the snapshot.
func (b *box) explainVersion(ctx context.Context, runtime vmm.Runtime, err error) error {
	saved, present := b.rec.GetSnapshot().GetVmmVersion(), runtime.Version(ctx)
	switch {
	case present == "" || saved == present:
		return err
	case saved == "":
		return refused("%w\nIts memory may have been stored by another version than %s. %s",
			err, present, b.coldStart())
	}
	return refused("%w\nIts memory was stored by %s, and this machine has %s. To resume it, use %[2]s. %[4]s",
		err, saved, present, b.coldStart())
}

func (b *box) mismatch(what, otherwise string) error {
	return refused("the memory of %s does not match its disks: %s. %s%s", b.name, what, otherwise, b.coldStart())
}

// verifyCheckpoints refuses a snapshot unless both of its checkpoints are the ones that were made for it.
func (b *box) verifyCheckpoints(ctx context.Context, snapshot *record.Snapshot) error {
	for disk, created := range map[string]*timestamppb.Timestamp{
		b.name: snapshot.GetRootCreated(), b.machineDisk(): snapshot.GetMachineCreated(),
	} {
		all, err := b.store.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{Disk: disk})
		if err := ignoreCode(connect.CodeNotFound, err); err != nil {
			return err
		}
		if !slices.ContainsFunc(all.GetCheckpoints(), func(c *coppicev1.Checkpoint) bool {
			return c.GetName() == snapshot.GetCheckpoint() && proto.Equal(c.GetCreated(), created)
		}) {
			return b.mismatch(fmt.Sprintf("%s@%s has been removed", disk, snapshot.GetCheckpoint()), "")
		}
	}
	return nil
}

// verify refuses a paused sandbox's snapshot unless it has its checkpoints, and the root disk has not changed since.
func (b *box) verify(ctx context.Context) error {
	if err := b.verifyCheckpoints(ctx, b.rec.GetSnapshot()); err != nil {
		return err
	}
	paired, remedy := b.rec.GetSandbox().GetCheckpoint(), "coppice rollback"
	if b.rec.GetCheckpoints()[b.rec.GetSnapshot().GetCheckpoint()] != nil { // Its workspaces may need that too.
		remedy = "coppice sandbox rollback"
	}
	diff, err := b.store.Diff(ctx, &coppicev1.DiffRequest{From: paired, To: b.name})
	if err != nil {
		return err
	}
	defer func() { _ = diff.Close() }()
	for diff.Receive() {
		if part := diff.Msg(); len(part.GetRanges()) > 0 || part.GetSize() != part.GetOldSize() {
			return b.mismatch("its root disk has changed since it was paused",
				fmt.Sprintf("To resume it, first run '%s %s'. ", remedy, paired))
		}
	}
	return diff.Err()
}

// addSnapshot changes a spec so that the VM starts from the sandbox's stored memory. The machine disk must stay open
// for as long as the VM has a MemoryFile.
func (s *session) addSnapshot(spec *vmm.Spec, machine blockDisk) error {
	snapshot := s.rec.GetSnapshot()
	spec.State = make([]byte, snapshot.GetStateSize())
	if _, err := machine.ReadAt(spec.State, stateAt); err != nil {
		return err
	}
	if digest := sha256.Sum256(spec.State); !bytes.Equal(digest[:], snapshot.GetStateSha256()) {
		return s.mismatch("the disk that holds its memory has been changed", "")
	}
	s.pagesCheckpoint = snapshot.GetCheckpoint()
	if len(spec.Devices) == 0 {
		id := memoryIDOf(s.tenant, snapshot)
		file, release, err := s.h.memoryFiles.open(id, machine, spec.MemoryBytes, s.log)
		if err == nil {
			spec.MemoryFile, spec.WorkingSet = file, snapshot.GetWorkingSet()
			s.mappedCheckpoint, s.releaseMemory = snapshot.GetCheckpoint(), release
			return nil
		}
		s.h.mappingWarning.Do(func() {
			s.h.opts.Log.Warn("stored memory cannot be mapped, so each resume loads all of it", "error", err)
		})
	}
	s.pages = newPageSums(spec.MemoryBytes, false)
	spec.Memory = func(f *os.File) error { return s.pages.load(machine, f) }
	return nil
}
