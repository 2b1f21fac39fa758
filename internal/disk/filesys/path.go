package filesys

import (
	"slices"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file leads from an inode back to its names.

// Dentry is a name in a directory.
type Dentry struct {
	Dir  Ino
	Name string
}

// parent returns the directory and the cookie of one of an inode's names. The directory is zero if it has none.
func (v View) parent(ino Ino) (dir Ino, c Cookie, err error) {
	err = v.scanKind(ino, fskey.Parent, func(item tree.Item) bool {
		dir, c = Ino(fskey.Number(item.Key, 0)), Cookie(fskey.Number(item.Key, 1))
		return false
	})
	return dir, c, err
}

// Parent returns the directory above a directory. The root is its own parent, and so is a removed directory.
func (v View) Parent(dir Ino) (Ino, error) {
	above, _, err := v.parent(dir)
	if above == 0 {
		return dir, err
	}
	return above, err
}

func (v View) entryAt(dir Ino, c Cookie) (DirEntry, error) {
	item, found, err := v.Tree.Get(listingKey(dir, c))
	if err != nil {
		return DirEntry{}, err
	}
	if !found {
		return DirEntry{}, errs.ErrNotFound
	}
	return decodeEntry(item)
}

// eachName visits every directory entry that names an inode.
func (v View) eachName(ino Ino, visit func(dir Ino, e DirEntry) error) error {
	return v.Scan(fskey.New(ino, fskey.Parent), fskey.End(ino, fskey.Parent), func(item tree.Item) (bool, error) {
		dir := Ino(fskey.Number(item.Key, 0))
		e, err := v.entryAt(dir, Cookie(fskey.Number(item.Key, 1)))
		if err != nil {
			return false, err
		}
		return true, visit(dir, e)
	})
}

// Dentries returns all of an inode's names.
func (v View) Dentries(ino Ino) (names []Dentry, err error) {
	err = v.eachName(ino, func(dir Ino, e DirEntry) error {
		names = append(names, Dentry{dir, e.Name})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return names, nil
}

// Route is the directory entries that lead from the root to an inode.
type Route []DirEntry

// Path returns the route as a path with no leading slash.
func (r Route) Path() string {
	names := make([]string, len(r))
	for i, e := range r {
		names[i] = e.Name
	}
	return strings.Join(names, "/")
}

// Path returns one of an inode's paths, with no leading slash.
func (v View) Path(ino Ino) (string, error) {
	route, err := v.Route(ino)
	return route.Path(), err
}

// Route returns one of an inode's routes.
func (v View) Route(ino Ino) (route Route, err error) {
	for ino != Root {
		dir, cookie, err := v.parent(ino)
		if err != nil {
			return nil, err
		}
		e, err := v.entryAt(dir, cookie)
		if err != nil {
			return nil, err
		}
		route, ino = append(route, e), dir
	}
	slices.Reverse(route)
	return route, nil
}

// Routes returns a route for each of an inode's names.
func (v View) Routes(ino Ino) (routes []Route, err error) {
	err = v.eachName(ino, func(dir Ino, e DirEntry) error {
		route, err := v.Route(dir)
		routes = append(routes, append(route, e))
		return err
	})
	return routes, err
}

// PathsOf returns an inode's paths, up to vfs.MaxPaths of them. It leaves out any that no system call could take.
func (v View) PathsOf(ino Ino) (paths []vfs.Path, err error) {
	if ino == Root {
		return []vfs.Path{{Ino: Root, Dir: Root, Path: "."}}, nil
	}
	err = v.eachName(ino, func(dir Ino, e DirEntry) error {
		if len(paths) == vfs.MaxPaths {
			return nil
		}
		route, err := v.Route(dir)
		if path := append(route, e).Path(); err == nil && len(path) < syscall.PathMax {
			paths = append(paths, vfs.Path{Ino: ino, Dir: dir, Path: path})
		}
		return err
	})
	return paths, err
}
