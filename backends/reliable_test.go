package backends_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
)

// flaky is a bucket in a folder. Each put follows the next step of a script, and each get takes a while.
type flaky struct {
	backends.Bucket
	script  []func(ctx context.Context, put func() error) error
	getTime time.Duration
}

func (f *flaky) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (v backends.Version, err error) {
	put := func() (err error) {
		v, err = f.Bucket.Put(ctx, key, body, when)
		return err
	}
	if len(f.script) == 0 {
		return v, put()
	}
	step := f.script[0]
	f.script = f.script[1:]
	return "", step(ctx, put)
}

func (f *flaky) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	select {
	case <-time.After(f.getTime):
		return f.Bucket.Get(ctx, key, offset, p)
	case <-ctx.Done():
		return backends.Object{}, ctx.Err()
	}
}

// withFlaky runs a test on a fake clock.
func withFlaky(t *testing.T, test func(*testing.T, *flaky, *backends.Reliable)) {
	synctest.Test(t, func(t *testing.T) {
		folder, err := dir.Open(t.TempDir())
		require.NoError(t, err)
		f := &flaky{Bucket: folder}
		test(t, f, backends.NewReliable(f, backends.Policy{}))
		require.NoError(t, folder.Close())
	})
}

var (
	errReset = errors.New("connection reset")
	create   = backends.Condition{Absent: true}
)

func failWith(err error) func(context.Context, func() error) error {
	return func(context.Context, func() error) error { return err }
}

func TestAPutWhoseReplyWasLostSucceeds(t *testing.T) {
	withFlaky(t, func(t *testing.T, f *flaky, b *backends.Reliable) {
		f.script = append(f.script, func(_ context.Context, put func() error) error {
			return errors.Join(put(), errReset)
		})
		version, err := b.Put(t.Context(), "key", backends.Text("ours"), create)
		require.NoError(t, err)
		_, err = b.Put(t.Context(), "key", backends.Text("next"), backends.Condition{Version: version})
		require.NoError(t, err)
	})
}

func TestARetryDoesNotTakeAnothersWriteForItsOwn(t *testing.T) {
	withFlaky(t, func(t *testing.T, f *flaky, b *backends.Reliable) {
		_, err := b.Put(t.Context(), "key", backends.Text("them"), create)
		require.NoError(t, err)
		f.script = append(f.script, failWith(errReset))
		_, err = b.Put(t.Context(), "key", backends.Text("ours"), create)
		require.ErrorIs(t, err, backends.ErrCondition)
	})
}

func TestAStalledPutIsTriedAgainAndASlowGetStillEnds(t *testing.T) {
	withFlaky(t, func(t *testing.T, f *flaky, b *backends.Reliable) {
		f.script = append(f.script, func(ctx context.Context, _ func() error) error { <-ctx.Done(); return ctx.Err() })
		began := time.Now()
		_, err := b.Put(t.Context(), "key", backends.Text("content"), create)
		require.NoError(t, err)
		require.Less(t, time.Since(began), 16*time.Second)

		f.getTime = 45 * time.Second
		var tries []backends.Try
		b = backends.NewReliable(f, backends.Policy{
			Observe: func(observed backends.Try) { tries = append(tries, observed) },
		})
		_, err = b.Get(t.Context(), "key", 0, make([]byte, 100))
		require.NoError(t, err)
		require.Equal(t, []backends.Try{
			{Verb: "get", Time: 15 * time.Second, Failed: true}, {Verb: "get", Time: 30 * time.Second, Failed: true},
			{Verb: "get", Time: f.getTime, Bytes: 7},
		}, tries)

		f.getTime, began = time.Hour, time.Now()
		_, err = b.Get(t.Context(), "key", 0, make([]byte, 100))
		require.ErrorContains(t, err, "did not answer in time")
		require.Less(t, time.Since(began), 2*time.Minute)
	})
}

// scripted is an Origin that answers each delete with the next of its answers.
type scripted struct {
	backends.Origin
	answers []error
}

func (s *scripted) Remove(context.Context, string, backends.Version) error {
	answer := s.answers[0]
	s.answers = s.answers[1:]
	return answer
}

func TestADeleteSaysIfAnEarlierTryMayStillHappen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []struct {
			answers []error
			want    error
		}{
			{[]error{nil}, nil},
			{[]error{backends.ErrCondition}, backends.ErrCondition},
			{[]error{errReset, nil}, backends.ErrUnanswered},
			{[]error{backends.ErrThrottled, nil}, backends.ErrUnanswered},
			{[]error{errReset, backends.ErrCondition}, backends.ErrUnanswered},
			{[]error{errReset, backends.ErrDenied}, backends.ErrDenied},
		} {
			origin := backends.NewReliableOrigin(&scripted{answers: c.answers}, backends.Policy{})
			require.ErrorIs(t, origin.Remove(t.Context(), "key", "version"), c.want, c.answers)
		}
	})
}

func TestOnlyPassingFailuresAreRetried(t *testing.T) {
	withFlaky(t, func(t *testing.T, f *flaky, b *backends.Reliable) {
		f.script = append(f.script, failWith(backends.ErrThrottled), failWith(backends.ErrDenied))
		began := time.Now()
		_, err := b.Put(t.Context(), "key", backends.Text(""), create)
		require.ErrorIs(t, err, backends.ErrDenied)
		require.GreaterOrEqual(t, time.Since(began), time.Second)

		for range 6 {
			f.script = append(f.script, failWith(errReset))
		}
		_, err = b.Put(t.Context(), "key", backends.Text(""), create)
		require.ErrorContains(t, err, `put "key": after 6 tries: connection reset`)
	})
}
