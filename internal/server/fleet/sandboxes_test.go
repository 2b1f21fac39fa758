package fleet

import (
	"context"
	"errors"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/control"
)

// scriptedHost stands for a sandbox host. The test answers each of its checks, which come once the records are frozen.
type scriptedHost struct {
	checks   chan chan<- error
	releases chan bool
}

func (h scriptedHost) Hold(context.Context, string) (func(bool), error) {
	return func(resume bool) { h.releases <- resume }, nil
}

func (h scriptedHost) CheckPaused(ctx context.Context, _ string) error {
	answer := make(chan error, 1)
	h.checks <- answer
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (scriptedHost) Forget(context.Context, string) error { return nil }

func TestSandboxesRecordsAreFrozenAndMoveWithTheirTenant(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	host := scriptedHost{make(chan chan<- error, 1), make(chan bool, 1)}
	a.opts.Sandboxes = host
	a.restart()
	must(a.create("acme", "a"))
	must(a.create(control.SandboxesTenant, ""))
	must(b.create(control.SandboxesTenant, ""))
	write := func(s *server, path, text string) error {
		return s.write(control.SandboxesTenant, "records", path, text)
	}
	list := func(s *server) []string { return must(s.fleet().sandboxRecords.list("acme")) }
	require.NoError(t, write(a, "acme/box.json", "first"))
	require.NoError(t, write(a, "acme/limits", "limits"))
	require.NoError(t, write(b, "acme/of-an-earlier-tenant.json", "stale"))

	t.Log("a sandbox that cannot be paused ends the move")
	move := must(a.beginMove("acme", "b"))
	answer := <-host.checks
	require.ErrorContains(t, write(a, "acme/box.json", "late"), "is moving")
	require.ErrorContains(t, write(b, "acme/box.json", "early"), "is moving")
	require.NoError(t, write(a, "other/box.json", "another tenant's"))
	answer <- connect.NewError(connect.CodeFailedPrecondition, errors.New("box is running on node c"))
	require.Equal(t, "its sandboxes cannot be moved: box is running on node c",
		must(a.AwaitMove(t.Context(), move, nil)).GetFault())
	require.True(t, <-host.releases)
	require.NoError(t, write(a, "acme/box.json", "second"))
	eventually(t, func() bool { return len(b.engine().Moves()) == 0 })
	require.Empty(t, list(b))

	t.Log("so does an administrator")
	move = must(a.beginMove("acme", "b"))
	<-host.checks
	must(a.AbandonMove(t.Context(), &coppicev1.AbandonMoveRequest{Tenant: "acme"}))
	require.True(t, <-host.releases)
	must(a.AwaitMove(t.Context(), move, nil))

	move = must(a.beginMove("acme", "b"))
	<-host.checks <- nil
	require.Equal(t, stageDone, must(a.AwaitMove(t.Context(), move, nil)).GetStage())
	require.False(t, <-host.releases)
	require.ElementsMatch(t, []string{"box.json", "limits"}, list(b))
	require.Equal(t, "second", must(b.read(control.SandboxesTenant, "records", "acme/box.json")))
	require.NoError(t, write(b, "acme/box.json", "third"))
	require.Empty(t, list(a))
	require.Equal(t, "another tenant's", must(a.read(control.SandboxesTenant, "records", "other/box.json")))
}
