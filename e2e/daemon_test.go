//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/mount"
	"github.com/coppicefs/coppice/vfs"
)

func (s *site) daemon() (status mountd.Status) {
	s.t.Helper()
	require.NoError(s.t, json.Unmarshal([]byte(s.sh("coppice daemon status --json")), &status))
	return status
}

// awaitExit returns once a process has closed its descriptors.
func (s *site) awaitExit(pid int) {
	s.t.Helper()
	s.sh("timeout 60 bash -c 'while ls /proc/%d/task/*/fd/0 >& /dev/null; do sleep 0.02; done'; sleep 0.1", pid)
}

func (s *site) killDaemon() {
	s.t.Helper()
	pid := s.daemon().PID
	require.NoError(s.t, syscall.Kill(pid, syscall.SIGKILL))
	s.awaitExit(pid)
}

// awaitNoDaemon asks the daemon only once, since calls would keep it alive. It may have left before that.
func (s *site) awaitNoDaemon() {
	s.t.Helper()
	var status mountd.Status
	require.NoError(s.t, json.Unmarshal([]byte(s.sh("coppice daemon status --json 2> /dev/null || echo {}")), &status))
	if status.PID != 0 {
		s.awaitExit(status.PID)
	}
	s.fails("coppice daemon status", "no daemon is running")
}

// crashMachine kills the server and the daemon, and starts the server again.
func (s *site) crashMachine() {
	s.Kill()
	s.killDaemon()
	s.start()
}

// upgradeDaemon hands the daemon over to a new copy of the program.
func (s *site) upgradeDaemon() {
	s.t.Helper()
	before := s.daemon()
	program := s.sh("d=$(mktemp -d -p $PWD); ln %s/coppice $d || cp %[1]s/coppice $d; echo $d/coppice", binDir)
	s.sh("%s daemon upgrade", program)
	after := s.daemon()
	require.NotEqual(s.t, before.PID, after.PID)
	require.Equal(s.t, []any{program, before.Mounts, before.Devices}, []any{after.Program, after.Mounts, after.Devices})
}

// requireNothingBeneath checks the folder that a mount hides, through a bind mount of the site.
func (s *site) requireNothingBeneath(dir string) {
	s.t.Helper()
	require.Empty(s.t, s.sh("mkdir -p beneath; unshare --mount sh -ec 'mount --bind . beneath; ls -A beneath/%s'", dir))
}

// blocked starts a script, checks that it is waiting, and returns a function that waits for its success.
func (s *site) blocked(script string) (finish func()) {
	s.t.Helper()
	var output strings.Builder
	cmd, done := s.command(script), make(chan error, 1)
	cmd.Stdout, cmd.Stderr = &output, &output
	require.NoError(s.t, cmd.Start())
	go func() { done <- cmd.Wait() }()
	select {
	case err := <-done:
		require.Failf(s.t, "the script did not wait", "%s: %v\n%s", script, err, &output)
	case <-time.After(300 * time.Millisecond):
	}
	return func() {
		s.t.Helper()
		require.NoError(s.t, <-done, "%s\n%s", script, &output)
	}
}

func TestABuildAndASQLiteWriterRunThroughAKillOfTheServerAndAnUpgradeOfTheDaemon(t *testing.T) {
	need(t, "go", "sqlite3")
	s := serving(t)
	s.sh(`cd work; echo 'module example.invalid/hello' > go.mod
		echo 'package main; func main() { println("built") }' > main.go
		sqlite3 db 'pragma journal_mode=wal; create table t(n, body)'`)
	// Each build starts with an empty cache, which is on the mount too. One connection makes all of the inserts.
	build := s.blocked(`cd work; export GOCACHE=$PWD/cache GOTMPDIR=$PWD
		until [ -e ../enough ]; do rm -rf cache hello; go build; test "$(./hello 2>&1)" = built; done`)
	write := s.blocked(`cd work; n=0
		{ until [ -e ../enough ]; do echo "insert into t values($((++n)), randomblob(3000));"; sleep 0.005; done
		echo $n > ../rows; } | sqlite3 -bail db`)
	for _, trouble := range []func(){s.crash, s.upgradeDaemon, s.restart, s.upgradeDaemon, s.crash} {
		trouble()
		time.Sleep(500 * time.Millisecond)
	}
	s.sh("touch enough")
	build()
	write()

	s.sh("coppice unmount work; coppice check; coppice mount work work")
	require.Equal(t, fmt.Sprintf("built\nok\n%s", s.sh("cat rows")),
		s.sh("work/hello 2>&1; sqlite3 work/db 'pragma integrity_check; select count(distinct n) from t'"))
	s.requireNothingBeneath("work")
}

func TestAServersMountPausesThroughAStopOrAKillAndKeepsWhatIsOpen(t *testing.T) {
	t.Parallel()
	s := serving(t)
	s.sh("mkdir work/dir")
	held, unlinked := s.open("work/held", os.O_RDWR|os.O_CREATE), s.open("work/unlinked", os.O_RDWR|os.O_CREATE)
	require.NoError(t, os.Remove(unlinked.Name()))
	require.NoError(t, unix.Flock(int(held.Fd()), unix.LOCK_EX))
	inside := s.blocked("cd work/dir; until [ -e ../../enough ]; do sleep 0.02; done; /bin/pwd -P; touch from-inside")

	for _, end := range []func(){s.terminate, func() { s.Kill() }} {
		must(held.WriteString("h"))
		must(unlinked.WriteString("u"))
		end()
		write := s.blocked("echo meanwhile >> work/log")
		s.start()
		write()
	}
	s.sh("touch enough")
	inside()
	require.NoError(t, held.Sync())
	require.Equal(t, "uu", string(must(io.ReadAll(io.NewSectionReader(unlinked, 0, 10)))))
	require.Equal(t, "hhmeanwhile\nmeanwhile", s.sh("cat work/held work/log work/dir/from-inside"))
	s.sh("if flock --nonblock work/held true; then false; fi")
	require.Equal(t, "none", s.report("coppice status work --json").LastSession.Ended)
	s.requireNothingBeneath("work")
}

func TestAStoppedServersMountHoldsUpNeitherItsParentNorAnUnmount(t *testing.T) {
	t.Parallel()
	s := serving(t, "--mount-patience", "1h")
	s.sh("echo kept > work/file")
	s.terminate()
	s.sh("sleep 2; ls -l; df work; mountpoint work") // By then the kernel has dropped its cache.
	require.Contains(t, s.sh("coppice unmount work"), "will mount it again")
	s.awaitNoDaemon()

	s.start()
	require.Equal(t, "kept", s.sh("cat work/file"))
	require.Equal(t, "clean", s.report("coppice status work --json").LastSession.Ended)

	t.Log("after a kill, it keeps the writes that it must replay")
	s.sh("while :; do echo unsynced > work/file; done & sleep 0.2; kill -9 %d; kill -9 $!", s.PID())
	s.Kill()
	s.fails("coppice unmount work", "is busy")
	s.start()
	s.sh("coppice unmount work")
	s.restart()
	s.sh("if mountpoint -q work; then false; fi")
}

// Such a call ends either when its patience does, or when the unused mount is closed.
func TestACallThatWaitsForAKilledServerFailsAsLaterCallsDo(t *testing.T) {
	t.Parallel()
	s := serving(t, "--mount-patience", "4s")
	s.sh("sync work")
	s.Kill()
	require.Regexp(t, "Input/output error|not connected", s.sh("sleep 2.5; ! cat work/unknown"))
	s.start()
}

func TestAnAbandonedMountLeavesNoProcessAndStillGuardsItsFolder(t *testing.T) {
	t.Parallel()
	s := serving(t, "--mount-patience", "1s")
	s.sh("coppice create used; coppice mount used used; echo kept > work/file")
	held := s.open("used/file", os.O_RDWR|os.O_CREATE)
	s.terminate()
	s.sh("timeout 60 sh -c 'while coppice daemon status | grep -q /work$; do sleep 0.1; done'")
	s.fails("echo lost > work/other", "not connected")
	s.fails("echo lost > used/other", "Input/output error")

	s.start()
	must(held.WriteString("still open"))
	require.Equal(t, "kept\nstill open", s.sh("cat work/file used/file"))
	require.Equal(t, "clean", s.report("coppice status work --json").LastSession.Ended)

	require.NoError(t, held.Close())
	s.terminate()
	s.awaitNoDaemon()
	s.sh("coppice unmount work; coppice unmount used")
	require.Empty(t, s.sh("find work used -mindepth 1"))
}

func TestMountsOfAKilledDaemonFailLoudlyAndCanBeMadeAgain(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	s.mount("far", "--exclusive")
	s.sh("coppice create own; coppice mount own own --exclusive; echo kept | tee far/file > own/file; sync far own")
	held := s.open("own/file", os.O_RDWR)
	require.Equal(t, []string{s.path("far"), s.path("own")}, s.daemon().Mounts)
	s.killDaemon()

	require.ErrorIs(t, held.Sync(), syscall.ENOTCONN)
	s.fails("echo lost > own/other", "not connected")
	s.fails("echo lost > far/other", "not connected")
	s.awaitMetric("data", "coppice_mounts_down", func(down float64) bool { return down == 1 })

	t.Log("no write finds the folder beneath while they are replaced")
	write := s.blocked("until [ -e enough ]; do { : > own/racing; : > far/racing; } 2> /dev/null || true; done")
	s.sh("coppice mount own own --exclusive --noexec; %s mount work far --exclusive; touch enough", s.far)
	write()
	require.Contains(t, s.sh("findmnt -no OPTIONS own"), "nosuid,nodev,noexec,noatime")
	require.NotContains(t, s.sh("findmnt -no OPTIONS far"), "noexec")
	require.Equal(t, "kept\nkept\n2", s.sh("cat own/file far/file; grep -c %s/ /proc/mounts", s.dir))
	require.Equal(t, "crash", s.report("coppice status own --json").LastSession.Ended)
	s.requireNothingBeneath("own")
	s.requireNothingBeneath("far")
}

func TestADaemonThatIsKilledWhileCallsWaitForTheServerFailsThem(t *testing.T) {
	t.Parallel()
	s := serving(t, "--mount-patience", "1h")
	s.sh("mkdir work/dir; touch work/dir/known; sync work; ls -l work/dir")
	s.Kill()
	// This holds the directory's lock in the kernel, for which the daemon's invalidation of its names then waits.
	fail := s.blocked("! mkdir work/dir/new")
	time.Sleep(2 * time.Second)
	s.killDaemon()
	fail()
	s.start()
	s.sh("test -e work/dir")
}

func TestADaemonThatIsToldToStopKeepsEveryWrite(t *testing.T) {
	t.Parallel()
	s := serving(t)
	pid := s.daemon().PID
	s.sh("echo unsynced > work/file; kill %d", pid)
	s.awaitExit(pid)
	s.fails("echo lost > work/other", "not connected")
	s.crash()
	require.Equal(t, "unsynced", s.sh("cat work/file"))
	require.Equal(t, "clean", s.report("coppice status work --json").LastSession.Ended)
}

func TestAnUpgradeKeepsOpenFilesLocksAndTheirWaiters(t *testing.T) {
	t.Parallel()
	s := servingFar(t, "far")
	s.sh("coppice mount work own; echo old > own/cached; sync own; cat far/cached; test ! -e far/new")
	flocked, locked := s.open("far/flocked", os.O_RDWR|os.O_CREATE), s.open("far/locked", os.O_RDWR|os.O_CREATE)
	require.NoError(t, unix.Flock(int(flocked.Fd()), unix.LOCK_EX))
	whole := &unix.Flock_t{Type: unix.F_WRLCK}
	require.NoError(t, unix.FcntlFlock(locked.Fd(), unix.F_SETLK, whole))
	unlinked, report := s.open("far/unlinked", os.O_RDWR|os.O_CREATE), s.open("far/.coppice/status.json", os.O_RDONLY)
	must(unlinked.WriteString("kept"))
	require.NoError(t, os.Remove(unlinked.Name()))
	s.sh("sync far")
	waiter := s.blocked("flock own/flocked touch own/granted")
	interrupted := s.command("exec flock own/flocked true")
	require.NoError(t, interrupted.Start())

	first := s.daemon().PID
	s.upgradeDaemon()
	s.upgradeDaemon()
	s.awaitExit(first)

	require.Equal(t, "kept", string(must(io.ReadAll(io.NewSectionReader(unlinked, 0, 10)))))
	require.True(t, json.Valid(must(io.ReadAll(report))))
	require.Equal(t, "new\nnew", s.sh("echo new | tee own/new > own/cached; sync own; cat far/cached far/new"))
	require.NoError(t, interrupted.Process.Kill())
	require.Error(t, interrupted.Wait())
	s.sh("test ! -e own/granted")
	require.NoError(t, flocked.Close())
	waiter()

	other := s.open("own/locked", os.O_RDWR)
	require.ErrorIs(t, unix.FcntlFlock(other.Fd(), unix.F_OFD_SETLK, whole), syscall.EAGAIN)
	require.NoError(t, s.open("far/locked", os.O_RDONLY).Close()) // Closing any descriptor drops the owner's locks.
	require.NoError(t, unix.FcntlFlock(other.Fd(), unix.F_OFD_SETLK, whole))
	require.NoError(t, other.Close())
	s.sh("coppice unmount own")
}

func TestAnUpgradeThatCannotBeDoneLeavesTheDaemonServing(t *testing.T) {
	t.Parallel()
	s := serving(t)
	held := s.open("work/lock", os.O_RDWR|os.O_CREATE)
	require.NoError(t, unix.Flock(int(held.Fd()), unix.LOCK_EX))
	waiter, before := s.blocked("flock work/lock true"), s.daemon()

	t.Log("a program that cannot take over")
	s.fails("cp "+binDir+"/coppice broken; exec 3< broken; rm broken; cp /bin/true broken; /dev/fd/3 daemon upgrade",
		"did not take over")

	t.Log("a call that is waiting for its server")
	s.Kill()
	write := s.blocked("echo kept > work/file")
	s.fails("coppice daemon upgrade", "still waiting for their server")
	s.start()
	write()
	require.NoError(t, held.Close())
	waiter()
	require.Equal(t, before, s.daemon())

	t.Log("an idle mount needs no server to be handed over")
	s.terminate()
	s.upgradeDaemon()
	s.start()
	require.Equal(t, "kept", s.sh("cat work/file"))
}

func TestANewerProgramUpgradesTheDaemonAndAnOlderOneDoesNot(t *testing.T) {
	t.Parallel()
	s := servingFar(t, "first")
	s.sh("mkdir newer; cp %s/coppice newer; PATH=$PWD/newer:$PATH %s mount work second", binDir, s.far)
	defer s.sh("coppice unmount second")
	upgraded := s.daemon()
	require.Equal(t, s.path("newer/coppice"), upgraded.Program)
	s.mount("third", "")
	require.Equal(t, upgraded.PID, s.daemon().PID)
}

func TestADeviceAndExt4RunThroughUpgradesOfTheDaemon(t *testing.T) {
	t.Parallel()
	need(t, "fio")
	s := attaching(t).withBlockDisk("32M")
	device := s.sh("coppice create b --block 128M > /dev/null; coppice mount b m --fs ext4 > /dev/null; " +
		"coppice attach a")
	job := "fio --name=v --filename=" + device + " --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite " +
		"--bsrange=512-256k --verify=crc32c --verify_fatal=1"
	verify := s.blocked("until [ -e enough ]; do " + job + " --fsync=100 --end_fsync=1; done")
	write := s.blocked("until [ -e enough ]; do head -c 300000 /dev/urandom | tee copy > m/file; sync m/file; done")
	for range 3 {
		s.upgradeDaemon()
		time.Sleep(200 * time.Millisecond)
	}
	s.sh("touch enough")
	verify()
	write()
	for _, info := range s.attachments() {
		require.Equal(t, []any{s.daemon().PID, ""}, []any{info.PID, info.Error})
	}

	t.Log("the new process writes back for a checkpoint, follows a resize, and detaches")
	s.sh(`echo unsynced > m/last; coppice checkpoint b c; coppice unmount m; coppice mount b@c m --fs ext4
		cmp copy m/file; grep unsynced m/last; coppice unmount m`)
	s.sh(`%s --verify_only; coppice resize a 64M
		timeout 30 sh -c 'until test $(blockdev --getsize64 %s) = 67108864; do sleep 0.05; done'; coppice detach %[2]s`,
		job, device)
	require.Contains(t, s.sh("coppice status a"), "ended clean")
	s.awaitNoDaemon()
}

func TestTheDaemonAsAServiceTellsSystemdOfItsSuccessor(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	receive := s.listenAsSystemd()
	service := s.command("NOTIFY_SOCKET=$PWD/notify exec coppice daemon run")
	require.NoError(t, service.Start())
	require.Equal(t, "READY=1", receive())
	s.fails("coppice daemon run", "running already")
	s.mount("work", "")
	require.Equal(t, service.Process.Pid, s.daemon().PID)

	s.upgradeDaemon()
	successor := s.daemon().PID
	require.Equal(t, fmt.Sprint("MAINPID=", successor), receive())
	require.NoError(t, service.Wait())
	s.sh("touch work/file; coppice unmount work; sleep 3")
	require.Equal(t, successor, s.daemon().PID, "a service stays when it has nothing to serve")
	require.NoError(t, syscall.Kill(successor, syscall.SIGTERM))
	s.awaitExit(successor)
}

// This test does not run in parallel, since its namespace would hold the mounts of other tests.
func TestMountMakesWhatFstabLists(t *testing.T) {
	need(t, "unshare", "mkfs.ext4")
	s := servingFar(t)
	require.NoError(t, os.WriteFile(s.path("fstab"), fmt.Appendf(nil, `
work %[1]s/rw coppice server=http://%[2]s,token-file=%[1]s/token,exclusive,patience=5m,_netdev,x-systemd.automount 0 0
work %[1]s/ro coppice server=http://%[2]s,server=http://%[2]s,token-file=%[1]s/token,ro,noexec,nofail 0 0
vm %[1]s/ext4 coppice data=%[3]s,fs=ext4,noexec,noauto 0 0
work %[1]s/bad coppice server=http://%[2]s,token-file=%[1]s/token,mand,noauto 0 0
`, s.dir, s.flags[1], s.data), 0o644))
	require.NoError(t, os.WriteFile(s.path("boot.sh"), []byte(`set -eu
		mount -t overlay none -o lowerdir=$PWD/sbin:$(realpath /sbin) $(realpath /sbin)
		mount --all --fstab fstab; mount --all --fstab fstab; mount --fstab fstab ext4
		trap 'umount rw ro ext4' EXIT
		echo kept > rw/file; sync rw; cat ro/file; touch ext4/file; grep -c " $PWD/" /proc/mounts
		cp /bin/true rw; cp /bin/true ext4; sync rw; rw/true; test -f ro/true
		if ro/true 2> /dev/null || ext4/true 2> /dev/null; then false; fi
		if touch ro/other 2> /dev/null || mount --fstab fstab bad 2> refusal; then false; fi`), 0o644))
	s.sh("coppice create vm --block 64M; mkdir rw ro ext4 bad sbin; "+
		"ln -s %s/coppice sbin/mount.coppice; echo %s > token",
		binDir, s.token)
	require.Equal(t, "kept\n3", s.sh("unshare --mount bash boot.sh | grep -v ^Mounted"))
	require.Contains(t, s.sh("cat refusal"), `"mand" is not a mount option`)
	s.sh(`for disk in work vm; do
		timeout 30 sh -c "until coppice status $disk | grep -q 'ended clean'; do sleep 0.05; done"; done`)
}

func TestAGoProgramServesARemoteMount(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	c := must(client.New(client.Options{Server: "http://" + s.flags[1], Token: s.token}))
	defer c.Close()
	_, err := mount.New(t.Context(), c, "work@absent", s.path("work"), mount.Options{})
	require.ErrorIs(t, err, vfs.ErrNotFound)

	work := must(mount.New(t.Context(), c, "work", s.path("work"), mount.Options{Exclusive: true}))
	require.Equal(t, filepath.Join(s.dir, "work"), work.Dir())
	s.sh("echo unsynced > work/file")
	s.crash()
	inside := s.blocked("cd work; until [ -e ../enough ]; do sleep 0.02; done")
	require.ErrorIs(t, work.Unmount(false), vfs.ErrBusy)
	s.sh("touch enough")
	inside()
	require.NoError(t, work.Err())
	require.NoError(t, work.Unmount(false))

	reader := must(mount.New(t.Context(), c, "work", s.path("work"), mount.Options{ReadOnly: true}))
	require.True(t, reader.ReadOnly())
	require.Equal(t, "unsynced", s.sh("cat work/file; coppice unmount work > /dev/null"))
	<-reader.Done()
}
