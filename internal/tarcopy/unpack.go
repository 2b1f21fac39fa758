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
	"syscall"
)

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
		err = u.writeFile(temporary, os.O_CREATE|os.O_EXCL, u.archive, header)
	case tar.TypeSymlink:
		err = u.root.Symlink(header.Linkname, temporary)
	default:
		err = errors.New("it is not a file, a directory or a symbolic link")
	}
	if err == nil {
		err = u.install(temporary, header)
	}
	_ = u.root.Remove(temporary) // It may have been renamed, or never made.
	if err != nil {
		return fmt.Errorf("copy %q: %w", header.Name, err)
	}
	return nil
}

// install puts a complete copy in its place. A file that is there already keeps its owner and its other names.
func (u *unpacker) install(temporary string, header *tar.Header) error {
	old, err := u.root.Lstat(header.Name)
	switch {
	case err != nil || old.Mode().Type() == fs.ModeSymlink:
		err = u.chown(temporary)
	case !old.Mode().IsRegular():
		err = errors.New("a directory, a pipe or a device has that name")
	case old.Sys().(*syscall.Stat_t).Nlink > 1 && header.Typeflag == tar.TypeReg:
		return u.overwrite(temporary, header)
	default:
		owner := old.Sys().(*syscall.Stat_t)
		_ = u.root.Lchown(temporary, int(owner.Uid), int(owner.Gid)) // Only root may give a file away.
	}
	if err != nil {
		return err
	}
	return u.root.Rename(temporary, header.Name)
}

func (u *unpacker) overwrite(temporary string, header *tar.Header) error {
	content, err := u.root.Open(temporary)
	if err != nil {
		return err
	}
	defer content.Close()
	return u.writeFile(header.Name, os.O_TRUNC, content, header)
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

func (u *unpacker) writeFile(name string, flags int, content io.Reader, header *tar.Header) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|flags, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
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
