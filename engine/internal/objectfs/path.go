package objectfs

import (
	"errors"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file maps object keys to paths. It follows no symbolic link.

// MaxKey is the length in bytes of the longest object key.
const MaxKey = 1024

// The directories that a key implies are made without a check of their depth. This line fails to compile if a key
// could reach deeper than package filesys assumes.
const _ = uint(filesys.UncheckedDepth - MaxKey/2)

// CheckKey refuses a key that cannot be a path.
func CheckKey(key string) error {
	if len(key) > MaxKey {
		return errs.New(errs.ErrNameTooLong, "a key of %d bytes is longer than the limit of %d", len(key), MaxKey)
	}
	if !utf8.ValidString(key) {
		return errs.New(errs.ErrInvalid, "a key must be UTF-8")
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(key, "/"), "/") {
		if err := filesys.CheckName(name); err != nil {
			return errs.New(errs.ErrInvalid, "the key cannot be a path: %s", err.Error())
		}
	}
	return nil
}

// location is where a key leads in the file system.
type location struct {
	dirs    []vfs.DirEntry // the directories on the way that exist, starting with the root
	missing []string       // the names of the other directories on the way
	name    string         // the file's name; empty for a directory's key
	entry   vfs.DirEntry   // whatever has that name now
	blocked error          // why no object can be stored there, or nil
}

// dir returns the deepest directory on the way that exists.
func (l location) dir() vfs.Ino { return l.dirs[len(l.dirs)-1].Ino }

func (v View) locate(key string) (l location, err error) {
	names := strings.Split(key, "/")
	last := len(names) - 1
	l = location{dirs: []vfs.DirEntry{{Ino: vfs.Root}}, missing: names[:last], name: names[last]}
	for ; len(l.missing) > 0; l.missing = l.missing[1:] {
		e, err := v.Find(l.dir(), l.missing[0])
		if err != nil || e.Ino == 0 {
			return l, err
		}
		if !e.IsDir() {
			obstacle := strings.Join(names[:len(l.dirs)], "/")
			l.blocked = errs.New(errs.ErrNotDir, "the key cannot be a path, since %q is not a directory", obstacle)
			return l, nil
		}
		l.dirs = append(l.dirs, e)
	}
	if l.name == "" {
		return l, nil
	}
	l.entry, err = v.Find(l.dir(), l.name)
	if l.entry.IsDir() {
		l.blocked = errs.New(errs.ErrIsDir, "the key cannot be a file's path, since it is a directory's")
	}
	return l, err
}

// EntryAt returns the directory entry that a key leads to, or a zero one. A key that ends in a slash leads only to
// a directory, and any other key to anything else.
func EntryAt(fs filesys.View, key string) (vfs.DirEntry, error) {
	l, err := View{View: fs}.locate(key)
	switch {
	case err != nil || len(l.missing) > 0 || l.entry.IsDir():
		return vfs.DirEntry{}, err
	case strings.HasSuffix(key, "/"):
		return l.dirs[len(l.dirs)-1], nil
	}
	return l.entry, nil
}

// objectAt returns the file at a location, or the directory if that is an object. Otherwise the result is zero.
func (v View) objectAt(l location) (labelled, error) {
	if l.entry.Type == syscall.S_IFREG {
		return v.loadLabelled(l.entry.Ino)
	}
	if l.name != "" || len(l.missing) > 0 {
		return labelled{}, nil
	}
	isObject, err := v.dirIsObject(l.dir())
	if err != nil || !isObject {
		return labelled{}, err
	}
	return v.loadLabelled(l.dir())
}

// dirIsObject reports whether a directory has a key of its own. It has if it was stored as an object, or if it is
// empty, since no other key would then show it.
func (v View) dirIsObject(dir vfs.Ino) (bool, error) {
	attr, err := v.Stat(dir)
	if err != nil {
		return false, err
	}
	if attr.Size > 0 {
		return v.hasField(dir, fieldLabel)
	}
	err = v.RequireListing(dir)
	return err == nil, err
}

// umask is what new files and directories lack, unless a default ACL takes its place.
const umask = 0o022

// accessAt returns the access to a new file. It is that of the file that it replaces, or else that of its content. Or
// else the file belongs to the directory's owner, and follows the directory's default ACL.
func (v View) accessAt(l location, c content) (access, error) {
	var n filesys.Inode
	if l.entry.Type == syscall.S_IFREG {
		if err := v.Load(l.entry.Ino, &n); err != nil {
			return access{}, err
		}
		return v.accessOf(&n)
	}
	if c.access != nil {
		return *c.access, nil
	}
	if err := v.Load(l.dir(), &n); err != nil {
		return access{}, err
	}
	heritage, err := v.HeritageOf(&n)
	mode, list := heritage.Access(0o666&^umask, umask)
	return access{vfs.Spec{Mode: mode, UID: n.UID, GID: n.GID}, list}, err
}

// install puts a new file at a location, or makes the directory there an object. Kept is the inode of the kept
// version with the same content, or zero.
func (t *Txn) install(l location, c content, kept vfs.Ino) error {
	if l.blocked != nil {
		return l.blocked
	}
	if c.keepLinks && l.entry.Type == syscall.S_IFREG {
		old, err := t.Stat(l.entry.Ino)
		if err != nil {
			return err
		}
		if old.Links > 1 {
			return t.overwrite(old.Ino, c, kept)
		}
	}
	dir, err := t.makeDirs(l)
	if err != nil {
		return err
	}
	if l.name == "" {
		dropFields(t.fs, dir.Ino)
		return t.fill(dir, c, kept, nil)
	}

	access, err := t.accessAt(l, c)
	if err != nil {
		return err
	}
	if l.entry.Ino != 0 {
		old, err := t.Stat(l.entry.Ino)
		if err != nil {
			return err
		}
		if err := t.unlinkFile(dir, l.entry); err != nil {
			return err
		}
		if old.Type() == syscall.S_IFREG {
			t.raiseLimit(old.Allocated)
		}
	}
	file, err := t.fs.AddInode(dir, vfs.DirEntry{Name: l.name, Cookie: l.entry.Cookie}, access.Spec)
	if err != nil {
		return err
	}
	if err := t.fs.PutAccessACL(file, access.acl); err != nil {
		return err
	}
	if c.keepLinks && l.entry.Type == syscall.S_IFREG {
		if err := t.fs.CopyXattrs(l.entry.Ino, file); err != nil {
			return err
		}
	}
	return t.fill(file, c, kept, nil)
}

func (t *Txn) unlinkFile(dir *filesys.Inode, e vfs.DirEntry) error {
	if err := t.fs.CheckUnlink(dir, e.Ino); err != nil {
		return err
	}
	return t.fs.UnlinkEntry(dir, e, false)
}

// makeDirs makes the directories that are missing on the way to a location, and returns the deepest one.
func (t *Txn) makeDirs(l location) (*filesys.Inode, error) {
	dir, err := t.fs.EditDir(l.dir())
	if err != nil {
		return nil, err
	}
	if err := t.fs.CheckGrow(dir); err != nil {
		return nil, err
	}
	heritage, err := t.HeritageOf(dir)
	if err != nil {
		return nil, err
	}
	for _, name := range l.missing {
		spec := vfs.Spec{Mode: syscall.S_IFDIR | 0o777&^umask, UID: dir.UID, GID: dir.GID}
		dir, err = t.fs.AddInode(dir, vfs.DirEntry{Name: name}, spec)
		if err != nil {
			return nil, err
		}
		if err := t.fs.Inherit(dir, heritage, umask); err != nil {
			return nil, err
		}
		MarkImplied(t.fs, dir.Ino)
	}
	return dir, nil
}

// uninstall removes the object at a location, and then the directories that were made only to hold it.
func (t *Txn) uninstall(l location) error {
	dir, err := t.fs.EditDir(l.dir())
	if err != nil {
		return err
	}
	if err := t.fs.CheckChange(dir); err != nil {
		return err
	}
	switch {
	case l.name != "":
		if err := t.unlinkFile(dir, l.entry); err != nil {
			return err
		}
	case dir.Size > 0: // The directory stays for its entries, but is no longer an object.
		dropFields(t.fs, dir.Ino)
		MarkImplied(t.fs, dir.Ino)
	}
	for i := len(l.dirs) - 1; i > 0 && dir.Size == 0; i-- {
		implied, err := t.hasField(dir.Ino, fieldImplied)
		isTheObject := l.name == "" && i == len(l.dirs)-1
		if err != nil || !implied && !isTheObject {
			return err
		}
		dir, err = t.fs.EditDir(l.dirs[i-1].Ino)
		if err != nil {
			return err
		}
		err = t.fs.CheckUnlink(dir, l.dirs[i].Ino)
		if errors.Is(err, vfs.ErrProtected) && !isTheObject { // The empty directory stays.
			return nil
		}
		if err != nil {
			return err
		}
		if err := t.fs.UnlinkEntry(dir, l.dirs[i], true); err != nil {
			return err
		}
	}
	return nil
}
