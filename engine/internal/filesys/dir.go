package filesys

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/engine/internal/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

const reservedCookies = 2

// An entry is stored twice, by name and by cookie. Each value ends with what its key lacks:
//
//	inode type>>12 ( cookie | name )
func entryHead(e DirEntry) []byte {
	return append(binary.AppendUvarint(make([]byte, 0, 16+len(e.Name)), uint64(e.Ino)), byte(e.Type>>12))
}

func decodeEntry(item tree.Item) (e DirEntry, err error) {
	in := wire.NewReader(item.Value)
	e.Ino, e.Type = Ino(in.Uint()), uint32(in.Size(0xf))<<12
	if name, ok := Name(item.Key); ok {
		e.Name, e.Cookie = name, Cookie(in.Uint())
	} else {
		e.Name, e.Cookie = string(in.Bytes(MaxName)), Cookie(^number(item.Key, 0))
	}
	return e, in.Finish("a directory entry")
}

func listingKey(dir Ino, c Cookie) []byte { return key(dir, kindListing, ^uint64(c)) }

func (t *Txn) putEntry(dir *inode, e DirEntry) {
	t.batch.Put(tree.Item{Key: namedKey(dir.Ino, kindName, e.Name), Value: binary.AppendUvarint(entryHead(e), uint64(e.Cookie))})
	t.batch.Put(tree.Item{Key: listingKey(dir.Ino, e.Cookie), Value: wire.AppendBytes(entryHead(e), []byte(e.Name))})
	t.batch.Put(tree.Item{Key: key(e.Ino, kindParent, uint64(dir.Ino), uint64(e.Cookie))})
	dir.countEntry(e, 1, t)
}

func (t *Txn) deleteEntry(dir *inode, e DirEntry) {
	t.batch.Delete(namedKey(dir.Ino, kindName, e.Name))
	t.batch.Delete(listingKey(dir.Ino, e.Cookie))
	t.batch.Delete(key(e.Ino, kindParent, uint64(dir.Ino), uint64(e.Cookie)))
	if dir.countEntry(e, -1, t); t.Queues {
		t.Queue(e.Ino)
	}
}

// countEntry keeps a directory's size equal to its entries, and its links to two plus its subdirectories.
func (n *inode) countEntry(e DirEntry, by int32, t *Txn) {
	n.Size += int64(by)
	n.Modified = t.Now
	if e.IsDir() {
		n.Links += uint32(by)
	}
}

func (n *inode) nextCookie() Cookie {
	n.cookies = max(n.cookies, reservedCookies) + 1
	return n.cookies
}

func checkName(name string) error {
	switch {
	case len(name) > MaxName:
		return errs.New(errs.ErrNameTooLong, "a name of %d bytes is longer than the limit of %d", len(name), MaxName)
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return errs.New(errs.ErrInvalid, "%q cannot be a file name", name)
	}
	return nil
}

// find returns a directory's entry with the given name, or one with no inode.
func (v View) find(dir Ino, name string) (DirEntry, error) {
	if err := checkName(name); err != nil {
		return DirEntry{}, err
	}
	e, err := v.entry(dir, name)
	if err == nil && v.Visits != nil {
		err = v.requireName(dir, name, e)
	}
	return e, err
}

// entry is find for any string.
func (v View) entry(dir Ino, name string) (DirEntry, error) {
	item, ok, err := v.Tree.Get(namedKey(dir, kindName, name))
	if !ok {
		return DirEntry{}, err
	}
	return decodeEntry(item)
}

// Lookup returns the attributes of a name in a directory.
func (v View) Lookup(dir Ino, name string) (Attr, error) {
	e, err := v.find(dir, name)
	if err != nil {
		return Attr{}, err
	} else if e.Ino != 0 {
		return v.Stat(e.Ino)
	}
	if err := v.requireDir(dir); err != nil {
		return Attr{}, err
	}
	return Attr{}, errs.ErrNotFound
}

func (v View) requireDir(ino Ino) error {
	attr, err := v.Stat(ino)
	if err == nil && !attr.IsDir() {
		return errs.ErrNotDir
	}
	return err
}

// ReadDir returns up to limit entries that follow the one with the given cookie. The newest come
// first, so a listing ends even if its reader adds a file for each one that it sees.
func (v View) ReadDir(dir Ino, after Cookie, limit int) (entries []DirEntry, err error) {
	from := key(dir, kindListing)
	if after > reservedCookies {
		from = listingKey(dir, after-1)
	} else if err := v.requireListing(dir); err != nil {
		return nil, err
	}
	var broken error
	err = v.Tree.Scan(from, key(dir, kindListing+1), func(item tree.Item) bool {
		var e DirEntry
		e, broken = decodeEntry(item)
		entries = append(entries, e)
		return broken == nil && len(entries) < limit
	})
	switch {
	case err != nil:
		return nil, err
	case broken != nil:
		return nil, broken
	case len(entries) == 0:
		return nil, v.requireDir(dir)
	}
	return entries, nil
}

// parent returns where one of an inode's names is. The directory is zero if it has none.
func (v View) parent(ino Ino) (dir Ino, c Cookie, err error) {
	err = v.scanKind(ino, kindParent, func(item tree.Item) bool {
		dir, c = Ino(number(item.Key, 0)), Cookie(number(item.Key, 1))
		return false
	})
	return dir, c, err
}

// Parent returns the directory above a directory. The root, and a removed one, is its own.
func (v View) Parent(dir Ino) (Ino, error) {
	above, _, err := v.parent(dir)
	if above == 0 {
		return dir, err
	}
	return above, err
}

// Path returns one of an inode's paths, without a leading slash.
func (v View) Path(ino Ino) (string, error) {
	route, err := v.Route(ino)
	return route.Path(), err
}

// Route is the entries that lead from the root to an inode.
type Route []DirEntry

// Path has no leading slash.
func (r Route) Path() string {
	names := make([]string, len(r))
	for i, e := range r {
		names[i] = e.Name
	}
	return strings.Join(names, "/")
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

func (v View) entryAt(dir Ino, c Cookie) (DirEntry, error) {
	item, ok, err := v.Tree.Get(listingKey(dir, c))
	if !ok {
		return DirEntry{}, cmp.Or(err, errs.ErrNotFound)
	}
	return decodeEntry(item)
}
