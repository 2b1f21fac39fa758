package fuse

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// device is a mount's connection to the kernel: an open /dev/fuse.
//
// The descriptor is close-on-exec from the moment that this process has it. A child that inherited it would keep the
// mount from ending when this process dies.
type device struct {
	fd   int      // for the loop, which ends before the device is closed
	file *os.File // owns fd, and lets others use it while it may be closed

	notifying sync.RWMutex // held for reading while a notification is being sent
	muted     atomic.Bool
}

func newDevice(file *os.File) *device { return &device{fd: int(file.Fd()), file: file} }

// mountDevice mounts a FUSE file system at dir, in place of any dead mount there. Requests to it wait until the caller
// answers them.
func mountDevice(dir string, opts Options, readOnly bool) (*device, error) {
	source := cmp.Or(opts.Source, mountpoint.Subtype)
	options := []string{"default_permissions", fmt.Sprintf("max_read=%d", opts.maxRequest())}
	flags := opts.mountFlags()
	if readOnly { // The option covers the file system, and the flag the mount itself.
		options, flags = append(options, "ro"), flags|unix.MS_RDONLY
	}
	var fd int
	var err error
	if os.Geteuid() == 0 {
		fd, err = mountAsRoot(dir, source, options, flags)
	} else {
		if opts.NoExec {
			options = append(options, "noexec")
		}
		fd, err = mountThroughHelper(dir, source, options)
	}
	if err != nil {
		return nil, err
	}
	return newDevice(os.NewFile(uintptr(fd), kernel.FUSEDevice)), nil
}

// mountFlags returns the flags for mount(2).
func (o Options) mountFlags() uintptr {
	flags := uintptr(unix.MS_NOATIME)
	if !o.Privileged {
		flags |= unix.MS_NOSUID | unix.MS_NODEV
	}
	if o.NoExec {
		flags |= unix.MS_NOEXEC
	}
	return flags
}

// mountAsRoot makes the mount itself, and returns the device's descriptor.
func mountAsRoot(dir, source string, options []string, flags uintptr) (int, error) {
	options = append(options, "allow_other", fmt.Sprintf("rootmode=%o", unix.S_IFDIR),
		fmt.Sprintf("user_id=%d", os.Geteuid()), fmt.Sprintf("group_id=%d", os.Getegid()))
	if mountpoint.IsDead(dir) {
		fd, err := withNewDevice(func(option string) error {
			return mountpoint.Replace(dir, source, append(options, option), flags)
		})
		if err == nil {
			return fd, nil
		}
	}
	if _, err := mountpoint.ClearDead(dir); err != nil {
		return -1, err
	}
	return withNewDevice(func(option string) error {
		return unix.Mount(source, dir, "fuse."+mountpoint.Subtype, flags, strings.Join(append(options, option), ","))
	})
}

// withNewDevice opens the device, and gives mount the option that names it. It returns the descriptor.
func withNewDevice(mount func(option string) error) (int, error) {
	// os.OpenFile would make the descriptor non-blocking, and every request would then go through Go's poller.
	fd, err := unix.Open(kernel.FUSEDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open %s: %w", kernel.FUSEDevice, err)
	}
	if err := mount(fmt.Sprintf("fd=%d", fd)); err != nil {
		_ = unix.Close(fd) // Nothing was written.
		return -1, err
	}
	return fd, nil
}

// escapeOption quotes the value of one of fusermount3's options.
var escapeOption = strings.NewReplacer(`\`, `\\`, `,`, `\,`).Replace

// mountThroughHelper has fusermount3, which is setuid root, make the mount. The helper sends the device's descriptor
// back over the socket that _FUSE_COMMFD names.
func mountThroughHelper(dir, source string, options []string) (int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("make a socket for %s: %w", kernel.FUSEHelper, err)
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	defer ours.Close()
	defer theirs.Close()

	options = append(options, "noatime", "fsname="+escapeOption(source), "subtype="+mountpoint.Subtype)
	helper := exec.Command(kernel.FUSEHelper, "-o", strings.Join(options, ","), "--", dir)
	helper.ExtraFiles = []*os.File{theirs}
	helper.Env = []string{"_FUSE_COMMFD=3"}
	if _, err := mountpoint.ClearDead(dir); err != nil {
		return -1, err
	}
	if output, err := helper.CombinedOutput(); err != nil {
		return -1, fmt.Errorf("%s failed (%w): %s", kernel.FUSEHelper, err, bytes.TrimSpace(output))
	}
	fd, err := receiveDescriptor(pair[0])
	if err != nil {
		return -1, fmt.Errorf("receive the device from %s: %w", kernel.FUSEHelper, err)
	}
	return fd, nil
}

// receiveDescriptor takes the one descriptor that is already waiting on a Unix socket.
func receiveDescriptor(socket int) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if err != nil {
		return -1, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil {
		return -1, err
	}
	if len(messages) != 1 {
		return -1, fmt.Errorf("got %d control messages in place of one", len(messages))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return -1, err
	}
	if len(fds) != 1 {
		return -1, fmt.Errorf("got %d descriptors in place of one", len(fds))
	}
	return fds[0], nil
}

// close ends the connection. If the file system is still mounted, its users get errors from then on.
func (d *device) close() { _ = d.file.Close() }

// use calls f with the descriptor, which stays open until f returns. It does nothing if the device has been closed.
func (d *device) use(f func(fd int)) {
	if raw, err := d.file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) }) // It fails only for a closed file.
	}
}

// hasHungUp reports whether the kernel, or this process, has ended the connection.
func (d *device) hasHungUp() bool {
	hungUp := true
	d.use(func(fd int) {
		polled := []unix.PollFd{{Fd: int32(fd)}}
		_, _ = unix.Poll(polled, 0) // It is interrupted only if the device has nothing to report.
		hungUp = polled[0].Revents != 0
	})
	return hungUp
}

// notify sends the kernel a notification. The kernel refuses only one about something that it has not cached.
func (d *device) notify(message []byte) {
	d.notifying.RLock()
	defer d.notifying.RUnlock()
	if !d.muted.Load() {
		d.use(func(fd int) { _, _ = unix.Write(fd, message) })
	}
}

// mute ends notifications, and waits for those in progress. The kernel may hold one up until a request is answered, and
// meanwhile closing the device would not end the connection.
func (d *device) mute() {
	d.notifying.Lock()
	defer d.notifying.Unlock()
	d.muted.Store(true)
}

func (d *device) setNonblocking(on bool) {
	d.use(func(fd int) { _ = unix.SetNonblock(fd, on) }) // It fails only for a closed descriptor.
}

// pollProbe names an empty file that go-fuse's parser shows in the root of every mount, for disablePolling.
const pollProbe = ".go-fuse-epoll-hack"

// disablePolling has the kernel send one POLL request, which is refused, so that it never sends another.
//
// Go adds each file that it opens to its poller, with a system call that the scheduler cannot preempt. If that call
// had to wait for a mount which the same process serves, a garbage collection would deadlock the two.
func disablePolling(dir string) error {
	fd, err := unix.Open(filepath.Join(dir, pollProbe), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s in the new mount: %w", pollProbe, err)
	}
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN | unix.POLLOUT}}, 0) // Only the request matters.
	_ = unix.Close(fd)
	return nil
}
