//go:build e2e

package e2e

import (
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/launch"
)

// insist signals a server again and again, for a while or until it has gone.
func insist(server *launch.Server, signal syscall.Signal, while time.Duration) (gone bool) {
	for began := time.Now(); time.Since(began) < while; time.Sleep(time.Millisecond) {
		if server.Signal(signal) != nil {
			return true
		}
	}
	return false
}

func TestAStopKeepsUnsyncedWritesThoughItsSignalIsRepeated(t *testing.T) {
	s := serving(t)
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP} {
		must(s.open("work/file", os.O_WRONLY|os.O_CREATE|os.O_TRUNC).WriteString(signal.String()))
		insist(s.Server, signal, 100*time.Millisecond)
		s.restart()
		require.Equal(t, signal.String(), s.sh("cat work/file"))
	}
}

func TestOnlyALaterCtrlCCutsAStopShort(t *testing.T) {
	proxy := launch.NewProxy(startMinIO(t).Address)
	defer proxy.Close()
	s := newSite(t)
	s.flags = []string{"--bucket", "s3://bucket/prefix?endpoint=" + proxy.URL}
	s.start()
	proxy.Refuse.Store(http.StatusServiceUnavailable)
	s.sh("coppice create unflushed")
	require.False(t, insist(s.Server, syscall.SIGTERM, 2*time.Second), "it goes on trying to flush")
	require.True(t, insist(s.Server, syscall.SIGINT, time.Minute))
	require.EqualError(t, s.Stop(), "signal: interrupt")
	s.Server = nil
}
