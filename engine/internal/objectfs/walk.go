package objectfs

import (
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/vfs"
)

// This file walks the file system in order of object key. That differs from the order of names, because a directory
// sorts with its slash: "a.txt" comes before "a/".

// keyedFile is a file, or a directory that is an object, with its key.
type keyedFile struct {
	key string
	ino vfs.Ino
}

// afterSlash is the byte after "/". A name followed by it sorts after every key in the directory of that name.
const afterSlash = "0"

// nextFile returns the file with the least key from a given one on. The result is zero if there is none.
func (v View) nextFile(from string) (keyedFile, error) { return v.nextFileIn(vfs.Root, "", from) }

// nextFileIn is like nextFile, within the directory whose key is base. From is relative to base.
func (v View) nextFileIn(dir vfs.Ino, base, from string) (keyedFile, error) {
	if from == "" && dir != vfs.Root {
		isObject, err := v.dirIsObject(dir)
		if err != nil || isObject {
			return keyedFile{base, dir}, err
		}
	}
	if name, rest, below := strings.Cut(from, "/"); below {
		found, err := v.nextFileBelow(dir, base, name, rest)
		if err != nil || found.ino != 0 {
			return found, err
		}
		from = name + afterSlash
	}
	for {
		e, err := v.leastEntry(dir, base, from)
		if err != nil || e.Ino == 0 {
			return keyedFile{}, err
		}
		if !e.IsDir() {
			return keyedFile{base + e.Name, e.Ino}, nil
		}
		found, err := v.nextFileIn(e.Ino, base+e.Name+"/", "")
		if err != nil || found.ino != 0 {
			return found, err
		}
		from = e.Name + afterSlash
	}
}

// nextFileBelow calls nextFileIn for the subdirectory of dir with the given name, if there is one. The name comes from
// a client's prefix, so it may be any string.
func (v View) nextFileBelow(dir vfs.Ino, base, name, from string) (keyedFile, error) {
	canExist := filesys.CheckName(name) == nil
	if !canExist {
		return keyedFile{}, nil
	}
	e, err := v.Find(dir, name)
	if err != nil || !e.IsDir() || !fitsInKey(base, name+"/") {
		return keyedFile{}, err
	}
	return v.nextFileIn(e.Ino, base+name+"/", from)
}

// fitsInKey reports whether a directory's key can be extended by rest. Files that no key can name are not objects.
func fitsInKey(base, rest string) bool {
	return len(base)+len(rest) <= MaxKey && utf8.ValidString(rest)
}

// leastEntry returns the file or subdirectory of dir whose part of a key is the least from a given one on.
func (v View) leastEntry(dir vfs.Ino, base, from string) (least vfs.DirEntry, err error) {
	if err := v.RequireListing(dir); err != nil {
		return least, err
	}
	var leastPart string
	consider := func(e vfs.DirEntry) {
		part := e.Name
		if e.IsDir() {
			part += "/"
		}
		if (e.IsDir() || e.Type == syscall.S_IFREG) && fitsInKey(base, part) && (least.Ino == 0 || part < leastPart) {
			least, leastPart = e, part
		}
	}
	// A directory whose name is a prefix of from is stored before it, but with its slash may sort after it.
	for i := 1; i < min(len(from), filesys.MaxName+1); i++ {
		if from[i] >= '/' {
			continue
		}
		e, err := v.Entry(dir, from[:i])
		if err != nil {
			return least, err
		}
		if e.IsDir() {
			consider(e)
		}
	}
	err = v.ScanNames(dir, from, func(e vfs.DirEntry) bool {
		consider(e)
		return least.Ino == 0 || e.Name < leastPart
	})
	return least, err
}

// maxEmptyDirs is how many directories Empty looks into before it gives up and reports false.
const maxEmptyDirs = 10_000

// Empty reports whether the tree has no version, and nothing but directories that were not stored as objects.
func (v View) Empty() (bool, error) {
	versioned, err := v.nextKeyWith(fskey.Version, "")
	if err != nil || versioned != "" {
		return false, err
	}
	for dirs := []vfs.Ino{vfs.Root}; len(dirs) > 0; dirs = dirs[1:] {
		entries, err := v.ReadDir(dirs[0], 0, maxEmptyDirs)
		if err != nil {
			return false, err
		}
		for _, e := range entries {
			dirs = append(dirs, e.Ino)
			stored, err := v.hasField(e.Ino, fieldLabel)
			if err != nil || stored || !e.IsDir() || len(dirs) >= maxEmptyDirs {
				return false, err
			}
		}
	}
	return true, nil
}
