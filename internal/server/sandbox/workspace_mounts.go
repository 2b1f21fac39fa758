package sandbox

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/workspace"
)

// This file serves the workspaces of a running sandbox, and stores their states with its memory.

// workspacesAt is where a machine disk holds those states, one after another. They end before memoryAt.
const workspacesAt = stateAt + 128<<20

// workspaceMount is one of a session's workspaces.
type workspaceMount struct {
	*coppicev1.Workspace
	process   *workspace.Process
	access    *diskAccess
	isMounted bool // set once the guest has it
}

// diskAccess is a client whose token covers one disk or checkpoint, and no later one of the same name.
type diskAccess struct {
	*client.Client
	tokenID string
}

func (b *box) grantAccess(
	ctx context.Context, ref string, created *timestamppb.Timestamp, readOnly bool,
) (*diskAccess, error) {
	made, err := b.store.CreateToken(ctx, &coppicev1.CreateTokenRequest{Ref: &ref, ReadOnly: readOnly})
	if err != nil {
		return nil, err
	}
	access, opts := &diskAccess{tokenID: made.GetToken().GetId()}, b.h.opts.Server
	opts.Tenant, opts.Token = b.tenant, made.GetSecret()
	if err = requireSame(ctx, b.store, ref, created); err == nil {
		access.Client, err = client.New(opts)
	}
	if err != nil {
		b.revokeToken(access.tokenID)
		return nil, err
	}
	return access, nil
}

func (b *box) endAccess(access *diskAccess) {
	access.Close()
	b.revokeToken(access.tokenID)
}

// revokeToken does not wait for the bucket to have the change, since only this process ever knew the token's secret.
// If it fails, the sandbox's next start or its removal tries again.
func (b *box) revokeToken(id string) {
	const wait = 20 * time.Millisecond
	if id == "" {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(context.Background(), agentTimeout)
		defer cancel()
		_, _ = b.store.RevokeToken(ctx, &coppicev1.RevokeTokenRequest{Id: id})
	}()
	select {
	case <-done:
	case <-time.After(wait):
	}
}

// revokeLeftTokens revokes any tokens that the sandbox's last session has left, as when its host died.
func (b *box) revokeLeftTokens() {
	for _, disk := range b.rec.GetWorkspaceDisks() {
		b.revokeToken(disk.GetTokenId())
	}
}

// recordTokens changes a record to name the session's tokens.
func (s *session) recordTokens(rec *record.Record) {
	for _, m := range s.mounts {
		rec.WorkspaceDisks[m.GetPath()].TokenId = m.access.tokenID
	}
}

// openWorkspaces starts each workspace's process. The machine disk must be open.
func (s *session) openWorkspaces(ctx context.Context) error {
	s.revokeLeftTokens()
	mounts := make([]*workspaceMount, len(s.workspaces()))
	var all errgroup.Group
	for i, w := range s.workspaces() {
		all.Go(func() (err error) {
			mounts[i], err = s.openWorkspace(ctx, w)
			return err
		})
	}
	err := all.Wait()
	s.mounts = slices.DeleteFunc(mounts, func(m *workspaceMount) bool { return m == nil })
	return err
}

func (s *session) openWorkspace(ctx context.Context, w *coppicev1.Workspace) (*workspaceMount, error) {
	if err := s.verifyWorkspace(ctx, w); err != nil {
		return nil, err
	}
	saved, state, err := s.readWorkspaceState(w.GetPath())
	if err != nil {
		return nil, err
	}
	spec := workspace.Spec{
		ReadOnly: w.GetReadOnly(), State: state,
		Holder:  fmt.Sprintf("the sandbox %s, at %s", s.name, w.GetPath()),
		Machine: machine.Server(s.h.opts.Node),
	}
	if spec.Ref, err = engine.ParseRef(w.GetRef()); err != nil {
		return nil, err
	}
	spec.Earlier, _ = engine.ParseRef(saved.GetCheckpoint()) // It stays empty if there is none.
	m := &workspaceMount{Workspace: w, isMounted: saved != nil}
	if m.access, err = s.grantAccess(ctx, w.GetRef(), s.diskOf(w).GetCreated(), w.GetReadOnly()); err != nil {
		return nil, err
	}
	dialEarlier, endEarlier := s.lendCheckpoint(saved)
	defer endEarlier()
	if m.process, err = workspace.Start(spec, m.access.DialMount, dialEarlier, s.log); err != nil {
		s.endAccess(m.access)
		return nil, refused("the workspace %s: %w", w.GetRef(), err)
	}
	return m, nil
}

// lendCheckpoint lets a workspace's process read the checkpoint that was made with its state, until end is called.
func (b *box) lendCheckpoint(saved *record.WorkspaceState) (dial workspace.Dial, end func()) {
	var mu sync.Mutex
	var access *diskAccess
	hasEnded := false
	dial = func(ctx context.Context) (_ net.Conn, err error) {
		mu.Lock()
		defer mu.Unlock()
		if hasEnded || saved.GetCheckpoint() == "" {
			return nil, failure(connect.CodeNotFound, "there is no checkpoint to read")
		}
		if access == nil {
			if access, err = b.grantAccess(ctx, saved.GetCheckpoint(), saved.GetCheckpointCreated(), true); err != nil {
				return nil, err
			}
		}
		return access.DialMount(ctx)
	}
	return dial, func() {
		mu.Lock()
		defer mu.Unlock()
		hasEnded = true
		if access != nil {
			b.endAccess(access)
		}
	}
}

// readWorkspaceState returns what a paused sandbox's snapshot has of a workspace, or nil.
func (s *session) readWorkspaceState(at string) (*record.WorkspaceState, []byte, error) {
	offset := int64(workspacesAt)
	for _, saved := range s.rec.GetSnapshot().GetWorkspaces() {
		if saved.GetPath() != at {
			offset += saved.GetSize()
			continue
		}
		state := make([]byte, saved.GetSize())
		if _, err := s.machine.ReadAt(state, offset); err != nil {
			return nil, nil, err
		}
		if digest := sha256.Sum256(state); !bytes.Equal(digest[:], saved.GetSha256()) {
			return nil, nil, s.mismatch("the disk that holds its memory has been changed", "")
		}
		return saved, state, nil
	}
	return nil, nil, nil
}

// connectWorkspaces joins the running guest to the workspaces that it has mounted already, or has it mount the others.
func (s *session) connectWorkspaces(ctx context.Context, mounted bool) error {
	for _, m := range s.mounts {
		if m.isMounted != mounted {
			continue
		}
		if err := s.connectWorkspace(ctx, m); err != nil {
			return fmt.Errorf("mount %s at %s: %w", m.GetRef(), m.GetPath(), err)
		}
	}
	return nil
}

// mountNewWorkspaces follows the guest's answer to its first Wake.
func (s *session) mountNewWorkspaces(ctx context.Context, woken guest.Result) error {
	if len(s.mounts) > 0 && !woken.Mounts {
		return refused("its guest agent is too old for workspaces; use a current initrd")
	}
	return s.connectWorkspaces(ctx, false)
}

func (s *session) connectWorkspace(ctx context.Context, m *workspaceMount) error {
	conn, err := s.dialPort(ctx, guest.MountAddress)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// If this fails, so does the wait.
	_ = conn.SendJSON(guest.KindRequest,
		guest.Mount{Path: m.GetPath(), ReadOnly: m.GetReadOnly(), MaxRead: fuse.RelayedRequestBytes})
	if _, err := awaitStart(ctx, conn); err != nil {
		return err
	}
	socket, err := conn.Conn.(*net.TCPConn).File()
	if err != nil {
		return err
	}
	defer socket.Close()
	return m.process.Connect(socket)
}

// suspendWorkspaces stops serving the running guest, and adds the workspaces to a snapshot. It returns their states.
func (s *session) suspendWorkspaces(ctx context.Context, snapshot *record.Snapshot) (states []byte, err error) {
	for _, m := range s.mounts {
		suspended, err := m.process.Suspend()
		digest := sha256.Sum256(suspended.State)
		saved := &record.WorkspaceState{Path: m.GetPath(), Size: int64(len(suspended.State)), Sha256: digest[:]}
		if err == nil && suspended.HasOpenFiles && !m.GetReadOnly() {
			err = s.checkpointOpenFiles(ctx, m.Workspace, snapshot.GetCheckpoint(), saved)
		}
		if err != nil {
			return nil, fmt.Errorf("the workspace %s: %w", m.GetRef(), err)
		}
		states, snapshot.Workspaces = append(states, suspended.State...), append(snapshot.Workspaces, saved)
	}
	if len(states) > memoryAt-workspacesAt {
		return nil, refused("its workspaces have too much data in open files that have been removed")
	}
	return states, nil
}

func (s *session) resumeWorkspaces() (err error) {
	for _, m := range s.mounts {
		err = errors.Join(err, m.process.Resume())
	}
	return err
}

// workspaceFailure says why a workspace is no longer served. It is empty while they all are.
func (s *session) workspaceFailure() string {
	for _, m := range s.mounts {
		if err := m.process.Failure(); err != nil {
			return fmt.Sprintf("its workspace at %s failed: %v", m.GetPath(), err)
		}
	}
	return ""
}

// closeWorkspaces follows the end of the VM.
func (s *session) closeWorkspaces() {
	for _, m := range s.mounts {
		m.process.Close()
		s.endAccess(m.access)
	}
}
