//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARollbackOrATryRestoresASandboxsMemoryAndDiskTogether(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start()
	m := s.onQEMU()
	// /run is in memory.
	m.prelude += `set_to() { echo "echo $1 > /file; echo $1 > /run/file"; }
		state() { x box 'echo $(cat /file /run/file)'; }
		begin() { rm -f out; coppice sandbox try box -- sh -c "$(set_to 9); sync; echo begun; sleep 999" > out 2>&1 &
			until grep -qs begun out; do sleep 0.1; done; }
		`
	require.Equal(t, "1 1", m.sh(`coppice create base --from %s/rootfs.img > /dev/null; mk box --from base --memory 128M
		x box "$(set_to 1); sleep 9999 &"; sb checkpoint box one; refused 'already has' sb checkpoint box one
		x box "$(set_to 2); killall sleep"; sb pause box; sb checkpoint box two; x box "$(set_to 3)"
		sb rollback box@one; x box 'pidof sleep > /dev/null'; state`, guestDir))
	require.Equal(t, "rolled_back: files kept, processes kept, connections lost", m.survived("box"))
	require.Equal(t, "2 2", m.sh("sb stop box; sb rollback box; await_state box paused; sb checkpoint box same; state"))
	require.Equal(t, "2 2", m.sh("sb rollback box@one; sb rollback box@same; state"))

	t.Log("the commands for disks speak of the sandbox")
	m.sh(`refused 'sandbox box is running' coppice rollback box@one; refused 'sandbox rm box@one' coppice rm box@one
		sb pause box; refused 'sandbox rm box' coppice rm box; sb rm box@one box@two box@same
		refused 'no checkpoint' sb rollback box@one; refused 'sandbox rm box' coppice rm %s
		sb resume box; sb checkpoint box again; sb rm box@again; sb checkpoint box again; sb rm box@again
		sb set box --session-limit 1h`, m.status("box").MachineDisk)

	t.Log("a paused sandbox survives what else is done to its disks")
	m.sh("sb pause box")
	paused := m.status("box")
	require.Equal(t, "2 2", m.sh(`own=$(coppice checkpoint box --if-changed)
		coppice resize box 256M --shrink > /dev/null
		refused 'coppice rollback %[1]s' sb resume box; coppice rollback %[1]s > /dev/null
		device=$(coppice attach %[2]s); dd if=/dev/urandom of=$device bs=1M seek=1024 count=32 conv=fsync 2> /dev/null
		coppice detach $device > /dev/null; sb resume box; sb pause box; coppice rm $own > /dev/null; state`,
		paused.Checkpoint, paused.MachineDisk))
	deadline := m.status("box").Deadline

	t.Log("a try is kept only if it succeeds")
	require.Equal(t, "4 4\n4 4", m.sh(`sb try box -- sh -c "$(set_to 4)" < /dev/null; state
		refused 'rolled back' sb try box -- sh -c "$(set_to 5); exit 3" < /dev/null; state`))
	require.Equal(t, deadline, m.status("box").Deadline)
	require.Equal(t, "4", m.sh(`begin; refused 'another try' sb fork box child; sb pause box; ! wait $! || false
		sb fork box child; x child cat /run/file; sb rm child`))
	require.Equal(t, "4 4", m.sh(`begin; refused 'another try' sb try box -- true; kill $!
		while coppice sandbox status box | grep -q Checkpoints; do sleep 0.1; done; state`))
	require.Equal(t, "1", // Each checkpoint has this field, and the disk does not.
		m.sh(`sb pause box; coppice log %s --json | grep -c '"automatic"'`, m.status("box").MachineDisk))

	t.Log("it is not kept if the server dies")
	m.sh("begin")
	s.crash()
	require.Equal(t, "4 4", m.sh("await_state box died; sb start box; state"))
	require.Equal(t, "a try was interrupted", m.status("box").Report.Detail)
}
