//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// memoryShell follows sandboxShell. Fill puts about so many MiB in a guest's memory, with no two pages alike.
const memoryShell = `fill() { x $1 "test -d /memory || { mkdir /memory; mount -t tmpfs -o size=200m tmpfs /memory; }
		cd /memory; head -c 1048573 /dev/urandom > seed; cat $(printf 'seed %.0s' $(seq $3)) > $2
		md5sum /memory/$2 > $2.md5"; }
intact() { x $1 "md5sum -cs /memory/$2.md5"; }
field() { coppice sandbox status $1 --json | sed -n "s/.*\"$2\": \"\(.*\)\".*/\1/p"; }
mapped() { awk -v name=$2: '/^[0-9a-f]+-/ { is_memory = $2 == "rw-p" && $6 ~ "^/(mapped)?$" }
	is_memory && $1 == name { kib += $2 } END { print int(kib / 1024) }' /proc/$1/smaps; }
cgroup() { find /sys/fs/cgroup -type d -name coppice-vm-$1 2> /dev/null || :; }
`

// withMemoryShell returns a machine whose scripts have memoryShell.
func (s *site) withMemoryShell() machine {
	m := s.onQEMU()
	m.prelude += memoryShell
	return m
}

// withOwnServer returns a machine whose scripts start and stop their own server.
func withOwnServer(t *testing.T) machine {
	m := newSite(t).withMemoryShell()
	m.prelude += serverShell
	m.sh("mkdir bucket")
	t.Cleanup(func() { m.sh("test ! -e pid || down TERM") })
	return m
}

func (m machine) number(format string, args ...any) int {
	m.t.Helper()
	n, err := strconv.Atoi(m.sh(format, args...))
	require.NoError(m.t, err)
	return n
}

func TestStoredMemoryIsLoadedOnDemandAndSharedByForks(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	m := s.withMemoryShell()
	m.sh(`coppice create base --from %s/rootfs.img; mk box --from base --memory 320M
		for file in shared late unread; do fill box $file 30; done; fill box recent 24
		sb pause box; sb resume box`, guestDir)

	t.Log("a resume loads little, and a pause stores little")
	require.Less(t, m.number("mapped $(vms) Rss"), 60)
	before := s.liveBytes()
	m.sh("fill box new 4; sb fork box unused; sb rm unused")
	require.InDelta(t, 16<<20, s.liveBytes()-before, 12<<20)
	m.sh("fill box newer 1; sb pause box")

	t.Log("what it touched in its last run is fetched before it asks")
	m.sh(`sb resume box; intact box recent; sb pause box; sb resume box; vm=$(echo $(vms))
		file=/proc/$vm/map_files/$(awk '$6 == "/" { print $1 }' /proc/$vm/maps)
		until test $(($(fincore -bno RES $file) >> 20)) -ge $(($(mapped $vm Rss) + 20)); do sleep 0.1; done
		sb pause box`)

	t.Log("forks that are made at different times share pages, and outlast their parent and each other")
	first := m.sh("sb fork box first; echo $(vms)")
	m.sh("intact first shared; sb fork box second; sb rm box; intact second shared")
	require.GreaterOrEqual(t, m.number("mapped %s Shared_Clean", first), 30)
	m.sh("x first 'echo changed > /memory/shared'; intact second shared; sb rm first")
	m.sh("intact second late; intact second new; intact second newer")

	t.Log("a VMM has the shared memory open only for reading, and not even root can open it for writing")
	require.Equal(t, "lr-x------", m.sh(`descriptor=$(find /proc/$(echo $(vms))/fd -lname /); stat -c %%A $descriptor
		refused 'Read-only file system' dd of=$descriptor count=0 conv=notrunc`))

	t.Log("memory that cannot be read ends the VM")
	m.sh(`disk=$(field second machine_disk)
		coppice rm --force $disk@$(coppice log $disk | grep -o 'pause-[0-9a-f]*' | head -1)
		! intact second unread || false; await_state second died`)
	require.Contains(t, m.status("second").Report.Detail, "its stored memory could not be read")
	m.sh("sb start second; x second true")
}

// buildChurn builds testdata/churn, and returns its path.
func buildChurn(t *testing.T) string {
	s := newSite(t)
	s.sh("CGO_ENABLED=0 go build -C %s -buildvcs=false -ldflags=-s -o $PWD/churn .",
		must(filepath.Abs("testdata/churn")))
	return s.path("churn")
}

func TestMemoryThatKeepsChangingStaysIntactOnQEMU(t *testing.T) {
	t.Parallel()
	m := newSite(t).onQEMU()
	m.sh("ln -s %s/rootfs.img %s .", guestDir, buildChurn(t))
	churnMemory(m)
}

func TestMemoryThatKeepsChangingStaysIntactOnFirecracker(t *testing.T) {
	churnMemory(onFirecracker(t, buildChurn(t)))
}

// churnMemory stores a guest's memory a dozen times while a process rewrites it. It needs rootfs.img and churn.
func churnMemory(m machine) {
	m.prelude += serverShell
	m.t.Cleanup(func() { m.sh("test ! -e pid || down TERM") })
	m.sh(`mkdir bucket; up; coppice create base --from rootfs.img; mk box --from base --memory 128M
		sb cp churn box:/bin; x box 'cd /run; mkfifo in out; churn in out > log 2>&1 &'`)
	before := 0
	for _, step := range []struct{ script, check string }{
		{":", "box"},
		{"sb checkpoint box booted; sb pause box; sb resume box", "box"},
		{"sb pause box; sb resume box; sb pause box; sb resume box", "box"},
		{"sb checkpoint box resumed; sb fork box child; sb rm box", "child"},
		{"sb pause child; sb fork child twin --count 2; sb rm child twin-1", "twin-2"},
		{"sb fork twin-2 last; sb rm twin-2; sb pause last; sb resume last", "last"},
		{"down TERM; up; sb resume last; sb pause last; sb resume last", "last"},
	} {
		m.t.Log(step.script)
		m.sh("%s", step.script)
		answer := m.sh("x %s 'cd /run; cat log; pidof churn > /dev/null; echo > in; cat out'", step.check)
		var rewrites int
		_, err := fmt.Sscanf(answer, "intact %d", &rewrites)
		require.NoError(m.t, err, answer)
		require.Greater(m.t, rewrites, before)
		before = rewrites
	}
}

func TestASandboxKeepsWithinItsCPUsAndGivesSpaceBack(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	m := s.withMemoryShell()
	m.prelude += `export COPPICE_TENANT=acme
used() { coppice check --tenant default > /dev/null; coppice status --json | sed -n 's/.*"used": \([0-9]*\).*/\1/p'; }
quota() { coppice --tenant default tenant set acme --quota $1 > /dev/null; }
`
	m.sh(`coppice --tenant default tenant create acme; quota 2G; coppice create base --from %s/rootfs.img
		mk box --from base --memory 192M --cpus 2`, guestDir)

	t.Log("every thread of the VMM is under its limit")
	vm := m.sh("echo $(vms)")
	require.Equal(t, "200000 100000", m.sh(`cd $(cgroup %[1]s); test -e tasks && threads=tasks || threads=cgroup.threads
		grep -qx %[1]s $threads; test $(wc -l < $threads) -gt 2
		echo $(cat cpu.max 2> /dev/null || cat cpu.cfs_quota_us cpu.cfs_period_us)`, vm))

	t.Log("a deleted file stops counting")
	m.sh(`before=$(used); x box 'head -c 12m /dev/urandom > /large'; test $(used) -gt $((before + 10000000))
		x box rm /large; until test $(used) -lt $((before + 2000000)); do sleep 0.2; done`)

	for _, origin := range []string{"booted", "resumed"} {
		t.Log("a pause past the quota leaves nothing of a guest that was", origin)
		m.sh(`fill box %[1]s 24; before=$(used); quota $((before + 10000000)); refused quota sb pause box
			test $(used) -lt $((before + 2000000)); x box 'head -c 4m /dev/urandom > /%[1]s'
			quota 2G; sb pause box; sb resume box; intact box booted; intact box %[1]s`, origin)
	}
	require.Empty(t, m.sh("cgroup %s", vm))
}

func TestASandboxWithADeviceResumesOrSaysWhyItCannotPause(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	s.withMemoryShell().sh(`coppice create base --from %s/rootfs.img
		mk box --from base --memory 128M --device nvme,serial=1
		refused 'cannot be paused or forked, since it has a device .*nvme' sb pause box
		refused 'cannot be paused or forked' sb fork box child; x box true; sb rm box
		mk box --from base --memory 128M --device virtio-rng-pci; fill box data 1
		for round in 1 2; do sb pause box; sb resume box; intact box data; done`, guestDir)
}

func TestMemoryOutlastsAnotherVMMAndAHostThatLacksRights(t *testing.T) {
	t.Parallel()
	need(t, "setpriv", "unshare")
	m := withOwnServer(t)
	m.sh(`up; coppice create base --from %s/rootfs.img; mk box --from base --memory 128M; fill box data 1
		down TERM`, guestDir)

	t.Log("a VMM that cannot load it names the version that can")
	m.sh(`printf '#!/bin/sh\necho QEMU emulator version 99.1.0; test $1 = --version' > newer; chmod 755 newer
		version=$(qemu-system-x86_64 --version | grep -Eo '[0-9]+\.[0-9]+\.[0-9]+' | head -1); up --qemu $PWD/newer
		refused "this machine has QEMU 99.1.0. To resume it, use QEMU $version. .*sandbox stop box" sb resume box
		down TERM`)

	t.Log("a server with no cgroups, which may not read a VMM's memory, says so once")
	m.sh(`mkdir limited; cat > limited/coppice <<-EOF
		#!/bin/sh
		exec unshare --mount sh -c 'umount --lazy /sys/fs/cgroup
			exec setpriv --bounding-set -sys_ptrace $(command -v coppice) "\$@"' - "\$@"
		EOF
		chmod +x limited/coppice; PATH=$PWD/limited:$PATH up
		for round in 1 2; do sb resume box; fill box round$round 1; sb pause box; done; down TERM
		grep -c 'CPU time is not limited' server.log | grep -x 1; grep -c 'cannot be mapped' server.log | grep -x 1
		up; sb resume box; for file in data round1 round2; do intact box $file; done`)

	t.Log("the console of a resumed guest still reaches the log")
	m.sh(`x box 'echo c > /proc/sysrq-trigger' || :; await_state box died; grep 'has died.*Kernel panic' server.log`)
}

func TestAGuestWaitsForMemoryThatIsInABucketWhichIsDown(t *testing.T) {
	proxy := launch.NewProxy(startMinIO(t).Address)
	t.Cleanup(proxy.Close)
	m := withOwnServer(t)
	m.prelude += fmt.Sprintf("export COPPICE_BUCKET='s3://bucket/prefix?endpoint=%s'\n", proxy.URL)
	m.sh(`up; coppice create base --from %s/rootfs.img; mk box --from base --memory 192M; fill box data 48
		down TERM; rm -r node; up --take-over; sb resume box; x box true`, guestDir)
	proxy.Refuse.Store(http.StatusForbidden)
	m.sh(`{ intact box data && echo intact || echo failed; } > outcome 2>&1 &
		until grep -q 'waiting for its bucket' server.log; do test ! -s outcome; sleep 0.1; done`)
	proxy.Refuse.Store(0)
	require.Equal(t, "intact", m.sh("until test -s outcome; do sleep 0.1; done; cat outcome"))
}

func TestMemoryThatRelease1StoredResumes(t *testing.T) {
	t.Parallel()
	old := must(filepath.Abs(release1))
	need(t, old)
	m := withOwnServer(t)
	m.sh(`(PATH=%s:$PATH; up; coppice create base --from %s/rootfs.img; mk box --from base --memory 128M
		fill box data 1; down TERM)
		up; for round in 1 2; do sb resume box; test $(mapped $(vms) Size) = 128; intact box data; sb pause box; done`,
		filepath.Dir(old), guestDir)
}
