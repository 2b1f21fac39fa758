//go:build e2e

package e2e

import (
	"archive/zip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (s *site) report(script string) (status result.DiskStatus) {
	s.t.Helper()
	require.NoError(s.t, json.Unmarshal([]byte(s.sh("%s", script)), &status))
	return status
}

func (s *site) awaitFile(name string) {
	require.Eventually(s.t, func() bool {
		return unix.Access(s.path(name), 0) == nil
	}, time.Minute, time.Millisecond, name)
}

// background starts a script, and returns a function that waits for its exit status.
func (s *site) background(script string) (process *os.Process, wait func() int) {
	cmd := s.command(script)
	cmd.Stdout = must(os.Create(s.path("background.log")))
	cmd.Stderr = cmd.Stdout
	require.NoError(s.t, cmd.Start())
	return cmd.Process, func() int {
		if err := cmd.Wait(); err != nil {
			s.t.Logf("%v: %s", err, must(os.ReadFile(s.path("background.log"))))
		}
		return cmd.ProcessState.ExitCode()
	}
}

// makeWheel writes a Python wheel of many modules, so that installing it takes a while.
func (s *site) makeWheel(version, modules int) string {
	name := fmt.Sprintf("bulky-%d-py3-none-any.whl", version)
	file := must(os.Create(s.path(name)))
	wheel, info := zip.NewWriter(file), fmt.Sprintf("bulky-%d.dist-info/", version)
	for i := range modules {
		must(fmt.Fprintf(must(wheel.Create(fmt.Sprintf("bulky/m%d.py", i))), "version = %d\n", version))
	}
	must(fmt.Fprintf(must(wheel.Create(info+"METADATA")), "Metadata-Version: 2.1\nName: bulky\nVersion: %d\n", version))
	must(fmt.Fprint(must(wheel.Create(info+"WHEEL")), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"))
	must(wheel.Create(info + "RECORD"))
	require.NoError(s.t, errors.Join(wheel.Close(), file.Close()))
	return name
}

func TestAPipInstallThatIsKilledHalfwayLeavesTheVenvAsItWas(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	const pip = "work/venv/bin/pip --disable-pip-version-check install --no-index "
	s.sh("python3 -m venv work/venv; coppice try work --verify 'work/venv/bin/python -c \"import bulky.m1\"' -- %s",
		pip+s.makeWheel(1, 10))
	const fingerprint = "tar -C work --sort=name -cf - venv | sha256sum"
	was, upgrade := s.sh(fingerprint), pip+s.makeWheel(2, 5000)
	packages := must(filepath.Rel(s.dir, must(filepath.Glob(s.path("work/venv/lib/*/site-packages")))[0]))

	for _, victim := range []string{"pip", "server"} {
		_, wait := s.background("exec coppice try work -- sh -c 'echo $$ > pid; exec " + upgrade + "'")
		s.awaitFile(packages + "/bulky/m1000.py") // The old version is gone, and the new one is partly there.
		s.sh("sync work")
		if victim == "pip" {
			s.sh("kill -9 $(cat pid)")
			require.Equal(t, 128+9, wait())
		} else {
			s.Kill()
			require.NotZero(t, wait())
			s.start()
		}
		require.Equal(t, was, s.sh(fingerprint))
		require.Equal(t, "1", s.sh("work/venv/bin/python -B -c 'import bulky.m1; print(bulky.m1.version)'"))

		status := s.report("coppice status work --json")
		try := status.LastSession.InterruptedTry
		require.Contains(t, try.Command, upgrade)
		require.Equal(t, map[string][]any{
			"pip": {"none", "signal", "killed by SIGKILL"}, "server": {"none", "crash", "the server stopped"},
		}[victim],
			[]any{status.LastSession.Ended, try.Outcome, try.Detail})
		require.Equal(t, []any{true, "work@" + status.LastGood, &result.Tally{}},
			[]any{try.RolledBack, try.Before, status.SinceGood})
		require.Equal(t, try, s.report("cat work/.coppice/status.json").LastSession.InterruptedTry)
		require.Equal(t, "version = 2",
			s.sh("cat work/.coppice/checkpoints/%s/%s/bulky/m999.py",
				strings.TrimPrefix(try.After, "work@"), packages[len("work/"):]))
		require.Contains(t, s.sh("coppice status work"), "rolled back to "+try.Before)
	}
	s.sh("coppice check")
}

func TestNothingThatATryStartedWritesAfterItsRollback(t *testing.T) {
	s := serving(t)
	const writers = `sh -c 'w() { echo $BASHPID >> pids; while :; do echo x >> $PWD/work/$1; done; }; export -f w
		(setsid bash -c "w daemon" &); env -i bash -c "$(declare -f w); w bare" & trap "" TERM; w child'`
	for _, end := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		s.sh("rm -f pids")
		try, wait := s.background("exec coppice try work -- ba" + writers)
		for _, name := range []string{"daemon", "bare", "child"} {
			s.awaitFile("work/" + name)
		}
		require.NoError(t, try.Signal(end))
		wait()
		require.Eventually(t, func() bool {
			return s.report("coppice status work --json").RunningTry == nil
		}, time.Minute, 10*time.Millisecond)
		for pid := range strings.FieldsSeq(s.sh("cat pids")) {
			state, _ := os.ReadFile("/proc/" + pid + "/stat")
			if len(state) > 0 && !strings.Contains(string(state), ") Z ") {
				t.Errorf("%s outlived the try: %v", state, syscall.Kill(must(strconv.Atoi(pid)), syscall.SIGKILL))
			}
		}
		require.Empty(t, s.sh("ls -A work"))
	}
}

func TestAFailedTrySparesWhatItsCommandDidNotStart(t *testing.T) {
	s := serving(t)
	require.Equal(t,
		"3", s.sh(`bash -c 'coppice try work -- sh -c "echo said; exit 3" > >(cat > part; mv part log) 2>&1; echo $?'`))
	s.awaitFile("log")
	require.Regexp(t, "^said\n.*was rolled back", s.sh("cat log"))
}

func TestATryPassesItsStatusOnWhenNobodyReadsItsOutput(t *testing.T) {
	s := serving(t)
	require.Equal(t,
		"3", s.sh(`bash -c 'coppice try work -- sh -c "sleep 0.2; exit 3" 2>&1 | true; echo ${PIPESTATUS[0]}'`))
}

func TestATryHasTheTerminal(t *testing.T) {
	need(t, "script")
	s := serving(t)
	s.sh(`echo typed | script \
		-qec "coppice try work -- sh -c 'test -t 0 -a -t 1 && read line < /dev/tty && echo \$line > work/f'" /dev/null`)
	require.Equal(t, "typed", s.sh("cat work/f"))
	const interrupt = `(until [ -e work/half ]; do sleep 0.01; done; printf '\3'; sleep 1) |
		script -qec "exec coppice try work -- sh -c 'touch work/half; sleep 60'" /dev/null > /dev/null || echo $?`
	require.Equal(t, "130\nf", s.sh(interrupt+"; ls work"))
}

func TestATryIsRefusedWhileAnotherMachineCanWrite(t *testing.T) {
	s := servingFar(t, "far")
	s.fails("coppice try work -- true", "another machine can write work, through the mount at")
	s.fails(s.far+" try work -- sh -c 'touch far/half; "+s.far+" try work -- true'", "another try is running")
	require.Empty(t, s.sh("ls far"))
}

func TestTheReportNamesWhatACrashCaughtOpen(t *testing.T) {
	need(t, "qemu-io")
	s := serving(t)
	s.sh("echo x > work/closed; mkdir work/dir")
	open := s.open("work/dir/new\nline\x1b[2J", os.O_CREATE|os.O_WRONLY)
	began := time.Now()
	must(open.WriteString("x"))
	require.NoError(t, open.Sync())
	s.crashMachine()
	last := s.report("cat work/.coppice/status.json").LastSession
	require.Equal(t, []any{"crash", true, []string{"dir/new\nline\x1b[2J"}},
		[]any{last.Ended, last.LaterWritesMayBeLost, last.OpenForWrite})
	require.False(t, last.SurvivedUntil.Before(began))
	require.Contains(t, s.sh("coppice status work"), `"dir/new\nline\033[2J"`)
	s.sh("coppice unmount work")
	s.crash()
	require.Equal(t, "clean", s.report("coppice status work --json").LastSession.Ended)

	s.sh("coppice create vm --block 1G; qemu-io -f raw -c 'write 0 4k' '%s'", s.NBD("vm"))
	ended := func(how string) func() bool {
		return func() bool { return s.report("coppice status vm --json").LastSession.Ended == how }
	}
	require.Eventually(t, ended("clean"), time.Minute, 10*time.Millisecond)
	s.sh("qemu-io -f raw -c 'write 0 4k' -c 'sigraise 9' '%s' || true", s.NBD("vm"))
	require.Eventually(t, ended("crash"), time.Minute, 10*time.Millisecond)
}

func TestAMountShowsItsStatusAndCheckpointsWithoutListingThem(t *testing.T) {
	s := servingFar(t, "far")
	s.sh("coppice mount work near; mkdir -p near/d; echo one > near/d/f; ln -s d/f near/link; " +
		"cp /bin/true near/suid; chmod u+s near/suid")
	for i, dir := range []string{"near", "far"} {
		s.sh(`c=%[1]s/.coppice/checkpoints; ls $c; test ! -e $c/c%[2]d; echo one > near/d/f
			coppice checkpoint work c%[2]d; echo two > near/d/f
			ls $c | grep -x c%[2]d; test "$(cat $c/c%[2]d/link)" = one; $c/c%[2]d/suid; test ! -u $c/c%[2]d/suid
			cp $c/c%[2]d/d/f %[1]s/back; test "$(cat %[1]s/back)" = one; cp %[1]s/.coppice/status.json copy
			python3 -m json.tool copy
			test "$(find $c/c%[2]d | wc -l)" -ge 5; flock $c/c%[2]d/d/f true
			test "$(ls -A %[1]s | xargs)" = 'back d link suid'`, dir, i)
		for _, change := range []string{
			"touch %s/x", "rm %s/status.json", "echo x > %s/checkpoints/c0/d/f", "mv %s/checkpoints/c0/d moved",
			"chmod 777 %s",
		} {
			s.fails(fmt.Sprintf(change, dir+"/.coppice"), "Read-only file system")
		}
	}
	require.Equal(t, s.report("coppice status work --json").Checkpoints,
		s.report("cat far/.coppice/status.json").Checkpoints)
	require.Equal(t,
		"c1\nc1", s.sh("coppice rm work@c0 > /dev/null; ls near/.coppice/checkpoints; ls far/.coppice/checkpoints"))
	s.fails("cat far/.coppice/checkpoints/c0/d/f", "No such file")
}

func TestAPatchAppliesAndAMergeShowsInEveryMount(t *testing.T) {
	need(t, "git")
	s := servingFar(t, "far")
	s.sh(`coppice mount work work; cd work; mkdir -p src/deep; seq 100 > src/deep/n; echo old > gone
		echo x > 'with space'; echo x > run
		echo x > src/retyped; ln -s run unlinked; cd ..
		coppice branch work b; coppice mount b b; cp -a work copy; ls -lR far; cat far/src/deep/n; test ! -e far/lib
		cd b; mv src lib; sed -i s/50/fifty/ lib/deep/n; rm gone; echo y >> 'with space'; chmod +x run; ln -s run link
		ln -sf deep lib/retyped; rm unlinked; echo y > unlinked
		printf 'no newline' > "$(printf 'odd\n\033[2J\377"')"; : > empty`)
	require.NotContains(t, s.sh("coppice diff work b; coppice diff work b --stat; coppice merge b work --dry-run"),
		"\x1b")
	s.sh(`coppice diff work b --patch > p; cd copy; git apply ../p; cd ..; diff -r --no-dereference copy b
		test -x copy/run
		coppice merge b work; diff -r --no-dereference work b; diff -r --no-dereference far b; coppice check`)
}

func TestThePythonPackageAndItsExample(t *testing.T) {
	need(t, "pytest")
	s := newSite(t)
	s.start()
	root, python := must(filepath.Abs("..")), filepath.Join(filepath.Dir(must(exec.LookPath("pytest"))), "python")
	s.sh(`cp -r %s/sdk/python source
		%s -m pip --disable-pip-version-check install -q --no-index --no-build-isolation --target installed ./source
		test -e installed/coppicefs/py.typed`, root, python)
	s.sh("PYTHONPATH=installed pytest -q source/tests")
	require.Regexp(t,
		`(?s)attempt-6: 4 of 4 .*Merged median-\w+-attempt-6 .*\+    return \(s\[n // 2\] \+ s\[\(n - 1\)`,
		s.sh("PYTHONPATH=installed %s %s/examples/best_of_eight.py", python, root))
	require.Equal(t, "1", s.sh("coppice ls --json | grep -c '\"kind\"'"))
}

func TestATryIsRolledBackWhenItsClustersLeaderDies(t *testing.T) {
	c := startCluster(t)
	host := hosts[len(hosts)-1]
	c.mount(host)
	c.sh("%s try work -- touch %s/kept", c.client(host), host)
	leader := c.await(founders...)
	c.fails("coppice --data "+leader+" try work -- true", "another machine")
	c.sh("%s create own", c.client(host))
	for _, node := range founders { // Each node passes the try's key on to the leader.
		c.sh("export COPPICE_DATA=%s; coppice try own -- coppice mount own own; coppice unmount own", node)
	}
	_, wait := c.background(
		fmt.Sprintf("exec %s try work -- sh -c 'while :; do echo x >> %s/half; done'", c.client(host), host))
	c.awaitFile(host + "/half")
	c.kill(leader)
	require.NotZero(t, wait())
	require.True(t, c.report("cat "+host+"/.coppice/status.json").LastSession.InterruptedTry.RolledBack)
	require.Equal(t, "kept", c.sh("ls %s", host))
}

func TestARollbackTakesWhatWasWrittenThroughMmapToo(t *testing.T) {
	t.Parallel()
	s := serving(t)
	s.sh("printf 'old old' > work/db; sync work/db")
	mapped := must(
		unix.Mmap(int(s.open("work/db", os.O_RDWR).Fd()), 0, 7, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	copy(mapped, "new")
	_, err := s.Try(t.Context(), "work", "a step", func(context.Context) error {
		copy(mapped[4:], "bad")
		return errors.New("it failed")
	})
	require.ErrorContains(t, err, "it failed")
	require.NoError(t, unix.Munmap(mapped))
	require.Equal(t, "new old", s.sh("coppice export work - | tar -xO"))
}
