package inotify

import (
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"path"
	"syscall"

	"golang.org/x/sys/unix"
)

// Action is a system call that raises an event.
type Action int

const (
	// Create and CreateDir need the mount to say that the name is free.
	Create Action = iota
	CreateDir
	// Remove and RemoveDir need it to say that the name exists.
	Remove
	RemoveDir
	// Touch raises IN_MODIFY, and Write raises IN_CLOSE_WRITE too.
	Touch
	Write
	// LookUp raises nothing, and is harmless on any file system. It must be a child's first call.
	LookUp
)

// Call is an action at a path in a mount.
type Call struct {
	Action Action
	// The mount is the one with the Device, and is at Root.
	Device     Device
	Root, Path string
	// ReadOnly says that the mount is so. The call then needs root.
	ReadOnly bool
}

// Child is a process that makes calls. The mount must give none of its requests any effect.
type Child struct {
	cmd     *exec.Cmd
	calls   *gob.Encoder
	answers *gob.Decoder
}

// childName is the only argument of a child.
const childName = "coppice-inotify"

// A child is this program again. It makes its calls from init, so that any program can serve a mount without knowing of
// this, and because init runs on the thread whose id is the process's.
func init() {
	if len(os.Args) != 1 || os.Args[0] != childName {
		return
	}
	calls, answers := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	for {
		var c Call
		if calls.Decode(&c) != nil {
			os.Exit(0)
		}
		errno, _ := errors.AsType[syscall.Errno](c.make())
		_ = answers.Encode(errno) // If the parent has gone, so has the next call.
	}
}

// StartChild returns a child that is waiting for its first call.
func StartChild() (*Child, error) {
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{childName}, Dir: "/", Env: []string{},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	calls, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	answers, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	return &Child{cmd, gob.NewEncoder(calls), gob.NewDecoder(answers)}, cmd.Start()
}

// PID is the id that the child's requests have.
func (c *Child) PID() uint32 { return uint32(c.cmd.Process.Pid) }

// Make returns the error of the child's system call as a syscall.Errno. Any other error means that the child has gone.
func (c *Child) Make(call Call) error {
	var errno syscall.Errno
	if c.calls.Encode(call) != nil || c.answers.Decode(&errno) != nil {
		return io.ErrClosedPipe
	}
	if errno != 0 {
		return errno
	}
	return nil
}

// Stop ends a child that is making no call. It calls exited while no other process can have the child's id yet.
func (c *Child) Stop(exited func()) {
	_ = c.cmd.Process.Kill() // It may have gone already.
	for errors.Is(unix.Waitid(unix.P_PID, c.cmd.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	exited()
	_ = c.cmd.Wait()
}

// openBeneath never leaves the mount, where a call would have its real effect.
func openBeneath(dir int, name string, flags uint64) (int, error) {
	return unix.Openat2(dir, name, &unix.OpenHow{
		Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

func (c Call) make() error {
	root, err := unix.Open(c.Root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(root) }()
	var stat unix.Statx_t
	if err := unix.Statx(root, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat); err != nil {
		return err
	}
	if (Device{int(stat.Dev_major), int(stat.Dev_minor)}) != c.Device {
		return unix.EXDEV
	}
	top := root
	if c.ReadOnly {
		if top, err = writableCopy(root, c.Action == LookUp); err != nil {
			return err
		}
		defer func() { _ = unix.Close(top) }()
	}
	dir, err := openBeneath(top, path.Dir(c.Path), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dir) }()
	return c.Action.makeIn(dir, path.Base(c.Path))
}

// writableCopy returns a copy of a read-only mount, which is attached nowhere and through which the kernel passes calls
// on. For that, a child's first call clears the flag on the file system. The mount keeps a flag of its own, and so
// stays read-only.
func writableCopy(mount int, isFirst bool) (int, error) {
	copied, err := unix.OpenTree(mount, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return -1, err
	}
	err = unix.MountSetattr(copied, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	if err == nil && isFirst {
		err = clearReadOnly(mount)
	}
	if err != nil {
		_ = unix.Close(copied)
		return -1, err
	}
	return copied, nil
}

// clearReadOnly changes the file system of a mount, and not the mount.
func clearReadOnly(mount int) error {
	config, err := unix.Fspick(mount, "", unix.FSPICK_CLOEXEC|unix.FSPICK_EMPTY_PATH)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(config) }()
	if err := unix.FsconfigSetFlag(config, "rw"); err != nil {
		return err
	}
	return unix.FsconfigReconfigure(config)
}

func (a Action) makeIn(dir int, name string) (err error) {
	switch a {
	case Remove:
		return unix.Unlinkat(dir, name, 0)
	case RemoveDir:
		return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
	case LookUp:
	case Touch, Write:
		return a.modify(dir, name)
	case Create:
		err = unix.Mknodat(dir, name, unix.S_IFREG, 0)
	case CreateDir:
		err = unix.Mkdirat(dir, name, 0)
	}
	// This puts the real inode back under its name, which matters to a process that is already working there.
	_ = unix.Fstatat(dir, name, &unix.Stat_t{}, unix.AT_SYMLINK_NOFOLLOW)
	return err
}

func (a Action) modify(dir int, name string) error {
	flags := uint64(unix.O_PATH | unix.O_NOFOLLOW)
	if a == Write {
		flags = unix.O_WRONLY | unix.O_NONBLOCK
	}
	file, err := openBeneath(dir, name, flags)
	if err != nil && a == Write {
		return Touch.modify(dir, name)
	}
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(file) }()
	onlyModified := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_NOW}}
	return unix.UtimesNanoAt(file, "", onlyModified, unix.AT_EMPTY_PATH)
}
