// Package tarcopy copies a file or a directory between a sandbox and its user, as a tar archive. The archive names what
// is copied ".", so only the receiver chooses where it goes, and it cannot write anywhere else.
//
// Contents, permission bits, modification times and symbolic links are kept. Hard links become copies.
package tarcopy

import (
	"archive/tar"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Pack writes an archive of the file or the directory at path. It leaves out sockets, which hold nothing.
func Pack(w io.Writer, path string) error {
	top, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(w)
	err = filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.Mode().Type() == fs.ModeSocket {
			return err
		}
		name, err := filepath.Rel(top, path)
		if err != nil {
			return err
		}
		return packEntry(archive, path, name, info)
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func packEntry(archive *tar.Writer, path, name string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return archive.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	case 0:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		return packFile(archive, path, header)
	default:
		return fmt.Errorf("%s is a pipe or a device, which cannot be copied", path)
	}
}

func packFile(archive *tar.Writer, path string, header *tar.Header) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if header.Size == 0 { // A file in /proc claims to be empty.
		const largestVirtual = 16 << 20
		content, err := io.ReadAll(io.LimitReader(f, largestVirtual))
		header.Size = int64(len(content))
		if err := cmp.Or(err, archive.WriteHeader(header)); err != nil {
			return err
		}
		_, err = archive.Write(content)
		return err
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err := io.CopyN(archive, f, header.Size); err != nil {
		return fmt.Errorf("copy %s: %w", path, err)
	}
	return nil
}
