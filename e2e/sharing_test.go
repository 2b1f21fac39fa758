//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTwoMountsSeeEachOthersSyncedChanges(t *testing.T) {
	s := serving(t)
	s.sh("coppice mount work other; echo one > work/file; sync work/file; cat other/file; ls other; " +
		"test ! -e other/new")
	require.Equal(t, "longer\nfile new",
		s.sh("echo longer > work/file; touch work/new; sync work; cat other/file; echo $(ls other)"))

	require.Equal(t, "400\n400", s.sh(`echo 0 > work/counter; touch work/log; sync work
		for m in work other; do
			for i in $(seq 200); do
				flock $m/counter sh -c "echo \$((\$(cat $m/counter) + 1)) > $m/counter"; echo $m$i >> $m/log
			done &
		done; wait; sync work other; cat work/counter; cmp work/log other/log; sort -u other/log | wc -l`))
}

func TestAppendsFromTwoMountsStayWhole(t *testing.T) {
	s := serving(t)
	s.sh("coppice mount work other")
	require.Equal(t, "6000 2", s.sh(`for m in work other; do
			yes $(printf %%99s | tr ' ' ${m:0:1}) | dd bs=100 count=3000 iflag=fullblock status=none >> $m/log &
		done; wait; sync work other; echo $(wc -l < work/log) $(sort -u work/log | wc -l)`))
}

func TestUnmountFindsItsOwnMountAndNoOther(t *testing.T) {
	s := serving(t)
	s.sh("mkdir work/inner; mount -t tmpfs none work/inner")
	s.fails("coppice unmount work", "a tmpfs file system is mounted at "+s.path("work/inner"))
	s.sh("umount work/inner; mount -t tmpfs none work; echo precious > work/file")
	s.fails("coppice unmount work", "a tmpfs file system is mounted at "+s.path("work"))
	s.sh(`grep precious work/file; umount work; coppice unmount work
		coppice mount work old/work; mv old new; coppice unmount new/work
		coppice mount work work; cd work; umount --lazy .; coppice unmount %s; coppice rm work`, s.path("work"))
}

func TestAnAppendFollowsWhatAFormerMountAppended(t *testing.T) {
	s := serving(t)
	log := s.open("work/log", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	must(log.WriteString("first\n"))
	s.sh("coppice mount work other; echo second >> other/log; coppice unmount other")
	must(log.WriteString("third\n"))
	require.Equal(t, "first\nsecond\nthird", s.sh("coppice mount work other >/dev/null; cat other/log"))
}

func TestRollbackShowsAtOnceInAMount(t *testing.T) {
	s := serving(t)
	s.sh(`cd work; mkdir dir; echo old > dir/changed; echo same > same; echo back > deleted
		coppice checkpoint work --good
		echo newer > dir/changed; rm deleted; mv dir moved; touch added; ls -lR; cat moved/changed; test ! -e dir`)
	same, changed := s.open("work/same", os.O_RDWR), s.open("work/moved/changed", os.O_RDWR)
	require.Equal(t, "deleted dir same\nold\nback",
		s.sh("coppice rollback work >/dev/null; cd work; echo $(ls); cat dir/changed deleted"))
	must(same.WriteString("SAME"))
	_, err := changed.WriteString("late")
	require.ErrorIs(t, err, syscall.ESTALE)
	require.ErrorIs(t, changed.Sync(), syscall.ESTALE)
}

func TestMountsRefuseClearly(t *testing.T) {
	s := serving(t)
	s.sh("coppice create other; mkdir full; touch full/file plain")
	s.fails("coppice mount other work", "in use: work is mounted there")
	s.fails("coppice mount other full", "is not empty")
	s.fails("coppice mount other plain", "cannot be a mount point")
	s.fails("coppice mount other data", "hide the server's own data")
	s.fails("coppice mount absent new", `there is no disk "absent"`)
	s.fails("coppice mount work second --exclusive", "in use by the mount at")
	s.fails("coppice rm work", "in use by the mount at")
	s.fails("coppice unmount full", "not found")
	s.fails("cd work; coppice unmount .", "is busy")
	s.sh("test ! -e new; cd work; echo kept > file; coppice unmount --force .")
	require.Equal(t, "kept", s.sh("coppice mount work work --read-only >/dev/null; cat work/file"))
	s.fails("touch work/file", "Read-only file system")
}

func TestStoppingTheServerKeepsUnsyncedWritesOfABusyMount(t *testing.T) {
	s := serving(t)
	must(s.open("work/file", os.O_WRONLY|os.O_CREATE).WriteString("unsynced"))
	s.terminate()
	s.killDaemon()
	s.start()
	require.Equal(t, "unsynced", s.sh("cat work/file"))
}

// requireFUSECloseOnExec is a script that fails unless a process, given by its pid, has /dev/fuse open close-on-exec.
// A child that inherited the descriptor would keep the mount from ending when that process dies.
const requireFUSECloseOnExec = `fd=$(find /proc/%s/fd -lname '*/fuse' -printf '%%f'); test -n "$fd"
	test $(( $(awk '/^flags/ {print $2}' /proc/%[1]s/fdinfo/$fd) & 02000000 )) -ne 0`

func TestTheDaemonsChildrenDoNotInheritItsMounts(t *testing.T) {
	s := newSite(t)
	s.start()
	s.sh("coppice create work; coppice mount work work")
	s.sh(requireFUSECloseOnExec, fmt.Sprint(s.daemon().PID))
	s.sh("coppice daemon upgrade")
	s.sh(requireFUSECloseOnExec, fmt.Sprint(s.daemon().PID))
}

// The next two run in a mount namespace of their own, with their own /dev/fuse.

func TestAUserWhoIsNotRootCanMount(t *testing.T) {
	need(t, "fusermount3", "unshare", "setpriv")
	s := newSite(t)
	require.NoError(t, os.WriteFile(s.path("user.sh"), []byte(`set -eu
		ready() { for i in $(seq 500); do coppice status >/dev/null 2>&1 && return; sleep 0.02; done; false; }
		coppice serve --mount work:work 2>>log & ready
		echo mine > work/file; coppice checkpoint work c >/dev/null
		daemon=$(coppice daemon upgrade | awk '/^Process/ {print $2}')
		`+fmt.Sprintf(requireFUSECloseOnExec, "$daemon")+`
		kill -9 $!; wait $! 2>/dev/null || true
		coppice serve 2>>log & ready
		trap "kill $!; wait; coppice unmount work >&/dev/null; grep -c $PWD /proc/mounts || true" EXIT
		coppice mount work@c old >/dev/null; cat work/file old/file; stat -c %u work
		touch old/file 2>/dev/null || coppice unmount old >/dev/null`), 0o644))
	require.Equal(t, "mine\nmine\n65534\n0", s.sh(`mkdir dev home; chown 65534 home; unshare --mount sh -ec '
		mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
		cd home; COPPICE_DATA=data %s bash ../user.sh'`, asNobody))
}

func TestAMissingFUSEDeviceIsExplained(t *testing.T) {
	need(t, "unshare")
	newSite(t).fails("unshare --mount sh -ec 'mount -t tmpfs none /dev; coppice serve --mount work:work'",
		"/dev/fuse is missing")
}
