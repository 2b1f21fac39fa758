//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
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
		s.sh("coppice run other -- mkdir both; mkdir work/both work/ours")
		require.Equal(t, s.path("work/both"), s.sh("cd work/both; coppice run other -- pwd"))
		require.Contains(t, s.sh("cd work/ours; ! coppice run other -- pwd"), "no such file")
		s.fails("coppice run other --read-only -- touch new", "Read-only file system")
		require.Equal(t, s.path("elsewhere"), s.sh("coppice run other --at elsewhere -- pwd"))
	})
}

func TestMountingABranchAtAnotherPathTellsOfRun(t *testing.T) {
	s := serving(t)
	require.Contains(t, s.sh("coppice branch work other; coppice mount other other"), "coppice run other -- CMD")
	require.NotContains(t, s.sh("coppice mount work again"), "coppice run")
}

func TestRunHidesTheMachinesOwnFilesOnlyWhenToldTo(t *testing.T) {
	s := serving(t)
	s.sh("echo branch > work/file; coppice branch work other; coppice unmount work; echo machine > work/file")
	require.Contains(t, s.sh("! coppice run other -- true"), "would hide what this machine has at")
	require.Equal(t, "branch\nmachine", s.sh("coppice run other --at work -- cat file; cat work/file"))
	require.Equal(t, "branch", s.sh("rm work/file; coppice run other -- cat file"))
}

func TestABranchsTokenRunsWhereItsOriginWasWhenItWasBranched(t *testing.T) {
	s := serving(t)
	s.sh("coppice branch work other; coppice unmount work; coppice mount work secret")
	require.Equal(t, s.path("secret"), s.sh("coppice run other -- pwd"))
	require.Equal(t, s.path("work"),
		s.sh("COPPICE_TOKEN=$(coppice token create --disk other 2> /dev/null) coppice run other -- pwd"))
}

func TestTheLastRunAtADirectoryRemovesWhatWasMadeForIt(t *testing.T) {
	s := serving(t)
	s.sh("echo branch > work/file; coppice branch work other; mkdir kept")
	s.sh("coppice run other --at work/made/deep -- test -e file")
	require.Equal(t, "file", s.sh("ls work"), "the same holds inside a mount")
	hold := func(name string) func() int {
		_, wait := s.background(fmt.Sprintf(`exec coppice run other --at kept/made/deep -- sh -ec '
			touch %[1]s-began; until [ -e %[1]s-end ]; do sleep 0.05; done; cat $PWD/file'`, s.path(name)))
		s.awaitFile(name + "-began")
		return wait
	}
	first, second := hold("first"), hold("second")
	s.sh("touch first-end")
	require.Zero(t, first())
	s.sh("touch second-end")
	require.Zero(t, second())
	s.sh(`for n in {1..8}; do coppice run other --at kept/made/deep -- test -e file & runs+=($!); done
		for run in ${runs[@]}; do wait $run; done; coppice run other --at kept -- true`)
	require.Equal(t, "kept", s.sh("find kept"))
}

func TestTryAndRunComposeInEitherOrder(t *testing.T) {
	s := serving(t)
	s.sh("echo good > work/file; coppice branch work other")
	const run, try = "coppice run other -- ", "coppice try other -- "
	for _, command := range []string{run + try, try + run} {
		s.fails(command+"sh -c 'echo bad > file; exit 1'", "olled back")
		require.Equal(t, "good", s.sh("coppice run other -- cat file"))
	}
}

func TestARunThatIsKilledLeavesNoProcessAndNoMount(t *testing.T) {
	s := serving(t)
	s.sh("coppice branch work other")
	_, wait := s.background(`echo $$ > run.pid
		exec coppice run other -- sh -c 'echo kept > file; setsid sleep 600 & echo $! > ../pid
			mv ../pid ../sleep.pid; wait'`)
	s.awaitFile("sleep.pid")
	s.sh("kill -9 $(cat run.pid)")
	wait()
	require.Eventually(t, func() bool {
		return s.sh("grep -sv ') Z' /proc/$(cat sleep.pid)/stat || true") == "" &&
			len(s.report("coppice status other --json").Holders) == 0
	}, time.Minute, 50*time.Millisecond)
	require.Equal(t, "kept", s.sh("coppice run other -- cat file"))
}

func TestAMountCanBeRemovedWhileACommandThatOnceSawItRuns(t *testing.T) {
	s := serving(t)
	s.sh("coppice branch work other; coppice create third; coppice mount third third; echo kept > third/file")
	_, wait := s.background("exec coppice run other -- sh -c 'touch ../began; until [ -e ../end ]; do sleep 0.1; done'")
	s.awaitFile("began")
	s.sh("timeout 60 coppice unmount third; timeout 60 coppice unmount work; touch end")
	require.Zero(t, wait())
	require.Equal(t, "kept", s.sh("coppice mount third third > /dev/null; cat third/file"))
}

// The user gets a /dev/fuse that is open to all, as most machines have, in a mount namespace of the test's own.
func TestRunNeedsNoRoot(t *testing.T) {
	need(t, "unshare", "setpriv", "fusermount3")
	s := newSite(t)
	require.NoError(t, os.WriteFile(s.path("user.sh"), []byte(`cd home; export HOME=$PWD COPPICE_DATA=$PWD/data
		set -m; coppice serve 2> log & trap "kill -INT $!; wait" EXIT
		until coppice create work; do sleep 0.1; done &> /dev/null
		coppice mount work work >&2; echo parent > work/file; coppice branch work other >&2
		coppice run other -- sh -c 'echo branch > $HOME/work/file; id -u; grep CapEff /proc/self/status | cut -f2'
		cat work/file; coppice run other -- cat file`), 0o644))
	require.Equal(t, "65534 0000000000000000 parent branch", s.sh(`install -d -o 65534 home dev
		unshare --mount sh -ec 'mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
			exec %s bash -e user.sh' 2> server.log | xargs`, asNobody))
}

func TestTheGoClientRunsACommandOnABranch(t *testing.T) {
	s := serving(t)
	s.sh("echo branch > work/file; coppice branch work other; rm work/file")
	t.Setenv("PATH", binDir+":"+os.Getenv("PATH"))
	cmd := s.Command(t.Context(), "other", "", "cat", s.path("work/file"))
	cmd.Env = append(cmd.Env, s.mark())
	require.Equal(t, "branch\n", string(must(cmd.Output())))
}

func TestTheFileAPIFollowsALinkThroughTheMountPoint(t *testing.T) {
	s := serving(t)
	s.sh("echo parent > work/file; ln -s $PWD/work/file work/link; coppice branch work other; echo later > work/file")
	stream := must(s.ReadFile(t.Context(), &coppicev1.ReadFileRequest{Ref: "other", Path: []byte("link")}))
	require.True(t, stream.Receive(), stream.Err())
	require.Equal(t, "parent\n", string(stream.Msg().GetData()))
}
