package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// bootTimeout is long enough for an emulated guest on a busy host.
const bootTimeout = 3 * time.Minute

// maxClockLag is how far behind a guest's clock may have been set before it is set again.
const maxClockLag = 500 * time.Millisecond

func checkMachine() error {
	if runtime.GOARCH != "amd64" {
		return refused("sandboxes run only on x86-64")
	}
	if os.Geteuid() != 0 {
		return refused("sandboxes need a server that runs as root, to attach their disks and make their networks")
	}
	return nil
}

// launch resumes a sandbox that is paused, and boots any other. If it fails, the record is as it was.
func (b *box) launch(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(b.h.closing, func() { cancel(context.Cause(b.h.closing)) })()
	if err := checkMachine(); err != nil {
		return err
	}
	if err := b.undoUnfinishedTry(ctx); err != nil {
		return err
	}
	if err := b.h.reserve(b.settings().GetMemory()); err != nil {
		return err
	}
	s := newSession(b)
	err = s.admit(ctx)
	if err == nil {
		err = s.prepare(ctx)
	}
	if err == nil {
		err = s.begin(ctx)
	}
	if err == nil {
		err = s.startClock()
	}
	if err != nil {
		s.release(err)
		if s.recordTouched {
			b.logFailure(b.update(func(*record.Record) {}))
		}
		return fmt.Errorf("start %s: %w", b.name, cmp.Or(context.Cause(b.h.closing), err))
	}
	s.currentRecord.Store(s.rec)
	b.h.mu.Lock()
	defer b.h.mu.Unlock()
	b.h.running[b.key] = s
	go s.watch()
	return nil
}

// prepare sets up everything that the guest needs, and makes no lasting change.
func (s *session) prepare(ctx context.Context) (err error) {
	if err := s.attachRoot(ctx); err != nil {
		return err
	}
	machine := s.machineDisk()
	if s.state() == statePaused {
		machine, err = machine+"@"+s.rec.GetSnapshot().GetCheckpoint(), s.verify(ctx)
	}
	if err != nil {
		return err
	}
	if s.machine, err = s.openMachine(ctx, machine); err != nil {
		return err
	}
	if err := s.openWorkspaces(ctx); err != nil {
		return err
	}
	if err := s.connect(ctx); err != nil {
		return err
	}
	settings := s.settings()
	spec := vmm.Spec{
		CPUs:        int(settings.GetCpus()),
		MemoryBytes: settings.GetMemory(),
		BootArgs:    settings.GetBootArgs(),
		Devices:     settings.GetDevices(),
		Disk:        s.root.Info().Device,
		Network:     s.network,
		Folder:      s.folder(),
		Kernel:      bootFile(s.machine, kernelAt, s.rec.GetKernelSize()),
		Initrd:      bootFile(s.machine, initrdAt, s.rec.GetInitrdSize()),
	}
	err = os.MkdirAll(spec.Folder, 0o700)
	if err == nil && s.state() == statePaused {
		err = s.addSnapshot(&spec, s.machine)
	}
	if err != nil {
		return err
	}
	monitor := s.h.runtimes[settings.GetRuntime()]
	s.vm, err = monitor.Launch(ctx, spec)
	if err != nil && spec.State != nil {
		return s.explainVersion(ctx, monitor, err)
	}
	if err != nil {
		return err
	}
	if spec.MemoryFile == nil {
		s.closeMachine()
	}
	if err := s.vm.Process().CPULimitErr(); err != nil {
		s.h.cpuLimitWarning.Do(func() { s.h.opts.Log.Warn("sandboxes' CPU time is not limited", "error", err) })
	}
	return nil
}

func (s *session) folder() string { return filepath.Join(s.h.vmFolders(), s.rec.GetId()) }

// whenFree retries open until the lease of a dead host has had time to expire. The host may have died in the middle of
// a pause or a resume.
func whenFree[T any](open func() (T, error)) (T, error) {
	for deadline := time.Now().Add(engine.LeaseTime + 2*time.Second); ; time.Sleep(watchInterval) {
		if opened, err := open(); !errors.Is(err, engine.ErrBusy) || time.Now().After(deadline) {
			return opened, err
		}
	}
}

// openMachine opens the machine disk, or a checkpoint of it.
func (b *box) openMachine(ctx context.Context, ref string) (*attach.Image, error) {
	image, err := whenFree(func() (*attach.Image, error) { return attach.OpenImage(ctx, b.store, ref) })
	if errors.Is(err, engine.ErrNotFound) {
		return nil, refused("%s, which held its kernel, has been removed; to keep using its files, "+
			"create another sandbox from the disk %s", ref, b.name)
	}
	return image, err
}

func (s *session) attachRoot(ctx context.Context) (err error) {
	s.root, err = whenFree(func() (*attach.Attachment, error) {
		return attach.Attach(ctx, s.store, s.name, attach.Options{})
	})
	if err != nil || s.state() == statePaused {
		return err
	}
	now, err := s.h.records.load(ctx, s.key)
	if now.GetSnapshot() != nil {
		return refused("another node has just paused it; try again")
	}
	return err
}

// connect makes the sandbox's network, and its proxy.
func (s *session) connect(ctx context.Context) (err error) {
	if s.authority, err = s.h.proxyAuthority(ctx); err != nil {
		return err
	}
	policy, err := s.policy()
	if err != nil {
		return err
	}
	if s.network, err = vmm.NewNetwork(); err != nil {
		return err
	}
	l, err := s.network.ListenForProxy()
	if err == nil {
		s.proxy = egress.Serve(l, policy, s.authority, s.log)
	}
	return err
}

// begin runs the guest, and returns once its agent has given it its identity.
func (s *session) begin(ctx context.Context) error {
	s.recordTouched = true
	if err := s.recordWithinLimits(ctx, func(rec *record.Record) {
		rec.RunBy, rec.Snapshot = s.h.runID, nil
		rec.Sandbox.State, rec.Sandbox.Node, rec.Sandbox.Checkpoint = stateRunning, s.h.opts.Node, ""
		rec.Sandbox.Report.StartedAt = timestamppb.Now()
		s.recordTokens(rec)
	}); err != nil {
		return err
	}
	identity, err := s.identity(s.rec.GetSandbox())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout,
		fmt.Errorf("the guest's agent has not answered in %v", bootTimeout))
	defer cancel()
	if err := s.vm.Run(ctx); err != nil {
		return err
	}
	return s.vm.Process().Explain(s.wakeInNewVM(ctx, identity))
}

// wakeInNewVM lets commands run only once the guest has dropped what it had cached of its workspaces.
func (s *session) wakeInNewVM(ctx context.Context, identity *guest.Identity) error {
	if err := s.connectWorkspaces(ctx, true); err != nil {
		return err
	}
	conn, err := s.dial(ctx)
	if err != nil {
		return err
	}
	sent := time.Now()
	woken, err := exchange(ctx, conn, s.wakeRequest(identity))
	if err == nil && time.Since(sent) > maxClockLag { // It may have been loading pages before it set its clock.
		err = s.callAgent(s.wakeRequest(nil))
	}
	if err != nil {
		return err
	}
	s.began, s.agentVersion = time.Now(), woken.Version
	return s.mountNewWorkspaces(ctx, woken)
}

func (s *session) identity(sandbox *coppicev1.Sandbox) (*guest.Identity, error) {
	entropy := make([]byte, 64)
	_, _ = rand.Read(entropy) // rand.Read never fails.
	report, err := result.JSON(result.SandboxReportOf(sandbox.GetReport()))
	return &guest.Identity{
		Hostname:  s.name,
		MachineID: s.rec.GetId(),
		Entropy:   entropy,
		Authority: s.authority.Certificate(),
		Report:    string(report),
	}, err
}

func (s *session) wakeRequest(identity *guest.Identity) guest.Request {
	s.wakeID = rand.Text()
	return guest.Request{Wake: &guest.Wake{ID: s.wakeID, Identity: identity}}
}
