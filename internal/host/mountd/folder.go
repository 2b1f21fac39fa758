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

// homes are the places for a user's keepers' folders, best first. They do not depend on the environment,
// which may differ between whoever mounts and whoever unmounts.
func homes(user int) []string {
	shared := fmt.Sprintf("/tmp/coppice-%d", user)
	if user == 0 {
		return []string{"/run/coppice", shared}
	}
	return []string{fmt.Sprintf("/run/user/%d/coppice", user), shared}
}

// checkPrivate refuses a home that another user could have filled.
func checkPrivate(home string, user int) error {
	info, err := os.Lstat(home)
	if err == nil && (!info.IsDir() || info.Mode().Perm()&0o022 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != user) {
		return fmt.Errorf("%s is not a directory that only user %d can write; remove it", home, user)
	}
	return err
}

// folder is a keeper's own. The kernel gives its mount's device to the next as soon as that is unmounted,
// so by the time that it is removed, the path may be another keeper's.
type folder struct {
	path string
	held *os.File
}

func makeFolder(dir string) (folder, error) {
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return folder{}, fmt.Errorf("the mount at %s has gone: %w", dir, cmp.Or(err, fs.ErrNotExist))
	}
	for _, home := range homes(id.Owner) {
		_ = os.Mkdir(home, 0o700) // it may be there already
		if err = checkPrivate(home, id.Owner); err != nil {
			continue
		}
		f := folder{path: filepath.Join(home, id.Device)}
		if err = os.RemoveAll(f.path); err != nil {
			continue
		}
		if err = os.Mkdir(f.path, 0o700); err != nil {
			continue
		}
		f.held, err = os.Open(f.path)
		return f, err
	}
	return folder{}, fmt.Errorf("make a place for the mount's socket: %w", err)
}

// own is a path that leads nowhere else, even then.
func (f folder) own() string { return fmt.Sprintf("/proc/self/fd/%d", f.held.Fd()) }

func (f folder) remove() {
	defer f.held.Close()
	held, _ := f.held.Stat() // nil is the same as nothing
	if there, err := os.Stat(f.path); err == nil && os.SameFile(held, there) {
		_ = os.RemoveAll(f.path) // or a later keeper will
	}
}

// findFolder fails with fs.ErrNotExist unless a keeper has made one for the mount at dir.
func findFolder(dir string) (string, error) {
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return "", cmp.Or(err, fs.ErrNotExist)
	}
	for _, home := range homes(id.Owner) {
		path := filepath.Join(home, id.Device)
		if _, err := os.Stat(path); err == nil && checkPrivate(home, id.Owner) == nil {
			return path, nil
		}
	}
	return "", fs.ErrNotExist
}

// Disown is for a new mount that has no keeper. An earlier mount's may still have the device's folder,
// for as long as it waits for its server, and would take this one's Unmount for its own.
func Disown(dir string) error {
	path, err := findFolder(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
