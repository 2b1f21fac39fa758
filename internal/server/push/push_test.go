package push

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

// script is a receiver that is down for a while after each break, and a push whose connections each send as much.
type script struct {
	breaks    int   // how many connections break
	bytes     int64 // what each connection sends
	downtime  time.Duration
	failure   error // the error of each break
	sourceErr error

	connections int
	upAt        time.Time
}

func (s *script) run(t *testing.T) (pushed engine.Pushed, took time.Duration, err error) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		sender := sender{
			dial: s.dial, push: s.push,
			sourceErr: func() error { return s.sourceErr }, progress: func(engine.PushProgress, error) {},
		}
		pushed, err = sender.send(t.Context())
		took = time.Since(began)
	})
	return pushed, took, err
}

func (s *script) dial(context.Context) (io.ReadWriteCloser, error) {
	if time.Now().Before(s.upAt) {
		return nil, engine.ErrUnavailable
	}
	s.connections++
	return nil, nil
}

func (s *script) push(_ context.Context, _ io.ReadWriteCloser, report progressFunc) (engine.Pushed, error) {
	progress := engine.PushProgress{SentBytes: s.bytes, Sent: 1, Total: 1}
	report(progress)
	if s.connections <= s.breaks {
		s.upAt = time.Now().Add(s.downtime)
		return engine.Pushed{}, s.failure
	}
	return engine.Pushed{Progress: progress}, nil
}

func TestAPushReconnectsForAsLongAsItGetsFurther(t *testing.T) {
	s := script{breaks: 9, bytes: progressBytes, downtime: reconnectTimeout / 2, failure: engine.ErrUnavailable}
	pushed, _, err := s.run(t)
	require.NoError(t, err)
	require.Equal(t, engine.PushProgress{SentBytes: 10 * progressBytes, Sent: 10, Total: 10}, pushed.Progress)
}

func TestAPushThatGetsNoFurtherGivesUp(t *testing.T) {
	for _, downtime := range []time.Duration{0, time.Hour} {
		s := script{breaks: 1000, bytes: 100, downtime: downtime, failure: engine.ErrUnavailable}
		_, took, err := s.run(t)
		require.ErrorContains(t, err, "push again to resume it")
		require.InDelta(t, reconnectTimeout, took, float64(longestDelay))
	}
}

func TestOnlyABreakIsRetried(t *testing.T) {
	for _, s := range []script{
		{breaks: 1, failure: engine.ErrQuota},
		{breaks: 1, failure: engine.ErrUnavailable, sourceErr: engine.ErrUnavailable},
		{upAt: time.Now(), failure: engine.ErrUnavailable}, // The test's clock starts long before that.
	} {
		_, took, err := s.run(t)
		require.ErrorIs(t, err, s.failure)
		require.Zero(t, took)
	}
}

func TestAConnectionEndsOnlyIfItIsIdleBothWays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		defer far.Close()
		go func() { _, _ = io.Copy(io.Discard, far) }()
		conn, began := WithIdleTimeout(near), time.Now()
		time.AfterFunc(idleTimeout/2, func() { _, _ = conn.Write([]byte("x")) })
		_, err := conn.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.Equal(t, idleTimeout/2+idleTimeout, time.Since(began))
	})
}
