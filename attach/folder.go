package attach

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// stateDir has a folder for each of the machine's attachments.
const stateDir = "/run/coppice/attached"

const (
	infoFile = "info.json"
	imageDir = "image"
	deadFile = "dead"

	controlSocket = "attachment.sock"
	// release1Socket is where release 1 listened, with another protocol.
	release1Socket = "control.sock"
)

// folder is the directory through which other processes find an attachment. It is named for the session's lease, and is
// locked for as long as the attachment's process lives. The device carries the same name, so that a later device with
// the same number is not mistaken for it.
type folder struct {
	path     string
	lease    uint64
	held     *os.File          // nil unless this process has the lock
	listener *net.UnixListener // nil unless this process serves the control socket
}

func makeFolder(info Info) (*folder, error) {
	lease := remote.NewLease()
	name := strconv.FormatUint(lease, 16)
	f := &folder{path: filepath.Join(stateDir, "."+name), lease: lease}
	if err := f.create(info, filepath.Join(stateDir, name)); err != nil {
		f.remove()
		return nil, fmt.Errorf("record the attachment: %w", err)
	}
	return f, nil
}

// create makes the folder under its hidden name, and moves it to path only once it is locked and filled. Another
// process would take a folder that is not locked for that of a dead attachment.
func (f *folder) create(info Info, path string) error {
	if err := os.MkdirAll(f.path, 0o700); err != nil {
		return err
	}
	if err := f.lock(); err != nil {
		return err
	}
	if err := f.write(info); err != nil {
		return err
	}
	if err := os.Rename(f.path, path); err != nil {
		return err
	}
	f.path = path
	return nil
}

func folders() (all []*folder) {
	entries, _ := os.ReadDir(stateDir) // The first attachment makes the directory.
	for _, entry := range entries {
		if lease, err := strconv.ParseUint(entry.Name(), 16, 64); err == nil {
			all = append(all, &folder{path: filepath.Join(stateDir, entry.Name()), lease: lease})
		}
	}
	return all
}

func (f *folder) lock() error {
	held, err := os.Open(f.path)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(held.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = held.Close() // It was only opened.
		return err
	}
	f.held = held
	return nil
}

func (f *folder) unlock() { _ = f.held.Close() }

func (f *folder) write(info Info) error {
	text, err := json.Marshal(info)
	if err != nil {
		return err
	}
	path := filepath.Join(f.path, infoFile)
	if err := os.WriteFile(path+"~", text, 0o600); err != nil {
		return err
	}
	return os.Rename(path+"~", path) // The file need not survive a reboot, so it is not synced.
}

func (f *folder) read() (info Info, err error) {
	text, err := os.ReadFile(filepath.Join(f.path, infoFile))
	if err == nil {
		err = json.Unmarshal(text, &info)
	}
	return info, err
}

// sinceFoundDead returns how long ago the attachment was first found dead, which is when any process first called this
// method for the folder.
func (f *folder) sinceFoundDead() time.Duration {
	path := filepath.Join(f.path, deadFile)
	if info, err := os.Stat(path); err == nil {
		return time.Since(info.ModTime())
	}
	_ = os.WriteFile(path, nil, 0o600) // If this fails, the next call tries again.
	return 0
}

// remove deletes the folder's files by name, so that it never descends into a mount.
func (f *folder) remove() {
	if f.listener != nil {
		_ = f.listener.Close() // The socket is removed below in any case.
	}
	for _, name := range []string{imageDir, controlSocket, release1Socket, deadFile, infoFile + "~", infoFile, ""} {
		_ = os.Remove(filepath.Join(f.path, name)) // A later attachment removes whatever is left.
	}
	f.unlock()
}

// image returns the path of a loop device's file, and backend returns an NBD device's name for its server.
func (f *folder) image() string   { return filepath.Join(f.path, imageDir, vfs.ImageName) }
func (f *folder) backend() string { return "coppice:" + filepath.Base(f.path) }

// label returns the name by which the server knows the attachment.
func (f *folder) label() string { return fmt.Sprintf("attachment %.8s", filepath.Base(f.path)) }

func (f *folder) owns(d device) bool {
	if d.driver() == "nbd" {
		return d.attribute("backend") == f.backend()
	}
	return d != "" && strings.HasSuffix(d.attribute("loop/backing_file"), strings.TrimPrefix(f.image(), stateDir))
}

// findDevice returns the attachment's device, or "". It does not rely on the info, which the process may not have
// lived to write.
func (f *folder) findDevice() device {
	all := slices.Concat(devicesLike("nbd*"), devicesLike("loop*"))
	if i := slices.IndexFunc(all, f.owns); i >= 0 {
		return all[i]
	}
	return ""
}

// disconnect frees a device as soon as nothing has it open.
func (f *folder) disconnect(d device) (err error) {
	if !f.owns(d) {
		return nil
	}
	if d.driver() == "nbd" {
		return disconnectNBD(d)
	}
	_, err = run("losetup", "--detach", d.path())
	return err
}
