package mountd

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// stateDirs returns where a user's daemons may keep their folders, best first. They do not depend on the
// environment, which may differ between whoever mounts and whoever unmounts.
func stateDirs(user int) []string {
	shared := fmt.Sprintf("/tmp/coppice-%d", user)
	if user == 0 {
		return []string{"/run/coppice", shared}
	}
	return []string{fmt.Sprintf("/run/user/%d/coppice", user), shared}
}

// checkPrivate refuses a directory that another user could have filled.
func checkPrivate(stateDir string, user int) error {
	info, err := os.Lstat(stateDir)
	if err == nil && (!info.IsDir() || info.Mode().Perm()&0o022 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != user) {
		return fmt.Errorf("%s is not a directory that only user %d can write; remove it", stateDir, user)
	}
	return err
}

// folder is a daemon's own directory. The kernel reuses a device number as soon as its mount is unmounted, so by the
// time that the daemon removes the folder, its path may belong to another daemon.
type folder struct {
	path string
	held *os.File
}

func makeFolder(dir string) (folder, error) {
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return folder{}, fmt.Errorf("the mount at %s has gone: %w", dir, cmp.Or(err, fs.ErrNotExist))
	}
	for _, stateDir := range stateDirs(id.Owner) {
		_ = os.Mkdir(stateDir, 0o700) // It may exist already.
		if err = checkPrivate(stateDir, id.Owner); err != nil {
			continue
		}
		f := folder{path: filepath.Join(stateDir, id.Device)}
		if err = os.RemoveAll(f.path); err != nil {
			continue
		}
		if err = os.Mkdir(f.path, 0o700); err != nil {
			continue
		}
		f.held, err = os.Open(f.path)
		return f, err
	}
	return folder{}, fmt.Errorf("make a directory for the mount's socket: %w", err)
}

// stablePath returns a path that leads to this folder even after another daemon has taken its name.
func (f folder) stablePath() string { return fmt.Sprintf("/proc/self/fd/%d", f.held.Fd()) }

func (f folder) remove() {
	defer f.held.Close()
	held, _ := f.held.Stat() // SameFile is false for nil.
	if there, err := os.Stat(f.path); err == nil && os.SameFile(held, there) {
		_ = os.RemoveAll(f.path) // If this fails, a later daemon removes it.
	}
}

// findFolder returns the folder of the daemon for the mount at dir. It fails with fs.ErrNotExist if there is none.
func findFolder(dir string) (string, error) {
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return "", cmp.Or(err, fs.ErrNotExist)
	}
	for _, stateDir := range stateDirs(id.Owner) {
		path := filepath.Join(stateDir, id.Device)
		if _, err := os.Stat(path); err == nil && checkPrivate(stateDir, id.Owner) == nil {
			return path, nil
		}
	}
	return "", fs.ErrNotExist
}

// Disown must be called for a new mount that has no daemon. An earlier mount with the same device number may still
// have a daemon that is waiting for its server, and that daemon would answer an Unmount that is meant for this mount.
func Disown(dir string) error {
	path, err := findFolder(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
