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

// newMonitor returns a monitor, and the end of its socket that QEMU inherits.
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

// interruptOnCancel interrupts any wait on a connection when ctx ends. The connection cannot be used after that.
func interruptOnCancel(ctx context.Context, conn interface{ SetDeadline(time.Time) error }) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
}

// call runs a command, and decodes what it returns into result, unless that is nil.
func (m *monitor) call(ctx context.Context, command string, arguments object, result any, files ...int) error {
	defer interruptOnCancel(ctx, m.conn)()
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
	_, _, err = m.conn.WriteMsgUnix(text, rights, nil)
	for err == nil { // Skip the greeting and any events.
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
	if err := m.call(ctx, "getfd", object{"fdname": "state"}, nil, int(theirs.Fd())); err != nil {
		return err
	}
	return m.call(ctx, command, object{"uri": "fd:state"}, nil)
}

func (m *monitor) migrated(ctx context.Context) (bool, error) {
	var progress struct {
		Status string
		Error  string `json:"error-desc"`
	}
	err := m.call(ctx, "query-migrate", nil, &progress)
	if progress.Status == "failed" {
		return false, fmt.Errorf("QEMU cannot move the VM's state: %s", progress.Error)
	}
	return progress.Status == "completed", err
}
