//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// farSite is a server with the disk "work", and a way to run commands as if on a machine that has no data.
type farSite struct {
	*site
	far, token string
}

// servingFar mounts "work" remotely at each of the directories. The server keeps its port when it restarts.
func servingFar(t *testing.T, dirs ...string) farSite {
	s := farSite{site: newSite(t)}
	s.flags = []string{"--listen", "127.0.0.1:0"}
	s.start()
	s.flags[1] = must(s.GetStatus(t.Context(), &coppicev1.GetStatusRequest{})).GetControlAddress()
	s.token = s.sh("coppice create work > /dev/null; coppice token create --disk work 2> /dev/null")
	s.far = fmt.Sprintf("coppice --data /nowhere --server http://%s --token %s", s.flags[1], s.token)
	for _, dir := range dirs {
		s.mount(dir, "")
	}
	return s
}

func (s farSite) mount(dir, flags string) {
	s.sh("%s mount work %s %s", s.far, dir, flags)
	s.t.Cleanup(func() {
		s.sh("! grep -q ' %s ' /proc/mounts || coppice --data /nowhere unmount --force %s", s.path(dir), dir)
	})
}

// whileCrashing kills and restarts the server for as long as a script runs, and returns the script's output.
func (s farSite) whileCrashing(script string) string {
	var output bytes.Buffer
	cmd, done := s.command(script), make(chan error, 1)
	cmd.Stdout, cmd.Stderr = &output, &output
	require.NoError(s.t, cmd.Start())
	go func() { done <- cmd.Wait() }()
	for crashes := 0; ; crashes++ {
		select {
		case err := <-done:
			require.NoError(s.t, err, "%s", &output)
			require.Positive(s.t, crashes)
			return strings.TrimSpace(output.String())
		case <-time.After(time.Duration(200+crashes*100) * time.Millisecond):
			s.crash()
		}
	}
}

func TestGitAndSQLiteWorkOnARemoteMountWhileItsServerIsKilled(t *testing.T) {
	need(t, "git", "go", "sqlite3")
	s := servingFar(t, "work")
	s.whileCrashing(`tar -C "$(go env GOROOT)" -chf src.tar src/net src/go; cd work
		sqlite3 db 'pragma journal_mode=wal; create table t(writer, body)'; sqlite3 plain 'create table t(writer, body)'
		for db in db db plain plain; do
			for i in $(seq 100); do echo "insert into t values($i, randomblob(3000));"
			done | sqlite3 -bail -cmd '.timeout 60000' $db &
			writers+=($!)
		done
		exec 3<> unlinked; rm unlinked; echo kept >&3
		tar -xf ../src.tar; git init -q; git add src; git -c gc.auto=0 commit -qm source; git gc -q
		for pid in ${writers[@]}; do wait $pid; done; grep -q kept /dev/fd/3`)
	s.sh("coppice unmount work; coppice mount work local")
	require.Equal(t,
		"ok\n200\nok\n200", s.sh(`cd local; tar --compare -f ../src.tar; git fsck --strict; git diff --exit-code HEAD
		for db in db plain; do sqlite3 $db 'pragma integrity_check; select count(*) from t'; done`))
	s.sh("coppice check")
}

func TestTwoRemoteMountsCountAndAppendExactlyWhileTheirServerIsKilled(t *testing.T) {
	need(t, "python3")
	s := servingFar(t, "one", "two")
	require.NoError(t, os.WriteFile(s.path("count.py"), []byte(`import fcntl, os, sys
log, won = os.open(sys.argv[1] + "/log", os.O_WRONLY | os.O_APPEND), 0
for i in range(1000):
    with open(sys.argv[1] + "/counter", "r+") as f:
        fcntl.flock(f, fcntl.LOCK_EX)
        n = int(f.read())
        f.seek(0)
        f.write(str(n + 1))
    os.write(log, f"{sys.argv[1]} {i}\n".encode())
    try:
        os.close(os.open(f"{sys.argv[1]}/claims/{i}", os.O_CREAT | os.O_EXCL))
        won += 1
    except FileExistsError:
        pass
print(won)
`), 0o644))
	s.sh("echo -n 0 > one/counter; touch one/log; mkdir one/claims; sync one")
	require.Equal(t, "2000 2000 2000 1000",
		s.whileCrashing(`python3 count.py one > won1 & python3 count.py two > won2; wait $!
		sync one two; cmp one/log two/log
		echo $(cat one/counter) $(wc -l < two/log) $(sort -u two/log | wc -l) $(($(cat won1) + $(cat won2)))`))
}

func TestRemoteAndLocalMountsSeeEachOthersSyncedChanges(t *testing.T) {
	s := servingFar(t, "one", "two")
	s.sh("coppice mount work local")
	for i, pair := range [][2]string{{"one", "two"}, {"two", "local"}, {"local", "one"}, {"one", "two"}} {
		s.sh("echo old > %[1]s/file; sync %[1]s; ls -l %[2]s; grep old %[2]s/file; test ! -e %[2]s/moved",
			pair[0], pair[1])
		if i == 3 {
			s.crash()
		}
		require.Equal(t, "longer\nmoved", s.sh(`echo longer > %[1]s/file; mv %[1]s/file %[1]s/moved; sync %[1]s
			cat %[2]s/moved; ls %[2]s; test ! -e %[2]s/file; rm %[2]s/moved; sync %[2]s`, pair[0], pair[1]))
	}
}

func TestAWorkingDirectoryAndAMountInsideOutlastAServerRestart(t *testing.T) {
	s := servingFar(t, "m")
	s.sh("mkdir -p m/a/b m/inside; mount -t tmpfs none m/inside; touch m/inside/kept")
	defer s.sh("umount m/inside")
	// Only a path from the mount's root would make the kernel look the directory up again.
	s.whileCrashing("cd m/a/b; for i in $(seq 40); do /bin/pwd -P > /dev/null; date > file; sync file; " +
		"sleep 0.05; done")
	s.sh("test -e m/inside/kept")
}

func TestARemoteMountIsExclusiveUntilItIsForcedOut(t *testing.T) {
	s := servingFar(t)
	s.mount("first", "--exclusive")
	require.NotContains(t, s.sh("tr '\\0' ' ' < /proc/%d/cmdline", s.daemon().PID), s.token)
	status := s.sh("echo first > first/file; flock first/file %s status work", s.far)
	require.Contains(t, status, must(os.Hostname())+":"+s.path("first")+" (exclusive)")
	require.Regexp(t, "exclusive flock on /?file, by pid", status)
	s.crash()
	s.fails(s.far+" mount work second --exclusive", "pass --force")
	s.fails("coppice mount work second", "in use by the mount at")

	s.mount("second", "--exclusive --force")
	s.fails("echo late > first/file", "Stale file handle")
	s.sh("grep first second/file; %s unmount first; coppice unmount second; coppice rm work", s.far)
}

func TestWritesThatWaitForTheServerDoNotKeepASignalFromALockWaiter(t *testing.T) {
	s := servingFar(t, "work")
	require.NoError(t, syscall.Flock(int(s.open("work/lock", os.O_RDWR|os.O_CREATE).Fd()), syscall.LOCK_EX))
	waiter := s.command("exec flock work/lock true")
	require.NoError(t, waiter.Start())
	var files []*os.File
	for n := range 40 {
		files = append(files, s.open(fmt.Sprint("work/", n), os.O_WRONLY|os.O_CREATE))
		must(files[n].WriteString("first")) // The kernel asks about a file before its first write.
	}
	time.Sleep(300 * time.Millisecond)

	require.NoError(t, s.Freeze())
	rescue := time.AfterFunc(10*time.Second, func() { _ = s.Thaw() })
	var writes errgroup.Group
	for _, f := range files {
		writes.Go(func() error { _, err := f.WriteAt(make([]byte, 8192), 0); return err })
	}
	time.Sleep(300 * time.Millisecond)
	require.NoError(t, waiter.Process.Kill())
	must(waiter.Process.Wait())
	require.True(t, rescue.Reset(0), "it died only once the server was back")
	require.NoError(t, writes.Wait())
}

func TestARemoteMountSaysWhatWentWrong(t *testing.T) {
	s := servingFar(t, "work")
	s.fails(s.far+" mount absent new", "does not cover absent")
	s.fails(s.far+"x mount work new", "the token is wrong")
	s.fails(s.far+" mount work work", "already mounted there")
	s.fails(s.far+" unmount new", "no remote mount is there")
	s.fails("cd work; coppice unmount .", "is busy")

	s.sh("echo kept > work/file; sync work/file")
	s.killDaemon()
	s.sh("%s mount work work --patience 1s; grep kept work/file", s.far)
	s.killDaemon()
	s.fails("coppice unmount work", "its process had died")

	s.mount("work", "--patience 1s")
	s.Kill()
	s.fails("touch work/new", "Input/output error")
	s.fails(s.far+" mount work new", "cannot reach the server")
	s.start()
	file := s.sh("until touch work/new 2> /dev/null; do sleep 0.05; done; echo unsynced > work/new; cat work/file")
	s.Kill()
	require.Equal(t, "kept", file)
	s.fails("coppice unmount work", "may not be durable")
	s.start()
}

func TestUnmountPassesOverAnEndingMountThatHadTheSameDevice(t *testing.T) {
	ending, next := servingFar(t, "work"), serving(t)
	device := ending.sh("echo unsynced > work/file; mountpoint -d work")
	require.NoError(t, ending.Freeze())
	defer func() { require.NoError(t, ending.Thaw()) }()
	require.NoError(t, syscall.Unmount(ending.path("work"), syscall.MNT_DETACH))
	devices := next.sh("for dir in {1..20}; do coppice mount work $dir > /dev/null; mountpoint -d $dir; done")
	if !slices.Contains(strings.Fields(devices), device) {
		t.Skip("something else on this machine took the device")
	}
	require.Empty(t,
		next.sh("for dir in {1..20}; do coppice unmount $dir > /dev/null; findmnt -M $PWD/$dir || true; done"))
}
