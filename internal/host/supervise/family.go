package supervise

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// family is a set of processes: the root, those that have the mark in their environment, and all their descendants.
type family struct {
	mark string
	root int
	// spared lists processes that are left out, with their descendants.
	spared []int
}

// inherited returns the descendants that this process had before it ran anything. A shell that execs this program
// leaves it the shell's own children, such as background jobs and the reader in "> >(tee log)".
func inherited() []int {
	if unix.Waitid(unix.P_ALL, 0, &unix.Siginfo{}, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != nil {
		return nil // The process has no children, as is usual.
	}
	pids, _ := family{root: os.Getpid()}.members() // Kill reports the error.
	return pids
}

// children returns this process's children, or nothing on a kernel that does not list them.
func children() (pids []int) {
	lists, _ := filepath.Glob("/proc/self/task/*/children") // The pattern is valid.
	for _, list := range lists {
		text, _ := os.ReadFile(list) // The thread may have exited, and another then has its children.
		for field := range strings.FieldsSeq(string(text)) {
			pid, _ := strconv.Atoi(field) // The kernel writes only numbers.
			pids = append(pids, pid)
		}
	}
	return pids
}

// members returns the family's processes, except for this process and any that has exited.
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
		// The environment of another user's process cannot be read.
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
	pids, _ := f.members() // A later call of kill reports the error.
	for _, pid := range pids {
		_ = syscall.Kill(pid, sig) // The process may have exited.
	}
}

// kill kills the whole family. It first stops every member, so that none can start a child which the next search would
// miss.
func (f family) kill() error {
	const timeout = 10 * time.Second
	for began, stopped := time.Now(), []int(nil); ; {
		pids, err := f.members()
		if len(pids) == 0 || err != nil {
			return err
		}
		if time.Since(began) > timeout {
			return fmt.Errorf("processes %v could not be killed, and may go on writing", pids)
		}
		sig := syscall.SIGKILL
		if slices.ContainsFunc(pids, func(pid int) bool { return !slices.Contains(stopped, pid) }) &&
			time.Since(began) < timeout/10 {
			sig, stopped = syscall.SIGSTOP, pids
		}
		for _, pid := range pids {
			_ = syscall.Kill(pid, sig) // If this fails, the next round finds the process again.
		}
		if sig == syscall.SIGKILL {
			time.Sleep(time.Millisecond)
		}
	}
}
