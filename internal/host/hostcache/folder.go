package hostcache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// folderName ends with the version of the format. The cache has a subfolder so that it never changes the mode of a
// folder that the user has named, or deletes anything else there.
const folderName = "pieces-1"

// folder is the cache's private folder, which this process has locked.
type folder struct {
	*os.Root
	lock *os.File // the folder itself
}

// openFolder fails with EWOULDBLOCK if another cache has the folder.
func openFolder(parent string) (*folder, error) {
	path := filepath.Join(parent, folderName)
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if err := claim(lock); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	root, err := os.OpenRoot(fmt.Sprintf("/proc/self/fd/%d", lock.Fd())) // The path may name another folder by now.
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return &folder{Root: root, lock: lock}, nil
}

// claim makes a folder private, and locks it.
func claim(dir *os.File) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil {
		return err
	}
	if int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to another user, whose id is %d", dir.Name(), stat.Uid)
	}
	if stat.Mode&0o777 != 0o700 {
		if err := dir.Chmod(0o700); err != nil {
			return err
		}
	}
	return unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
}

// mayPass reports whether a failure to open the folder may end with no change of options.
func mayPass(err error) bool {
	passing := []error{unix.EWOULDBLOCK, unix.ENOSPC, unix.EDQUOT, unix.EIO, unix.EROFS}
	return slices.ContainsFunc(passing, func(target error) bool { return errors.Is(err, target) })
}

// close unlocks the folder explicitly, since a child that has been forked may still have the descriptor.
func (f *folder) close() error {
	return errors.Join(f.Close(), unix.Flock(int(f.lock.Fd()), unix.LOCK_UN), f.lock.Close())
}

// isDeleted reports whether somebody has removed the folder.
func (f *folder) isDeleted() bool {
	var stat unix.Stat_t
	return unix.Fstat(int(f.lock.Fd()), &stat) == nil && stat.Nlink == 0
}

// measureFunc returns the size of a folder's file system and its free bytes, or zeros if they are unknown.
type measureFunc func(*folder) (total, free int64)

func (f *folder) capacity() (total, free int64) {
	var stat unix.Statfs_t
	if unix.Fstatfs(int(f.lock.Fd()), &stat) != nil {
		return 0, 0
	}
	return int64(stat.Blocks) * stat.Frsize, int64(stat.Bavail) * stat.Frsize
}

// segmentNumbers lists the segments that have at least one file, oldest first.
func (f *folder) segmentNumbers() ([]int64, error) {
	entries, err := fs.ReadDir(f.FS(), ".")
	var numbers []int64
	for _, entry := range entries { // They are sorted by name, and so by number.
		if number, ok := parseSegmentName(entry.Name()); ok {
			numbers = append(numbers, number)
		}
	}
	return slices.Compact(numbers), err
}
