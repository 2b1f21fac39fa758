package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"strings"
	"time"
	"unicode"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

const (
	defaultMemory, minMemory, maxMemory = 256 << 20, 64 << 20, 1 << 40
	maxCPUs                             = 32
	maxBootArgs                         = 1024
)

type createStream = connect.ClientStream[coppicev1.CreateSandboxRequest]

var errIncompleteStream = invalid("the stream must describe the sandbox, then send its files, and then set end")

// CreateSandbox leaves nothing behind if it fails.
func (h service) CreateSandbox(ctx context.Context, stream *createStream) (*coppicev1.CreateSandboxResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), errIncompleteStream)
	}
	c, r := callerOf(ctx), stream.Msg()
	settings, err := h.completeSettings(c, r.GetSettings())
	if err != nil {
		return nil, err
	}
	rec := &record.Record{Sandbox: &coppicev1.Sandbox{Settings: settings}}
	if err := engine.CheckName(r.GetName()); err != nil {
		return nil, err
	}
	if err := changeRules(c, rec, &coppicev1.SetEgressRequest{Allow: r.GetAllow()}); err != nil {
		return nil, err
	}
	branched, err := c.CreateBranch(ctx, &coppicev1.CreateBranchRequest{
		Source: r.GetSource(), Name: r.GetName(), Image: r.GetImage(),
	})
	if err != nil {
		return nil, err
	}
	made, err := h.registerSandboxes(ctx, branched.GetDisks(), rec, createdReport(r.GetSource()),
		func(boxes []*box) error {
			if err := checkMachine(); err != nil {
				return err
			}
			if branched.GetDisks()[0].GetKind() != string(engine.KindBlock) {
				return invalid("%s is a files disk, but a sandbox needs a block disk that holds ext4", r.GetSource())
			}
			if err := boxes[0].receiveBootFiles(ctx, stream); err != nil {
				return err
			}
			return boxes[0].launch(ctx)
		})
	if err != nil {
		return nil, err
	}
	return &coppicev1.CreateSandboxResponse{Sandbox: made[0]}, nil
}

// completeSettings checks settings, and fills in their defaults.
func (h *Host) completeSettings(c caller, given *coppicev1.SandboxSettings) (*coppicev1.SandboxSettings, error) {
	s := cmp.Or(proto.CloneOf(given), &coppicev1.SandboxSettings{})
	s.Runtime = strings.ToLower(strings.TrimSpace(s.GetRuntime()))
	s.Cpus = cmp.Or(s.GetCpus(), 1)
	s.Memory = cmp.Or(s.GetMemory(), defaultMemory)
	badTime := func(d *durationpb.Duration) bool { return d.AsDuration() != 0 && d.AsDuration() < time.Second }
	switch {
	case h.runtimes[s.GetRuntime()] == nil:
		return nil, invalid("the runtime must be firecracker or qemu, not %.40q", s.GetRuntime())
	case s.GetCpus() < 1 || s.GetCpus() > maxCPUs:
		return nil, invalid("a sandbox must have 1 to %d CPUs", maxCPUs)
	case s.GetMemory() < minMemory || s.GetMemory() > maxMemory:
		return nil, invalid("a sandbox must have from 64 MiB to 1 TiB of memory")
	case len(s.GetBootArgs()) > maxBootArgs || strings.ContainsFunc(s.GetBootArgs(), unicode.IsControl):
		return nil, invalid("boot arguments must be one line of at most %d bytes", maxBootArgs)
	case badTime(s.GetIdle()) || badTime(s.GetSessionLimit()):
		return nil, invalid("an idle time or a session limit must be at least a second")
	case len(s.GetDevices()) > 0 && s.GetRuntime() != "qemu":
		return nil, invalid("only the runtime qemu takes devices")
	}
	s.Memory = (s.GetMemory() + chunkSize - 1) / chunkSize * chunkSize
	if len(s.GetDevices()) > 0 {
		return s, c.require(mayAdminister, "a device")
	}
	return s, c.require(mayWrite, "")
}

func newID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // rand.Read never fails.
	return hex.EncodeToString(id[:])
}

// registerSandboxes records a stopped sandbox for each new root disk, as a copy of template, and calls finish to do the
// rest. If anything fails, it removes them all, with their root disks.
func (h *Host) registerSandboxes(
	ctx context.Context, roots []*coppicev1.Disk, template *record.Record, why *report, finish func([]*box) error,
) (made []*coppicev1.Sandbox, err error) {
	c, cleanupCtx := callerOf(ctx), context.WithoutCancel(ctx)
	var boxes []*box
	for _, root := range roots {
		unlock, lockErr := h.lock(cleanupCtx, c.key(root.GetName()))
		err = cmp.Or(err, lockErr)
		if lockErr == nil {
			defer unlock()
		}
		b, boxErr := h.newBox(c.key(root.GetName()), recordFor(root, template, why))
		if boxErr != nil {
			return nil, boxErr
		}
		boxes = append(boxes, b)
		if err == nil {
			err = h.discardIfStale(ctx, b.key)
		}
		if err == nil {
			err = b.update(func(*record.Record) {})
		}
	}
	if err == nil {
		err = finish(boxes)
	}
	for _, b := range boxes {
		if err == nil {
			made = append(made, b.describe())
		} else {
			_, removeErr := b.store.Remove(cleanupCtx,
				&coppicev1.RemoveRequest{Ref: b.name, Force: true, Purge: true, NoWait: true})
			b.logFailure(errors.Join(removeErr, b.discard(cleanupCtx)))
		}
	}
	return made, err
}

func recordFor(root *coppicev1.Disk, template *record.Record, why *report) *record.Record {
	rec, name := proto.CloneOf(template), root.GetName()
	rec.Version, rec.Id = recordVersion, newID()
	rec.Sandbox.Name, rec.Sandbox.Created = name, root.GetCreated()
	rec.Sandbox.MachineDisk = name[:min(len(name), 44)] + "-vm-" + rec.GetId()[:12]
	markEnded(rec, stateStopped, why)
	return rec
}

// receiveBootFiles creates the machine disk, and writes the stream's kernel and initrd to it. The stream's first
// message must have been received.
func (b *box) receiveBootFiles(ctx context.Context, stream *createStream) error {
	if _, err := b.store.CreateDisk(ctx, &coppicev1.CreateDiskRequest{
		Name:   b.machineDisk(),
		Kind:   string(engine.KindBlock),
		Size:   memoryAt + b.settings().GetMemory(),
		Labels: map[string]string{ownLabel: b.name},
	}); err != nil {
		return err
	}
	image, err := attach.OpenImage(ctx, b.store, b.machineDisk())
	if err != nil {
		return err
	}
	var kernel, initrd int64
	add := func(at int64, size *int64, data []byte) error {
		*size += int64(len(data))
		if *size > maxBootFile {
			return invalid("a kernel or an initrd must be at most %d MiB", maxBootFile>>20)
		}
		_, err := image.WriteAt(data, at+*size-int64(len(data)))
		return err
	}
	for err == nil {
		part := stream.Msg()
		if err = add(kernelAt, &kernel, part.GetKernel()); err != nil {
			break
		}
		err = add(initrdAt, &initrd, part.GetInitrd())
		if err != nil || part.GetEnd() {
			break
		}
		if !stream.Receive() {
			err = cmp.Or(stream.Err(), errIncompleteStream)
		}
	}
	closeErr := image.Close()
	if err = cmp.Or(err, closeErr); err != nil {
		return err
	}
	if kernel == 0 {
		return invalid("the kernel is empty")
	}
	return b.update(func(rec *record.Record) { rec.KernelSize, rec.InitrdSize = kernel, initrd })
}
