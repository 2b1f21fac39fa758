// Package supervise runs the commands of a try or a run, and sees to it that nothing they started outlives it.
//
// A command keeps this process's terminal and process group, so job control works as if it had been run directly.
// What it starts is found by descent, which this process keeps whole by adopting orphans. If this process is killed, a
// guard does the same from outside, and knows the orphans by a variable in their environment.
package supervise

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// GuardArg marks a guard process. If it is the first argument, main must call Guard with the next two arguments.
const GuardArg = "try-guard"

// MarkPrefix starts the name of the variable that each try adds to its commands' environment.
const MarkPrefix = "COPPICE_TRY_"

// guardScript notes each command's pid until its input ends, as it does when this process dies. Only then does it
// run the program, which takes ten times as long to start as a shell.
const guardScript = `while read -r pid; do last=$pid; done; exec "$0" ` + GuardArg + ` "$1" "$last"`

// exitGrace is how long a command has to exit by itself, once it has been asked to.
const exitGrace = 2 * time.Second

// Supervisor runs commands. It is for one goroutine, in a process that starts no other children.
type Supervisor struct {
	mark      string
	inherited []int // processes that no command started
	guard     *os.Process
	toGuard   io.WriteCloser
	signals   chan os.Signal
}

// Start returns a Supervisor, whose guard process it has started.
func Start() (s *Supervisor, err error) {
	s = &Supervisor{mark: MarkPrefix + rand.Text() + "=1", inherited: inherited(), signals: make(chan os.Signal, 1)}
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	guard := exec.Command("/bin/sh", "-c", guardScript, program, s.mark)
	guard.Dir, guard.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	s.toGuard, err = guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err == nil {
		err = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	}
	s.guard = guard.Process
	if err != nil {
		return nil, fmt.Errorf("start the process that guards the command: %w", err)
	}
	return s, nil
}

// Guard kills the processes of a supervisor that has died.
func Guard(mark, pid string) {
	root, _ := strconv.Atoi(pid)              // The supervisor may have died before it ran anything.
	_ = family{mark: mark, root: root}.kill() // There is nobody to report an error to.
}

// Exit is how a command ended.
type Exit struct {
	Status syscall.WaitStatus
	// Signal is the signal that this process got while the command ran, if any. Stopped is the cause of the context's
	// end, if that came before the command's end.
	Signal  syscall.Signal
	Stopped error
}

// Run runs a command to its end. If a signal comes, or ctx ends for a cause that graceful accepts, it asks all of the
// command's processes to stop, and waits up to exitGrace for the command. For any other cause it returns at once. The
// caller must use Kill to end what is still running.
func (s *Supervisor) Run(ctx context.Context, cmd *exec.Cmd, graceful func(cause error) bool) (exit Exit, err error) {
	if err := s.Begin(cmd); err != nil {
		return exit, err
	}
	exited := make(chan syscall.WaitStatus, 1)
	go reap(cmd.Process.Pid, exited)

	grace := exitGrace
	select {
	case exit.Status = <-exited:
		select {
		case sig := <-s.signals:
			exit.Signal = sig.(syscall.Signal)
		default:
		}
		return exit, nil
	case sig := <-s.signals:
		exit.Signal = sig.(syscall.Signal)
		if !fromTerminal(exit.Signal) {
			s.family().signal(exit.Signal)
		}
	case <-ctx.Done():
		exit.Stopped = context.Cause(ctx)
		if graceful(exit.Stopped) {
			s.family().signal(unix.SIGTERM)
		} else {
			grace = 0
		}
	}
	select {
	case exit.Status = <-exited:
	case <-time.After(grace):
	}
	return exit, nil
}

// Begin starts a command. From then on the signals that would end this process are kept for Run or Await.
func (s *Supervisor) Begin(cmd *exec.Cmd) error {
	for _, sig := range []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT} {
		if !signal.Ignored(sig) {
			signal.Notify(s.signals, sig)
		}
	}
	cmd.Env = append(cmd.Environ(), s.mark)
	if err := cmd.Start(); err != nil {
		return err
	}
	_, _ = fmt.Fprintln(s.toGuard, cmd.Process.Pid) // The command runs even if the guard has gone.
	return nil
}

// SpareOthers takes note of the children that this process has started, besides a command, so that Kill leaves them be.
func (s *Supervisor) SpareOthers(cmd *exec.Cmd) {
	others := slices.DeleteFunc(children(), func(pid int) bool { return pid == cmd.Process.Pid })
	s.inherited = append(s.inherited, others...)
}

// Await waits for a command that Begin has started, and passes signals on to it. Unlike Run, it leaves it to the
// command whether those end it, as an interactive program needs.
func (s *Supervisor) Await(cmd *exec.Cmd) syscall.WaitStatus {
	exited := make(chan syscall.WaitStatus, 1)
	go reap(cmd.Process.Pid, exited)
	for {
		select {
		case status := <-exited:
			return status
		case sig := <-s.signals:
			if !fromTerminal(sig.(syscall.Signal)) {
				_ = cmd.Process.Signal(sig) // It may have exited.
			}
		}
	}
}

// KillSurvivors is Kill for commands that have ended. It is quick if they have left nothing running.
func (s *Supervisor) KillSurvivors() error {
	spared := s.family().spared
	left := children()
	if len(left) > 0 && !slices.ContainsFunc(left, func(pid int) bool { return !slices.Contains(spared, pid) }) {
		return nil
	}
	return s.Kill()
}

// reap waits until the command has ended, and meanwhile reaps the orphans that this process has adopted.
func reap(command int, exited chan<- syscall.WaitStatus) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if pid == command {
			exited <- status
			return
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// fromTerminal reports whether a signal probably came from the keyboard, and so has reached the command as well.
func fromTerminal(sig syscall.Signal) bool {
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer tty.Close()
	foreground, err := unix.IoctlGetInt(int(tty.Fd()), unix.TIOCGPGRP)
	return err == nil && int32(foreground) == int32(unix.Getpgrp()) && (sig == unix.SIGINT || sig == unix.SIGQUIT)
}

func (s *Supervisor) family() family {
	return family{mark: s.mark, root: os.Getpid(), spared: append([]int{s.guard.Pid}, s.inherited...)}
}

// Kill returns once every process that the commands started is dead. Its error lists any that would not die.
func (s *Supervisor) Kill() error { return s.family().kill() }

// Close ends the guard process. It leaves the commands' processes running.
func (s *Supervisor) Close() {
	_ = s.guard.Kill() // The guard may have gone already.
	_ = s.toGuard.Close()
}
