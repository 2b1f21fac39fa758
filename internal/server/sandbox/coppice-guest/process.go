package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// These exit statuses are the ones that a shell gives.
const statusCannotExecute, statusNotFound, statusSignalled = 126, 127, 128

// process is a command that has been started. It outlasts the connection that started it, as it must to survive a
// pause. Only a signal or its timeout ends it early.
type process struct {
	guest.Command
	pid     int // zero if it could not be started
	started time.Time
	output  *outputLog // closed once result is set
	input   *os.File   // the master, if it has a terminal

	exited    atomic.Bool
	result    atomic.Pointer[guest.Result] // set once what it wrote is durable
	delivered atomic.Bool                  // set once a caller has had the result
}

func (p *process) describe() guest.Process {
	return guest.Process{Command: p.Command, PID: int32(p.pid), Started: p.started, Result: p.result.Load()}
}

func (p *process) end(result guest.Result) {
	p.exited.Store(true)
	p.result.Store(&result)
	p.output.close()
}

// launch starts the process, and has it ended in the background. One that cannot start ends as it would in a shell.
func (p *process) launch(user account) {
	ctx, cancel := context.Background(), func() {}
	if p.Timeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, p.Timeout)
	}
	wait, err := p.start(ctx, user)
	if err != nil {
		cancel()
		p.output.add(guest.KindStderr, fmt.Appendf(nil, "coppice: cannot run %s: %v\n", p.Args[0], err))
		if errors.Is(err, fs.ErrNotExist) {
			p.end(guest.Result{Status: statusNotFound})
		} else {
			p.end(guest.Result{Status: statusCannotExecute})
		}
		return
	}
	go func() {
		defer cancel()
		status := wait()
		result := guest.Result{Status: int32(status.ExitStatus())}
		if status.Signaled() {
			result.Signal = int32(status.Signal())
			result.Status, result.TimedOut = statusSignalled+result.Signal, ctx.Err() != nil
		}
		if err := syncDisks(); err != nil {
			result.Error = fmt.Sprintf("the command exited with %d, but what it wrote may not be durable: %v",
				result.Status, err)
		}
		p.end(result)
	}()
}

// start returns a function that waits until the process has exited, and its output is in the log.
func (p *process) start(ctx context.Context, user account) (wait func() syscall.WaitStatus, err error) {
	env, dir := slices.Concat(environment(), user.environment(), p.Env), user.resolve("/", p.Dir)
	if _, err := os.Stat(dir); err != nil {
		return nil, errors.New(err.Error()) // Hide ErrNotExist, which would mean that the program is missing.
	}
	group, err := os.Open(cgroup)
	if err != nil {
		return nil, err
	}
	defer group.Close()
	program, err := lookPath(p.Args[0], env)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Args, cmd.Env, cmd.Dir = p.Args, env, dir
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid: true, Setctty: p.Terminal != nil, Credential: &user.Credential,
		UseCgroupFD: true, CgroupFD: int(group.Fd()),
	}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }

	ours, theirs, err := p.openStreams(user)
	defer closeAll(theirs)
	if err == nil {
		cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs[0], theirs[1], theirs[2]
		err = start(cmd)
	}
	if err != nil {
		closeAll(ours)
		return nil, err
	}
	p.pid, p.input = cmd.Process.Pid, ours[0]
	finishers := []func(){p.output.collect(guest.KindStdout, ours[1])}
	if p.Terminal == nil {
		finishers = append(finishers, p.output.collect(guest.KindStderr, ours[2]), func() { _ = p.input.Close() })
	}
	return func() syscall.WaitStatus {
		_ = cmd.Wait() // ProcessState says how it ended.
		p.exited.Store(true)
		for _, finish := range finishers {
			finish()
		}
		return cmd.ProcessState.Sys().(syscall.WaitStatus)
	}, nil
}

// openStreams returns the agent's and the process's ends of its stdin, stdout and stderr.
func (p *process) openStreams(user account) (ours, theirs [3]*os.File, err error) {
	if p.Terminal != nil {
		master, slave, err := openTerminal(*p.Terminal, user.Uid)
		return [3]*os.File{master, master, master}, [3]*os.File{slave, slave, slave}, err
	}
	for i := range ours {
		if ours[i], theirs[i], err = os.Pipe(); err != nil {
			return ours, theirs, err
		}
		// Without this, only root could open /dev/stdout.
		if err := theirs[i].Chown(int(user.Uid), int(user.Gid)); err != nil {
			return ours, theirs, err
		}
	}
	ours[0], theirs[0] = theirs[0], ours[0]
	return ours, theirs, nil
}

func closeAll(files [3]*os.File) {
	for _, f := range files {
		_ = f.Close() // It may be nil, or be there twice.
	}
}

// copyInput copies input to the process until the input ends. If that was cut off it leaves stdin open, so that the
// process never mistakes part of its input for the whole.
func (p *process) copyInput(input io.Reader, keepOpen bool) error {
	if _, err := io.Copy(struct{ io.Writer }{p.input}, input); err != nil {
		return err
	}
	switch {
	case keepOpen:
	case p.Terminal != nil:
		_, _ = p.input.WriteString("\x04\x04") // The first Ctrl-D may only end a line.
	default:
		_ = p.input.Close() // It may have been closed already.
	}
	return nil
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
