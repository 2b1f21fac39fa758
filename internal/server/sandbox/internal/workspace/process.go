// Package workspace serves a files disk to a guest's FUSE mount, from a child process.
//
// A guest's kernel is not trusted, and nor is a child that parses its requests. A child runs as nobody, with no files,
// no network and no token. It has only the connections that its parent makes for it.
package workspace

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/vfs"
)

const (
	// MaxStateBytes bounds the state of one workspace.
	MaxStateBytes = 128 << 20
	// callTimeout bounds each call to a child. That may copy large files, or wait for a cluster's new leader.
	callTimeout = 5 * time.Minute
	// closeTimeout is how long a child may take over its last sync.
	closeTimeout = 30 * time.Second
)

// Spec describes a workspace to its child.
type Spec struct {
	Ref             vfs.Ref
	ReadOnly        bool
	Holder, Machine string
	// State is what Suspend returned, or nil for a new mount.
	State []byte
	// Earlier is the checkpoint that was made with the state, if there is one.
	Earlier vfs.Ref
}

// Dial opens the connection of a session, with a token that covers only what the child may reach.
type Dial func(context.Context) (net.Conn, error)

// call is a request to a child. Exactly one of its fields is set.
type call struct {
	Open                                 *Spec
	Connect, Suspend, Resume, CloseFiles bool
}

type answer struct {
	Error string
	Suspended
}

// Suspended is what a suspended workspace needs in order to be served again.
type Suspended struct {
	State        []byte
	HasOpenFiles bool
}

// Process is a workspace's child. Calls of its methods must not overlap, except for those of Failure.
type Process struct {
	cmd     *exec.Cmd
	input   io.Closer
	calls   *gob.Encoder
	output  *io.LimitedReader
	answers *gob.Decoder
	sockets *socketServer
	ended   chan struct{}
}

// Start returns a child that has opened its disk, and any files that the guest has open.
func Start(spec Spec, disk, earlier Dial, log *slog.Logger) (*Process, error) {
	sockets, childsEnd, err := serveSockets(disk, earlier)
	if err != nil {
		return nil, err
	}
	defer childsEnd.Close()
	p := &Process{sockets: sockets, ended: make(chan struct{})}
	p.cmd = &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{childName}, Dir: "/", Env: []string{"TMPDIR=" + os.TempDir()},
		Stderr: &childLog{log: log}, ExtraFiles: []*os.File{childsEnd},
		SysProcAttr: &syscall.SysProcAttr{
			Setsid: true, Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC,
		},
	}
	if err := p.start(); err != nil {
		sockets.close()
		return nil, err
	}
	if _, err := p.call(call{Open: &spec}); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Process) start() error {
	input, err := p.cmd.StdinPipe()
	if err != nil {
		return err
	}
	output, err := p.cmd.StdoutPipe()
	if err != nil {
		return err
	}
	p.input, p.output = input, &io.LimitedReader{R: output}
	p.calls, p.answers = gob.NewEncoder(input), gob.NewDecoder(p.output)
	if err := p.cmd.Start(); err != nil {
		return err
	}
	go func() {
		defer close(p.ended)
		_ = p.cmd.Wait() // Failure describes the exit.
	}()
	return nil
}

func (p *Process) kill() { _ = p.cmd.Process.Kill() }

func (p *Process) call(c call) (Suspended, error) {
	defer time.AfterFunc(callTimeout, p.kill).Stop()
	p.output.N = MaxStateBytes
	var a answer
	if p.calls.Encode(c) != nil || p.answers.Decode(&a) != nil {
		p.kill()
		<-p.ended
		return Suspended{}, p.Failure()
	}
	if a.Error != "" {
		return Suspended{}, fmt.Errorf("%.500s", a.Error)
	}
	return a.Suspended, nil
}

// Failure returns an error once the child has ended.
func (p *Process) Failure() error {
	select {
	case <-p.ended:
		return errors.New("the process that served it has ended: " + p.cmd.ProcessState.String())
	default:
		return nil
	}
}

// Connect gives the child a connection on which the guest has accepted a Mount. It returns once the guest's kernel has
// dropped what it had cached. The caller closes the file.
func (p *Process) Connect(guest *os.File) error {
	p.sockets.guest.Store(guest)
	defer p.sockets.guest.Store(nil)
	_, err := p.call(call{Connect: true})
	return err
}

// Suspend stops answering the guest, which must be running, and makes its writes durable. The guest can then be stored
// with the state. To go on, the caller must call Resume, even if Suspend fails.
func (p *Process) Suspend() (Suspended, error) { return p.call(call{Suspend: true}) }

// Resume answers the guest again. That must be running.
func (p *Process) Resume() error {
	_, err := p.call(call{Resume: true})
	return err
}

// CloseFiles follows Suspend, once the guest has been stored and will not run again in this VM. Its disk's report then
// says that the session ended clean, since the guest's programs keep their files and have lost nothing.
func (p *Process) CloseFiles() error {
	_, err := p.call(call{CloseFiles: true})
	return err
}

// Close has the child sync and end its session, and waits for it to exit.
func (p *Process) Close() {
	defer time.AfterFunc(closeTimeout, p.kill).Stop()
	_ = p.input.Close() // It fails if the child has ended.
	<-p.ended
	p.sockets.close()
}

// childLog passes on the first of what a child writes to its stderr.
type childLog struct {
	log    *slog.Logger
	writes atomic.Int64
}

func (l *childLog) Write(p []byte) (int, error) {
	const maxWrites = 100
	if l.writes.Add(1) <= maxWrites {
		l.log.Warn("a workspace's process has logged this", "text", fmt.Sprintf("%.1000s", p))
	}
	return len(p), nil
}
