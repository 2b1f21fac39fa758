//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These tests are of what programs expect of ext4, beyond POSIX.

// onEachMount runs a test with the disk "work" mounted by its server, and again with it mounted remotely. Mount makes
// another mount of the same kind.
func onEachMount(t *testing.T, test func(t *testing.T, s *site, mount func(dir string))) {
	t.Run("local", func(t *testing.T) {
		s := serving(t)
		test(t, s, func(dir string) { s.sh("coppice mount work %s", dir) })
	})
	t.Run("remote", func(t *testing.T) {
		s := servingFar(t, "work")
		test(t, s.site, func(dir string) { s.mount(dir, "") })
	})
}

// requireAsOnExt4 runs a script in "work" and on a real ext4, and requires the same output, which it returns. The
// script's function "attempt" prints a command's error.
func (s *site) requireAsOnExt4(script string) string {
	need(s.t, "mkfs.ext4")
	s.sh("truncate -s 32M ext4.img; mkfs.ext4 -q -b 4096 ext4.img")
	defer s.loopMount("ext4.img", "ext4")()
	const attempt = `attempt() { echo "$*: $(sh -c "$*" 2>&1 && echo done)"; }`
	output := s.sh("%s; cd work; %s", attempt, script)
	require.Equal(s.t, s.sh("%s; cd ext4; %s", attempt, script), output)
	s.sh("coppice check")
	return output
}

func TestACLsWorkAsOnExt4(t *testing.T) {
	need(t, "setfacl")
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		output := s.requireAsOnExt4(`nobody='` + asNobody + `'; umask 077
			echo secret > file; attempt $nobody cat file
			setfacl -m u:65534:rw file; attempt $nobody cat file; attempt "$nobody sh -c 'echo more >> file'"
			attempt setpriv --reuid=1 --regid=0 --clear-groups cat file
			cp -a file copy; chmod 640 file; attempt "$nobody sh -c 'echo more >> file'"
			cp -a file stripped; setfacl -b stripped; attempt $nobody cat stripped
			cp -a file denied; chmod 644 denied; setfacl -m u:65534:- denied; attempt $nobody cat denied
			touch plain; chmod 754 plain; cp -p plain plain-copy
			mkdir shared; setfacl -m u:65534:rwx,d:u:65534:rwx,d:o::r shared
			touch shared/file; mkdir shared/dir; mkfifo shared/fifo; ln -s file shared/link; mv plain shared
			attempt $nobody touch shared/dir/theirs; setfacl -k shared; setfacl -k shared; touch shared/later
			touch setgid; chown 65534:77 setgid; chmod 2755 setgid; attempt $nobody setfacl -m u:1:r setgid
			attempt $nobody setfacl -m u:65534:rwx copy
			for path in $(find . -mindepth 1 ! -name lost+found | sort); do
				stat -c '%a %n' $path; getfacl -n $path; done`)
		require.Contains(t, output, "cat file: secret\ndone")
		s.fails("setfacl -m $(seq -s , -f u:%g:r 128) work/file", "Argument list too long")
	})
}

func TestAnACLOrAFlagFromOneMountBindsAnother(t *testing.T) {
	need(t, "setfacl", "chattr")
	onEachMount(t, func(_ *testing.T, s *site, mount func(string)) {
		mount("other")
		s.sh("echo text > work/file; coppice checkpoint work open; %s cat other/file", asNobody)
		s.sh("setfacl -m u:65534:- work/file; chattr +i work/file; sync work")
		s.fails(asNobody+" cat other/file", "Permission denied")
		s.fails(": >> other/file", "Operation not permitted")
		s.sh("coppice checkpoint work closed; coppice rollback work@open; %s cat work/file other/file", asNobody)
		s.fails(asNobody+" cat other/.coppice/checkpoints/closed/file", "Permission denied")
	})
}

func TestFlagsWorkAsOnExt4(t *testing.T) {
	need(t, "chattr", "fallocate")
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		output := s.requireAsOnExt4(`flags() { lsattr -d "$@" | sed -E ':again; s/^([^ ]*)[e-]/\1/; t again'; }
			for flag in i a; do
				mkdir $flag; cd $flag; mkdir dir; echo text | tee file other dir/inner; chattr +$flag file dir
				flags file dir other
				for change in 'echo more >> file' ': > file' 'echo x 1<> file' 'truncate -s 1 file' 'chmod 600 file' \
					'chown 1 file' 'touch -c file' 'touch -c -d 2001-01-01 file' 'rm -f file' 'mv file moved' \
					'mv -f other file' 'ln file link' 'fallocate -p -l 1 file' 'mkdir dir/new' 'rm -f dir/inner' \
					'mv dir/inner moved' 'mv dir moved' 'echo more >> dir/inner' 'ln other dir/link'; do
					attempt "$change"
				done
				chattr -$flag file dir; cat file; rm -r file dir; cd ..
			done
			mkdir quiet; chattr +dA quiet; touch quiet/file; flags quiet/file
			touch theirs; chown 65534 theirs
			for flag in i d; do attempt ` + asNobody + ` chattr +$flag theirs; done; flags theirs`)
		require.Contains(t, output, "i file\ni dir")
		s.fails("chattr +c work/theirs", "Operation not supported")
	})
}

func TestFlagsBindS3Writers(t *testing.T) {
	need(t, "chattr")
	s := servingS3(t, false)
	s.sh("echo text > work/file; chattr +i work/file")
	s.restart()
	client, bucket, key := s.sdk(s.keys("")), new("work"), new("file")
	_, err := client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: bucket, Key: key, Body: strings.NewReader("x")})
	require.ErrorContains(t, err, "AccessDenied")
	require.ErrorContains(t, err, "immutable")
	_, err = client.DeleteObject(t.Context(), &s3.DeleteObjectInput{Bucket: bucket, Key: key})
	require.ErrorContains(t, err, "AccessDenied")
	require.Equal(t, "text", s.sh("cat work/file"))
}

func TestOverlayfsKeepsItsUpperLayerOnAMount(t *testing.T) {
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		output := s.requireAsOnExt4(`mkdir -p lower/dir upper scratch merged
			for name in edited removed renamed dir/inner; do echo $name > lower/$name; done
			overlay() { mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=scratch merged; }
			overlay; trap 'umount merged' EXIT
			(cd merged; echo more >> edited; rm removed; mv renamed new; rm -r dir; mkdir dir; echo fresh > dir/fresh)
			umount merged; overlay
			grep -r . merged | sort; find upper -printf '%y %p\n' | sort`)
		require.Contains(t, output, "c upper/renamed")
	})
}

func TestAnAllocationPastADisksSizeFails(t *testing.T) {
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		s.sh("coppice resize work 100MiB")
		s.fails("fallocate -l 1G work/file", "No space left on device")
		require.Equal(t, "0\n94371840", s.sh("cd work; stat -c %%s file; fallocate -l 90M file; stat -c %%s file"))
	})
}

func TestSQLiteInWALModeLosesNothingBetweenTwoMounts(t *testing.T) {
	need(t, "python3", "sqlite3")
	onEachMount(t, func(t *testing.T, s *site, mount func(string)) {
		mount("other")
		s.sh("sqlite3 work/db 'pragma journal_mode=wal; create table t(n)'")
		// Each connection makes 100 commits, or reports its error.
		require.Equal(t, "other: disk I/O error\n300", s.sh(`python3 - <<-'END'
		import sqlite3
		def commit(connections):
		    for n in range(100):
		        for mount, db in list(connections):
		            try:
		                db.execute("insert into t values (?)", (n,))
		            except sqlite3.OperationalError as error:
		                print(f"{mount}: {error}")
		                connections.remove((mount, db))
		    for _, db in connections:
		        db.close()
		connect = lambda mount: (mount, sqlite3.connect(mount + "/db", isolation_level=None))
		commit([connect("work"), connect("other"), connect("work")])
		commit([connect("other")])
		END
		sqlite3 work/db 'select count(*) from t'`))
	})
}

func TestOnlyOneMountMapsAFileThroughARestartOfTheServer(t *testing.T) {
	s := servingFar(t, "first", "second")
	s.sh("head -c 4096 /dev/zero > first/file; sync first")
	tryToMap := func(f *os.File) error {
		mapped, err := unix.Mmap(int(f.Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return err
		}
		return unix.Munmap(mapped)
	}
	first, second := s.open("first/file", os.O_RDWR), s.open("second/file", os.O_RDWR)
	require.NoError(t, tryToMap(first))
	require.ErrorIs(t, tryToMap(second), syscall.ENODEV)
	must(second.WriteString("written"))

	s.crash()
	again := s.open("second/file", os.O_RDWR)
	require.ErrorIs(t, tryToMap(again), syscall.ENODEV)
	require.NoError(t, tryToMap(first))
	require.NoError(t, first.Close())
	require.Eventually(t, func() bool {
		f := s.open("second/file", os.O_RDWR)
		return tryToMap(f) == nil
	}, 20*time.Second, 20*time.Millisecond)
}

func TestAMappedPageKeepsWhatAnotherMountWritesToIt(t *testing.T) {
	onEachMount(t, func(t *testing.T, s *site, mount func(string)) {
		mount("other")
		s.sh("head -c 8192 /dev/zero | tr '\\0' . > work/file; sync work/file")
		mapper := s.open("work/file", os.O_RDWR)
		mapped := must(unix.Mmap(int(mapper.Fd()), 0, 8192, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
		writer := s.open("other/file", os.O_WRONLY)
		for i := range 200 {
			mapped[2*i] = 'm'
			must(writer.WriteAt([]byte("w"), int64(2*i+1)))
		}
		require.NoError(t, writer.Sync())
		mapped[400], mapped[5000] = 'm', 'm'
		require.NoError(t, writer.Truncate(402))
		require.NoError(t, writer.Sync())
		require.NoError(t, unix.Munmap(mapped))
		require.NoError(t, mapper.Sync())
		require.Equal(t, strings.Repeat("mw", 200)+"m.", s.sh("cat other/file"))
		s.sh("coppice check")
	})
}

func TestChattrMovesTheChangeTime(t *testing.T) {
	need(t, "chattr")
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		before := s.sh("touch work/file; stat -c %%z work/file")
		require.NotEqual(t, before, s.sh("chattr +d work/file; stat -c %%z work/file"))
	})
}

func TestStatxGivesTheBirthTime(t *testing.T) {
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		born := s.sh("mknod work/device c 300 70000; stat -c %%z work/device")
		s.sh("touch -d '1960-01-02 03:04:05.5 UTC' work/device")
		require.Equal(t, born+" 12c 11170 -315521754.5", s.sh("stat -c '%%w %%t %%T %%.1Y' work/device"))
	})
}

func TestAFileHandleOutlastsItsMount(t *testing.T) {
	onEachMount(t, func(t *testing.T, s *site, mount func(string)) {
		s.sh("cd work; mkdir -p a/b/c; echo text > a/file; touch removed")
		handleOf := func(name string) unix.FileHandle {
			handle, _, err := unix.NameToHandleAt(unix.AT_FDCWD, s.path("work/"+name), 0)
			require.NoError(t, err)
			return handle
		}
		file, dir, removed := handleOf("a/file"), handleOf("a/b/c"), handleOf("removed")
		s.sh("rm work/removed; mv work/a work/moved; coppice unmount work")
		mount("again")
		root := s.open("again", os.O_RDONLY)
		open := func(handle unix.FileHandle) string {
			fd, err := unix.OpenByHandleAt(int(root.Fd()), handle, unix.O_RDONLY|unix.O_CLOEXEC)
			require.NoError(t, err)
			t.Cleanup(func() { _ = unix.Close(fd) })
			return fmt.Sprintf("/proc/self/fd/%d", fd)
		}
		require.Equal(t, "text\n", string(must(os.ReadFile(open(file)))))
		require.Equal(t, s.path("again/moved/b/c"), must(os.Readlink(open(dir))))
		_, err := unix.OpenByHandleAt(int(root.Fd()), removed, unix.O_RDONLY|unix.O_CLOEXEC)
		require.ErrorIs(t, err, syscall.ESTALE)
	})
}

func TestChangesClearSetuidAndSetgidAsOnExt4(t *testing.T) {
	need(t, "fallocate")
	onEachMount(t, func(_ *testing.T, s *site, _ func(string)) {
		s.requireAsOnExt4(`echo text > source; for groups in 65534 77; do for mode in 6666 2666 6777; do
			for change in 'echo x 1<> file' 'echo x >> file' ': > file' 'truncate -s 1 file' 'fallocate -l 9 file' \
				'fallocate -p -l 1 file' 'chgrp 65534 file' 'cp source file'; do
				[ "$groups $change" = '65534 echo x >> file' -a $mode != 6777 ] && continue # See fuse/setgid.go.
				echo text > file; chown 65534:77 file; chmod $mode file
				setpriv --reuid=65534 --regid=65534 --groups=$groups sh -c "$change"
				echo "$groups $mode $change: $(stat -c %a file)"
			done
		done; done`)
	})
}
