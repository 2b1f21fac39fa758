package supervise

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// family is a process, those that carry a mark in their environment, and all that descend from any of them.
type family struct {
	mark string
	root int
	// spared are left out, with what descends from them.
	spared []int
}

// inherited returns the children that this process had before it ran anything. A shell leaves it some when it
// replaces itself with it: its jobs, and the reader in "> >(tee log)".
func inherited() []int {
	if unix.Waitid(unix.P_ALL, 0, &unix.Siginfo{}, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != nil {
		return nil // it has none, as is usual
	}
	pids, _ := family{root: os.Getpid()}.members() // Kill says so
	return pids
}

// members leaves out this process, and any that has exited.
func (f family) members() (pids []int, err error) {
	all, err := procfs.AllProcs()
	children, found := map[int][]int{}, map[int]bool{}
	var next []int
	for _, p := range all {
		stat, err := p.Stat()
		if err != nil || stat.State == "Z" && stat.NumThreads <= 1 {
			continue
		}
		children[stat.PPID] = append(children[stat.PPID], p.PID)
		// Another user's cannot be read.
		if env, _ := p.Environ(); p.PID == f.root || f.mark != "" && slices.Contains(env, f.mark) {
			next = append(next, p.PID)
		}
	}
	for ; len(next) > 0; next = next[1:] {
		if pid := next[0]; !found[pid] && !slices.Contains(f.spared, pid) {
			found[pid], next = true, append(next, children[pid]...)
			if pid != os.Getpid() {
				pids = append(pids, pid)
			}
		}
	}
	return pids, err
}

func (f family) signal(sig syscall.Signal) {
	pids, _ := f.members() // kill says so
	for _, pid := range pids {
		_ = syscall.Kill(pid, sig) // it may have exited
	}
}

// kill first stops them all, so that none can leave a child behind that is no longer known for one.
func (f family) kill() error {
	const patience = 10 * time.Second
	for began, stopped := time.Now(), []int(nil); ; {
		pids, err := f.members()
		if len(pids) == 0 || err != nil {
			return err
		}
		if time.Since(began) > patience {
			return fmt.Errorf("processes %v could not be killed, and may go on writing", pids)
		}
		sig := syscall.SIGKILL
		if slices.ContainsFunc(pids, func(pid int) bool { return !slices.Contains(stopped, pid) }) &&
			time.Since(began) < patience/10 {
			sig, stopped = syscall.SIGSTOP, pids
		}
		for _, pid := range pids {
			_ = syscall.Kill(pid, sig) // the next round finds it again
		}
		if sig == syscall.SIGKILL {
			time.Sleep(time.Millisecond)
		}
	}
}
