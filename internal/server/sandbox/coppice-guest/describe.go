package main

import (
	"errors"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// describer describes files, and remembers the names of their owners.
type describer struct {
	users, groups map[uint32]string
	buffer        []byte // as large as any extended attribute, or any list of them
}

func newDescriber() *describer {
	return &describer{users: map[uint32]string{}, groups: map[uint32]string{}, buffer: make([]byte, 64<<10)}
}

func (d *describer) describe(path string) (*guest.File, error) {
	info, err := os.Lstat(path)
	if errors.Is(err, syscall.ENOTDIR) {
		return nil, refuse(syscall.ENOENT, "%s does not exist, since part of it is not a directory", path)
	}
	if err != nil {
		return nil, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	file := &guest.File{
		Path: []byte(path), Size: info.Size(), Modified: info.ModTime(), Attributes: d.attributes(path),
		Owner: d.userName(stat.Uid), Group: d.groupName(stat.Gid),
	}
	if target, err := os.Readlink(path); err == nil {
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		file.Target = []byte(target)
		if followed, err := os.Stat(path); err == nil {
			info = followed
		}
	}
	file.Kind, file.Mode = kindOf(info.Mode()), uint32(info.Mode().Perm())
	return file, nil
}

func kindOf(mode fs.FileMode) string {
	switch mode.Type() {
	case 0:
		return "file"
	case fs.ModeDir:
		return "directory"
	case fs.ModeSymlink:
		return "symlink"
	default:
		return "other"
	}
}

func (d *describer) userName(id uint32) string {
	if d.users[id] == "" {
		d.users[id] = strconv.Itoa(int(id))
		if u, err := user.LookupId(d.users[id]); err == nil {
			d.users[id] = u.Username
		}
	}
	return d.users[id]
}

func (d *describer) groupName(id uint32) string {
	if d.groups[id] == "" {
		d.groups[id] = strconv.Itoa(int(id))
		if g, err := user.LookupGroupId(d.groups[id]); err == nil {
			d.groups[id] = g.Name
		}
	}
	return d.groups[id]
}

// attributes returns a file's extended attributes of the user class. A file system need not have any.
func (d *describer) attributes(path string) map[string][]byte {
	n, err := unix.Listxattr(path, d.buffer)
	if err != nil {
		return nil
	}
	found := map[string][]byte{}
	for name := range strings.SplitSeq(string(d.buffer[:n]), "\x00") {
		if !strings.HasPrefix(name, "user.") {
			continue
		}
		if n, err := unix.Getxattr(path, name, d.buffer); err == nil {
			found[name] = append([]byte{}, d.buffer[:n]...)
		}
	}
	return found
}

func replaceAttributes(path, prefix string, attributes map[string][]byte) error {
	for name := range newDescriber().attributes(path) {
		if strings.HasPrefix(name, prefix) {
			if err := unix.Removexattr(path, name); err != nil {
				return &os.PathError{Op: "remove an attribute of", Path: path, Err: err}
			}
		}
	}
	for name, value := range attributes {
		if err := unix.Setxattr(path, prefix+name, value, 0); err != nil {
			return &os.PathError{Op: "set an attribute of", Path: path, Err: err}
		}
	}
	return nil
}
