package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// Process 1 relays the workspaces, and not the agent. Nothing in the guest can kill it, and it never runs a command or
// opens a file in a workspace, for which Go makes system calls that would stop the relay too.

// syncSocket is in agentDir, once there is a workspace. Process 1 answers each connection by syncing them all.
const syncSocket = "workspaces.sock"

type mountTable struct {
	mu     sync.Mutex
	byPath map[string]*workspace
	syncs  net.Listener
}

func serveMounts() error {
	runtime.GOMAXPROCS(1) // With more, each message would wake another thread.
	l, err := net.Listen("tcp", guest.MountAddress.String())
	if err != nil {
		return err
	}
	go accept(l, (&mountTable{byPath: map[string]*workspace{}}).serveMount)
	return nil
}

func (t *mountTable) serveMount(raw net.Conn) {
	descriptor, err := raw.(*net.TCPConn).SyscallConn()
	if err != nil || !isFromHost(raw) {
		return
	}
	conn := guest.Buffered(rawConn{raw, rawIO{descriptor}})
	var m guest.Mount
	if _, payload, err := conn.Receive(); err != nil || json.Unmarshal(payload, &m) != nil {
		return
	}
	w, err := t.mountOnce(m)
	if err != nil {
		_ = conn.SendJSON(guest.KindResult, guest.Result{Error: err.Error()}) // The host may have gone.
	} else if conn.Send(guest.KindStarted, nil) == nil {
		w.relayOver(conn)
	}
}

func (t *mountTable) mountOnce(m guest.Mount) (w *workspace, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byPath[m.Path] != nil {
		return t.byPath[m.Path], nil
	}
	if t.syncs == nil {
		if t.syncs, err = net.Listen("unix", syncSocket); err != nil {
			return nil, err
		}
		go accept(t.syncs, t.serveSync)
	}
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("its kernel has no FUSE; build that in, or put fuse.ko in the initrd (/dev/fuse: %w)",
			err)
	}
	flags := uintptr(unix.MS_NOATIME)
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	options := fmt.Sprintf("fd=%d,max_read=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions",
		fd, m.MaxRead, unix.S_IFDIR)
	if err := mount("workspace", m.Path, "fuse.coppice", flags, options); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	t.byPath[m.Path] = startWorkspace(m, fd)
	return t.byPath[m.Path], nil
}

func (t *mountTable) serveSync(raw net.Conn) {
	t.mu.Lock()
	all := slices.Collect(maps.Values(t.byPath))
	t.mu.Unlock()
	var result guest.Result
	for _, w := range all {
		// ESTALE says that the disk has been removed, after everything that had been written was durable.
		if err := w.sync(); err != nil && !errors.Is(err, unix.ESTALE) {
			result.Error = fmt.Sprintf("sync %s: %v", w.Path, err)
		}
	}
	_ = (&guest.Conn{Conn: raw}).SendJSON(guest.KindResult, result) // The agent may have gone.
}

// syncWorkspaces makes what has been written to the workspaces durable.
func syncWorkspaces() error {
	raw, err := net.Dial("unix", syncSocket)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer raw.Close()
	result, err := (&guest.Conn{Conn: raw}).Await(func(guest.Kind, []byte) error { return nil })
	if result.Error != "" {
		return errors.New(result.Error)
	}
	return err
}
