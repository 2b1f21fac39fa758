//go:build e2e

package e2e

import (
	"net/http"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func TestARepositoryAndAnExt4ImageSurviveTheLossOfTheDataDirectory(t *testing.T) {
	need(t, "git", "mkfs.ext4", "e2fsck", "losetup", "nbdcopy")
	for name, emulator := range map[string]func(*testing.T) string{
		"MinIO": minIO, "Azurite": azurite, "fake-gcs-server": fakeGCS,
	} {
		t.Run(name, func(t *testing.T) {
			url, s := emulator(t), newSite(t)
			s.sh("head -c 32 /dev/urandom > key")
			s.flags = []string{
				"--bucket", url, "--key-file", s.path("key"), "--cache-size", "8M", "--journal-size", "32M",
			}
			s.start()
			s.sh(`coppice create work; coppice mount work work; cp -rL "$(go env GOROOT)/src/net" work/; cd work
				git init -q; git add .; git -c gc.auto=0 commit -qm source; cd ..; head -c 80M /dev/urandom > large
				coppice create vm --block 256M; coppice mount vm vm; mkfs.ext4 -q vm/disk.img`)
			unmount := s.loopMount("vm/disk.img", "ext4")
			s.sh("cp -r large work/net ext4/")
			unmount()
			s.sh("coppice checkpoint vm saved --wait bucket; coppice unmount vm; coppice unmount work")
			s.Kill()
			require.NoError(t, os.RemoveAll(s.data))

			s.flags = append(s.flags, "--take-over", "--take-over-wait", "0s")
			s.start()
			s.sh(`coppice mount work work; git -C work fsck --strict; git -C work diff --exit-code HEAD
				nbdcopy '%s' copy.img; e2fsck -fn copy.img; coppice mount vm vm`, s.NBD("vm@saved"))
			unmount = s.loopMount("vm/disk.img", "ext4")
			s.sh(`cmp large ext4/large; diff -r work/net ext4/net; test "$(du -sm data/cache | cut -f1)" -le 9`)
			unmount()
			s.sh("coppice gc --grace 0s; coppice check --deep")
		})
	}
}

func TestAnOldOwnerThatIsNotAskedIsFenced(t *testing.T) {
	url := minIO(t)
	old, heir := serving(t, "--bucket", url), newSite(t)
	old.sh("echo flushed > work/file; coppice flush")
	heir.flags = []string{
		"--bucket", url, "--take-over", "--take-over-wait", "0s", "--mount", "work:" + heir.path("work"),
	}
	heir.start()

	old.fails("echo stale > work/file || true; coppice flush", "has taken over s3://bucket/prefix")
	old.fails("sync work", "Input/output error")
	require.Contains(t, old.sh("coppice status"), "FAULT")
	require.Error(t, old.Stop())
	old.Server = nil
	require.Equal(t, "flushed", heir.sh("coppice check --deep > /dev/null; cat work/file"))
}

func TestARefusingBucketFillsTheJournalAndThenDrains(t *testing.T) {
	proxy := launch.NewProxy(startMinIO(t).Address)
	defer proxy.Close()
	url := "s3://bucket/prefix?endpoint=" + proxy.URL
	s := serving(t, "--bucket", url, "--journal-size", "32M")
	s.sh("echo early > work/early; coppice flush")

	proxy.Refuse.Store(http.StatusForbidden)
	s.fails("coppice flush", "access denied")
	s.sh("echo late > work/late; sync work/late; coppice checkpoint work during")
	s.fails("cat /dev/urandom > work/junk", "No space left on device")
	require.Regexp(t, `FAULT +writes are refused, because the journal is full .* access denied`, s.sh("coppice status"))
	require.Regexp(t, `work@during .* local `, s.sh("coppice log"))
	require.ErrorContains(t, s.Stop(), "exit status 1")
	require.Contains(t, s.log(), "changes are only in the data directory, so keep that")
	require.NotContains(t, s.log(), launch.MinIOPassword)

	proxy.Refuse.Store(0)
	s.start()
	s.sh("head -c 40M /dev/urandom >> work/junk; coppice flush")
	require.Regexp(t, `work@during .* bucket `, s.sh("coppice log"))
	reader := newSite(t)
	reader.flags = []string{"--bucket", url, "--read-only", "--mount", "work:" + reader.path("work")}
	reader.start()
	reader.sh("diff -r work %s", s.path("work"))
	reader.fails("touch work/new", "Read-only file system")
	reader.stop()
	s.stop()
}
