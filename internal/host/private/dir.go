package private

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// Removing a directory unmounts whatever other namespaces have there. So each view holds a shared lock on its
// directory, and a directory is removed only under an exclusive one.

// madeMark is an extended attribute of the directories that ClaimDir has made.
const madeMark = "user.coppice.run"

// A claim tries for about a second, since the lock may be some other program's.
const claimAttempts, claimBackoff = 100, 10 * time.Millisecond

// ClaimDir makes the directory of a view if it is missing, and keeps it until release is called. The last release
// removes the empty directories that any claim has made. The path has no symbolic links.
func ClaimDir(dir string) (release func(), err error) {
	holder, err := mountpoint.Holding(dir)
	if err != nil {
		return nil, err
	}
	// A mount point is never removed, and a lock on it would keep its mount busy.
	isMounted := holder != nil && holder.Mountpoint == dir && strings.HasPrefix(holder.FSType, "fuse")
	for attempt := 0; attempt < claimAttempts && !isMounted; attempt++ {
		if err := makeMarked(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			break // Make says what is wrong.
		}
		locked, err := lockDir(dir, unix.LOCK_SH)
		if err == nil {
			return func() {
				_ = locked.Close()
				removeMarked(dir)
			}, nil
		}
		if !errors.Is(err, errDirInUse) {
			break
		}
		time.Sleep(claimBackoff)
	}
	return func() {}, mountpoint.Make(dir)
}

// makeMarked makes a directory, and those above it. One that cannot be marked is never removed.
func makeMarked(dir string) error {
	if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeMarked(filepath.Dir(dir)); err != nil {
		return err
	}
	err := os.Mkdir(dir, 0o755)
	if err == nil {
		_ = unix.Lsetxattr(dir, madeMark, nil, 0)
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

var errDirInUse = errors.New("the directory is locked, or has just been removed")

// lockDir does not wait for the lock.
func lockDir(dir string, how int) (*os.File, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errDirInUse
	}
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if unix.Flock(int(f.Fd()), how|unix.LOCK_NB) != nil || unix.Fstat(int(f.Fd()), &stat) != nil || stat.Nlink == 0 {
		_ = f.Close()
		return nil, errDirInUse
	}
	return f, nil
}

// removeMarked removes a directory, and those above it, as far as they are marked, empty and not claimed.
func removeMarked(dir string) {
	if _, err := unix.Lgetxattr(dir, madeMark, nil); err != nil {
		return
	}
	locked, err := lockDir(dir, unix.LOCK_EX)
	if err != nil {
		return
	}
	defer locked.Close()
	if unix.Rmdir(dir) == nil {
		removeMarked(filepath.Dir(dir))
	}
}
