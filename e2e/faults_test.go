//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAFullHostDiskRefusesWritesButDeletesAndRestartsWork(t *testing.T) {
	need(t, "mkfs.ext4", "losetup")
	for name, mountHost := range map[string]func(*site){
		"ext4": func(host *site) {
			host.sh("truncate -s 200M image; mkfs.ext4 -q -m 0 image")
			host.loopMount("image", "small")
		},
		"tmpfs": func(host *site) {
			host.sh("mkdir small; mount -t tmpfs -o size=64M none small")
			host.t.Cleanup(func() { host.sh("umount small") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			host := newSite(t)
			mountHost(host)
			s := newSite(t)
			s.data, s.flags = host.path("small/data"), []string{"--mount", "work:" + s.path("work")}
			s.start()
			s.sh(`head -c 4M /dev/urandom > kept; cp kept work/; head -c 20M /dev/zero > %s/small/other
				mkdir work/many; (cd work/many; seq 1000 | xargs touch); coppice branch work spare`, host.dir)
			s.fails("cat /dev/urandom > work/junk", "No space left on device")
			host.fails("cat /dev/zero > small/rest", "No space left on device")

			s.sh("rm -r work/junk work/many; coppice rm spare; sync work; coppice check")
			for range 3 { // Another program takes whatever the server frees.
				s.Kill()
				host.fails("cat /dev/zero >> small/rest", "No space left on device")
				s.start()
			}
			require.Equal(t, "kept", s.sh("cmp kept work/kept; ls work; coppice check >/dev/null"))
			host.sh("rm small/other small/rest")
			s.sh("head -c 2M /dev/urandom > work/more; sync work/more")
		})
	}
}

func TestDeletingGivesSpaceBackAfterAnotherProgramFillsTheHostDisk(t *testing.T) {
	host := newSite(t)
	host.sh("mkdir small; mount -t tmpfs -o size=300M none small")
	t.Cleanup(func() { host.sh("umount small") })
	s := newSite(t)
	s.data, s.flags = host.path("small/data"), []string{"--mount", "work:" + s.path("work"), "--cache-size", "4M"}
	s.start()
	s.sh("head -c 80M /dev/urandom > work/junk; head -c 30M /dev/urandom > kept; coppice flush; " +
		"cp kept work/; sync work")
	host.fails("cat /dev/zero > small/rest", "No space left on device")
	s.sh("rm work/junk; coppice gc; echo more > work/more; sync work/more")
	s.stop()
	s.sh("rm -r $COPPICE_DATA/index")
	s.start()
	s.sh("cmp kept work/kept; coppice check")
}

// onADiskOfItsOwn returns a site whose data directory is on ext4 on the block disk "host" of
// another. A checkpoint of that disk is what a power cut at that instant would leave.
func onADiskOfItsOwn(t *testing.T) (inner, outer *site) {
	need(t, "mkfs.ext4", "losetup")
	outer = serving(t)
	outer.sh("coppice create host --block 2G; coppice mount host host; mkfs.ext4 -q host/disk.img")
	outer.loopMount("host/disk.img", "ext4")
	inner = newSite(t)
	inner.data, inner.flags = outer.path("ext4/data"), []string{"--mount", "work:" + inner.path("work")}
	inner.start()
	return inner, outer
}

func TestEverythingSyncedSurvivesAPowerCutUnderExt4(t *testing.T) {
	const cuts, linesPerCut = 5, 100
	inner, outer := onADiskOfItsOwn(t)
	log := inner.open("work/log", os.O_WRONLY|os.O_CREATE)
	var history strings.Builder
	synced := make([]int, cuts)
	for cut := range cuts {
		for i := range linesPerCut {
			line := fmt.Sprintf("%0*d\n", 1+i*i*7, i)
			must(log.WriteString(line))
			history.WriteString(line)
			if i%7 == 0 && i < 90 {
				require.NoError(t, log.Sync())
				synced[cut] = history.Len()
			}
		}
		outer.sh("coppice branch host cut-%d", cut)
	}

	for cut := range cuts {
		outer.sh("coppice mount cut-%[1]d cut-%[1]d", cut)
		outer.loopMount(fmt.Sprintf("cut-%d/disk.img", cut), fmt.Sprint("after-", cut))
		after := newSite(t)
		after.data = outer.path(fmt.Sprintf("after-%d/data", cut))
		after.start()
		after.sh("coppice check; coppice mount work work")
		got := string(must(os.ReadFile(after.path("work/log"))))
		require.GreaterOrEqual(t, len(got), synced[cut])
		require.True(t, strings.HasPrefix(history.String(), got))
	}
}

func TestOnceTheHostFailsASyncNoLaterOneSucceeds(t *testing.T) {
	inner, outer := onADiskOfItsOwn(t)
	inner.sh("echo before > work/file; sync work/file")
	outer.sh("coppice checkpoint host c; coppice rollback --force host@c") // The loop device's writes fail from now on.
	for range 3 {
		require.Error(t, inner.command("echo after >> work/file; sync work/file").Run())
		inner.fails("sync work", "Input/output error")
	}
	inner.fails("coppice checkpoint work", "journal")
	require.Contains(t, inner.sh("coppice status"), "FAULT")
	require.Error(t, inner.Stop())
	inner.Server = nil
}

func TestAFlippedBitGivesEIOAndCheckNamesIt(t *testing.T) {
	need(t, "qemu-io")
	s := serving(t)
	s.sh(`mkdir work/dir; echo 'a needle in a file' > work/dir/hit; echo fine > work/spared
		coppice create b --block 1M; qemu-io -f raw -c 'write -P 126 8192 512' '%s'`, s.NBD("b"))
	s.stop()
	segment := must(filepath.Glob(s.data + "/journal/*.seg"))[0]
	content := must(os.ReadFile(segment))
	content[bytes.Index(content, []byte("needle"))] ^= 1
	content[bytes.Index(content, []byte("~~~~~~~~"))] ^= 1
	require.NoError(t, os.WriteFile(segment, content, 0o600))

	s.start()
	s.fails("cat work/dir/hit", "Input/output error")
	s.fails(fmt.Sprintf("qemu-io -f raw -c 'read 8192 512' '%s'", s.NBD("b")), "Input/output error")
	s.fails("coppice export work out", `"dir/hit": bad checksum`)
	s.fails("coppice check", "work, dir/hit, 19 bytes at offset 0: bad checksum")
	s.fails("coppice check --deep", " at offset 8192: bad checksum")
	require.Equal(t, "fine", s.sh("cat work/spared"))
}

// The old server is stopped first, so that it is sure to hold the lock when the new one asks for it.
func TestAServerStartsWhileAKilledOneIsStillEnding(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	s.sh("coppice create kept")
	require.NoError(t, s.Freeze())
	time.AfterFunc(time.Second, s.Kill)
	s.start()
	s.sh("coppice status kept")
}
