package vmm

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
)

const (
	// consoleBytes is how much of a VMM's output is kept.
	consoleBytes = 16 << 10
	pidFile      = "pid"
)

// Process is a running VMM. It is safe for concurrent use.
type Process struct {
	cmd   *exec.Cmd
	ended chan struct{}

	cpuLimitErr error

	mu        sync.Mutex
	console   []byte
	memoryErr error // why the VMM was killed, if its memory file failed
}

// command says how to run a VMM.
type command struct {
	*exec.Cmd
	user *syscall.Credential // nil for root
	// prepareThread, if set, changes the thread that starts the VMM. That thread ends with the VMM.
	prepareThread func() error
}

func (c command) startOnThisThread() error {
	if c.prepareThread != nil {
		if err := c.prepareThread(); err != nil {
			return err
		}
	}
	return kernel.Unmarked(c.Start)
}

// start runs a VMM that dies with this process. Release is called once it has ended, or has failed to start.
func start(cmd command, spec Spec, release func()) (*Process, error) {
	p := &Process{cmd: cmd.Cmd, ended: make(chan struct{})}
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{}, (*console)(p), (*console)(p)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL, Credential: cmd.user}
	started := make(chan error)
	go func() {
		defer close(p.ended)
		defer release()
		runtime.LockOSThread() // Pdeathsig is sent when this thread ends, which it does with this goroutine.
		err := spec.Network.inside(cmd.startOnThisThread)
		if err != nil {
			started <- err
			return
		}
		if spec.MemoryFile != nil {
			defer spec.MemoryFile.OnFailure(p.loseMemory)()
		}
		var removeCgroup func()
		removeCgroup, p.cpuLimitErr = limitCPU(cmd.Process.Pid, spec.CPUs)
		defer removeCgroup()
		started <- nil
		_ = cmd.Wait() // ProcessState says how it ended.
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	err := os.WriteFile(filepath.Join(spec.Folder, pidFile), []byte(processIdentity(cmd.Process.Pid)), 0o600)
	if err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

// loseMemory kills the VMM. The kernel would do so only for some kinds of access to a page that cannot be read. After
// others, such as a write to the disk from that page, the guest would go on.
func (p *Process) loseMemory(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.memoryErr = cause
	_ = p.cmd.Process.Kill() // It may have ended already.
}

// CPULimitErr says why the VMM's CPU time is not limited. It is nil if that is limited to the VM's CPUs.
func (p *Process) CPULimitErr() error { return p.cpuLimitErr }

// processIdentity returns text that distinguishes a process from every other that has had its id.
func processIdentity(pid int) string {
	process, _ := procfs.NewProc(pid) // A process that has gone gets text that matches nothing.
	stat, _ := process.Stat()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintln(stat.PID, stat.Starttime, string(boot))
}

// KillLeftover kills the VM of a folder whose host has died, so that the folder can be removed. A VM that the jailer
// ran outlives its host.
func KillLeftover(folder string) {
	defer unmountLeftover(folder)
	text, _ := os.ReadFile(filepath.Join(folder, pidFile)) // The VM may never have started.
	var pid int
	_, _ = fmt.Sscan(string(text), &pid)
	if pid > 0 && processIdentity(pid) == string(text) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
}

// Ended is closed once the VMM has gone.
func (p *Process) Ended() <-chan struct{} { return p.ended }

// Kill kills the VMM, and returns once it has gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have ended already.
	<-p.ended
}

// Outcome says how the VMM ended. It may be called only after that.
func (p *Process) Outcome() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.memoryErr != nil {
		return "its stored memory could not be read: " + p.memoryErr.Error()
	}
	if p.cmd.ProcessState.Success() {
		return "the guest shut down, rebooted or panicked"
	}
	return "the VM ended with " + p.cmd.ProcessState.String()
}

// ConsoleTail returns the last lines from the VMM and the guest's console, without a kernel's stack and registers.
func (p *Process) ConsoleTail() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	text := string(p.console)
	if before, after, panicked := strings.Cut(text, "Kernel panic"); panicked {
		reason, _, _ := strings.Cut(after, "\n")
		text = before + "Kernel panic" + reason
	}
	lines := strings.FieldsFunc(strings.ToValidUTF8(text[max(0, len(text)-1000):], "?"), func(c rune) bool {
		return c == '\n' || c == '\r'
	})
	return strings.Join(lines[max(0, len(lines)-4):], "\n")
}

// Explain adds the VMM's outcome and last output to the error of a request.
func (p *Process) Explain(err error) error {
	if err == nil {
		return nil
	}
	select {
	case <-p.ended:
		err = fmt.Errorf("%s", p.Outcome())
	case <-time.After(200 * time.Millisecond):
	}
	if tail := p.ConsoleTail(); tail != "" {
		return fmt.Errorf("%w; its console ends:\n%s", err, tail)
	}
	return err
}

// await polls done until it returns true or an error, or until the VMM or ctx ends.
func (p *Process) await(ctx context.Context, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(time.Millisecond):
		case <-p.ended:
			return os.ErrProcessDone
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

type console Process

func (c *console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.console = append(c.console[max(0, len(c.console)-consoleBytes):], p...)
	return len(p), nil
}
