package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// These are a sandbox's states.
const stateRunning, statePaused, stateStopped, stateDied = "running", "paused", "stopped", "died"

// box is a sandbox as one request sees it. A caller must hold the sandbox's lock to change it.
type box struct {
	key
	h     *Host
	store *client.Client // a client with the operator's rights, in the sandbox's tenant
	log   *slog.Logger
	rec   *record.Record // replaced at each change, and never modified
}

func (h *Host) newBox(k key, rec *record.Record) (*box, error) {
	store, err := h.operator(k.tenant)
	return &box{key: k, h: h, store: store, log: h.opts.Log.With("sandbox", k.name, "tenant", k.tenant), rec: rec}, err
}

func (b *box) state() string                        { return b.rec.GetSandbox().GetState() }
func (b *box) settings() *coppicev1.SandboxSettings { return b.rec.GetSandbox().GetSettings() }
func (b *box) machineDisk() string                  { return b.rec.GetSandbox().GetMachineDisk() }
func (b *box) isTemplate() bool                     { return b.rec.GetTemplateName() != "" }

func (b *box) logFailure(err error) {
	if err != nil {
		b.log.Error("cannot finish changing the sandbox's state", "error", err)
	}
}

// update saves a changed copy of the record. It takes no context, so that a caller who gives up cannot interrupt it.
func (b *box) update(change func(*record.Record)) error {
	next := proto.CloneOf(b.rec)
	change(next)
	return b.save(next)
}

func (b *box) save(next *record.Record) error {
	if err := b.h.records.save(context.Background(), b.key, next); err != nil {
		return err
	}
	if state := next.GetSandbox().GetState(); state != b.state() {
		b.log.Info("sandbox "+state, "event", next.GetSandbox().GetReport().GetEvent(),
			"detail", next.GetSandbox().GetReport().GetDetail())
	}
	b.rec = next
	if s := b.h.session(b.key); s != nil {
		s.currentRecord.Store(next)
	}
	return nil
}

// find returns the sandbox of a root disk.
func (h *Host) find(ctx context.Context, k key, root *coppicev1.GetDiskResponse) (b *box, err error) {
	var rec *record.Record
	// A save that failed may yet have taken effect, and must not hide a running session.
	if s := h.session(k); s != nil {
		rec = s.currentRecord.Load()
	} else if rec, err = h.records.load(ctx, k); err != nil {
		return nil, err
	}
	if !belongsTo(rec, root) {
		return nil, errNoSandbox(k.name)
	}
	if rec.GetSandbox().GetState() == stateRunning && h.hostIsDead(rec, root) {
		rec = proto.CloneOf(rec)
		markEnded(rec, stateDied, hostDiedReport(rec, root))
	}
	return h.newBox(k, rec)
}

func belongsTo(rec *record.Record, root *coppicev1.GetDiskResponse) bool {
	return rec != nil && proto.Equal(rec.GetSandbox().GetCreated(), root.GetDisk().GetCreated())
}

// hostIsDead reports whether the host that ran a sandbox has gone. For another node, it judges by the root disk's
// lease.
func (h *Host) hostIsDead(rec *record.Record, root *coppicev1.GetDiskResponse) bool {
	if rec.GetSandbox().GetNode() == h.opts.Node {
		return rec.GetRunBy() != h.runID
	}
	return !slices.ContainsFunc(root.GetDisk().GetSessions(), (*coppicev1.Session).GetExclusive)
}

// findRecord returns a sandbox or a template over which the caller has a right.
func (h *Host) findRecord(ctx context.Context, name string, want right) (*box, error) {
	c := callerOf(ctx)
	root, err := c.authorize(ctx, name, want)
	if err != nil {
		return nil, err
	}
	return h.find(ctx, c.key(name), root)
}

// findReadable returns a sandbox that the caller may read. It does not wait for a change that is in progress.
func (h *Host) findReadable(ctx context.Context, name string) (*box, error) {
	b, err := h.findRecord(ctx, name, mayRead)
	if err == nil && b.isTemplate() {
		return nil, errNoSandbox(name)
	}
	return b, err
}

// lockSandbox locks and returns a sandbox over which the caller has a right. The session is nil unless the sandbox is
// running.
func (h *Host) lockSandbox(
	ctx context.Context, name string, want right,
) (b *box, s *session, unlock func(), err error) {
	c := callerOf(ctx)
	if unlock, err = h.lock(ctx, c.key(name)); err != nil {
		return nil, nil, nil, err
	}
	root, err := c.authorize(ctx, name, want)
	s = h.session(c.key(name))
	if err == nil && s != nil && s.endIfDead() {
		s = nil
	}
	if err == nil {
		b, err = h.find(ctx, c.key(name), root)
	}
	switch {
	case err != nil:
	case b.isTemplate():
		err = errNoSandbox(name)
	case s != nil:
		b = s.box
	case b.state() != stateRunning:
	case b.rec.GetSandbox().GetNode() != h.opts.Node:
		err = refused("%s is running on node %s, so send the command to that node", name, b.rec.GetSandbox().GetNode())
	default: // The VM has ended, but that could not be recorded at the time.
		err = b.update(func(rec *record.Record) { markEnded(rec, stateDied, vmDiedReport("its end was not recorded")) })
	}
	if err != nil {
		unlock()
	}
	return b, s, unlock, err
}

// discard removes everything of a sandbox whose root disk has gone. The record goes last, since it names the rest.
func (b *box) discard(ctx context.Context) error {
	if s := b.h.session(b.key); s != nil {
		s.release(failure(connect.CodeAborted, "%s was removed", b.name))
	}
	b.revokeLeftTokens()
	b.dropWorkspaceCheckpoints("")
	for _, named := range b.rec.GetCheckpoints() { // Like those of the root disk, these can be restored for a while.
		b.removeWorkspaceCheckpoints(ctx, named, false)
	}
	_, err := b.store.Remove(ctx, &coppicev1.RemoveRequest{
		Ref: b.machineDisk(), Force: true, Purge: true, NoWait: true,
	})
	if err = errors.Join(ignoreCode(connect.CodeNotFound, err), b.saveSecrets(nil)); err != nil {
		return err
	}
	return b.h.records.remove(ctx, b.key)
}

// discardIfStale removes what is left of a sandbox whose root disk was removed directly, or with its tenant. The caller
// must hold the sandbox's lock.
func (h *Host) discardIfStale(ctx context.Context, k key) error {
	rec, err := h.records.load(ctx, k)
	if rec == nil {
		return err
	}
	b, err := h.newBox(k, rec)
	if err != nil {
		return err
	}
	root, err := b.store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: k.name})
	if err := ignoreCode(connect.CodeNotFound, err); err != nil || belongsTo(rec, root) {
		return err
	}
	return b.discard(ctx)
}
