//go:build e2e

package e2e

import (
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// insist sends a server a signal again and again, for a while or until the server has exited.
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

func TestAStopOutlastsTheReaderOfItsLog(t *testing.T) {
	s := newSite(t)
	s.sh(`mkfifo log; coppice serve --mount work:work 2> log & server=$!
		grep -q msg=ready log; echo unsynced > work/file; coppice create logged; kill $server; wait $server`)
	s.start()
	require.Equal(t, "unsynced", s.sh("cat work/file"))
}

func TestAnInterruptedRemoteMountLeavesNoDeadOne(t *testing.T) {
	need(t, "ss")
	s := servingFar(t)
	require.NoError(t, s.Freeze())
	s.sh(`%s mount work work & until ss -Htn dst %s | grep -q .; do sleep 0.05; done; kill $!; ! wait $!`,
		s.far, s.flags[1])
	require.NoError(t, s.Thaw())
	s.awaitNoDaemon()
	s.sh(`test -z "$(findmnt -M $PWD/work)"; coppice rm work`)
}

func TestASignalEndsAnExportWhoseReaderHasStalled(t *testing.T) {
	s := serving(t)
	require.Equal(t,
		"143", s.sh(`head -c 4M /dev/urandom > work/file; mkfifo pipe; timeout -s KILL 30 coppice export work - > pipe &
		exec 3< pipe; head -c 1K <&3 > /dev/null; sleep 0.2; kill $!; wait $! || echo $?`))
}
