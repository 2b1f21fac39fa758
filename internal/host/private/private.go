// Package private starts a command in a mount namespace of its own, in which one directory stands at another's path.
//
// Go cannot mount anything between a fork and an exec. So the command starts as a helper, which is this program again.
// The helper waits until it is told the two directories, mounts one on the other, and then becomes the command. A user
// other than root also gets a user namespace, in which it has the same ids as outside.
package private

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// helperName is the helper's first argument. The rest are the command.
const helperName = "coppice-run"

// viewFD is the pipe from which the helper reads its view.
const viewFD = 3

// These exit statuses are those of env(1).
const (
	ExitFailed        = 125
	exitCannotExecute = 126
	exitNotFound      = 127
)

// View says what a command sees.
type View struct {
	// Source is shown at Dir.
	Source, Dir string
	WorkingDir  string
}

// Command returns a command that waits, once it has been started, until show is called. If cancel is called first, it
// exits without a word. The caller must call cancel in any case.
func Command(args []string) (cmd *exec.Cmd, show func(View) error, cancel func(), err error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, nil, nil, err
	}
	cmd = &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{helperName}, args...), ExtraFiles: []*os.File{reader}}
	if user, group := os.Geteuid(), os.Getegid(); user != 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER, AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN},
			UidMappings: []syscall.SysProcIDMap{{ContainerID: user, HostID: user, Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: group, HostID: group, Size: 1}},
		}
	}
	show = func(v View) error { return json.NewEncoder(writer).Encode(v) }
	return cmd, show, func() { _, _ = reader.Close(), writer.Close() }, nil
}

// A helper does its work from init, which spares the command the start-up of the rest of this program.
func init() {
	if len(os.Args) < 2 || os.Args[0] != helperName {
		return
	}
	runtime.LockOSThread() // A mount namespace belongs to one thread, until that thread calls exec.
	pipe := os.NewFile(viewFD, "view")
	var v View
	if json.NewDecoder(pipe).Decode(&v) != nil {
		os.Exit(ExitFailed) // The parent says why.
	}
	_ = pipe.Close()
	if err := v.enter(); err != nil {
		exit(ExitFailed, err)
	}
	path, err := exec.LookPath(os.Args[1])
	if err == nil || errors.Is(err, exec.ErrDot) { // A shell would run it too.
		err = fmt.Errorf("run %s: %w", path, syscall.Exec(path, os.Args[1:], os.Environ()))
	}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		exit(exitNotFound, err)
	}
	exit(exitCannotExecute, err)
}

func exit(status int, err error) {
	fmt.Fprintln(os.Stderr, "coppice:", err)
	os.Exit(status)
}

func (v View) enter() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w; %s", err, Requirement)
	}
	// The host's later mounts and unmounts still reach the command, but nothing goes the other way.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w; %s", err, Requirement)
	}
	if err := unix.Mount(v.Source, v.Dir, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("show the disk at %s: %w", v.Dir, err)
	}
	if err := os.Chdir(v.WorkingDir); err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		if err := unix.Capset(&header, &new([2]unix.CapUserData)[0]); err != nil {
			return fmt.Errorf("give up the right to mount: %w", err)
		}
	}
	return os.Setenv("PWD", v.WorkingDir)
}

// Requirement says what a command needs of the machine.
const Requirement = "that needs root, or a machine that lets users make user namespaces"
