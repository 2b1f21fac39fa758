//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRunShowsABranchAtItsParentsPathAndPassesTheCommandsEndOn(t *testing.T) {
	need(t, "script")
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		s.sh("echo parent > work/file; ln -s $PWD/work/file work/link; sync work; coppice branch work other")
		require.Equal(t, s.path("work"), s.sh("echo branch | coppice run other -- sh -c 'cat > link; pwd'"))
		require.Equal(t, "parent\nbranch", s.sh("cat work/file; coppice run other -- cat file"))
		require.Equal(t, "7 137 127 125", s.sh(`for command in 'exit 7' 'kill -9 $$'; do
				coppice run other -- sh -c "$command" || echo -n "$? "; done
			coppice run other -- no-such-program 2> /dev/null || echo -n "$? "
			coppice run missing -- true 2> /dev/null || echo $?`))
		s.sh(`script -qec "coppice run other -- sh -c 'test -t 0 -a -t 1'" /dev/null`)
		s.fails("coppice run other --read-only -- touch new", "Read-only file system")
		require.Equal(t, s.path("elsewhere"), s.sh("coppice run other --at elsewhere -- pwd"))
	})
}

func TestMountingABranchAtAnotherPathTellsOfRun(t *testing.T) {
	s := serving(t)
	require.Contains(t, s.sh("coppice branch work other; coppice mount other other"), "coppice run other -- CMD")
	require.NotContains(t, s.sh("coppice mount work again"), "coppice run")
}

func TestTryAndRunComposeInEitherOrder(t *testing.T) {
	s := serving(t)
	s.sh("echo good > work/file; coppice branch work other")
	for _, command := range []string{"coppice run other -- coppice try other", "coppice try other -- coppice run other"} {
		s.fails(command+" -- sh -c 'echo bad > file; exit 1'", "olled back")
		require.Equal(t, "good", s.sh("coppice run other -- cat file"))
	}
}

func TestARunThatIsKilledLeavesNoProcessAndNoMount(t *testing.T) {
	s := serving(t)
	s.sh("coppice branch work other")
	_, wait := s.background(`echo $$ > run.pid
		exec coppice run other -- sh -c 'echo kept > file; setsid sleep 600 & echo $! > ../pid; mv ../pid ../sleep.pid; wait'`)
	s.awaitFile("sleep.pid")
	s.sh("kill -9 $(cat run.pid)")
	wait()
	require.Eventually(t, func() bool {
		return s.sh("grep -sv ') Z' /proc/$(cat sleep.pid)/stat || true") == "" &&
			len(s.report("coppice status other --json").Holders) == 0
	}, time.Minute, 50*time.Millisecond)
	require.Equal(t, "kept", s.sh("coppice run other -- cat file"))
}
