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

// These exit statuses are the ones that a shell gives.
const statusCannotExecute, statusNotFound, statusSignalled = 126, 127, 128

// run runs a command. The command outlasts its connection, as it must to survive a pause. Only a Kill request or its
// timeout ends it early.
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
	if err := refreshBundle(); err != nil { // Run the command anyway, since it may be the one that frees space.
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
		result.Status = statusSignalled + int32(status.Signal())
		result.TimedOut = errors.Is(ctx.Err(), context.DeadlineExceeded)
	}
	if err := syncRoot(); err != nil {
		return result, fmt.Errorf("the command exited with %d, but what it wrote may not be durable: %w",
			result.Status, err)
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

// execute runs a command to its end. It returns an error only if the command cannot start.
func execute(ctx context.Context, conn *guest.Conn, c guest.Command) (syscall.WaitStatus, error) {
	env, dir := append(environment(), c.Env...), filepath.Join("/", c.Dir)
	if _, err := os.Stat(dir); err != nil {
		return 0, errors.New(err.Error()) // Hide ErrNotExist, which would mean that the program is missing.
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
	go copyInput(input, conn)
	_ = cmd.Wait() // ProcessState says how it ended.
	return cmd.ProcessState.Sys().(syscall.WaitStatus), nil
}

// These OOM scores make the kernel kill a command, and not the agent, when memory runs out.
const neverKilled, killable = "-1000", "0"

func setOOMScore(score string) error {
	return os.WriteFile("/proc/self/oom_score_adj", []byte(score), 0)
}

var starting sync.Mutex

// start starts a command. It gives up the agent's OOM score for a moment, since the command would inherit it.
func start(cmd *exec.Cmd) error {
	starting.Lock()
	defer starting.Unlock()
	_ = setOOMScore(killable) // The guest may have unmounted /proc.
	defer func() { _ = setOOMScore(neverKilled) }()
	return cmd.Start()
}

// lookPath finds a program in the command's own PATH.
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

// copyInput copies input frames to a command. If the connection is cut it leaves the input open, so that the command
// never mistakes part of its input for the whole.
func copyInput(input io.WriteCloser, conn *guest.Conn) {
	for {
		_, data, err := conn.Receive()
		if err != nil {
			return
		}
		if len(data) == 0 {
			_ = input.Close()
			return
		}
		_, _ = input.Write(data) // A command need not read its input.
	}
}

// output returns a pipe whose content is sent to the host. Finish returns once everything written before it has been
// sent. The rest is dropped, so a process that the command leaves in the background neither holds the caller up nor
// gets SIGPIPE.
func output(conn *guest.Conn, kind guest.Kind) (pipe *os.File, finish func(), err error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	sent := make(chan struct{})
	go func() {
		defer r.Close()
		_, _ = io.Copy(frameWriter{conn, kind}, r) // The deadline that finish sets ends this copy.
		_ = r.SetReadDeadline(time.Time{})
		var unread int
		if raw, err := r.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
		}
		_, _ = io.CopyN(frameWriter{conn, kind}, r, int64(unread))
		close(sent)
		_, _ = io.Copy(io.Discard, r)
	}()
	return w, func() {
		_ = r.SetReadDeadline(time.Now())
		_ = w.Close()
		<-sent
	}, nil
}

// frameWriter sends each write as a frame. It never fails, since a command goes on without its caller.
type frameWriter struct {
	conn *guest.Conn
	kind guest.Kind
}

func (f frameWriter) Write(p []byte) (int, error) {
	_ = f.conn.Send(f.kind, p)
	return len(p), nil
}
