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

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// ownLabel is on the checkpoints and the machine disks that a host makes. Its value is the sandbox's name.
const ownLabel = "coppice.sandbox"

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
	err := s.vm.Capture(ctx, func(state []byte, memory *os.File) error {
		digest := sha256.Sum256(state)
		snapshot.StateSize, snapshot.StateSha256 = int64(len(state)), digest[:]
		var both errgroup.Group
		both.Go(func() (err error) {
			snapshot.RootCreated, err = s.checkpoint(ctx, s.name, snapshot.GetCheckpoint())
			return err
		})
		pages, err := s.storeMachine(ctx, state, memory)
		if err == nil {
			snapshot.MachineCreated, err = s.checkpoint(ctx, s.machineDisk(), snapshot.GetCheckpoint())
		}
		if err = cmp.Or(both.Wait(), err); err != nil {
			return err
		}
		s.pages, s.pagesCheckpoint = pages, snapshot.GetCheckpoint()
		return commit(snapshot)
	})
	if err != nil {
		s.resumeAfterCapture()
		s.dropCheckpoints(s.pagesCheckpoint)
		return fmt.Errorf("store the memory of %s: %w", s.name, err)
	}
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
		s.logFailure(s.callAgent(s.wakeRequest(nil)))
	}
}

func (b *box) checkpoint(ctx context.Context, disk, name string) (*timestamppb.Timestamp, error) {
	made, err := b.store.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{
		Disk: disk, Name: name, Message: "goes with a sandbox's memory", Labels: map[string]string{ownLabel: b.name},
	})
	return made.GetCheckpoint().GetCreated(), err
}

func (s *session) storeMachine(ctx context.Context, state []byte, memory *os.File) (pages pageSums, err error) {
	image, err := s.openMachine(ctx, s.machineDisk())
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, image.Close()) }()
	disk, err := s.store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: s.machineDisk()})
	if err != nil {
		return nil, err
	}
	pages, s.pages = s.pages, nil
	if pages == nil || disk.GetDisk().GetEdited() ||
		disk.GetDisk().GetParent() != s.machineDisk()+"@"+s.pagesCheckpoint {
		pages, err = newPageSums(s.settings().GetMemory()), s.clearMemory(image)
	}
	if err == nil {
		_, err = image.WriteAt(state, stateAt)
	}
	if err != nil {
		return nil, err
	}
	return pages, pages.store(image, memory)
}

func (b *box) clearMemory(disk blockDisk) error {
	return disk.Punch(stateAt, memoryAt+b.settings().GetMemory()-stateAt)
}

// dropCheckpoints removes the checkpoints of earlier captures. One that is in use stays until the next call.
func (b *box) dropCheckpoints(keep string) {
	for _, disk := range []string{b.name, b.machineDisk()} {
		all, _ := b.store.ListCheckpoints(context.Background(), &coppicev1.ListCheckpointsRequest{Disk: disk})
		for _, c := range all.GetCheckpoints() {
			if c.GetLabels()[ownLabel] == b.name && c.GetName() != keep && !c.GetGood() && !c.GetImage() {
				request := &coppicev1.RemoveRequest{Ref: disk + "@" + c.GetName(), Purge: true, NoWait: true}
				_, _ = b.store.Remove(context.Background(), request)
			}
		}
	}
}

// forgetMemory frees the space of the stored memory of a sandbox that has no snapshot.
func (b *box) forgetMemory(ctx context.Context) error {
	b.dropCheckpoints("")
	image, err := b.openMachine(ctx, b.machineDisk())
	if err != nil {
		return err
	}
	err = b.clearMemory(image)
	return errors.Join(err, image.Close())
}

func (b *box) mismatch(what, otherwise string) error {
	return refused("the memory of %s does not match its disks: %s. "+
		"%sTo boot from its files and lose its processes, stop it and start it", b.name, what, otherwise)
}

// verify refuses a snapshot unless both of its checkpoints are the ones that were made for it, and the root disk has
// not changed since.
func (b *box) verify(ctx context.Context) error {
	snapshot := b.rec.GetSnapshot()
	for disk, created := range map[string]*timestamppb.Timestamp{
		b.name: snapshot.GetRootCreated(), b.machineDisk(): snapshot.GetMachineCreated(),
	} {
		all, err := b.store.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{Disk: disk})
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(all.GetCheckpoints(), func(c *coppicev1.Checkpoint) bool {
			return c.GetName() == snapshot.GetCheckpoint() && proto.Equal(c.GetCreated(), created)
		}) {
			return b.mismatch(fmt.Sprintf("%s@%s has been removed", disk, snapshot.GetCheckpoint()), "")
		}
	}
	paired := b.rec.GetSandbox().GetCheckpoint()
	diff, err := b.store.Diff(ctx, &coppicev1.DiffRequest{From: paired, To: b.name})
	if err != nil {
		return err
	}
	defer func() { _ = diff.Close() }()
	for diff.Receive() {
		if part := diff.Msg(); len(part.GetRanges()) > 0 || part.GetSize() != part.GetOldSize() {
			return b.mismatch("its root disk has changed since it was paused",
				fmt.Sprintf("To resume it, first run 'coppice rollback %s'. ", paired))
		}
	}
	return diff.Err()
}

// addSnapshot changes a spec so that the VM starts from the sandbox's stored memory.
func (s *session) addSnapshot(spec *vmm.Spec, machine blockDisk) error {
	snapshot := s.rec.GetSnapshot()
	spec.State = make([]byte, snapshot.GetStateSize())
	if _, err := machine.ReadAt(spec.State, stateAt); err != nil {
		return err
	}
	if digest := sha256.Sum256(spec.State); !bytes.Equal(digest[:], snapshot.GetStateSha256()) {
		return s.mismatch("the disk that holds its memory has been changed", "")
	}
	s.pages, s.pagesCheckpoint = newPageSums(spec.MemoryBytes), snapshot.GetCheckpoint()
	spec.Memory = func(f *os.File) error { return s.pages.load(machine, f) }
	return nil
}
