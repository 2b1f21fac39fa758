//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/result"
)

// workspaceShell reaches disks from outside any sandbox. The command "on" runs a script in a mount of one.
const workspaceShell = `show() { rm -rf shown; coppice export $1 shown > /dev/null; cat shown/$2; }
on() { coppice mount $1 on > /dev/null; (cd on; eval "$2"); coppice unmount on > /dev/null; }
tokens() { coppice token ls | tail -n +2 | wc -l; }
`

// withProject returns a machine whose server has the disks "base", "project" and "data".
func withProject(s *site) machine {
	m := s.onQEMU()
	m.prelude += workspaceShell
	m.sh(`coppice create base --from %s/rootfs.img; coppice create project; coppice create data
		on project 'mkdir -p src/deep; echo old > src/file; echo first > replaced; touch lock'
		on data 'echo shared > file'`, guestDir)
	return m
}

func TestAWorkspaceOutlastsPausesAndIsBranchedByForks(t *testing.T) {
	t.Parallel()
	s := serving(t)
	m := withProject(s)
	m.sh(`CGO_ENABLED=0 go build -C %s -buildvcs=false -o $PWD/hold .; on project 'cp ../hold .'
		mk box --from base --memory 128M --workspace data:/work/data:ro --workspace project:/work`,
		must(filepath.Abs("testdata/hold")))
	require.Equal(t, []result.Workspace{
		{Ref: "project", Path: "/work"}, {Ref: "data", Path: "/work/data", ReadOnly: true},
	}, m.status("box").Workspaces)
	require.Equal(t, "old\nshared\nguest\nhost", m.sh(`x box 'cat /work/src/file /work/data/file'
		x box 'echo guest > /work/new'; show project new; on project 'echo host > new'; x box cat /work/new
		refused Read-only x box touch /work/data/file
		refused Read-only x box 'mount -o remount,rw /work/data; touch /work/data/file'`))

	t.Log("a shell has a directory, a log, a file with no name, and one that will be replaced")
	m.prelude += `ask() { x $1 "echo '$2' > /run/in; cat /run/out"; }
		hold() { x box "/work/hold $1 /work/$2 > /run/$3 2>&1 &"; }
		held() { x $1 "until test -s /run/$2; do usleep 50000; done; grep -qx held /run/$2"; }
		`
	m.sh(`x box 'mkfifo /run/in /run/out; cd /work/src/deep; echo nameless > gone
			exec 3> /work/log 4<> gone 5< /work/replaced; rm gone; echo one >&3
			while read -r line < /run/in; do eval "$line" > /run/out 2>&1 || true; done > /dev/null 2>&1 &'
		hold lock lock first; held box first; hold lock lock second
		x box touch /work/mapped; hold map mapped mapped; held box mapped
		test $(show project mapped | tr -dc x | wc -c) = 4096; x box '! test -e /work/later; ls /work/src'`)

	t.Log("closing any descriptor of a file drops the process's lock on a range")
	require.Equal(t, "false false", m.sh(`x box touch /work/closed; hold close closed closed; held box closed
		x box /work/hold test /work/closed`))

	t.Log("a pause loses nothing, and the disk's report says so")
	m.sh(`coppice branch project side; coppice branch project follower; x box touch /work/more; sb pause box`)
	var status result.DiskStatus
	require.NoError(t, json.Unmarshal([]byte(m.sh("coppice status project --json")), &status))
	require.Equal(t, "clean", status.LastSession.Ended)
	require.False(t, status.LastSession.LaterWritesMayBeLost)

	t.Log("the disk is changed while the sandbox is paused")
	m.sh(`until test $(tokens) = 0; do sleep 0.1; done; coppice merge project follower
		on side 'echo merged > src/file; echo later > later; echo > src/added'; coppice merge side project
		on project 'echo second > next; mv next replaced'; coppice mount project on
		./hold lock on/lock > locked & until test -s locked; do sleep 0.1; done
		refused 'held a lock on lock' sb resume box; kill $!; wait; coppice unmount on`)
	require.Equal(t, "/work/src/deep\nmerged\nlater\nsecond\nadded\ndeep\nfile\n9",
		m.sh(`ask box '/bin/pwd -P; cat ../file /work/later /work/replaced; ls ..; stat -Lc %%s /proc/self/fd/4'`))

	t.Log("each fork goes on with its own branch")
	m.sh(`sb fork box try --count 2`)
	require.Equal(t, []result.Workspace{
		{Ref: "project-try-2", Path: "/work"}, {Ref: "data", Path: "/work/data", ReadOnly: true},
	}, m.status("try-2").Workspaces)
	for box, disk := range map[string]string{"box": "project", "try-1": "project-try-1", "try-2": "project-try-2"} {
		require.Equal(t, "/work/src/deep\nnameless\nfirst\ntrue true\none\n"+box, m.sh(`
			ask %s '/bin/pwd -P; cat <&4; cat <&5; hostname >&3; /work/hold test /work/lock'; show %s log`, box, disk))
	}
	m.sh(`x try-1 'test ! -s /run/second; for p in $(pidof hold); do
			test $(readlink /proc/$p/fd/1) != /run/first || kill $p; done'; held try-1 second`)

	t.Log("a fork's work can be merged once it has been removed, and its name can be used again")
	require.Equal(t, "done", m.sh(`x try-1 'echo done > /work/result'; sb rm try-1 try-2
		coppice merge project-try-1 project --theirs > /dev/null; x box cat /work/result`))
	m.sh(`disks=$(coppice ls | wc -l); refused 'already exists' sb fork box data; test $(coppice ls | wc -l) = $disks
		sb pause box; sb fork box try-1; coppice sandbox status try-1 | grep 'project-try-1-.* at /work'; sb rm try-1`)

	t.Log("a merge has not taken a pause's checkpoint, which has gone by now, for its base")
	require.Equal(t, "done", m.sh(`coppice merge project follower > /dev/null; show follower result`))

	t.Log("a sandbox never mounts a later disk of the same name")
	m.sh(`refused 'sandbox stop box' coppice rm project; refused 'sandbox stop box' coppice rm data
		coppice rm project --force; refused 'coppice restore project' sb resume box; coppice create project
		refused 'has been removed' sb resume box; refused 'has been removed' sb fork box child
		coppice rm project --purge; coppice restore project; x box test -e /work/result`)

	t.Log("a workspace's process has no privilege, and its failure ends only its sandbox")
	require.Equal(t, "65534\n1", m.sh(`for child in $(vms); do
			if grep -qa coppice-workspace /proc/$child/cmdline; then found=$child; fi; done
		awk '/^Uid:/ { print $2 }' /proc/$found/status; ls /proc/$found/root; grep -c : /proc/$found/net/dev
		kill -9 $found; await_state box died; sb start box`))

	t.Log("what a command has written survives the server's death")
	m.sh(`x box 'echo last > /work/last'`)
	s.crash()
	require.Equal(t, "last", m.sh(`await_state box died; sb start box; x box cat /work/last; sb stop box
		until test $(tokens) = 0; do sleep 0.1; done; coppice check > /dev/null`))
}

func TestTemplatesRollbacksAndTokensWithWorkspaces(t *testing.T) {
	t.Parallel()
	s := servingFar(t)
	m := withProject(s.site)
	m.sh(`refused 'block disk' mk box --from base --workspace base:/work
		refused 'the workspace none' mk box --from base --workspace none:/work
		refused 'needs /dev' mk box --from base --workspace data:/; refused absolute mk box --workspace data:work
		refused 'would hide' mk box --from base --workspace data:/work --workspace project:/work/
		coppice checkpoint data brief --ttl 1h; refused 'ttl 0' mk box --from base --workspace data@brief:/data
		coppice template create ready --from base --memory 128M --workspace project:/work $GUEST
		on project 'echo newer > src/file'; mkdir bucket; echo object > bucket/key
		coppice create view --link "file://$PWD/bucket"; coppice checkpoint data v1
		sb create box --template ready --workspace data@v1:/data`)
	require.Equal(t, []result.Workspace{
		{Ref: "project-box", Path: "/work"}, {Ref: "data@v1", Path: "/data", ReadOnly: true},
	}, m.status("box").Workspaces)

	t.Log("a rollback or a try takes the workspace with it")
	m.prelude += `set_to() { echo "echo $1 > /work/src/file; echo $1 > /run/file"; }
		state() { echo $(x box cat /work/src/file /run/file) $(show project-box src/file); }
		`
	require.Equal(t, "old\nshared\n1 1 1\n1 1 1\n4 4 4\n4 4 4", m.sh(`x box cat /work/src/file /data/file
		x box "$(set_to 1)"; sb checkpoint box one; x box "$(set_to 2)"; sb rollback box@one; state
		refused 'rolled back' sb try box -- sh -c "$(set_to 3); false" < /dev/null; state
		sb try box -- sh -c "$(set_to 4)" < /dev/null; state
		refused 'rolled back' coppice try project-box -- coppice sandbox exec box -- \
			sh -c 'echo 5 > /work/src/file; false' < /dev/null; state`))

	t.Log("a try undoes nobody else's work, and a rollback does not begin during another's try")
	require.Equal(t, "4\nlater\n4 4 4", m.sh(`coppice mount project-box other &> /dev/null
		refused 'workspace project-box' sb try box -- true; coppice unmount other > /dev/null
		refused 'and project-box@' sb try box -- false < /dev/null
		coppice sandbox try box -- sh -c "$(set_to 6); echo begun; sleep 999" > out 2>&1 < /dev/null &
		until grep -qs begun out; do sleep 0.1; done; refused try coppice mount project-box other
		sb pause box; ! wait $! || false; show project-box src/file
		on project-box 'echo later > later' 2> /dev/null; x box cat /work/later
		refused 'is in a try' coppice try project-box -- coppice sandbox rollback box@one; state`))
	m.sh(`refused 'sandbox rm box@one' coppice rm project-box@box-one; coppice rm project-box@box-one --force
		refused 'has been removed' sb rollback box@one; sb rm box@one`)

	t.Log("an open file keeps its content, though the checkpoint that the sandbox resumes from has been removed")
	require.Equal(t, "opened", m.sh(`x box 'echo opened > /work/open; sleep 9999 3< /work/open &> /dev/null &
			until test -e /proc/$!/fd/3; do usleep 50000; done; echo $! > /run/pid'
		sb checkpoint box two; sb pause box; sb rollback box@two; sb rm box@two; on project-box 'rm open'
		x box 'cat /proc/$(cat /run/pid)/fd/3; kill $(cat /run/pid)'
		sb pause box; ! coppice log project-box | grep '@box-two' || false`))

	t.Log("a token reaches only the disks that it covers")
	m.prelude += fmt.Sprintf("as() { (export COPPICE_SERVER=http://%s COPPICE_TOKEN=$(cat $1.token); shift; "+
		"\"$@\"); }\n", s.flags[1])
	m.sh(`for disk in base box template-ready; do coppice token create --disk $disk --branches > $disk.token; done
		disks=$(coppice ls | wc -l)
		refused 'the workspace project' as base mk mine --from base --workspace project:/work:ro
		refused 'the workspace at /work' as box sb fork box mine
		refused 'the workspace at /work' as template-ready sb create mine --template ready
		test $(coppice ls | wc -l) = $disks; as box x box touch /work/mine`)

	t.Log("a linked bucket is written by its sandbox, and not by a fork")
	require.Equal(t, "object\nwritten", m.sh(`sb checkpoint box last; sb rm box
		! coppice log project-box | grep box-last || false; sb create box --template ready --workspace view:/bucket
		x box 'echo written > /bucket/new'; refused 'linked bucket' sb checkpoint box; sb fork box child
		x child 'echo private > /bucket/new; cat /bucket/key'; sb rm child
		until test -s bucket/new; do sleep 0.1; done; cat bucket/new`))

	t.Log("a sandbox whose disk is taken away can still be paused, and a template takes its branches with it")
	m.sh(`coppice rm view --force; refused Stale x box cat /bucket/key; x box true; sb pause box
		coppice template rm ready; ! coppice ls | grep template`)

	t.Log("a kernel with no FUSE is refused")
	m.sh(`mkdir initrd; (cd initrd; cpio --quiet -i < %[1]s/initrd; rm modules/*fuse.ko
			find . | cpio -o -H newc) > bare
		refused 'no FUSE' sb create old --from base --memory 128M --workspace data:/data --runtime qemu \
			--kernel %[1]s/vmlinuz --initrd bare; ! coppice ls | grep old`, guestDir)
}
