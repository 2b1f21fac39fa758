// Package tarcopy copies a file or a directory between a sandbox and its user, as a tar archive. The archive names what
// is copied ".", so only the receiver chooses where it goes, and it cannot write anywhere else.
//
// Contents, permission bits, modification times and symbolic links are kept. Hard links become copies.
package tarcopy

import (
	"archive/tar"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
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

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// Unpack makes target a copy of what was packed. A directory is merged into one that exists. Each file is replaced
// only once all of its content has arrived. What is created belongs to the owner, or if that is nil to this process.
func Unpack(r io.Reader, target string, owner *Owner) error {
	archive := tar.NewReader(r)
	top, err := archive.Next()
	if err != nil {
		return fmt.Errorf("read the archive: %w", err)
	}
	if filepath.Clean(top.Name) != "." || top.Typeflag != tar.TypeDir && top.Typeflag != tar.TypeReg {
		return errors.New(`the archive must begin with a file or a directory named "."`)
	}
	if followed, err := filepath.EvalSymlinks(target); err == nil {
		target = followed
	}
	if target, err = filepath.Abs(target); err != nil {
		return err
	}
	parent, err := os.OpenRoot(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer parent.Close()
	outer := &unpacker{archive: archive, root: parent, owner: owner}
	if top.Name, err = filepath.Rel(filepath.Dir(target), target); err != nil {
		return err
	}
	if err := outer.unpack(top); err != nil || top.Typeflag == tar.TypeReg {
		return err
	}
	inner := &unpacker{archive: archive, owner: owner}
	if inner.root, err = os.OpenRoot(target); err != nil {
		return err
	}
	defer inner.root.Close()
	if err := inner.unpackRest(); err != nil {
		return err
	}
	return outer.finishDirectories()
}

// unpacker writes an archive's entries beneath one directory.
type unpacker struct {
	archive *tar.Reader
	root    *os.Root
	owner   *Owner
	made    []*tar.Header // the new directories, which get their modes and times once they are full
}

func (u *unpacker) unpackRest() error {
	for {
		header, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return u.finishDirectories()
		}
		if err == nil {
			err = u.unpack(header)
		}
		if err != nil {
			return err
		}
	}
}

func (u *unpacker) unpack(header *tar.Header) error {
	if header.Typeflag == tar.TypeDir {
		return u.makeDirectory(header)
	}
	temporary := filepath.Join(filepath.Dir(header.Name), ".coppice-"+rand.Text())
	var err error
	switch header.Typeflag {
	case tar.TypeReg:
		err = u.writeFile(temporary, header)
	case tar.TypeSymlink:
		err = u.root.Symlink(header.Linkname, temporary)
	default:
		err = errors.New("it is not a file, a directory or a symbolic link")
	}
	if err == nil {
		err = u.chown(temporary)
	}
	if err == nil {
		err = u.root.Rename(temporary, header.Name)
	}
	if err != nil {
		_ = u.root.Remove(temporary) // It may not have been made.
		return fmt.Errorf("copy %q: %w", header.Name, err)
	}
	return nil
}

func (u *unpacker) makeDirectory(header *tar.Header) error {
	if info, err := u.root.Stat(header.Name); err == nil && info.IsDir() {
		return nil
	}
	if err := u.root.Mkdir(header.Name, 0o700); err != nil {
		return err
	}
	u.made = append(u.made, header)
	return u.chown(header.Name)
}

func (u *unpacker) writeFile(name string, header *tar.Header) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, u.archive)
	if err := cmp.Or(err, f.Close()); err != nil {
		return err
	}
	return u.setModeAndTime(name, header)
}

func (u *unpacker) setModeAndTime(name string, header *tar.Header) error {
	if err := u.root.Chtimes(name, header.ModTime, header.ModTime); err != nil {
		return err
	}
	return u.root.Chmod(name, fs.FileMode(header.Mode).Perm())
}

func (u *unpacker) chown(name string) error {
	if u.owner == nil {
		return nil
	}
	return u.root.Lchown(name, u.owner.UID, u.owner.GID)
}

func (u *unpacker) finishDirectories() error {
	for _, header := range slices.Backward(u.made) {
		if err := u.setModeAndTime(header.Name, header); err != nil {
			return err
		}
	}
	return nil
}
