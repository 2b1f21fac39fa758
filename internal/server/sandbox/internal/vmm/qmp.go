package vmm

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

type object = map[string]any

// monitor speaks QEMU's machine protocol.
type monitor struct {
	conn *net.UnixConn
	in   *json.Decoder
}

// newMonitor also returns the end for QEMU.
func newMonitor() (*monitor, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	near, far := os.NewFile(uintptr(pair[0]), "monitor"), os.NewFile(uintptr(pair[1]), "monitor")
	defer near.Close()
	conn, err := net.FileConn(near)
	if err != nil {
		return nil, far, err
	}
	return &monitor{conn.(*net.UnixConn), json.NewDecoder(conn)}, far, nil
}

// bound ends any wait on a connection when ctx ends. The connection is then of no more use.
func bound(ctx context.Context, conn interface{ SetDeadline(time.Time) error }) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
}

// ask runs a command, and decodes what it returns into any result.
func (m *monitor) ask(ctx context.Context, command string, arguments object, result any, files ...int) error {
	defer bound(ctx, m.conn)()
	request := object{"execute": command}
	if arguments != nil {
		request["arguments"] = arguments
	}
	text, err := json.Marshal(request)
	if err != nil {
		return err
	}
	var rights []byte
	if len(files) > 0 {
		rights = unix.UnixRights(files...)
	}
	for _, _, err = m.conn.WriteMsgUnix(text, rights, nil); err == nil; { // past the greeting, and events
		var reply struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		err = m.in.Decode(&reply)
		if reply.Error != nil {
			return fmt.Errorf("QEMU refused %s: %s", command, reply.Error.Desc)
		}
		if reply.Return != nil && result != nil {
			return json.Unmarshal(reply.Return, result)
		}
		if reply.Return != nil {
			return nil
		}
	}
	return fmt.Errorf("QEMU did not answer %s: %w", command, err)
}

// migrate starts a migration through a pipe, and closes the end that it gives to QEMU.
func (m *monitor) migrate(ctx context.Context, command string, theirs *os.File) error {
	defer theirs.Close()
	if err := m.ask(ctx, "getfd", object{"fdname": "state"}, nil, int(theirs.Fd())); err != nil {
		return err
	}
	return m.ask(ctx, command, object{"uri": "fd:state"}, nil)
}

func (m *monitor) migrated(ctx context.Context) (bool, error) {
	var progress struct {
		Status string
		Error  string `json:"error-desc"`
	}
	err := m.ask(ctx, "query-migrate", nil, &progress)
	if progress.Status == "failed" {
		return false, fmt.Errorf("QEMU cannot move the VM's state: %s", progress.Error)
	}
	return progress.Status == "completed", err
}
