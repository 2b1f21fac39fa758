package filesys

import (
	"encoding/binary"
	"strings"
	"time"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// ReservedCookies is the highest of the cookies that stand for the start of a listing.
const ReservedCookies = 2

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
		e.Name, e.Cookie = string(in.Bytes(MaxName)), Cookie(^fskey.Number(item.Key, 0))
	}
	return e, in.Finish("a directory entry")
}

func listingKey(dir Ino, c Cookie) []byte { return fskey.New(dir, fskey.Listing, ^uint64(c)) }

func (t *Txn) putEntry(dir *Inode, e DirEntry) {
	byName := binary.AppendUvarint(entryHead(e), uint64(e.Cookie))
	t.Batch.Put(tree.Item{Key: fskey.Named(dir.Ino, fskey.Name, e.Name), Value: byName})
	t.Batch.Put(tree.Item{Key: listingKey(dir.Ino, e.Cookie), Value: wire.AppendBytes(entryHead(e), []byte(e.Name))})
	t.Batch.Put(tree.Item{Key: fskey.New(e.Ino, fskey.Parent, uint64(dir.Ino), uint64(e.Cookie))})
	dir.countEntry(e, 1, t.Now)
}

func (t *Txn) deleteEntry(dir *Inode, e DirEntry) {
	t.Batch.Delete(fskey.Named(dir.Ino, fskey.Name, e.Name))
	t.Batch.Delete(listingKey(dir.Ino, e.Cookie))
	t.Batch.Delete(fskey.New(e.Ino, fskey.Parent, uint64(dir.Ino), uint64(e.Cookie)))
	dir.countEntry(e, -1, t.Now)
	if t.Queues {
		t.Queue(e.Ino)
	}
}

// countEntry keeps a directory's size equal to its entries, and its links to two plus its subdirectories.
func (n *Inode) countEntry(e DirEntry, by int32, now time.Time) {
	n.Size += int64(by)
	n.Modified = now
	if e.IsDir() {
		n.Links += uint32(by)
	}
}

func (n *Inode) nextCookie() Cookie {
	n.lastCookie = max(n.lastCookie, ReservedCookies) + 1
	return n.lastCookie
}

// CheckName refuses a string that cannot be a file's name.
func CheckName(name string) error {
	switch {
	case len(name) > MaxName:
		return errs.New(errs.ErrNameTooLong, "a name of %d bytes is longer than the limit of %d", len(name), MaxName)
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return errs.New(errs.ErrInvalid, "%q cannot be a file name", name)
	}
	return nil
}

// Find returns a directory's entry with the given name, or a zero entry if it has none.
func (v View) Find(dir Ino, name string) (DirEntry, error) {
	if err := CheckName(name); err != nil {
		return DirEntry{}, err
	}
	e, err := v.Entry(dir, name)
	if err != nil || v.Guard == nil {
		return e, err
	}
	return e, v.Guard.RequireName(v, dir, name, e.Ino != 0)
}

// Entry is like Find, but takes any string, and sees only the names that have been imported.
func (v View) Entry(dir Ino, name string) (DirEntry, error) {
	item, ok, err := v.Tree.Get(fskey.Named(dir, fskey.Name, name))
	if !ok {
		return DirEntry{}, err
	}
	return decodeEntry(item)
}

// Lookup returns the attributes of a name in a directory.
func (v View) Lookup(dir Ino, name string) (Attr, error) {
	e, err := v.Find(dir, name)
	if err != nil {
		return Attr{}, err
	}
	if e.Ino != 0 {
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
	from := fskey.New(dir, fskey.Listing)
	if after > ReservedCookies {
		from = listingKey(dir, after-1)
	} else if err := v.RequireListing(dir); err != nil {
		return nil, err
	}
	err = v.scanEntries(from, fskey.End(dir, fskey.Listing), func(e DirEntry) bool {
		entries = append(entries, e)
		return len(entries) < limit
	})
	if err != nil {
		return nil, err
	}
	if len(entries) == 0 {
		return nil, v.requireDir(dir)
	}
	return entries, nil
}

// ScanNames visits a directory's entries in order of name, from a given name on, until visit returns false. It sees
// only the names that have been imported.
func (v View) ScanNames(dir Ino, from string, visit func(DirEntry) bool) error {
	return v.scanEntries(fskey.Named(dir, fskey.Name, from), fskey.End(dir, fskey.Name), visit)
}

func (v View) scanEntries(from, to []byte, visit func(DirEntry) bool) error {
	return v.Scan(from, to, func(item tree.Item) (bool, error) {
		e, err := decodeEntry(item)
		if err != nil {
			return false, err
		}
		return visit(e), nil
	})
}
