//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// withBusybox returns a machine whose server has the running sandbox "box", in which "ann" is a user.
func withBusybox(t *testing.T) machine {
	m := servingFar(t).onQEMU()
	m.sh(`coppice create base --from %s/rootfs.img; mk box --from base --memory 128M
		x box 'echo ann:x:1000:1000::/home/ann:/bin/sh >> /etc/passwd; echo ann:x:1000: >> /etc/group
			echo staff:x:50:ann >> /etc/group; mkdir -p /home/ann; chown ann:ann /home/ann'`, guestDir)
	return m
}

func TestCommandsInASandboxHaveUsersTerminalsAndSignalsAndCanBeRejoined(t *testing.T) {
	t.Parallel()
	m := withBusybox(t)
	m.prelude += "start() { coppice sandbox exec box --background \"$@\"; }\n"
	require.Equal(t, "uid=1000(ann) gid=1000(ann) groups=50(staff),1000(ann) /home/ann",
		m.sh(`coppice sandbox exec box -u ann --dir '~' -- sh -c 'echo $(id) $PWD > /dev/stdout' < /dev/null`))
	m.sh(`refused 'no user "bob"' coppice sandbox exec box -u bob -- true
		refused 'cannot run nothing' start -- nothing; refused 'no command' sb join box 99999`)

	t.Log("a terminal has its caller's size, and takes its keys")
	require.Contains(t, m.sh(`echo 'stty size; tty; exit' |
		script -qec 'stty rows 31 cols 99; coppice sandbox exec box -t -- sh' /dev/null`), "31 99\r\n/dev/pts/")

	require.Contains(t, m.sh(`echo abc | coppice sandbox exec box -t -- wc -c`), "4")

	t.Log("a command that a pause cuts off can be collected, and any call resumes the sandbox")
	require.Equal(t, "begun\nmore\n7", m.sh(`coppice sandbox exec box -- sh -c \
			'echo begun; until test -e /run/go; do sleep 0.1; done; echo more; exit 7' > cut 2>&1 < /dev/null &
		until grep -qs begun cut; do sleep 0.1; done; sb pause box; ! wait $! || false
		pid=$(coppice sandbox ps box | awk '/running.*begun/ { print $1 }'); x box touch /run/go
		coppice sandbox join box $pid || echo $?`))

	t.Log("a follower misses nothing, and one that comes late is told what it has missed")
	require.Equal(t, "8000000", m.sh(`x box 'head -c 8000000 /dev/zero' | (sleep 1; wc -c)`))
	require.Equal(t, "3000000", m.sh(`pid=$(start -- head -c 3000000 /dev/zero)
		until coppice sandbox ps box | grep -q "^$pid .*exited 0"; do sleep 0.1; done
		kept=$(coppice sandbox join box $pid 2> missed | wc -c); echo $((kept + $(tr -dc 0-9 < missed)))`))

	t.Log("a signal reaches the whole process group")
	require.Equal(t, "caught\n5", m.sh(`
		pid=$(start -- sh -c 'trap "echo caught; exit 5" USR1; touch /run/set; sleep 999')
		x box 'until test -e /run/set && pidof sleep > /dev/null; do usleep 100000; done'
		coppice sandbox kill box $pid --signal usr1; coppice sandbox join box $pid 2> /dev/null || echo $?
		refused 'has ended' sb kill box $pid`))
}

func TestFilesAndPortsOfASandbox(t *testing.T) {
	t.Parallel()
	m := withBusybox(t)
	m.sh(`mkdir -p tree/deep/empty; head -c 3M /dev/urandom > tree/deep/large; printf x > $'tree/odd \xff name'
		chmod 750 tree/deep/large; ln -s deep/large tree/link; touch -d 2020-01-02 tree/deep/large
		coppice sandbox cp tree box: --user ann; coppice sandbox cp box:/home/ann/tree back; diff -r tree back
		listing() { (cd $1; find . -printf '%%p %%y %%m %%l\n' | sort; stat -c %%Y deep/large); }
		test "$(listing tree)" = "$(listing back)"; x box 'test -z "$(find /home/ann ! -user ann)"'
		refused 'no such file' sb cp box:/none .; refused 'no such file' sb cp none box:/
		refused 'exactly one' sb cp a b`)

	t.Log("a write keeps a file's links, and one that is cut off changes nothing")
	require.Equal(t, "second\nsecond", m.sh(`echo first | sb cp - box:/file; x box ln /file /same
		echo second | sb cp - box:/file; mkfifo slow
		for name in file new; do
			coppice sandbox cp - box:/$name < slow & exec 3> slow; head -c 8M /dev/zero >&3; kill -9 $!
				wait $! || exec 3>&-
		done 2> /dev/null; x box 'while test -e /new; do sleep 0.1; done'
		coppice sandbox cp box:/file -; coppice sandbox cp box:/same -`))

	require.Equal(t, "led", m.sh(`x box ln -s made /link; echo led | sb cp - box:/link; x box cat /made`))

	t.Log("a watch sees into new directories")
	m.sh(`coppice sandbox watch box /tmp > changes 2>&1 & trap "kill $!" EXIT
		until grep -qs Watching changes; do sleep 0.1; done; x box 'mkdir -p /tmp/a/b; echo > /tmp/a/b/c'
		until grep -q 'create a/b/c' changes; do sleep 0.1; done; x box rm /tmp/a/b/c
		until grep -q 'remove a/b/c' changes; do sleep 0.1; done
		x box mv /tmp/a /tmp/z; x box touch /tmp/z/b/new; x box mv /tmp/z /z; x box touch /z/b/outside /tmp/last
		until grep -q last changes; do sleep 0.1; done; grep z/b/new changes; ! grep 'a/b/new\|outside' changes`)

	t.Log("a port is forwarded, which resumes the sandbox, but the sandbox's own proxy is not")
	m.prelude += fmt.Sprintf(`address=%s
		forward() { coppice sandbox forward box $1 --local $address > forwarding 2>&1 & trap "kill $!" EXIT
			until grep -qs Forwarding forwarding; do sleep 0.1; done; }
		`, must(launch.FreeAddress()))
	m.sh(`x box 'httpd -p 127.0.0.1:8000 -h /home/ann/tree'; sb pause box; forward 8000
		curl -fsS http://$address/deep/large | cmp - tree/deep/large`)
	m.sh(`rm forwarding; forward 3128; ! curl -fs http://$address || false; grep 'own proxy' forwarding`)
}

func TestTemplatesAndTenantsLimitsOnSandboxes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.onQEMU()
	s.flags = []string{
		"--sandbox-runtime", "qemu", "--sandbox-kernel", guestDir + "/vmlinuz",
		"--sandbox-initrd", guestDir + "/initrd",
	}
	s.start()
	m.sh(`refused 'no template' sb create box --template small
		! coppice template create small --from /etc/passwd --memory 128M || false; test $(coppice ls | wc -l) = 1
		coppice template create small --from %s/rootfs.img --memory 128M -e A=1 -e B=1 --dir /tmp --allow example.com
		test $(coppice ls | wc -l) = 3; test $(coppice sandbox ls | wc -l) = 1; test -z "$(vms)"
		refused 'already exists' coppice template create small --from base
		for disk in $(coppice ls | awk 'NR > 1 { print $1 }'); do refused 'template rm small' coppice rm $disk; done
		refused 'no sandbox' x template-small true; refused 'cannot be changed' sb create --template small --memory 1G`,
		guestDir)
	require.Equal(t, "box 1 2 /tmp", m.sh(`sb create box --template small -e B=2; x box 'echo $(hostname) $A $B $PWD'`))
	require.Equal(t, "created: files kept, processes kept, connections lost", m.survived("box"))

	t.Log("a running sandbox is saved with its processes, and a sandbox outlives its template")
	m.sh(`x box 'sleep 9999 &'; coppice template create Warm_1:v2 --from-sandbox box
		sb create second --template Warm_1:v2; coppice template rm Warm_1:v2; sb pause second
		x second pidof sleep; coppice sandbox egress second | grep example.com`)

	t.Log("limits count what is running")
	m.sh(`sb limits --sandboxes 2; refused 'limit on running sandboxes is 2' sb create third --template small
		sb pause second; sb create third --template small; refused 'limit on running' x second true
		sb limits --sandboxes 0 --memory 300M; refused 'limit on the memory' sb fork box child
		sb limits --memory 0 --cpus 2; refused 'limit on the CPUs' sb fork box child
		test $(coppice sandbox ls | wc -l) = 4; sb limits --cpus 0`)

	t.Log("a session limit can be moved, and can remove the sandbox")
	m.sh(`sb create brief --template small --session-limit 1h --at-limit remove; sb set brief --session-limit 1s
		while sb status brief 2> /dev/null; do sleep 0.1; done; coppice ls --deleted | grep brief
		sb rm box second third; coppice template rm small; test $(coppice ls | wc -l) = 1`)
}

func TestACommandThatWaitsForTheQuotaSaysSoAndGoesOn(t *testing.T) {
	t.Parallel()
	m := withBusybox(t)
	require.Equal(t, "written", m.sh(`coppice tenant set default --quota 1M > /dev/null
		refused 'waiting for room.*quota' x box 'head -c 4m /dev/urandom > /large; sync; echo written'
		coppice tenant set default --quota 1G > /dev/null
		coppice sandbox join box $(coppice sandbox ps box | awk '/large/ { print $1 }')`))
}
