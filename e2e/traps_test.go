//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// These are faults that users have met in other FUSE file systems.

func TestUnlinkingDuringReaddirSeesEachNameOnce(t *testing.T) {
	const files = 20_000
	s := serving(t)
	s.sh("mkdir work/dir; cd work/dir; seq %d | xargs touch", files)
	dir, seen := s.open("work/dir", os.O_RDONLY), map[string]bool{}
	for {
		names, err := dir.Readdirnames(1)
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		require.False(t, seen[names[0]], "%s came twice", names[0])
		seen[names[0]] = true
		require.NoError(t, syscall.Unlink(s.path("work/dir/"+names[0])))
	}
	require.Len(t, seen, files)
	require.NoError(t, syscall.Rmdir(s.path("work/dir")))
}

func TestAnUnlinkedFileWorksAndItsSpaceReturnsAfterACrash(t *testing.T) {
	s := serving(t)
	f := s.open("work/file", os.O_RDWR|os.O_CREATE)
	require.NoError(t, os.Remove(f.Name()))
	require.NoError(t, f.Truncate(100))
	require.NoError(t, f.Chmod(0o600))
	must(f.WriteAt([]byte(strings.Repeat("x", 8<<20)), 10))
	got := make([]byte, 2)
	must(f.ReadAt(got, 9))
	require.Equal(t, "\x00x", string(got))
	stat := must(f.Stat()).Sys().(*syscall.Stat_t)
	require.Equal(t, []int64{0, 8<<20 + 10, 0o600}, []int64{int64(stat.Nlink), stat.Size, int64(stat.Mode & 0o777)})
	require.NoError(t, f.Sync())
	require.Greater(t, s.liveBytes(), int64(8<<20))

	s.crashMachine()
	require.Eventually(t, func() bool { return s.liveBytes() < 4096 }, time.Minute, 10*time.Millisecond)
}

func TestSQLiteWithSmallPagesSurvivesVacuumAndRemount(t *testing.T) {
	need(t, "sqlite3")
	s := serving(t)
	s.sh(`sqlite3 -bail work/db 'pragma page_size=1024; create table t(id integer primary key, body);
		insert into t select value, randomblob(700) from generate_series(1, 20000);
		delete from t where id %% 2 = 0; vacuum'
		coppice unmount work; coppice mount work work`)
	require.Equal(t, "ok\n10000", s.sh("sqlite3 work/db 'pragma integrity_check; select count(*) from t'"))
}

func TestCloningALargePackPassesFsck(t *testing.T) {
	need(t, "git")
	s := serving(t)
	s.sh(`git init -q origin; cd origin; for i in $(seq 40); do head -c 2M /dev/urandom > $i; done
		git -c core.compression=0 add .; git commit -qm large; cd ..
		git -c core.compression=0 clone -q --no-local origin work/clone
		coppice unmount work; coppice mount work work; git -C work/clone fsck --strict
		diff -r -x .git origin work/clone`)
}

func TestReadingManyLargeFilesStaysWithinTheMemoryBudget(t *testing.T) {
	const files, budget = 500, 128 << 20
	s := serving(t, "--memory", fmt.Sprint(budget))
	s.sh("head -c 32M /dev/urandom > work/0")
	for i := 1; i < files; i++ {
		must(io.Copy(s.open(fmt.Sprint("work/", i), os.O_WRONLY|os.O_CREATE), s.open("work/0", os.O_RDONLY)))
	}
	s.restart()

	var readers errgroup.Group
	for i := range files {
		f := s.open(fmt.Sprint("work/", i), os.O_RDONLY)
		readers.Go(func() error {
			_, err := io.ReadFull(f, make([]byte, 1<<20))
			return err
		})
	}
	require.NoError(t, readers.Wait())
	require.Less(t, must(s.PeakMemory()), int64(budget))
}

func TestAServerMakesItsMountsAgainAfterItsMachineCrashes(t *testing.T) {
	s := serving(t)
	s.sh("echo kept > work/file; coppice checkpoint work c; coppice mount work@c old; coppice mount work gone; " +
		"umount gone")
	s.sh("while coppice status | grep -q gone; do sleep 0.01; done")
	held := s.open("work/file", os.O_RDWR)
	s.crashMachine()
	require.Error(t, held.Sync(), "a sync must not succeed for a session that ended")
	require.Equal(t, "kept\nkept\n2", s.sh("cat work/file old/file; grep -c %s /proc/mounts", s.dir))
	s.fails("touch old/new", "Read-only file system")
}
