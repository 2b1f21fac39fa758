//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// attaching starts a site, and fails the test if that leaves a device behind.
func attaching(t *testing.T, flags ...string) *site {
	need(t, "losetup", "blockdev", "fsfreeze", "mkfs.ext4", "e2fsck")
	s := newSite(t)
	s.flags = flags
	s.start()
	t.Cleanup(func() {
		for _, left := range s.attachments() {
			t.Errorf("%s was left attached (detaching: %v)",
				left.Device, s.command("coppice detach --force "+left.Device).Run())
		}
	})
	return s
}

// withBlockDisk makes the disk "a".
func (s *site) withBlockDisk(size string) *site {
	s.sh("coppice create a --block %s", size)
	return s
}

func (s *site) attachments() []attach.Info {
	return slices.DeleteFunc(must(attach.List(context.Background())), func(info attach.Info) bool {
		environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", info.PID))
		return !strings.Contains(string(environment), s.mark())
	})
}

// partitionedDisk makes a disk with an MBR. Its partition starts at an odd sector, and has an ext4 of 1 KiB blocks.
func (s *site) partitionedDisk(name string) {
	s.sh(`mkdir tree; echo inside > tree/file; truncate -s 16M mbr.img; echo start=63 | sfdisk -q mbr.img
		mkfs.ext4 -q -b 1024 -d tree -E offset=$((63 * 512)) mbr.img 15M; coppice create %s --from mbr.img`, name)
}

// markedDisks makes disks that each start with their own name.
func (s *site) markedDisks(n int) {
	s.sh("for i in $(seq %d); do printf 'marked-%%-505s' $i > mark; truncate -s 1M mark; "+
		"coppice create marked-$i --from mark; done", n)
}

func TestADeviceLosesNoWriteWhileItsServerIsKilled(t *testing.T) {
	t.Parallel()
	need(t, "fio")
	s := farSite{site: attaching(t).withBlockDisk("64M")}
	device := s.sh("coppice attach a")
	job := "fio --name=v --filename=" + device + " --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite " +
		"--bsrange=512-256k --verify=crc32c --verify_fatal=1"
	s.whileCrashing(job + " --fsync=100 --end_fsync=1 --rate=,12m")
	s.crash()
	s.sh("%s --verify_only; cp %s seen; coppice detach %[2]s; coppice export a stored; cmp seen stored", job, device)
	require.Contains(t, s.sh("coppice status a"), "ended clean")
}

func TestExt4OutlastsLeadersThatAreKilledAndIsolated(t *testing.T) {
	c := startCluster(t)
	c.sh("coppice --data a create blocks --block 1G; %s mount blocks m --fs ext4", c.client("m"))
	defer c.sh("if mountpoint -q m; then coppice unmount --force m || true; fi")
	rounds := c.meanwhile("head -c 300000 /dev/urandom > m/$round; md5sum m/$round >> sums; sync m/$round",
		c.upsetLeaders)
	c.sh("coppice unmount m; %s mount blocks m --fs ext4 --read-only; md5sum --check sums; "+
		"e2fsck -fn $(findmnt -no SOURCE m)", c.client("m"))
	require.Equal(t, rounds, c.sh("wc -l < sums"))
}

func TestExt4IsFormattedOnceAndItsCheckpointsAreWholeAndClean(t *testing.T) {
	t.Parallel()
	s := attaching(t).withBlockDisk("20G")
	s.sh("coppice mount a m --fs ext4; head -c 64M /dev/urandom > m/junk; echo unsynced > m/file")
	require.Contains(t, s.sh("findmnt -no OPTIONS -t ext4 m"), "rw,nosuid,nodev,noatime,discard")
	writer := s.command("until test -e enough; do mkdir -p m/$((RANDOM % 9)); date > m/$((RANDOM % 9))$RANDOM; done")
	require.NoError(t, writer.Start())
	s.sh(`for i in 1 2 3 4 5; do
			echo $i > m/round; coppice checkpoint a c$i; coppice mount a@c$i r --fs ext4
			test "$(cat r/file r/round)" = "unsynced"$'\n'$i; e2fsck -fn $(findmnt -no SOURCE r); coppice unmount r
		done; echo branched > m/round; coppice branch a b; touch enough`)
	require.NoError(t, writer.Wait())
	require.Equal(t,
		"branched", s.sh("coppice mount b r --fs ext4 > /dev/null; cat r/round; coppice unmount r > /dev/null"))

	t.Log("its user's own freeze is left alone")
	s.sh("fsfreeze -f m; coppice checkpoint a; fsfreeze -u m")

	t.Log("discards free space")
	used := func() int64 {
		return must(s.GetDisk(t.Context(), &coppicev1.GetDiskRequest{Name: "a"})).GetDisk().GetUsed()
	}
	full := used()
	s.sh("rm m/junk; sync -f m")
	require.Eventually(t, func() bool { return used() < full-60<<20 }, time.Minute, 50*time.Millisecond)

	t.Log("a plain umount ends the attachment, and the disk is not formatted again")
	s.sh("umount m; until coppice status a | grep 'ended clean'; do sleep 0.1; done; coppice mount a m --fs ext4; " +
		"test -e m/file; coppice unmount m")
}

func TestAFreezeEndsWhenTheServerOrTheAttachmentDies(t *testing.T) {
	s := attaching(t).withBlockDisk("1G")
	// This fsfreeze holds the checkpoint up once it has frozen the file system.
	s.sh(`mkdir slow; printf '#!/bin/sh\n%%s "$@" || exit\ntest $1 = --unfreeze || { touch %s; sleep 1; }\n' \
		$(type -P fsfreeze) > slow/fsfreeze
		chmod +x slow/fsfreeze; PATH=$PWD/slow:$PATH coppice mount a m --fs ext4`, s.path("frozen"))
	const freeze = "rm -f frozen; coppice checkpoint a >& outcome & until test -e frozen; do sleep 0.01; done"
	s.sh(freeze)
	s.crash()
	s.sh("timeout 30 sh -c 'echo thawed > m/file; sync m/file'; coppice checkpoint a")

	s.sh(freeze)
	s.killDaemon()
	s.sh("timeout 30 sh -c '! (echo lost > m/other && sync m/other)'")
	s.sh("coppice mount a m --fs ext4; grep thawed m/file; coppice unmount m; " +
		"timeout 30 sh -c 'until test -s outcome; do sleep 0.1; done'")
	require.Contains(t, s.sh("cat outcome"), "without writing its cache back")
}

func TestAFencedOrAbandonedDeviceFailsForGood(t *testing.T) {
	t.Parallel()
	s := attaching(t).withBlockDisk("8M")
	failed := func(device, why string) {
		t.Helper()
		s.fails("dd if=/dev/zero of="+device+" count=1 oflag=direct conv=fsync", "rror")
		s.fails("sync "+device, "rror")
		require.Contains(t, s.sh("coppice attachments | grep '^%s '", device), why)
		s.fails("coppice detach "+device, "is detached, but its last writes may not be durable")
	}
	first := s.sh("coppice checkpoint a blank > /dev/null; coppice attach a")
	s.fails("coppice attach a", "(it is "+first+" here); unmount or detach that first, or pass --force")
	s.fails("coppice mount a m", "exclusive use allows one writer")
	second := s.sh("coppice attach a --force")
	failed(first, "by force")

	s.fails("coppice rollback a@blank", "is being written by attachment")
	s.sh("coppice rollback a@blank --force")
	failed(second, "rolled back")

	third := s.sh("coppice attach a --patience 1s")
	s.stop()
	s.fails("sync "+third, "rror")
	s.start()
	failed(third, "no answer for 1s")
}

func TestNoDetachSucceedsOverALostWrite(t *testing.T) {
	t.Parallel()
	s := attaching(t).withBlockDisk("64M")
	s.sh("head -c 24M /dev/urandom > sample")
	t.Log("a user that writes and leaves while the detach waits for it")
	s.sh(`d=$(coppice attach a); exec 3> $d; coppice detach $d 3>&- & detach=$!
		sleep 0.1; cat sample >&3; exec 3>&-; wait $detach || coppice detach $d; coppice export a out
		cmp -n 24M sample out`)

	t.Log("a write-back that the quota refused, whoever heard of that first")
	s.sh(`coppice tenant create small --quota 8MiB; export COPPICE_TENANT=small
		coppice create b --block 64M; coppice mount b m --fs ext4 --patience 3s; cp sample m || true
		coppice checkpoint b || true; coppice flush || true`)
	s.fails("coppice unmount m", "quota")
}

func TestATryKeepsWhatItWroteToExt4(t *testing.T) {
	t.Parallel()
	s := attaching(t).withBlockDisk("64M")
	s.sh("coppice try a --verify 'test -s m/file' -- sh -c 'coppice mount a m --fs ext4 && echo verified > m/file'")
	s.sh("fsfreeze -f m; coppice unmount m; coppice rollback a; coppice mount a m --fs ext4; grep verified m/file; " +
		"coppice unmount m")
}

func TestWhatADeadAttachmentLeftIsReclaimed(t *testing.T) {
	s := attaching(t).withBlockDisk("8M")
	s.sh("coppice create b --block 8M; coppice create c --block 64M; coppice mount c m --fs ext4; " +
		"echo synced > m/file; sync m/file")
	devices := strings.Fields(s.sh("coppice attach a; coppice attach b"))
	files := s.sh("losetup --noheadings --output BACK-FILE %s || true", devices[0])
	held := must(os.Open(devices[1]))
	defer held.Close()
	s.killDaemon()

	s.sh("coppice detach $(coppice attach a); test -z '%s' || test ! -e '%[1]s'", files)
	require.Contains(t, s.sh("coppice status b"), "crash")
	s.sh("mountpoint m; ! (echo lost > m/other && sync m/other)")
	s.fails("coppice unmount m", "its process has died")
	s.sh("if mountpoint -q m; then false; fi; coppice mount c m --fs ext4; grep synced m/file; coppice unmount m")
	require.NoError(t, held.Close())
	s.sh("coppice detach $(coppice attach a)")
}

func TestParallelAttachmentsEachShowTheirOwnDisk(t *testing.T) {
	s := attaching(t)
	s.markedDisks(8)
	const used = "cat /sys/block/*/loop/backing_file /sys/block/*/backend 2> /dev/null | grep -c coppice || true"
	before := s.sh(used)
	s.sh(`for i in $(seq 8); do (for round in $(seq 25); do
			d=$(coppice attach marked-$i); test $(head -c 9 $d) = marked-$i; coppice detach $d
		done) & jobs+=($!); done; for job in "${jobs[@]}"; do wait $job; done`)
	require.Equal(t, before, s.sh(used))
}

func TestADeviceFollowsAResizeUnderLoadAndShowsPartitions(t *testing.T) {
	t.Parallel()
	need(t, "fio", "sfdisk")
	s := attaching(t).withBlockDisk("16M")
	s.sh(`d=$(coppice attach a)
		fio --name=load --filename=$d --direct=1 --ioengine=libaio --iodepth=8 --rw=randwrite --time_based \
			--runtime=60 &
		sleep 1; coppice resize a 32M
		timeout 30 sh -c "until test \$(blockdev --getsize64 $d) = 33554432; do sleep 0.05; done"; kill $!; wait
		echo end | dd of=$d bs=1M seek=31; coppice detach $d; coppice export a out; cmp -n 3 -i 31M:0 out <(echo end)`)
	s.partitionedDisk("mbr")
	require.Equal(t,
		"inside", s.sh("coppice mount mbr m --fs ext4 > /dev/null; cat m/file; coppice unmount m > /dev/null"))
}

// This test does not run in parallel, since its namespaces would hold the mounts of other tests.
func TestAttachAndDetachSayWhatIsWrong(t *testing.T) {
	need(t, "setpriv", "unshare")
	s := attaching(t).withBlockDisk("64M")
	s.fails("setpriv --reuid 65534 coppice attach a", "only root can attach")
	s.fails("setpriv --bounding-set -sys_admin coppice attach a", "needs CAP_SYS_ADMIN")
	s.fails("unshare --mount --net sh -c 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; "+
		"coppice attach a --foreground'", "there is no free device")
	s.fails("coppice create files; coppice attach files", "files is a files disk")
	s.fails("coppice attach missing", `"missing"`)
	s.fails("coppice --data /nowhere attach a", "no server is running")
	s.fails("coppice create odd --block 1000; coppice attach odd", "resize it to 1024")
	s.fails("coppice detach /dev/null", "no disk is attached there")
	s.fails("mkdir full; touch full/file; coppice mount a full --fs ext4", "is not empty")
	s.fails("coppice mount a m --fs ext4 --read-only", "is blank")

	t.Log("a disk that was written is never formatted, whatever has become of that")
	s.sh("coppice checkpoint a blank; d=$(coppice attach a); echo x > $d; blkdiscard -f $d; coppice detach $d; " +
		"coppice branch a b; coppice rollback a@blank")
	s.crash()
	s.fails("coppice mount a m --fs ext4", "never formatted")
	s.fails("coppice mount b m --fs ext4", "never formatted")
	s.sh("coppice branch a@blank c; coppice mount c m --fs ext4")

	t.Log("what is busy stays as it is")
	device := s.sh("findmnt -no SOURCE m")
	s.fails("exec 3> m/open; coppice unmount m", "m is busy")
	s.fails("exec 3< "+device+"; coppice detach "+device+" 3<&- || exit", "is busy: bash (pid")
	s.fails("mount -t tmpfs none m; trap 'umount m' EXIT; coppice unmount m", "mounted over it")
	s.sh("echo kept > m/file")
	s.stop()
	s.fails("coppice unmount m", "no server answers")
	s.start()
	s.sh("exec 3>> m/file; coppice unmount m --force; coppice mount c m --fs ext4; grep kept m/file; coppice unmount m")
}

func TestADeviceOutlastsAGetThatTakes45Seconds(t *testing.T) {
	url, endpoint, _ := strings.Cut(fakeGCS(t), "http://")
	proxy := launch.NewProxy(endpoint)
	t.Cleanup(proxy.Close)
	first := attaching(t, "--bucket", url+proxy.URL)
	first.sh("head -c 32M /dev/urandom > image; coppice create cold --from image")
	first.stop()

	s := attaching(t, "--bucket", url+proxy.URL, "--take-over")
	device := s.sh("coppice attach cold")
	s.sh("dd if=%s of=/dev/null count=1 iflag=direct", device) // This read fetches the disk's map.
	proxy.Delay.Store(int64(45 * time.Second))
	read := s.command("dd of=late bs=4k skip=3500 count=1 iflag=direct if=" + device)
	took := make(chan time.Duration)
	began := time.Now()
	go func() {
		_ = read.Run()
		took <- time.Since(began)
	}()
	t.Parallel() // The test turns parallel only now, so that its wait passes while the other tests run.
	require.Greater(t, <-took, 45*time.Second, "it was not cold")
	s.sh("cmp -n 4k -i 0:14000k late %s", first.path("image"))
	proxy.Delay.Store(0)
	s.sh("cmp %s %s; echo more > %[1]s; coppice detach %[1]s", device, first.path("image"))
}

func TestAnExt4MountStaysCoveredWhenItsDaemonIsStoppedOrItsDeviceFails(t *testing.T) {
	t.Parallel()
	s := attaching(t).withBlockDisk("64M")
	s.sh("coppice mount a m --fs ext4; echo unsynced > m/file")
	pid := s.daemon().PID
	s.sh("kill %d", pid)
	s.awaitExit(pid)
	s.fails("touch m/beneath", "Input/output error")
	s.sh("coppice mount a m --fs ext4; grep unsynced m/file")

	t.Log("a mount replaces one that has failed, and one that has just been unmounted")
	s.sh(`coppice checkpoint a c; coppice rollback --force a@c
		until coppice attachments | grep " $PWD/m .*failed"; do ls m > /dev/null || :; sleep 0.1; done
		coppice mount a m --fs ext4; umount m; coppice mount a m --fs ext4; grep unsynced m/file`)

	t.Log("mount(8) may ask for a mount that is there already")
	s.sh(`ln -s "$(command -v coppice)" mount.coppice; ./mount.coppice a "$PWD/m" -o fs=ext4; coppice unmount m`)
}
