package engine

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
)

const copyInterval = time.Minute

// copyPair is a source whose disk "work" has a standing copy at a receiver.
type copyPair struct {
	source, receiver *fixture
	down             atomic.Bool
	dials            atomic.Int64
}

func newCopyPair(t *testing.T) *copyPair {
	p := &copyPair{receiver: newFixture(t)}
	p.source = newFixture(t, inBackground, func(o *Options) { o.DialReceiver = p.dial })
	must(p.source.Create(t.Context(), "work", CreateOptions{}))
	p.write("first")
	require.NoError(t, p.source.AddStandingCopy(t.Context(), "work", p.options("work")))
	return p
}

func (p *copyPair) dial(ctx context.Context, _ Receiver) (io.ReadWriteCloser, error) {
	p.dials.Add(1)
	if p.down.Load() {
		return nil, errors.New("the receiver is down")
	}
	near, far := net.Pipe()
	go func() { _ = p.receiver.Receive(context.WithoutCancel(ctx), far) }()
	return near, nil
}

func (p *copyPair) options(as string) StandingCopyOptions {
	to := Receiver{URL: "https://receiver.invalid", TokenFile: "/token"}
	firstPush := func(ctx context.Context) (Ref, error) {
		return p.source.pushStandingCopy(ctx, must(p.source.lookUp(ctx, Ref{Disk: "work"}, auth.MayRead)), to, as)
	}
	return StandingCopyOptions{To: to, As: as, Every: copyInterval, FirstPush: firstPush}
}

func (p *copyPair) write(content string) {
	files := p.source.files("work")
	defer files.Close()
	_ = put(files, "file", content).Close()
}

func (p *copyPair) copied() string {
	files := must(p.receiver.OpenFiles(p.receiver.t.Context(), Ref{Disk: "work"}, OpenOptions{ReadOnly: true}))
	defer files.Close()
	return get(files, "file")
}

func (p *copyPair) after(wait time.Duration) StandingCopy {
	time.Sleep(wait)
	synctest.Wait()
	copies := must(p.source.StandingCopies(p.source.t.Context(), ""))
	require.Len(p.source.t, copies, 1)
	return copies[0]
}

func TestAStandingCopyLagsOnlyWhileTheDiskDiffersOrTheReceiverIsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newCopyPair(t)
		require.Zero(t, p.after(copyInterval/2).Lag)
		require.EqualValues(t, 1, p.dials.Load())
		require.Zero(t, p.after(2*copyInterval).Lag)
		require.EqualValues(t, 3, p.dials.Load())
		require.Len(t, must(p.source.Checkpoints(t.Context(), "work")), 1)

		p.write("second")
		require.Equal(t, time.Second, p.after(time.Second).Lag)
		require.Zero(t, p.after(copyInterval).Lag)
		require.Equal(t, "second", p.copied())

		p.down.Store(true)
		failing := p.after(3 * copyInterval)
		require.Equal(t, 3*copyInterval, failing.Lag)
		require.EqualError(t, failing.Fault, "the receiver is down")
		totals := must(p.source.Status(t.Context())).StandingCopies
		require.Positive(t, totals.Failures)
		require.Equal(t, StandingCopyTotals{
			Count: 1, Failing: 1, Failures: totals.Failures,
			LongestLag: 3 * copyInterval, MostOverdue: 2 * copyInterval,
		}, totals)

		p.down.Store(false)
		recovered := p.after(copyInterval)
		require.NoError(t, recovered.Fault)
		require.Zero(t, recovered.Lag)
	})
}

func TestAStandingCopySurvivesACrashAndARestoreButNotAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, ctx := newCopyPair(t), t.Context()
		p.write("second")
		p.after(copyInterval + time.Second)
		p.down.Store(true)
		p.source.crash()
		require.Equal(t, 2*time.Second, p.after(time.Second).Lag, "it counts from the push before the crash")
		p.write("third!")
		p.down.Store(false)
		p.after(copyInterval)
		require.Equal(t, "third!", p.copied())

		requireIdle := func() {
			before := p.dials.Load()
			time.Sleep(2 * copyInterval)
			require.Equal(t, before, p.dials.Load())
			require.Empty(t, must(p.source.StandingCopies(ctx, "")))
		}
		must(p.source.Branch(ctx, Ref{Disk: "work"}, "branch"))
		require.NoError(t, p.source.Remove(ctx, Ref{Disk: "work"}, RemoveOptions{}))
		requireIdle()
		require.NoError(t, p.source.Restore(ctx, Ref{Disk: "work"}, RestoreOptions{}))
		p.write("fourth")
		p.after(copyInterval + time.Second)
		require.Equal(t, "fourth", p.copied())

		require.ErrorIs(t, p.source.StopStandingCopies(ctx, "work", Destination{As: "other"}), ErrNotFound)
		require.NoError(t, p.source.StopStandingCopies(ctx, "work", Destination{}))
		require.Empty(t, p.source.entries(func(e *record.Entry) bool { return len(e.GetPushBases()) > 0 }))
		p.source.crash()
		requireIdle()
	})
}

func TestAStandingCopyIsMadeOnlyByAWholeTenantsTokenAndAPushThatWorks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, ctx := newCopyPair(t), t.Context()
		access := func(opts TokenOptions) *Access {
			_, secret, err := p.source.CreateToken(ctx, opts)
			require.NoError(t, err)
			return must(p.source.Authenticate(secret, ""))
		}
		owner, opts := access(TokenOptions{}), p.options("other")
		require.ErrorIs(t, owner.AddStandingCopy(ctx, "work", opts), ErrDenied, "it names a file")
		require.Empty(t, must(owner.StandingCopies(ctx, "work"))[0].TokenFile)
		opts.To.TokenFile = ""
		require.ErrorIs(t, access(TokenOptions{Ref: Ref{Disk: "work"}}).AddStandingCopy(ctx, "work", opts), ErrDenied)
		opts.Every = time.Millisecond
		require.ErrorIs(t, owner.AddStandingCopy(ctx, "work", opts), ErrInvalid)
		p.down.Store(true)
		require.ErrorContains(t, p.source.AddStandingCopy(ctx, "work", p.options("other")), "down")
		p.down.Store(false)

		opts = p.options("work")
		opts.Every = time.Hour
		require.NoError(t, p.source.AddStandingCopy(ctx, "work", opts))
		require.Equal(t, time.Hour, p.after(0).Every, "it replaces the copy with the same destination")
	})
}

func TestAStandingCopyMovesWithItsTenant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, ctx := &copyPair{receiver: newFixture(t)}, t.Context()
		dialing := func(o *Options) { o.DialReceiver = p.dial }
		here, there := newFixture(t, inBackground, dialing), newFixture(t, inBackground, dialing)
		a, opts := here.tenant("acme"), p.options("work")
		must(a.Create(ctx, "work", CreateOptions{}))
		opts.FirstPush = func(ctx context.Context) (Ref, error) {
			return here.pushStandingCopy(ctx, must(a.lookUp(ctx, Ref{Disk: "work"}, auth.MayRead)), opts.To, opts.As)
		}
		require.NoError(t, a.AddStandingCopy(ctx, "work", opts))

		put(there.filesAs(here.moveTo(there, 1), "work"), "file", "moved")
		time.Sleep(2 * copyInterval)
		require.Equal(t, "moved", p.copied())
		require.Equal(t, StandingCopyTotals{}, must(here.Status(ctx)).StandingCopies)
		require.Equal(t, StandingCopyTotals{Count: 1}, must(there.Status(ctx)).StandingCopies)
	})
}
