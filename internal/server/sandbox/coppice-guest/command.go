package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// These are as a shell gives them.
const statusCannotExecute, statusNotFound, statusSignalled = 126, 127, 128

// run outlasts its connection, as a command must to survive a pause. Only a Kill or its timeout ends it.
func (a *agent) run(conn *guest.Conn, c guest.Command) (result guest.Result, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	a.mu.Lock()
	a.commands[c.ID] = cancel
	defer context.AfterFunc(a.vm, func() { reset(conn.Conn) })()
	a.mu.Unlock()
	defer a.kill(c.ID)
	if c.Timeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, c.Timeout)
		defer cancel()
	}
	_ = conn.Send(guest.KindStarted, nil)
	if err := refreshBundle(); err != nil { // a command may be what makes room
		log.Print(err)
	}

	status, err := execute(ctx, conn, c)
	if err != nil {
		_ = conn.Send(guest.KindStderr, fmt.Appendf(nil, "coppice: cannot run %s: %v\n", c.Args[0], err))
		if errors.Is(err, fs.ErrNotExist) {
			return guest.Result{Status: statusNotFound}, nil
		}
		return guest.Result{Status: statusCannotExecute}, nil
	}
	result.Status = int32(status.ExitStatus())
	if status.Signaled() {
		result.Status, result.TimedOut = statusSignalled+int32(status.Signal()), errors.Is(ctx.Err(), context.DeadlineExceeded)
	}
	if err := syncRoot(); err != nil {
		return result, fmt.Errorf("the command exited with %d, but what it wrote may not be durable: %w", result.Status, err)
	}
	return result, nil
}

func (a *agent) kill(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if cancel := a.commands[id]; cancel != nil {
		delete(a.commands, id)
		cancel()
	}
}

// execute fails only if the command cannot start.
func execute(ctx context.Context, conn *guest.Conn, c guest.Command) (syscall.WaitStatus, error) {
	env, dir := append(environment(), c.Env...), filepath.Join("/", c.Dir)
	if _, err := os.Stat(dir); err != nil {
		return 0, errors.New(err.Error()) // it is not the program that is missing
	}
	group, err := os.Open(cgroup)
	if err != nil {
		return 0, err
	}
	defer group.Close()
	program, err := lookPath(c.Args[0], env)
	if err != nil {
		return 0, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Args, cmd.Env, cmd.Dir = c.Args, env, dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, UseCgroupFD: true, CgroupFD: int(group.Fd())}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	for kind, stream := range map[guest.Kind]*io.Writer{guest.KindStdout: &cmd.Stdout, guest.KindStderr: &cmd.Stderr} {
		pipe, finish, err := output(conn, kind)
		if err != nil {
			return 0, err
		}
		*stream = pipe
		defer finish()
	}
	input, err := cmd.StdinPipe()
	if err == nil {
		err = start(cmd)
	}
	if err != nil {
		return 0, err
	}
	go feed(input, conn)
	_ = cmd.Wait() // the state says how it ended
	return cmd.ProcessState.Sys().(syscall.WaitStatus), nil
}

// When memory runs out, the kernel is to kill a command, and not the agent.
const neverKilled, killable = "-1000", "0"

func setOOMScore(score string) error {
	return os.WriteFile("/proc/self/oom_score_adj", []byte(score), 0)
}

var starting sync.Mutex

// start gives up the agent's score for a moment, since a command would inherit it.
func start(cmd *exec.Cmd) error {
	starting.Lock()
	defer starting.Unlock()
	_ = setOOMScore(killable) // the guest may have unmounted /proc
	defer func() { _ = setOOMScore(neverKilled) }()
	return cmd.Start()
}

// lookPath goes by the command's own PATH.
func lookPath(name string, env []string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, variable := range slices.Backward(env) {
		if dirs, ok := strings.CutPrefix(variable, "PATH="); ok {
			for _, dir := range filepath.SplitList(dirs) {
				if path, err := exec.LookPath(dir + "/" + name); err == nil {
					return path, nil
				}
			}
			break
		}
	}
	return "", unix.ENOENT
}

// feed leaves the input open if the connection is cut, so that a part is never taken for the whole.
func feed(input io.WriteCloser, conn *guest.Conn) {
	for {
		_, data, err := conn.Receive()
		if err != nil {
			return
		}
		if len(data) == 0 {
			_ = input.Close()
			return
		}
		_, _ = input.Write(data) // the command need not read it
	}
}

// output sends what is written to a pipe. Finish returns once all that was written before it has been sent. The rest is
// dropped, so whatever a command leaves in the background neither holds its caller up nor gets SIGPIPE.
func output(conn *guest.Conn, kind guest.Kind) (pipe *os.File, finish func(), err error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	sent := make(chan struct{})
	go func() {
		defer r.Close()
		_, _ = io.Copy(frames{conn, kind}, r) // until the deadline
		_ = r.SetReadDeadline(time.Time{})
		var unread int
		if raw, err := r.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
		}
		_, _ = io.CopyN(frames{conn, kind}, r, int64(unread))
		close(sent)
		_, _ = io.Copy(io.Discard, r)
	}()
	return w, func() {
		_, _ = r.SetReadDeadline(time.Now()), w.Close()
		<-sent
	}, nil
}

// frames never fails, since a command goes on without its caller.
type frames struct {
	conn *guest.Conn
	kind guest.Kind
}

func (f frames) Write(p []byte) (int, error) {
	_ = f.conn.Send(f.kind, p)
	return len(p), nil
}
