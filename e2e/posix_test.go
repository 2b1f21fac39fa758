//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const asNobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"

func TestRenameFlagsAndUnnamedFiles(t *testing.T) {
	s := serving(t)
	s.sh("cd work; echo a > a; mkdir b; echo inner > b/file")
	rename := func(flags uint) error {
		return unix.Renameat2(unix.AT_FDCWD, s.path("work/a"), unix.AT_FDCWD, s.path("work/b"), flags)
	}
	require.ErrorIs(t, rename(unix.RENAME_NOREPLACE), syscall.EEXIST)
	require.NoError(t, rename(unix.RENAME_EXCHANGE))

	unnamed := s.open("work", os.O_RDWR|unix.O_TMPFILE)
	must(unnamed.WriteString("named"))
	require.Zero(t, must(unnamed.Stat()).Sys().(*syscall.Stat_t).Nlink)
	self := fmt.Sprint("/proc/self/fd/", unnamed.Fd())
	require.NoError(t, unix.Linkat(unix.AT_FDCWD, self, unix.AT_FDCWD, s.path("work/c"), unix.AT_SYMLINK_FOLLOW))
	require.NoError(t, unnamed.Close())
	s.restart()
	require.Equal(t, "inner\na\nnamed", s.sh("coppice check >/dev/null; cd work; cat a/file b c"))
}

func TestSparseFiles(t *testing.T) {
	s := serving(t)
	f := s.open("work/file", os.O_RDWR|os.O_CREATE)
	must(f.WriteAt([]byte(strings.Repeat("x", 3<<12)), 1<<40))
	require.NoError(t,
		unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 1<<40+1<<12, 1<<12))
	require.EqualValues(t, 1<<40, must(f.Seek(0, unix.SEEK_DATA)))
	require.EqualValues(t, 1<<40+1<<12, must(f.Seek(1<<40, unix.SEEK_HOLE)))
	require.EqualValues(t, 1<<40+2<<12, must(f.Seek(1<<40+1<<12, unix.SEEK_DATA)))
	_, err := f.Seek(1<<41, unix.SEEK_DATA)
	require.ErrorIs(t, err, syscall.ENXIO)
	require.ErrorIs(t, f.Truncate(1<<60+1), syscall.EFBIG)
	require.Equal(t, "16\n2048 1048576", s.sh("cd work; stat -c %%b file; fallocate -l 1M new; stat -c '%%b %%s' new"))
}

func TestCopyFileRangeSharesData(t *testing.T) {
	s := serving(t)
	s.sh("head -c 16M /dev/urandom > work/original")
	from, to := s.open("work/original", os.O_RDONLY), s.open("work/copy", os.O_WRONLY|os.O_CREATE)
	require.Equal(t, 16<<20, must(unix.CopyFileRange(int(from.Fd()), nil, int(to.Fd()), nil, 1<<30, 0)))
	require.Less(t, s.liveBytes(), int64(17<<20))
	s.sh("cmp work/original work/copy")
}

func TestEveryKindOfInodeAndAttributeSurvivesARestart(t *testing.T) {
	s := serving(t)
	odd, large := s.path("work/\xff\n\x01 "+strings.Repeat("n", 251)), []byte(strings.Repeat("v", 64<<10))
	require.NoError(t, os.WriteFile(odd, nil, 0o600))
	require.ErrorIs(t, os.WriteFile(odd+"n", nil, 0o600), syscall.ENAMETOOLONG)
	require.NoError(t, unix.Setxattr(odd, "user.large", large, unix.XATTR_CREATE))
	require.ErrorIs(t, unix.Setxattr(odd, "user.large", nil, unix.XATTR_CREATE), syscall.EEXIST)
	require.ErrorIs(t, unix.Setxattr(odd, "user.absent", nil, unix.XATTR_REPLACE), syscall.ENODATA)
	moment := time.Unix(-86400, 123456789)
	require.NoError(t, os.Chtimes(odd, moment, moment))
	l := must(net.ListenUnix("unix", &net.UnixAddr{Name: s.path("work/socket")}))
	require.NoError(t, must(net.Dial("unix", s.path("work/socket"))).Close())
	l.SetUnlinkOnClose(false)
	require.NoError(t, l.Close())
	s.sh("cd work; mknod null c 1 3; mkfifo fifo; echo through > fifo & grep -q through fifo; cp -p /bin/true program")

	s.restart()
	require.True(t, moment.Equal(must(os.Stat(odd)).ModTime()))
	got := make([]byte, len(large))
	require.Equal(t, "user.large\x00", string(got[:must(unix.Listxattr(odd, got))]))
	require.Equal(t, large, got[:must(unix.Getxattr(odd, "user.large", got))])
	require.Equal(t, "character special file 1 3\nfifo 0 0\nsocket 0 0\n255",
		s.sh("cd work; ./program; stat -c '%%F %%t %%T' null fifo socket; stat -f -c %%l ."))
	s.fails("cat work/null", "Permission denied")
	s.sh("coppice mount work trusted --privileged; cat trusted/null")
}

func TestPermissionsAndSpecialBits(t *testing.T) {
	s := serving(t)
	s.sh(`cd work; echo secret > private; chmod 600 private; mkdir -m 1777 sticky; touch sticky/roots
		mkdir group; chgrp 77 group; chmod 2777 group
		for f in appended written emptied; do echo > $f; chmod 6777 $f; done`)
	s.fails(asNobody+" cat work/private", "Permission denied")
	s.fails(asNobody+" rm -f work/sticky/roots", "Operation not permitted")
	require.Equal(t, "65534 77 2755\n0 0 777\n0 0 777\n0 0 777", s.sh(`cd work
		%s sh -c 'umask 22; mkdir group/sub; echo >> appended; echo 1<> written; : > emptied; sync appended'
		stat -c '%%u %%g %%a' group/sub appended written emptied`, asNobody))
}

func TestSharedMappingsReachTheDisk(t *testing.T) {
	s := serving(t)
	f := s.open("work/file", os.O_RDWR|os.O_CREATE)
	require.NoError(t, f.Truncate(8192))
	mapped := must(unix.Mmap(int(f.Fd()), 0, 8192, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	copy(mapped[4094:], "mapped")
	require.NoError(t, unix.Msync(mapped, unix.MS_SYNC))
	require.NoError(t, unix.Munmap(mapped))
	s.crash()
	require.Equal(t, "mapped", s.sh(`tr -d '\0' < work/file`))
}

func TestLocksHoldBetweenMountsAndEndWithTheirHolder(t *testing.T) {
	s := serving(t)
	s.sh("coppice mount work other; touch work/file")
	whole := &unix.Flock_t{Type: unix.F_WRLCK}
	for name, lock := range map[string]func(*os.File) error{
		"flock": func(f *os.File) error { return unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) },
		"fcntl": func(f *os.File) error { return unix.FcntlFlock(f.Fd(), unix.F_SETLK, whole) },
		"ofd":   func(f *os.File) error { return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, whole) },
	} {
		first, second := s.open("work/file", os.O_RDWR), s.open("other/file", os.O_RDWR)
		require.NoError(t, lock(first), name)
		require.ErrorIs(t, lock(second), syscall.EAGAIN, name)
		require.NoError(t, first.Close())
		require.NoError(t, lock(second), name)
		require.NoError(t, second.Close())
	}
	s.fails("flock work/file flock --timeout 0.1 other/file true || { echo interrupted; exit 1; }", "interrupted")
}

func TestWaitersForALockHoldUpNeitherTheirMountNorItsEnd(t *testing.T) {
	s := serving(t)
	s.sh("coppice mount work other; touch work/file")
	require.NoError(t, unix.Flock(int(s.open("work/file", os.O_RDWR).Fd()), unix.LOCK_EX))
	const waiters = 100
	outcomes := make(chan error, waiters)
	for range waiters {
		fd := must(unix.Open(s.path("other/file"), unix.O_RDWR|unix.O_CLOEXEC, 0))
		go func() {
			defer func() { _ = unix.Close(fd) }()
			outcomes <- unix.Flock(fd, unix.LOCK_EX)
		}()
	}
	s.sh("for n in $(seq 50); do head -c 1M /dev/urandom > other/$n; done; diff -r work other")
	require.Empty(t, outcomes)

	s.open("other/file", os.O_RDONLY)
	// It fails, but it cuts the connection.
	require.ErrorIs(t, unix.Unmount(s.path("other"), unix.MNT_FORCE), syscall.EBUSY)
	for range waiters {
		require.Error(t, <-outcomes)
	}
	require.Eventually(t, func() bool {
		var status struct{ Sessions []any }
		return json.Unmarshal([]byte(s.sh("coppice status work --json")), &status) == nil && len(status.Sessions) == 1
	}, 20*time.Second, 20*time.Millisecond, "its session ends, though the lock is still held")
	// The first unmount may find the mount still in the mount table.
	s.sh(`coppice unmount other || true; coppice unmount other || true; ! grep "$PWD/other " /proc/mounts`)
}
