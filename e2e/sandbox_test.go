//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// guestDir is where make guest writes.
var guestDir = must(filepath.Abs("../bin/guest"))

// sandboxShell is the prelude of any script about sandboxes. GUEST holds the flags that boot one.
const sandboxShell = `mk() { coppice sandbox create "$@" $GUEST > /dev/null; }
sb() { coppice sandbox "$@" > /dev/null; }
x() { box=$1; shift; coppice sandbox exec $box -- sh -ec "$*" < /dev/null; }
refused() { why=$1; shift; if "$@" > refusal 2>&1; then echo "it succeeded"; false; fi
	grep -q "$why" refusal || { cat refusal; false; }; }
same() { test "$2" = "$3" || { echo "$1: expected '$2', and found '$3'"; false; }; }
await_state() { until coppice sandbox status $1 | grep -q "State: *$2"; do sleep 0.1; done; }
vms() { for task in /proc/$(coppice status --json | sed -n 's/.*"pid": \([0-9]*\).*/\1/p')/task/*; do
		for child in $(cat $task/children 2> /dev/null); do
			grep -qsx coppice /proc/$child/comm || echo $child; done; done; }
vm_users() { for vm in $(vms); do awk '/^[UG]id:/ { print $2; print $3 }' /proc/$vm/status; done | sort -u; }
`

// vmmUser matches the id of a VMM's own user and group.
const vmmUser = `^19\d{8}$`

// machine runs scripts where sandboxes run.
type machine struct {
	t       *testing.T
	run     func(format string, args ...any) string
	prelude string
}

func (m machine) sh(format string, args ...any) string {
	m.t.Helper()
	return m.run("%s", m.prelude+fmt.Sprintf(format, args...))
}

func (m machine) status(name string) (s result.Sandbox) {
	require.NoError(m.t, json.Unmarshal([]byte(m.sh("coppice sandbox status %s --json", name)), &s))
	return s
}

// survived returns the event and the three layers of a sandbox's report, which must read the same inside the guest.
func (m machine) survived(name string) string {
	var inside result.SandboxReport
	require.NoError(m.t, json.Unmarshal([]byte(m.sh("x %s 'cat $COPPICE_REPORT'", name)), &inside))
	require.Equal(m.t, m.status(name).Report, inside)
	return layers(inside)
}

func layers(r result.SandboxReport) string {
	return fmt.Sprintf("%s: files %s, processes %s, connections %s", r.Event, r.Files, r.Processes, r.Connections)
}

// onQEMU returns a machine that runs sandboxes under QEMU on the site itself.
func (s *site) onQEMU() machine {
	need(s.t, "qemu-system-x86_64", guestDir+"/vmlinux")
	return machine{
		s.t, s.sh, sandboxShell +
			fmt.Sprintf("GUEST='--runtime qemu --kernel %[1]s/vmlinuz --initrd %[1]s/initrd'\n", guestDir),
	}
}

func TestTheLifecycleOfASandboxOnQEMU(t *testing.T) {
	t.Parallel()
	m := newSite(t).onQEMU()
	m.sh("ln -s %s/rootfs.img .", guestDir)
	lifecycle(m)
}

// onFirecracker returns a machine that runs sandboxes under Firecracker, and has rootfs.img and the given files.
// Without hardware KVM, it is itself an emulated guest. That has one CPU, since with two it can hang.
func onFirecracker(t *testing.T, files ...string) machine {
	programs := []string{os.Getenv("COPPICE_TEST_FIRECRACKER")}
	if programs[0] == "" {
		t.Skip("COPPICE_TEST_FIRECRACKER does not name a Firecracker program")
	}
	s := servingFar(t)
	m, prelude := machine{t: t, run: s.sh}, "export COPPICE_FIRECRACKER=./"+filepath.Base(programs[0])
	if jailer := os.Getenv("COPPICE_TEST_JAILER"); jailer != "" {
		programs = append(programs, jailer) // The server finds it beside Firecracker.
	}
	s.sh("mkdir own; cp %s/{vmlinux,initrd,rootfs.img} %s own", guestDir, strings.Join(append(files, programs...), " "))
	if kernel.CheckKVM() == nil {
		prelude += " BOOT_ARGS=; cd own\n"
	} else {
		s.guestFiles()
		s.sh("mv own root")
		m.run = s.bootHost(s.flags[1], 1, nil).sh
		prelude = prelude + "; unset COPPICE_SERVER COPPICE_TOKEN; cd /own; ip link set lo up\n" + nestedClock
		// On a real host, udev and systemd do this.
		m.sh(`chgrp 36 /dev/kvm; chmod 660 /dev/kvm; chmod 666 /dev/net/tun
			mount -t cgroup2 none /sys/fs/cgroup; mount --make-rshared /`)
	}
	m.prelude = sandboxShell + prelude +
		`GUEST="--runtime firecracker --kernel vmlinux --initrd initrd --boot-args=$BOOT_ARGS"` + "\n"
	return m
}

func TestTheLifecycleOfASandboxOnFirecracker(t *testing.T) {
	m := onFirecracker(t)
	lifecycle(m)

	t.Log("it is in a jail if there is a jailer, and is root only on request")
	m.prelude += serverShell
	m.sh("mk box --from base")
	jailed := m.sh("readlink /proc/$(echo $(vms))/ns/mnt") != m.sh("readlink /proc/self/ns/mnt")
	require.Equal(t, os.Getenv("COPPICE_TEST_JAILER") != "", jailed)
	m.sh("down TERM; up --jailer none --vmm-as-root; sb resume box")
	require.Equal(t, "0", m.sh("vm_users"))
}

func TestStoredMemoryIsLoadedOnDemandOnFirecracker(t *testing.T) {
	m := onFirecracker(t)
	m.prelude += serverShell + memoryShell
	t.Cleanup(func() { m.sh("test ! -e pid || down TERM") })
	m.sh("mkdir bucket; up; coppice create base --from rootfs.img; mk box --from base --memory 192M")

	t.Log("a resume loads little")
	m.sh("fill box booted 8; sb pause box; sb resume box")
	require.Equal(t, 192, m.number("mapped $(vms) Size"))
	require.Less(t, m.number("mapped $(vms) Rss"), 60)

	t.Log("a pause keeps what was written before an earlier fork")
	m.sh("fill box early 1; sb fork box child; intact child early; sb rm child; fill box late 1; sb pause box")
	m.sh("sb fork box twin --count 2; for file in booted early late; do intact twin-1 $file; done")

	t.Log("forks share their pages, and leave nothing mounted")
	m.sh("intact twin-2 booted")
	require.GreaterOrEqual(t, m.number("set -- $(vms); mapped $1 Shared_Clean"), 8)
	require.NotContains(t, m.sh("cat /proc/mounts"), "coppice-memory")
	m.sh("sb rm box twin-1 twin-2")
}

// serverShell starts and stops a server of the script's own.
const serverShell = `export COPPICE_DATA=$PWD/node COPPICE_BUCKET=file://$PWD/bucket
up() { coppice serve "$@" >> server.log 2>&1 & echo $! > pid
	until coppice status > /dev/null 2>&1; do kill -0 $!; sleep 0.1; done; }
down() { kill -$1 $(cat pid); while grep -qs 'State:.[^Z]' /proc/$(cat pid)/task/*/status; do sleep 0.1; done; rm pid; }
`

// lifecycle takes sandboxes through their whole life. It runs its own servers, so that it can run on any machine, and
// needs rootfs.img.
func lifecycle(m machine) {
	t := m.t
	m.prelude += serverShell + `
counts() { x $1 'was=$(wc -l < /run/count); until test $(wc -l < /run/count) -gt $was; do sleep 0.1; done
	awk "NR != \$1 { print \"line \" NR \" of the count in memory is: \" \$0; exit 1 }" /run/count'; }
has() { grep -q "$1" $2 || { echo "$2 lacks '$1', and has:"; cat $2; false; }; }
`
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(m.sh("grep -v msg=changed server.log | tail -30"))
		}
		m.sh("test ! -e pid || down TERM")
	})
	m.sh(`mkdir bucket; up; coppice create base --from rootfs.img; mk box --from base --memory 192M
		x box 'printf "#!/bin/sh\necho installed" > /usr/local/bin/tool; chmod +x /usr/local/bin/tool; : > /run/count
			(i=0; while :; do i=$((i + 1)); echo $i >> /run/count; sleep 0.2; done) &'`)
	require.Equal(t, "created: files kept, processes none, connections none", m.survived("box"))
	require.Regexp(t, vmmUser, m.sh("vm_users"))

	t.Log("a pause leaves nothing running, and outlasts the server")
	m.sh(`coppice sandbox exec box -- sh \
		-c 'echo begun; until test -e /run/go; do sleep 0.2; done; echo more; touch /run/went' > long 2>&1 < /dev/null &
		until grep -q begun long; do sleep 0.1; done; sb pause box
		if wait $!; then echo "a command that was cut off has succeeded"; false; fi
		has 'will continue after a resume' long; same "the VMMs" "" "$(vms)"
		same "the disks that nobody holds" 3 $(coppice ls --json | grep -c '"holders": \[\]')
		down KILL; sleep 3; up; sb resume box; counts box
		x box 'touch /run/go; until test -e /run/went; do sleep 0.1; done'`)
	require.LessOrEqual(t, m.number("before=$(date +%%s); echo $((before - $(x box date +%%s)))"), 1,
		"the guest's clock is behind by so many seconds")
	require.Equal(t, "paused: files kept, processes kept, connections lost", m.survived("box"))

	t.Log("a server that is stopped pauses it, and it resumes on a node restored from the bucket")
	require.Equal(t, "installed", m.sh("down TERM; rm -r node; up --take-over; sb resume box; counts box; x box tool"))
	require.Equal(t, "its host was stopped", m.status("box").Report.Detail)

	t.Log("forks share its processes and then diverge, and it keeps its own connections")
	m.sh(`mkfifo pipe; coppice sandbox exec box -- cat < pipe > echoed & exec 3> pipe; echo before >&3
		until grep -q before echoed; do sleep 0.1; done; sb fork box child --count 2; echo after >&3; exec 3>&-
		wait $! || { echo "the parent's command has ended with status $?"; false; }; has after echoed`)
	facts := map[string]bool{}
	for _, name := range []string{"box", "child-1", "child-2"} {
		for fact := range strings.FieldsSeq(
			m.sh(`counts %[1]s; same "what %[1]s has" installed "$(x %[1]s 'tool; test ! -e /own || cat /own')"
			x %[1]s 'hostname | tee /own
			cat /etc/machine-id /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | xxd -p'`, name)) {
			facts[fact] = true
		}
	}
	require.Len(t, facts, 3*4)
	require.Equal(t, "forked: files kept, processes kept, connections lost", m.survived("child-2"))

	t.Log("memory is refused on any other state of its disk")
	m.sh("sb rm child-2; sb pause child-1")
	paired := m.status("child-1").Checkpoint
	require.Equal(t,
		"child-1", m.sh(
			`device=$(coppice attach child-1); printf x | dd of=$device conv=fsync 2> /dev/null
				coppice detach $device > /dev/null
		refused 'coppice rollback %[1]s' sb resume child-1; refused 'does not match' sb fork child-1 other
		coppice rollback %[1]s > /dev/null; sb start child-1; counts child-1; x child-1 cat /own`, paired))
	m.sh("sb pause child-1")
	m.sh("coppice rm --force %s; refused 'has been removed' sb resume child-1; sb stop child-1",
		m.status("child-1").Checkpoint)
	require.Equal(t, "stopped: files kept, processes lost, connections lost", layers(m.status("child-1").Report))

	t.Log("its only way out is the proxy")
	require.Equal(t, "served", m.sh(`mkdir site; echo served > site/index.html; port=$((20000 + $$ %% 10000))
		busybox httpd -f -p 127.0.0.2:$port -h site > /dev/null 2>&1 & trap "kill $!" EXIT
		refused 403 x box wget -qO- http://127.0.0.2:$port; sb egress box --allow 127.0.0.2:$port
		x box wget -qO- http://127.0.0.2:$port`))

	t.Log("after a killed VM, files are kept and processes are lost")
	m.sh("x box 'echo finished > /last'; kill -9 $(vms); await_state box died; refused 'start it' sb resume box")
	require.Equal(t, "finished\ninstalled", m.sh("sb start box; x box 'find /run -name count; cat /last; tool'"))
	require.Equal(t, "vm_died: files kept, processes lost, connections lost", m.survived("box"))

	t.Log("so it is after a killed host, which leaves no VM behind")
	m.sh("vm=$(echo $(vms)); x box 'echo later > /last'; down KILL; up; while test -e /proc/$vm/exe; do sleep 0.1; " +
		"done; await_state box died")
	require.Equal(t, "later", m.sh("sb start box; x box cat /last"))
	require.Equal(t, "host_died: files kept, processes lost, connections lost", m.survived("box"))

	t.Log("a stop leaves a clean disk")
	m.sh("sb fork box last; sb stop box; coppice export box box.img")
	require.Equal(t, "0", m.sh("echo $(($(od -An -tu1 -j $((1024 + 96)) -N1 box.img) & 4))"),
		"the journal needs recovery")

	t.Log("one that was running on a lost machine is reported so and starts again, and rm leaves nothing")
	m.sh("coppice flush; vm=$(echo $(vms)); down KILL; test ! -e /proc/$vm/exe || kill -9 $vm || :; rm -r node; " +
		"up --take-over")
	require.Contains(t, m.status("last").Report.Detail, "restored from the bucket")
	// Starting the sandbox also clears the dead VM's device.
	require.Equal(t, "later", m.sh("sb start last; x last cat /last; sb stop last"))
	m.sh(`sb rm box child-1 last; coppice check; same "the disks" base "$(coppice ls | awk 'NR > 1 { print $1 }')"`)
}

func TestASandboxIsWithinItsTenantAndItsToken(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	m := s.onQEMU()
	m.sh(`coppice create base --from %s/rootfs.img; coppice checkpoint base v1; coppice image share base@v1
		for tenant in acme other; do coppice tenant create $tenant
		coppice --tenant $tenant token create > $tenant.token; done`, guestDir)
	m.prelude += fmt.Sprintf("as() { (export COPPICE_SERVER=http://%s COPPICE_TOKEN=$(cat $1.token); shift; "+
		"\"$@\"); }\n", s.flags[1])
	m.sh(`refused 'needs an administrator' as acme mk box --from base@v1 --image --allow 127.0.0.2:80
		refused 'needs an administrator' as acme mk box --from base@v1 --image --device virtio-rng-pci
		refused 'left for sandboxes' as acme mk box --from base@v1 --image --memory 1T
		as acme mk box --from base@v1 --image --memory 128M --allow registries
		as acme coppice token create --disk box > agent.token
		as acme coppice token create --disk box --read-only > reader.token
		as acme coppice token create --disk box --branches > forker.token; : > no.token`)

	t.Log("each token may do what it may do to the disk")
	m.sh(`refused 'needs a token' as no sb ls; refused 'no sandbox' as other x box true; refused 'no sandbox' sb rm box
		test $(as other coppice sandbox ls | wc -l) = 1; refused administrator as other sb ls --tenant acme
		refused administrator as acme coppice --tenant coppice-sandboxes ls
		as reader sb status box; as reader sb egress box; refused read-only as reader x box true
		refused read-only as reader sb pause box
		as agent x box true; as agent sb pause box; as agent sb resume box; refused 'whole tenant' as agent sb rm box
		refused 'whole tenant' as agent sb egress box --allow example.com
		refused 'may not make branches' as agent sb fork box child
		as forker sb fork box child; as forker x child true; refused 'does not cover' as agent x child true
		test $(as agent coppice sandbox ls | wc -l) = 2; as forker sb rm child`)

	t.Log("a command ends with its token, or with its caller")
	m.sh(`gone() { as acme x box 'while pidof sleep; do usleep 100000; done'; }
		begin() { COPPICE_TOKEN=$(cat agent.token) coppice --server http://%s sandbox exec box -- sh \
			-c 'echo begun; sleep 1000; :' > out 2>&1 &
			until grep -qs begun out; do sleep 0.1; done; }
		begin; kill $!; gone; rm out
		begin; as acme coppice token revoke $(cat agent.token); ! wait $! || false; grep revoked out; gone`, s.flags[1])

	t.Log("a pause that does not fit the quota leaves it running")
	m.sh(`coppice tenant set acme --quota 200M
		as acme x box 'mount -o remount,size=100m /run; head -c 20m /dev/urandom > /run/large'
		used=$(as acme coppice status --json | sed -n 's/.*"used": \([0-9]*\).*/\1/p')
		coppice tenant set acme --quota $((used + 5000000))
		refused quota as acme sb pause box; coppice tenant set acme --quota 1G; as acme x box test -s /run/large
		as acme sb pause box`)

	t.Log("a tenant cannot have a VMM load a state of its own")
	machineDisk := strings.Trim(m.sh(`as acme coppice sandbox status box --json | awk '/machine_disk/ { print $2 }'`),
		`",`)
	m.sh(`as acme coppice rm --force %[1]s@$(as acme coppice sandbox status box --json |
		sed -n 's/.*"checkpoint": "box@\(.*\)",/\1/p' | tee name)
		as acme coppice checkpoint %[1]s $(cat name); refused 'does not match' as acme sb resume box`, machineDisk)

	t.Log("a removed tenant's secrets go")
	m.sh(`echo 'X-Key: 12345678' | as acme sb egress box --secret example.com; test -n "$(ls data/sandboxes/secrets)"
		coppice tenant rm acme --force; sb ls; test -z "$(ls data/sandboxes/secrets)"`)
}

func TestSandboxesInPython(t *testing.T) {
	t.Parallel()
	need(t, "pytest")
	s := newSite(t)
	s.start()
	s.onQEMU().sh(
		`coppice create base --from %[1]s/rootfs.img
			PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=%[2]s/sdk/python/src %[3]s/python \
				%[2]s/e2e/testdata/sandbox_client.py %[1]s`,
		guestDir, must(filepath.Abs("..")), filepath.Dir(must(exec.LookPath("pytest"))))
}

func TestASandboxThatCannotBootSaysWhyAndLeavesNothing(t *testing.T) {
	t.Parallel()
	s := serving(t, "--firecracker", "/no/such/firecracker")
	s.onQEMU().sh(`coppice create blank --block 64M; refused 'files disk' mk box --from work
		refused 'mount /dev/vda at /root as ext4' mk box --from blank --memory 128M
		refused 'its console ends' coppice sandbox create box --from blank --runtime qemu --kernel /etc/passwd
		refused 'kernel is empty' coppice sandbox create box --from blank --runtime qemu --kernel /dev/null
		refused 'firecracker' coppice sandbox create box --from blank --runtime firecracker --kernel /etc/passwd
		test $(coppice ls | wc -l) = 3; test $(coppice sandbox ls | wc -l) = 1; test -z "$(vms)"`)
}

func TestAGuestThatWrecksItselfKeepsItsAgentAndResumes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	m := s.onQEMU()
	require.Equal(t, "-1000 0",
		m.sh(`coppice create base --from %s/rootfs.img > /dev/null; mk box --from base --memory 128M
		x box 'until test $(cat /proc/$PPID/oom_score_adj) != 0; do :; done
			echo $(cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj)'`, guestDir))
	m.sh(`x box 'sleep 1000 & rm -rf /run/* /dev/urandom || :; cat /dev/zero > /run/full || :' 2> /dev/null
		sb pause box; sb resume box; x box pidof sleep`)
	require.Equal(t, "paused: files kept, processes kept, connections lost", m.survived("box"))

	t.Log("it starts once its machine disk is free, and says what to do if that has gone")
	machineDisk := m.status("box").MachineDisk
	m.sh("sb stop box")
	holder := must(attach.OpenImage(t.Context(), s.Client, machineDisk))
	time.AfterFunc(time.Second, func() { _ = holder.Close() })
	m.sh("sb start box; coppice rm --force %s; refused 'create another sandbox' sb pause box; x box true; sb rm box",
		machineDisk)
}

func TestASandboxOutlastsItsClustersLeaderAndMovesBetweenNodes(t *testing.T) {
	c := startCluster(t)
	m, leader := c.onQEMU(), c.await(founders...)
	others := without(leader)
	m.prelude += fmt.Sprintf("at() { (export COPPICE_DATA=$PWD/$1; shift; \"$@\"); }; first=%s second=%s\n",
		others[0], others[1])
	m.sh(`at $first coppice create base --from %s/rootfs.img
		at $first mk box --from base --memory 128M --allow example.com
		echo 'X-Key: 12345678' | at $first sb egress box --secret example.com
		at $first x box 'echo kept > /run/file'; refused "running on node $first" at $second x box true`, guestDir)
	m.sh(`at $first sb limits --sandboxes 1; refused 'limit on running' at $second mk other --from base --memory 128M`)

	t.Log("two nodes that start sandboxes together stay within the limit, and the loser keeps its memory")
	m.sh(`at $first sb pause box; at $second sb fork box rival; at $second sb pause rival
		for round in 1 2 3; do
			at $first sb resume box 2> lost & at $second sb resume rival 2> lost-too || :; wait
			same "the running sandboxes" 1 $(at $first coppice sandbox ls | grep -c running)
			cat lost lost-too | grep 'limit on running'; at $first sb pause box; at $second sb pause rival
		done
		at $second x rival grep kept /run/file; at $second sb rm rival; at $first sb resume box`)
	c.kill(leader)
	require.Equal(t,
		"kept\nwritten", m.sh(`at $first x box 'echo written > /file'; at $first sb pause box; at $second sb resume box
		at $second x box cat /run/file /file`))
	m.sh(`refused 403 at $second x box wget -q https://example.com
		at $second coppice sandbox egress box | grep 'lacks the secret'`)
	c.startNodes(leader)
	c.kill(others[1])
	require.Equal(t, "written",
		m.sh("at $first await_state box died; at $first sb start box; at $first x box cat /file; at $first sb rm box"))
}

func TestGVisorRunsWithAFilesDiskAsItsRoot(t *testing.T) {
	need(t, "runsc", "busybox")
	s := serving(t)
	require.Equal(t,
		"first\nsecond\nfirst", s.sh(`mkdir work/bin; cp "$(command -v busybox)" work/bin; ln -s busybox work/bin/sh
		run() {
			rm -rf bundle; mkdir bundle; (cd bundle; runsc spec -- /bin/sh -c "$2")
			sed -i 's|"path": "rootfs"|"path": "'$PWD/$1'"|; s|"readonly": true|"readonly": false|' bundle/config.json
			runsc --root state --network none --overlay2=none --ignore-cgroups run --bundle bundle $1 < /dev/null | cat
		}
		run work 'echo first > /history'; coppice branch work attempt > /dev/null
		coppice mount attempt attempt &> /dev/null
		run attempt 'echo second >> /history; cat /history'; cat work/history`))
}
