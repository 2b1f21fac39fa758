package mountd

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// These are the files of a mount's folder, besides its socket.
const (
	recordFile = "mount.json"
	logFile    = "log"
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

// makeStateDir returns the first of this user's state directories that it can use.
func makeStateDir() (_ string, err error) {
	for _, stateDir := range stateDirs(os.Geteuid()) {
		_ = os.Mkdir(stateDir, 0o700) // It may exist already.
		if err = checkPrivate(stateDir, os.Geteuid()); err == nil {
			return stateDir, nil
		}
	}
	return "", fmt.Errorf("make a directory for the daemon's sockets: %w", err)
}

// folder is a mount's own directory. The kernel reuses a device number as soon as its mount is unmounted, so the
// folder's path may come to belong to another mount at any time.
type folder struct {
	path string
	held *os.File
}

func makeFolder(dir string) (folder, error) {
	id, found, err := mountpoint.Identify(dir)
	if !found {
		return folder{}, fmt.Errorf("the mount at %s has gone: %w", dir, cmp.Or(err, fs.ErrNotExist))
	}
	stateDir, err := makeStateDir()
	if err != nil {
		return folder{}, err
	}
	path := filepath.Join(stateDir, id.Device)
	if err := os.RemoveAll(path); err != nil {
		return folder{}, err
	}
	if err := os.Mkdir(path, 0o700); err != nil {
		return folder{}, err
	}
	return openFolder(path)
}

func openFolder(path string) (folder, error) {
	held, err := os.Open(path)
	return folder{path: path, held: held}, err
}

// findFolder opens the folder of a mount. It fails with fs.ErrNotExist if there is none.
func findFolder(id mountpoint.Identity) (folder, error) {
	for _, stateDir := range stateDirs(id.Owner) {
		if f, err := openFolder(filepath.Join(stateDir, id.Device)); err == nil {
			if checkPrivate(stateDir, id.Owner) == nil {
				return f, nil
			}
			f.close()
		}
	}
	return folder{}, fs.ErrNotExist
}

// stablePath returns a path that leads to this folder even after another mount has taken its name.
func (f folder) stablePath() string { return fmt.Sprintf("/proc/self/fd/%d", f.held.Fd()) }

func (f folder) close() { _ = f.held.Close() }

func (f folder) remove() {
	held, _ := f.held.Stat() // SameFile is false for nil.
	if there, err := os.Stat(f.path); err == nil && os.SameFile(held, there) {
		_ = os.RemoveAll(f.path) // If this fails, a later mount removes it.
	}
}

func (f folder) openLog() (*os.File, error) {
	return os.OpenFile(filepath.Join(f.stablePath(), logFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

func (f folder) write(r Record) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := filepath.Join(f.stablePath(), recordFile)
	if err := os.WriteFile(path+"~", text, 0o600); err != nil {
		return err
	}
	return os.Rename(path+"~", path) // The file need not survive a reboot, so it is not synced.
}

func (f folder) read() (r Record, err error) {
	text, err := os.ReadFile(filepath.Join(f.stablePath(), recordFile))
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	r.Folder = f.path
	return r, err
}
