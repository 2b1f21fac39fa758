package filesys

import (
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// MaxKey is the most bytes in an object's key.
const MaxKey = 1024

// CheckKey refuses a key that is not a path. One that ends in a slash is a directory's.
func CheckKey(key string) error {
	if len(key) > MaxKey {
		return errs.New(errs.ErrNameTooLong, "a key of %d bytes is longer than the limit of %d", len(key), MaxKey)
	} else if !utf8.ValidString(key) {
		return errs.New(errs.ErrInvalid, "a key must be UTF-8")
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(key, "/"), "/") {
		if err := checkName(name); err != nil {
			return errs.New(errs.ErrInvalid, "the key cannot be a path: %s", err.Error())
		}
	}
	return nil
}

// place is where a key leads. No symbolic link is followed.
type place struct {
	dirs    []DirEntry // those on the way that exist, from the root
	missing []string   // and the rest
	name    string     // empty for a directory's key
	entry   DirEntry   // what has that name now
	// blocked is why no object can be put there.
	blocked error
}

func (p place) dir() Ino { return p.dirs[len(p.dirs)-1].Ino }

func (v View) locate(key string) (p place, err error) {
	names := strings.Split(key, "/")
	p.dirs, p.missing, p.name = []DirEntry{{Ino: Root}}, names[:len(names)-1], names[len(names)-1]
	for ; len(p.missing) > 0; p.missing = p.missing[1:] {
		e, err := v.find(p.dir(), p.missing[0])
		if err != nil || e.Ino == 0 {
			return p, err
		} else if !e.IsDir() {
			p.blocked = errs.New(errs.ErrNotDir, "the key cannot be a path, since %q is not a directory", strings.Join(names[:len(p.dirs)], "/"))
			return p, nil
		}
		p.dirs = append(p.dirs, e)
	}
	if p.name != "" {
		if p.entry, err = v.find(p.dir(), p.name); p.entry.IsDir() {
			p.blocked = errs.New(errs.ErrIsDir, "the key cannot be a file's path, since it is a directory's")
		}
	}
	return p, err
}

// objectAt returns the file at a place, or the directory if that is an object. Otherwise its Ino is zero.
func (v View) objectAt(p place) (labelled, error) {
	switch {
	case p.entry.Type == syscall.S_IFREG:
		return v.loadLabelled(p.entry.Ino)
	case p.name != "" || len(p.missing) > 0:
		return labelled{}, nil
	}
	if is, err := v.dirIsObject(p.dir()); !is {
		return labelled{}, err
	}
	return v.loadLabelled(p.dir())
}

// dirIsObject is true of a directory that was stored as one, or that no other key would show.
func (v View) dirIsObject(dir Ino) (bool, error) {
	attr, err := v.Stat(dir)
	if err == nil {
		err = v.requireEmptiness(&attr)
	}
	if err != nil || attr.Size == 0 {
		return err == nil, err
	}
	_, stored, err := v.Tree.Get(facetKey(dir, facetLabel))
	return stored, err
}

// accessAt is that of a new file at a place: that of the file that it replaces, or else that of its
// likeness, or else the directory's owner.
func (v View) accessAt(p place, like likeness) (Spec, error) {
	if p.entry.Type == syscall.S_IFREG {
		old, err := v.Stat(p.entry.Ino)
		return accessOf(old), err
	} else if like.access != nil {
		return *like.access, nil
	}
	dir, err := v.Stat(p.dir())
	return Spec{Mode: 0o644, UID: dir.UID, GID: dir.GID}, err
}

// install puts a new file at a place, or makes the directory there an object.
func (t *Txn) install(p place, like likeness, kept Ino) error {
	if p.blocked != nil {
		return p.blocked
	}
	dir, err := t.editDir(p.dir())
	for i := 0; i < len(p.missing) && err == nil; i++ {
		if dir, err = t.add(dir, DirEntry{Name: p.missing[i]}, Spec{Mode: syscall.S_IFDIR | 0o755, UID: dir.UID, GID: dir.GID}); err == nil {
			t.batch.Put(tree.Item{Key: facetKey(dir.Ino, facetImplied)})
		}
	}
	if err != nil {
		return err
	} else if p.name == "" {
		t.dropFacets(dir.Ino)
		return t.fill(dir, like, kept, nil)
	}

	spec, err := t.accessAt(p, like)
	if err != nil {
		return err
	} else if p.entry.Ino != 0 {
		old, err := t.Stat(p.entry.Ino)
		if err == nil {
			err = t.unlink(dir, p.entry, false)
		}
		if err != nil {
			return err
		} else if old.Type() == syscall.S_IFREG {
			t.excuse(old.Allocated)
		}
	}
	file, err := t.add(dir, DirEntry{Name: p.name, Cookie: p.entry.Cookie}, spec)
	if err != nil {
		return err
	}
	return t.fill(file, like, kept, nil)
}

// excuse lets the operation add as much as it frees, or as the tree already counts.
func (t *Txn) excuse(bytes int64) {
	if t.Limit > 0 {
		t.Limit += bytes
	}
}

func (t *Txn) dropFacets(ino Ino) { t.batch.DeleteRange(key(ino, kindFacet), key(ino, kindFacet+1)) }

// uninstall removes the object at a place, and then the directories that were made only to hold it.
func (t *Txn) uninstall(p place) error {
	dir, err := t.editDir(p.dir())
	switch {
	case err != nil:
		return err
	case p.name != "":
		err = t.unlink(dir, p.entry, false)
	case dir.Size > 0:
		t.dropFacets(dir.Ino)
		t.batch.Put(tree.Item{Key: facetKey(dir.Ino, facetImplied)})
	}
	for i := len(p.dirs) - 1; i > 0 && err == nil && dir.Size == 0; i-- {
		_, implied, failure := t.Tree.Get(facetKey(dir.Ino, facetImplied))
		if itself := p.name == "" && i == len(p.dirs)-1; !implied && !itself {
			return failure
		}
		if dir, err = t.editDir(p.dirs[i-1].Ino); err == nil {
			err = t.unlink(dir, p.dirs[i], true)
		}
	}
	return err
}

// keyedFile is a file, or a directory that is an object.
type keyedFile struct {
	key string
	ino Ino
}

// nextFile returns the one with the least key from a given one on. It is zero if there is none.
func (v View) nextFile(from string) (keyedFile, error) { return v.nextFileIn(Root, "", from) }

// nextFileIn looks below the directory whose key is base, and from is the rest of a key.
func (v View) nextFileIn(dir Ino, base, from string) (found keyedFile, err error) {
	if from == "" && dir != Root {
		if is, err := v.dirIsObject(dir); is || err != nil {
			return keyedFile{base, dir}, err
		}
	}
	if name, rest, below := strings.Cut(from, "/"); below {
		e, err := v.entry(dir, name)
		if err == nil && v.Visits != nil && checkName(name) == nil {
			err = v.requireName(dir, name, e)
		}
		if err == nil && e.IsDir() && isKey(base, name+"/") {
			if found, err = v.nextFileIn(e.Ino, base+name+"/", rest); found.ino != 0 {
				return found, err
			}
		}
		if from = name + afterSlash; err != nil {
			return found, err
		}
	}
	for {
		e, err := v.leastEntry(dir, base, from)
		if err != nil || e.Ino == 0 {
			return found, err
		} else if !e.IsDir() {
			return keyedFile{base + e.Name, e.Ino}, nil
		} else if found, err := v.nextFileIn(e.Ino, base+e.Name+"/", ""); found.ino != 0 || err != nil {
			return found, err
		}
		from = e.Name + afterSlash
	}
}

const afterSlash = "0"

func isKey(base, rest string) bool { return len(base)+len(rest) <= MaxKey && utf8.ValidString(rest) }

// leastEntry returns the file or directory whose part of a key is the least from a given one on.
// Entries are stored by name, but a directory sorts with its slash: "a.txt" comes before "a/".
func (v View) leastEntry(dir Ino, base, from string) (least DirEntry, err error) {
	if err := v.requireListing(dir); err != nil {
		return least, err
	}
	var leastPart string
	consider := func(e DirEntry) {
		part := e.Name
		if e.IsDir() {
			part += "/"
		}
		if (e.IsDir() || e.Type == syscall.S_IFREG) && isKey(base, part) && (least.Ino == 0 || part < leastPart) {
			least, leastPart = e, part
		}
	}
	for i := 1; i < min(len(from), MaxName+1); i++ {
		if from[i] < '/' {
			e, err := v.entry(dir, from[:i])
			if err != nil {
				return least, err
			} else if e.IsDir() {
				consider(e)
			}
		}
	}
	var broken error
	err = v.Tree.Scan(namedKey(dir, kindName, from), key(dir, kindName+1), func(item tree.Item) bool {
		var e DirEntry
		e, broken = decodeEntry(item)
		consider(e)
		return broken == nil && (least.Ino == 0 || e.Name < leastPart)
	})
	if err != nil {
		return least, err
	}
	return least, broken
}

// maxEmptyDirs bounds the search for anything else in a disk that may be empty.
const maxEmptyDirs = 10_000

// Empty reports whether the tree has no version, and nothing but directories that were not stored as objects.
func (v View) Empty() (bool, error) {
	if key, err := v.nextKey(kindVersion, ""); key != "" || err != nil {
		return false, err
	}
	for dirs := []Ino{Root}; len(dirs) > 0; dirs = dirs[1:] {
		entries, err := v.ReadDir(dirs[0], 0, maxEmptyDirs)
		for _, e := range entries {
			_, stored, failure := v.Tree.Get(facetKey(e.Ino, facetLabel))
			if dirs = append(dirs, e.Ino); stored || failure != nil || !e.IsDir() || len(dirs) >= maxEmptyDirs {
				return false, failure
			}
		}
		if err != nil {
			return false, err
		}
	}
	return true, nil
}
