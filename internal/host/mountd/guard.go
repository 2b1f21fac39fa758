package mountd

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// The kernel makes a thread that invalidates a file wait, beyond the reach of signals, until the requests about that
// file have been answered. If the daemon is killed meanwhile, the thread keeps all of its descriptors open, and every
// mount hangs where it should fail. So a guard process outlives the daemon, and aborts its connections.

// GuardArg, as the program's first argument, must make it call Guard with the second.
const GuardArg = "host-daemon-guard"

// guardScript waits in a shell, which takes far less memory than this program. It exits at the end of its input, which
// comes only if the daemon's descriptors are closed. The signal comes in any case.
const guardScript = `trap 'exec "$0" ` + GuardArg + ` "$1"' TERM; read -r _`

// startGuard returns the function that ends the guard.
func (d *Daemon) startGuard() (stop func()) {
	guard := exec.Command("/bin/sh", "-c", guardScript, d.program.path, strconv.Itoa(os.Getpid()))
	guard.Dir, guard.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGTERM}
	_, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		d.Log.Warn("cannot start the guard, so mounts may hang if this process is killed", "error", err)
		return func() {}
	}
	return func() { _, _ = guard.Process.Kill(), guard.Wait() }
}

// Guard aborts the connections of a daemon that has been killed, if some thread of it is left.
func Guard(daemon string) {
	const grace = 200 * time.Millisecond
	time.Sleep(grace)
	pid, _ := strconv.Atoi(daemon) // Zero is no process.
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil || !isDying(string(status)) {
		return
	}
	dirs := attach.ImageMounts(pid)
	records, _ := List() // There is nobody to report an error to.
	for dir, r := range records {
		if r.PID == pid {
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range dirs {
		mountpoint.Abort(dir)
	}
}

// isDying reports whether a process's status shows a fatal signal, or a first thread that has exited.
var isDying = regexp.MustCompile(`(?m)^State:\s+Z|^(Sig|Shd)Pnd:\s+[0-9a-f]*[13579bdf][0-9a-f]{2}$`).MatchString
