package sandbox

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// A try is a command after which the whole sandbox is rolled back, unless it has succeeded. The record names the try's
// checkpoint until then, so a try that its host does not see to the end is rolled back at the sandbox's next start.

// beginTry returns the try's checkpoint.
func (h service) beginTry(ctx context.Context, name string) (checkpoint string, err error) {
	checkpoint = "try-" + newID()[:12]
	_, err = h.change(ctx, name, func(b *box, s *session) error {
		ctx := context.WithoutCancel(ctx)
		if b.state() == statePaused {
			if err := b.launch(ctx); err != nil {
				return err
			}
			s = h.session(b.key)
			b = s.box
		}
		return b.keepCheckpoint(ctx, s, checkpoint, forTry)
	})
	return checkpoint, err
}

// beginTryAt begins a try from a snapshot that has just been captured.
func (s *session) beginTryAt(ctx context.Context, snapshot *record.Snapshot, checkpoint string) error {
	if err := s.beginWorkspaceTries(ctx); err != nil {
		return err
	}
	err := s.nameSnapshot(ctx, snapshot, checkpoint, forTry)
	if err != nil {
		_, _ = s.endWorkspaceTries(engine.TrySucceeded) // Nothing has been written in them.
	}
	return err
}

// endTry keeps or undoes what a try did, given how its command ended. It needs no right, since the caller's token may
// be what has ended.
func (h *Host) endTry(ctx context.Context, name, checkpoint string, exit *coppicev1.Exit, failed error) error {
	ctx, k := context.WithoutCancel(ctx), callerOf(ctx).key(name)
	unlock, err := h.lock(ctx, k)
	if err != nil {
		return errors.Join(failed, err)
	}
	defer unlock()
	s := h.session(k)
	if s == nil || s.endIfDead() || s.rec.GetTryCheckpoint() != checkpoint {
		return failure(connect.CodeAborted,
			"the try was interrupted, since the session of %s has ended; it is rolled back before it next runs", name)
	}
	if failed == nil && exit.GetStatus() == 0 {
		if _, failed = s.endWorkspaceTries(engine.TrySucceeded); failed == nil {
			return s.forgetTry(ctx, s)
		}
	}
	saved, err := s.rollBack(ctx, s, checkpoint, "a try failed")
	if failed != nil || err != nil {
		return errors.Join(failed, err)
	}
	exit.Saved = saved
	return nil
}

// forgetTry ends any try, and leaves the sandbox as it is.
func (b *box) forgetTry(ctx context.Context, s *session) error {
	if b.rec.GetTryCheckpoint() == "" {
		return nil
	}
	return b.forgetCheckpoint(ctx, s, b.rec.GetTryCheckpoint())
}

// requireNoTry comes before a sandbox's state is copied, so that no copy keeps what a try may yet undo.
func (b *box) requireNoTry(ctx context.Context, s *session) error {
	if s != nil && b.rec.GetTryCheckpoint() != "" {
		return refused("%s is in another try; wait for that to end", b.name)
	}
	return b.undoUnfinishedTry(ctx)
}

// undoUnfinishedTry rolls back a sandbox that is not running, if a try was interrupted.
func (b *box) undoUnfinishedTry(ctx context.Context) error {
	checkpoint := b.rec.GetTryCheckpoint()
	if checkpoint == "" {
		return nil
	}
	if err := b.verifyWorkspaces(ctx); err != nil { // A disk that is restored must still be rolled back.
		return err
	}
	if err := b.verifyKept(ctx, b.rec.GetCheckpoints()[checkpoint]); isCode(err, connect.CodeFailedPrecondition) {
		return b.forgetTry(ctx, nil) // Whoever removed its checkpoint has chosen to keep what it did.
	}
	_, err := b.rollBack(ctx, nil, checkpoint, "a try was interrupted")
	return err
}
