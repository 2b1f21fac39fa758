// Package memoryfile presents stored memory as a file for VMMs to map. The kernel reads each page when a VMM first
// touches it, and keeps one copy for every VMM that maps the file.
//
// The file is the root of a FUSE mount that is in no directory, so a process that is killed leaves nothing to clean up.
//
// The serving process must never open, read or map the file. If it were killed while it waited for its own answer, the
// waiting thread would keep the FUSE connection open, and so wait for ever.
package memoryfile

import (
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	fuseDevice = "/dev/fuse"
	// mode lets a VMM's own user read the file. Only a process that was given the file can reach it.
	mode = unix.S_IFREG | 0o444
	// maxBackground is how many reads the kernel sends at once.
	maxBackground = 16
)

// File is a file whose content never changes. It is safe for concurrent use.
type File struct {
	connection *os.File
	handle     *os.File
	device     uint64

	mu       sync.Mutex
	failure  error
	watchers map[*func(error)]struct{}
}

// New serves content until the file has been closed and no process has it open or mapped. It needs root.
func New(content io.ReaderAt, size int64) (_ *File, err error) {
	f := &File{watchers: map[*func(error)]struct{}{}}
	fd, err := unix.Open(fuseDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: fuseDevice, Err: err}
	}
	f.connection = os.NewFile(uintptr(fd), fuseDevice)
	if err := f.mount(); err != nil {
		f.Close()
		return nil, fmt.Errorf("mount a FUSE file: %w", err)
	}
	if err := f.serve(&handler{fuse.NewDefaultRawFileSystem(), f, content, size}); err != nil {
		f.Close()
		return nil, fmt.Errorf("serve a FUSE file: %w", err)
	}
	return f, nil
}

// mount makes a mount that is attached nowhere, and sets the file's handle and device.
func (f *File) mount() error {
	root, err := f.newMount()
	if err != nil {
		return err
	}
	f.handle = root
	var stat unix.Statx_t
	err = unix.Statx(int(root.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	f.device = unix.Mkdev(stat.Dev_major, stat.Dev_minor)
	return err
}

// newMount makes a read-only mount. Whoever opened the file for writing could change the pages that the kernel has
// cached, without asking the handler.
func (f *File) newMount() (*os.File, error) {
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(config) }()
	for key, value := range map[string]string{
		"source": "coppice-memory", "fd": fmt.Sprint(f.connection.Fd()), "rootmode": fmt.Sprintf("%o", mode),
		"user_id": "0", "group_id": "0",
	} {
		if err := unix.FsconfigSetString(config, key, value); err != nil {
			return nil, err
		}
	}
	// Checking permissions makes the kernel ask for the file's size before the first open.
	for _, flag := range []string{"allow_other", "default_permissions"} {
		if err := unix.FsconfigSetFlag(config, flag); err != nil {
			return nil, err
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return nil, err
	}
	root, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(root), "memory"), nil
}

func (f *File) serve(h *handler) error {
	own, err := unix.FcntlInt(f.connection.Fd(), unix.F_DUPFD_CLOEXEC, 0) // The server closes this one.
	if err != nil {
		return err
	}
	server, err := fuse.NewServer(h, fmt.Sprint("/dev/fd/", own),
		&fuse.MountOptions{MaxBackground: maxBackground, ExplicitDataCacheControl: true, DisableSplice: true})
	if err == nil {
		go server.Serve()
	}
	return err
}

// Handle returns an O_PATH descriptor, which a child can inherit and open through /proc/self/fd. It belongs to f.
func (f *File) Handle() *os.File { return f.handle }

// Device returns the device number by which the file appears in /proc/PID/maps.
func (f *File) Device() uint64 { return f.device }

// MountAt shows the file in place of an existing file. The caller unmounts it. It needs Linux 5.15.
func (f *File) MountAt(target *os.File) error {
	root, err := f.newMount()
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.MoveMount(int(root.Fd()), "", int(target.Fd()), "",
		unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// Close gives up this process's own references to the file.
func (f *File) Close() {
	_ = f.handle.Close()
	_ = f.connection.Close()
}

// Err returns the error of the first read that failed. Every read fails from then on.
func (f *File) Err() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.failure
}

// OnFailure calls react if a read fails, before the kernel hears of that, or at once if one has failed already. React
// must not block.
func (f *File) OnFailure(react func(error)) (stop func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failure != nil {
		react(f.failure)
	}
	f.watchers[&react] = struct{}{}
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, &react)
	}
}

func (f *File) fail(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failure != nil {
		return
	}
	f.failure = cause
	for react := range f.watchers {
		(*react)(cause)
	}
}
