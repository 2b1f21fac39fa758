//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/internal/socket"
)

func TestAGuestKeepsWhatItSyncedThroughAKillAndItsBranchesDiverge(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	s.guestFiles()
	s.sh("mkfs.ext4 -q -d root root.img 64M; coppice create vm --from root.img")
	g := s.boot(s.NBD("vm"))
	sum := g.sh("dd if=/dev/urandom of=/synced bs=1M count=3 conv=fsync 2> /dev/null; md5sum /synced")
	g.kill()
	s.crash()

	s.sh("coppice branch vm branch --count 2")
	for _, name := range []string{"branch-1", "branch-2"} {
		g := s.boot(s.NBD(name))
		require.Equal(t, sum, g.sh("md5sum /synced; test ! -e /own; echo %s > /own; mount -o remount,ro /", name))
		g.kill()
	}
	require.Equal(t, "branch-1\nbranch-2", s.sh(`for disk in branch-1 branch-2; do
		coppice export $disk $disk > /dev/null; e2fsck -fn $disk >& /dev/null; debugfs -R 'cat own' $disk 2> /dev/null
	done; coppice check > /dev/null`))
}

func TestTheKernelsNBDDriverInAGuest(t *testing.T) {
	t.Parallel()
	need(t, "sfdisk")
	s := servingFar(t)
	s.guestFiles()
	s.partitionedDisk("mbr")
	s.sh("coppice create raw --block 64M; coppice create fs --block 1G")
	g := s.bootHost(s.flags[1], 2, []string{"fio"})

	t.Log("fio verifies through kills of the server, and upgrades of the daemon")
	// The kernel uses a connection for each CPU.
	require.Equal(t, "/dev/nbd0 2 512 write back", g.sh(`device=$(coppice attach raw); cd /sys/block/nbd0
		echo $device $(ls mq | wc -l) $(cat queue/logical_block_size queue/write_cache)`))
	const job = "fio --name=verify --filename=/dev/nbd0 --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite " +
		"--bsrange=512-128k --size=24m --verify=crc32c --verify_fatal=1"
	g.sh("(until test -e /run/enough; do %s --fsync=40 --end_fsync=1; done > /run/fio 2>&1 && echo passed > "+
		"/run/outcome || echo failed > /run/outcome) &", job)
	for range 3 {
		g.sh("was=$(cat /sys/block/nbd0/stat); until test $(awk '{ print $5 }' /sys/block/nbd0/stat) -gt $(($(echo " +
			"$was | cut -d' ' -f5) + 50)); do test ! -e /run/outcome; sleep 0.1; done")
		// On a busy host, an emulated guest can take longer to start the program than an upgrade allows. That is safe.
		g.sh("until coppice daemon upgrade 2> /run/refusal; do " +
			"grep -q 'goes on as it was.*i/o timeout' /run/refusal || { cat /run/refusal; false; }; done")
		s.crash()
	}
	g.sh("touch /run/enough; until test -s /run/outcome; do sleep 0.1; done; cat /run/fio; grep passed /run/outcome")
	s.crash()
	g.sh(job + " --verify_only")

	t.Log("a checkpoint has the guest's cache and is read-only, and a resize is followed")
	g.sh("sleep 1000 < /dev/nbd0 & echo $! > /run/user; printf cached | dd of=/dev/nbd0 2> /dev/null")
	s.sh("coppice checkpoint raw c; coppice resize raw 128M")
	require.Equal(t, "cached 1",
		g.sh("d=$(coppice attach raw@c); echo $(head -c 6 $d) $(blockdev --getro $d); coppice detach $d > /dev/null"))
	g.sh("until test $(blockdev --getsize64 /dev/nbd0) = 134217728; do sleep 0.1; done")
	require.Contains(t, g.sh("! coppice detach /dev/nbd0"), "is busy: sleep")
	g.sh("kill $(cat /run/user); coppice detach /dev/nbd0")
	require.Contains(t, s.sh("coppice status raw"), "ended clean")

	t.Log("ext4 grows while it is mounted, and a partition mounts with the defaults")
	g.sh("coppice mount fs /fs --fs ext4; echo unsynced > /fs/file")
	s.sh("coppice checkpoint fs c; coppice resize fs 2G")
	g.sh("until test $(df -m /fs | awk 'END { print $2 }') -gt 1900; do sleep 0.1; done; coppice unmount /fs")
	require.Equal(t, "unsynced",
		s.sh("coppice export fs@c fs > /dev/null; e2fsck -fn fs >& /dev/null; debugfs -R 'cat file' fs 2> /dev/null"))
	require.Equal(t, "inside",
		g.sh("d=$(coppice attach mbr); mount ${d}p1 /fs; cat /fs/file; umount /fs; coppice detach $d > /dev/null"))

	t.Log("each of many disks has its own mark, and a dead attachment's device is used again")
	s.markedDisks(6)
	g.sh(`for i in 1 2 3 4 5 6; do (for round in 1 2; do
			d=$(coppice attach marked-$i); test $(head -c 8 $d) = marked-$i; coppice detach $d
		done; touch /run/marked-$i) & done; wait; test $(ls /run/marked-* | wc -l) = 6`)
	require.Equal(t,
		"/dev/nbd0", g.sh(`coppice attach raw > /dev/null; pid=$(coppice attachments | awk 'END { print $4 }')
		kill -9 $pid; while grep -qs 'State:.[^Z]' /proc/$pid/task/*/status; do sleep 0.1; done; coppice attach raw`))
	require.Contains(t, s.sh("coppice status raw"), "crash")
	require.Empty(t,
		g.sh("coppice detach /dev/nbd0 > /dev/null; find /sys/block/nbd*/ -maxdepth 1 -name pid; "+
			"ls /run/coppice/attached"))

	t.Log("a server on the same machine goes on writing when its device's dirty pages pass the kernel's limit")
	g.sh(`unset COPPICE_SERVER COPPICE_TOKEN; export COPPICE_DATA=/own; coppice serve 2> /run/log & server=$!
		until coppice create own --block 1G 2> /dev/null; do sleep 0.1; done
		d=$(coppice attach own); exec 3< $d; dd if=/dev/urandom of=$d bs=1M count=64
		echo 4000000 > /proc/sys/vm/dirty_bytes; sync $d; exec 3<&-
		awk '{ print $9 }' /proc/$server/stat > /run/flags; coppice detach $d; kill $server; wait $server`)
	const localThrottle = 0x100000
	require.NotZero(t, must(strconv.Atoi(g.sh("cat /run/flags")))&localThrottle)
}

// countFlushes relays attachments to a server, and counts the flushes that they pass on. Their own syncs are another
// request.
func countFlushes(t *testing.T, server string) (address string, flushes *atomic.Int64) {
	l, flushes := must(net.Listen("tcp", "127.0.0.1:0")), new(atomic.Int64)
	go socket.Serve(t.Context(), l, slog.Default(), func(_ context.Context, near net.Conn) {
		far := must(net.DialTimeout("tcp", server, time.Minute))
		defer far.Close()
		go func() { _, _ = io.Copy(near, far); _ = near.Close() }()
		in := bufio.NewReader(io.TeeReader(near, far))
		if r, err := http.ReadRequest(in); err != nil || r.Header.Get("Upgrade") == "" {
			_, _ = io.Copy(io.Discard, in)
		}
		for frames, r := wire.NewReader(in, wire.MaxRequest), new(wire.Request); ; {
			n, err := frames.Next(r)
			if err != nil || frames.Payload(make([]byte, n)) != nil {
				return
			}
			if r.GetOp() == wire.Op_OP_SYNC {
				flushes.Add(1)
			}
		}
	})
	return l.Addr().String(), flushes
}

func TestAFirecrackerGuestsFsyncArrivesAsAFlush(t *testing.T) {
	firecracker := os.Getenv("COPPICE_TEST_FIRECRACKER")
	if firecracker == "" {
		t.Skip("COPPICE_TEST_FIRECRACKER does not name a Firecracker program")
	}
	s := servingFar(t)
	s.guestFiles()
	// The example's three guests each run this before they reboot.
	const fsyncs, sync = 3 * 30, `#!/bin/sh
for i in $(seq 30); do echo $i | dd of=/synced conv=fsync 2> /dev/null; done; busybox sync`
	require.NoError(t, os.WriteFile(s.path("root/bin/finish"), []byte(sync), 0o755))
	s.sh("mkfs.ext4 -q -d root root.img 32M; cp %s firecracker", firecracker)
	address, flushes := countFlushes(t, s.flags[1])
	g := s.bootHost(address, 1, []string{s.path("firecracker")}, "root.img", kernelDir+"/vmlinux",
		must(filepath.Abs("../examples/firecracker.sh")))

	output := g.sh(
		nestedClock + "sed -i 's/; sync;/; finish;/' /firecracker.sh; /firecracker.sh /root.img /vmlinux /initrd")
	require.Contains(t, output, "history: parent left\n")
	require.Contains(t, output, "history: parent right\n")
	require.GreaterOrEqual(t, flushes.Load(), int64(fsyncs))
	t.Logf("the server got %d flushes for %d fsyncs", flushes.Load(), fsyncs)
}
