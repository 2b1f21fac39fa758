//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestImagesGoInAndOutThroughQemuAndNbdcopy(t *testing.T) {
	need(t, "qemu-img", "qemu-io", "nbdcopy", "nbdinfo")
	s := serving(t)
	s.sh(`truncate -s 256M image; dd if=/dev/urandom of=image bs=1M count=40 seek=100 conv=notrunc
		coppice create a --block 256M; coppice create b --block 256M
		qemu-img convert -n -f raw -O raw image '%[1]s'; coppice checkpoint a c
		qemu-io -f raw -c 'write -P 7 1001 70001' -c 'read -P 7 1001 70001' -c 'write -z 120M 1M' '%[1]s'
		nbdcopy --connections=4 --flush '%[2]s' '%[3]s'`, s.NBD("a"), s.NBD("a@c"), s.NBD("b"))
	s.crash()
	s.sh("qemu-img compare -f raw -F raw image '%[1]s'; nbdcopy '%[1]s' - | cmp - image; coppice export b out; "+
		"cmp out image", s.NBD("b"))
	require.Equal(t, "0 1001 3\n1001 70001 0\n71002 104786598 3\n104857600 20971520 0\n125829120 1048576 2",
		s.sh("nbdinfo --map '%s' | awk 'NR <= 5 { print $1, $2, $3 }'", s.NBD("a")))
	require.Equal(t, "a a@c b", s.sh(`echo $(nbdinfo --list '%s' | sed -n 's/^export="\(.*\)":/\1/p')`, s.NBD("")))
	s.sh("nbdinfo --is read-only '%s'; for f in flush fua trim zero multi-conn structured-reply; "+
		"do nbdinfo --can $f '%s'; done",
		s.NBD("a@c"), s.NBD("a"))
}

func TestFioVerifiesRandomWritesAtTheEndOfAHugeDisk(t *testing.T) {
	need(t, "fio")
	s := serving(t)
	s.sh("coppice create a --block 64T")
	job := `fio --name=verify --ioengine=nbd --uri='%s' --rw=randwrite --bsrange=512-128k --iodepth=16 --fsync=50 \
		--offset=65535g --size=96m --numjobs=3 --offset_increment=96m --verify=crc32c --verify_fatal=1 --end_fsync=1 %s`
	s.sh(job, s.NBD("a"), "")
	s.crash()
	s.sh(job, s.NBD("a"), "--verify_only")
}

func TestExt4OverNBDTrimsAndPassesFsck(t *testing.T) {
	need(t, "nbdfuse", "mkfs.ext4", "e2fsck", "fstrim", "losetup")
	s := serving(t)
	s.sh("coppice create a --block 1G; mkdir nbd; head -c 8M /dev/urandom > kept")
	bridge := s.command("exec nbdfuse --pidfile nbdfuse.pid nbd/disk '" + s.NBD("a") + "'")
	require.NoError(t, bridge.Start())
	t.Cleanup(func() {
		s.sh("umount --lazy nbd")
		require.NoError(t, bridge.Wait())
	})
	s.sh("timeout 30 sh -c 'until test -s nbdfuse.pid; do sleep 0.02; done'; mkfs.ext4 -q nbd/disk")
	unmount := s.loopMount("nbd/disk", "ext4")
	s.sh("cp kept ext4/; head -c 128M /dev/urandom > ext4/junk; sync -f ext4")
	full := s.liveBytes()
	s.sh("rm ext4/junk; sync -f ext4; fstrim ext4")
	require.Less(t, s.liveBytes(), full-120<<20)
	unmount()

	s.sh("e2fsck -fn nbd/disk; coppice branch a b; coppice mount b b; e2fsck -fn b/disk.img")
	s.loopMount("b/disk.img", "again")
	s.sh("cmp kept again/kept")
}

func TestABlockDiskIsOneFileThroughFUSE(t *testing.T) {
	need(t, "qemu-io")
	s := serving(t)
	require.Equal(t, "disk.img 1048576\naaa\n2097152",
		s.sh(`coppice create a --block 1M >/dev/null; coppice mount a a >/dev/null
		cd a; stat -c '%%n %%s' *; cat disk.img >/dev/null
		qemu-io -f raw -c 'write -P 97 0 3' -c flush '%s' >/dev/null; head -c 3 disk.img; echo
		coppice resize a 2M >/dev/null; stat -c %%s disk.img`, s.NBD("a")))
	s.fails("touch a/other", "Operation not permitted")
	s.fails("truncate -s 1 a/disk.img", "Operation not permitted")
	s.fails("echo x >> a/disk.img", "No space left")
}
