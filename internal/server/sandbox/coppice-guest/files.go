package main

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/internal/tarcopy"
)

// frameBytes is how much of a file is sent at once.
const frameBytes = 256 << 10

// serveFile answers a request about a file. It describes the file afterwards, where the request calls for that.
func serveFile(c *call, r guest.FileRequest) (*guest.File, error) {
	user, err := findAccount(r.User)
	if err != nil {
		return nil, err
	}
	path := user.resolve(user.home, string(r.Path))
	switch r.Op {
	case guest.OpStat:
		return newDescriber().describe(path)
	case guest.OpList:
		return nil, listFiles(c, newDescriber(), path, max(r.Depth, 1))
	case guest.OpRead:
		return nil, readFile(c, path, r.Archive)
	case guest.OpWatch:
		return nil, watchFiles(c, path, r.Recursive)
	case guest.OpRemove:
		return nil, removeAll(path, r.Path)
	case guest.OpWrite:
		err = user.write(c.Input(), path, r)
	case guest.OpMkdir:
		err = user.makeDirectory(path)
	case guest.OpMove:
		from := path
		path = user.resolve(user.home, string(r.To))
		err = user.move(from, path)
	default:
		err = errors.New("the guest's agent is too old for this request")
	}
	if err == nil {
		err = syncDisks()
	}
	if err != nil {
		return nil, err
	}
	return newDescriber().describe(path)
}

func listFiles(c *call, d *describer, dir string, depth int32) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		file, err := d.describe(path)
		if err == nil {
			err = c.SendJSON(guest.KindItem, file)
		}
		if err == nil && entry.IsDir() && depth > 1 {
			err = listFiles(c, d, path, depth-1)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // It may have gone meanwhile.
			return err
		}
	}
	return nil
}

// requireRegular refuses what a read or a write could wait on for ever, such as a pipe.
func requireRegular(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return refuse(syscall.EISDIR, "%s is a directory", path)
	case !info.Mode().IsRegular():
		return refuse(syscall.EINVAL, "%s is not a regular file", path)
	}
	return nil
}

func readFile(c *call, path string, archive bool) error {
	out := bufio.NewWriterSize(c.Writer(guest.KindStdout), frameBytes)
	if archive {
		if err := tarcopy.Pack(out, path); err != nil {
			return err
		}
		return out.Flush()
	}
	if err := requireRegular(path); err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := out.ReadFrom(f); err != nil {
		return err
	}
	return out.Flush()
}

func removeAll(path string, asGiven []byte) error {
	if len(asGiven) == 0 || path == "/" { // An unset variable must not mean the whole home.
		return refuse(syscall.EINVAL, "the path to remove must be neither empty nor /")
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return syncDisks()
}

func (a account) makeDirectory(path string) error {
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		return refuse(syscall.ENOTDIR, "%s exists, and is not a directory", path)
	}
	if err := a.makeParents(path); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	return os.Chown(path, int(a.Uid), int(a.Gid))
}

func (a account) makeParents(path string) error {
	parent := filepath.Dir(path)
	if _, err := os.Stat(parent); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := a.makeDirectory(parent); !errors.Is(err, fs.ErrExist) { // Another call may have made it.
		return err
	}
	return nil
}

func (a account) move(from, to string) error {
	if _, err := os.Lstat(from); err != nil {
		return err
	}
	if err := a.makeParents(to); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func (a account) write(content io.Reader, path string, r guest.FileRequest) error {
	if err := a.makeParents(path); err != nil {
		return err
	}
	if r.Archive {
		return tarcopy.Unpack(content, path, &tarcopy.Owner{UID: int(a.Uid), GID: int(a.Gid)})
	}
	if target, isDangling := danglingTarget(path); isDangling {
		return a.write(content, target, r)
	}
	err := a.create(content, path)
	if errors.Is(err, fs.ErrExist) {
		err = overwrite(content, path)
	}
	if err != nil || r.AttributePrefix == "" {
		return err
	}
	return replaceAttributes(path, r.AttributePrefix, r.Attributes)
}

// danglingTarget returns what a symbolic link leads to, if that does not exist.
func danglingTarget(path string) (string, bool) {
	target, err := os.Readlink(path)
	if _, statErr := os.Stat(path); err != nil || !errors.Is(statErr, fs.ErrNotExist) {
		return "", false
	}
	if filepath.IsAbs(target) {
		return target, true
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(path))
	return filepath.Join(dir, target), err == nil
}

// create writes a new file, and removes it again if it does not get all of its content.
func (a account) create(content io.Reader, path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	if err = f.Chown(int(a.Uid), int(a.Gid)); err == nil {
		_, err = io.Copy(f, content)
	}
	if err = cmp.Or(err, f.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// overwrite changes a file in place, so that its links, owner and mode stay. It begins only once all of the content
// has arrived, and there is room for it.
func overwrite(content io.Reader, path string) error {
	if err := requireRegular(path); err != nil {
		return err
	}
	staged, err := os.OpenFile("/", os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return err
	}
	defer staged.Close()
	size, err := io.Copy(staged, content)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	// Any other failure is that of a file system which cannot reserve room.
	if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size); errors.Is(err, unix.ENOSPC) {
		return &os.PathError{Op: "write", Path: path, Err: err}
	}
	if _, err := io.Copy(f, io.NewSectionReader(staged, 0, size)); err != nil {
		return err
	}
	return f.Truncate(size)
}
