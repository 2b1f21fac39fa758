package transfer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/pkg/xattr"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// FromImage reads the first size bytes of a raw image, which may be a file or a device.
func FromImage(image *os.File, size int64) Source {
	return func(put Sink) error {
		return send(put, func(s *sender) error {
			s.pendingEntry = imageEntry(size)
			info, err := image.Stat()
			if err != nil {
				return err
			}
			if !info.Mode().IsRegular() { // A device cannot say where its holes are.
				return s.data(io.NewSectionReader(image, 0, size), 0, size)
			}
			return s.sparseFile(image, size)
		})
	}
}

func (s *sender) sparseFile(f *os.File, size int64) error {
	shrank := func() error { return fmt.Errorf("%s shrank while it was being read", f.Name()) }
	for hole := int64(0); hole < size; {
		data, err := f.Seek(hole, unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) || err == nil && data >= size {
			// Either the rest is a hole, or it is gone.
			end, err := f.Seek(0, io.SeekEnd)
			if err == nil && end < size {
				return shrank()
			}
			return err
		}
		if err != nil {
			return err
		}
		if hole, err = f.Seek(data, unix.SEEK_HOLE); err != nil {
			return err
		}
		n := min(hole, size) - data
		if err := s.data(io.NewSectionReader(f, data, n), data, n); errors.Is(err, io.ErrUnexpectedEOF) {
			return shrank()
		} else if err != nil {
			return err
		}
	}
	return nil
}

// FromFolder reads a directory and everything below it. It follows no symbolic link but dir itself.
func FromFolder(dir string) Source {
	return func(put Sink) error {
		root, err := filepath.EvalSymlinks(dir)
		if err != nil {
			return err
		}
		return send(put, func(s *sender) error {
			r := folderReader{sender: s, root: root, linked: map[[2]uint64][]byte{}}
			return filepath.WalkDir(root, r.visit)
		})
	}
}

type folderReader struct {
	*sender
	root   string
	linked map[[2]uint64][]byte // by device and inode, the first path of each file that has several
}

func (r folderReader) visit(path string, _ fs.DirEntry, err error) error {
	if err != nil {
		return err
	}
	e, err := r.describe(path)
	if err != nil {
		return err
	}
	if err := r.entry(e); err != nil || !hasData(e) {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return r.sparseFile(f, e.GetSize())
}

func (r folderReader) describe(path string) (*coppicev1.Entry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	name, err := filepath.Rel(r.root, path)
	if err != nil {
		return nil, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	e := &coppicev1.Entry{
		Path: []byte(name), Mode: stat.Mode, Uid: stat.Uid, Gid: stat.Gid, Device: uint32(stat.Rdev),
		Modified: timestamppb.New(info.ModTime()),
	}
	if stat.Nlink > 1 && !info.IsDir() {
		id := [2]uint64{stat.Dev, stat.Ino}
		e.LinkTo = r.linked[id]
		if e.LinkTo != nil {
			return e, nil
		}
		r.linked[id] = e.GetPath()
	}
	switch fileType(e) {
	case syscall.S_IFREG:
		e.Size = info.Size()
	case syscall.S_IFLNK:
		target, err := os.Readlink(path)
		if err != nil {
			return nil, err
		}
		e.Target = []byte(target)
	}
	e.Xattrs, err = hostXattrs(path)
	return e, err
}

func hostXattrs(path string) (xattrs []*coppicev1.Xattr, err error) {
	names, err := xattr.LList(path)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, nil
	}
	for i := 0; i < len(names) && err == nil; i++ {
		x := &coppicev1.Xattr{Name: []byte(names[i])}
		x.Value, err = xattr.LGet(path, names[i])
		xattrs = append(xattrs, x)
	}
	return xattrs, err
}
