package sandbox

import (
	"cmp"
	"context"
	"fmt"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// During a sandbox's try, each writable workspace is in a try of the engine's. That keeps other writers out, and rolls
// the disk back as soon as the try fails or its session ends, even if the server dies. So a sandbox's try never undoes
// anyone else's work.

// beginWorkspaceTries begins them all or none. The guest must be stopped.
func (s *session) beginWorkspaceTries(ctx context.Context) error {
	for _, w := range s.writableWorkspaces() {
		attempt, err := s.store.Attempt(ctx, w.GetRef(), "a try of the sandbox "+s.name)
		if err != nil {
			_, _ = s.endWorkspaceTries(engine.TrySucceeded) // Nothing has been written in them.
			return fmt.Errorf("the workspace %s: %w", w.GetRef(), err)
		}
		s.tries = append(s.tries, attempt)
	}
	return nil
}

// endWorkspaceTries returns the checkpoints that hold what a failed try left, and the first error.
func (s *session) endWorkspaceTries(outcome engine.Outcome) (saved []string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), agentTimeout)
	defer cancel()
	for _, attempt := range s.tries {
		ended, endErr := attempt.End(ctx, &coppicev1.EndTryRequest{Outcome: string(outcome)})
		attempt.Close() // If it has not ended, the server now rolls it back.
		if ended.GetRolledBack() {
			saved = append(saved, ended.GetAfter())
		}
		err = cmp.Or(err, endErr)
	}
	s.tries = nil
	return saved, err
}

// refuseOthersTries keeps a rollback from beginning, if a try that is not the sandbox's would stop it halfway.
func (b *box) refuseOthersTries(ctx context.Context) error {
	for _, w := range b.writableWorkspaces() {
		found, err := b.store.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: w.GetRef()})
		if err != nil {
			return err
		}
		if found.GetReport().GetRunningTry() != nil {
			return refused("the workspace %s is in a try; wait for that to end", w.GetRef())
		}
	}
	return nil
}
