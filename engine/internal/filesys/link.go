package filesys

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"strings"
	"syscall"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// A tree that shows a linked bucket starts as one directory whose Source is the bucket's top folder. Whatever
// an operation needs of the rest is added first, as ordinary inodes. The tree also has a Known for each key
// that it has met. So a name that was removed does not come back, and the linked disk can tell its own
// changes from an outsider's.

// Visits knows when a tree last heard from its linked bucket.
type Visits interface {
	// Due reports whether the bucket must be asked about a name, or with none about a whole directory.
	// Answered says that the tree has an answer, which may be old.
	Due(dir Ino, name string, answered bool) bool
}

// Need is what an operation lacks.
type Need int

// The needs.
const (
	NeedName    Need = iota // the Name in the directory Ino
	NeedListing             // all its names
	NeedTraits              // of Ino
	NeedBytes               // of Ino, between From and To
)

// Unvisited fails an operation, which should be run again once the tree has what it needs.
type Unvisited struct {
	Need     Need
	Ino      Ino
	Name     string
	From, To int64
}

func (Unvisited) Error() string { return "that is only in the linked bucket" }
func (Unvisited) Unwrap() error { return errs.ErrCold }

func (e Extent) unvisited(ino Ino) error {
	const most = 64 << 20
	return Unvisited{Need: NeedBytes, Ino: ino, From: e.From, To: min(e.To, e.From+most)}
}

// A checkpoint that is given an inode must not take a number that its disk may use, since the disk can be
// rolled back to it. Each has a range of its own.
const firstVisited Ino = 1 << 62

func visitedInode(checkpoint, n uint64) Ino { return firstVisited | Ino(checkpoint<<30+n) }

func (v View) requireName(dir Ino, name string, e DirEntry) error {
	source, err := v.Source(dir)
	folder := source.GetObject().GetKey()
	if source == nil || CheckKey(folder+name) != nil || folder != "" && !IsFolder(folder) {
		return err
	}
	answered := e.Ino != 0 || source.GetListed()
	if !answered {
		answered, err = v.knowsName(folder + name)
	}
	if err == nil && v.Visits.Due(dir, name, answered) {
		return Unvisited{Need: NeedName, Ino: dir, Name: name}
	}
	return err
}

func (v View) requireListing(dir Ino) error {
	if v.Visits == nil {
		return nil
	}
	source, err := v.Source(dir)
	if source != nil && (dir == Root || IsFolder(source.GetObject().GetKey())) && v.Visits.Due(dir, "", source.GetListed()) {
		return Unvisited{Need: NeedListing, Ino: dir}
	}
	return err
}

// requireEmptiness makes sure that a directory which seems empty is so.
func (v View) requireEmptiness(dir *Attr) error {
	if dir.Size > 0 {
		return nil
	}
	return v.requireListing(dir.Ino)
}

// IsFolder reports whether a key is a directory's.
func IsFolder(key string) bool { return strings.HasSuffix(key, "/") }

// putKeyed stores a message whose object's key is part of the item's.
func (t *Txn) putKeyed(k []byte, m proto.Message, object *record.Plain) {
	if object != nil {
		defer func(key string) { object.Key = key }(object.GetKey())
		object.Key = ""
	}
	t.batch.Put(tree.Item{Key: k, Value: encode(m)})
}

// withKey completes an object that was stored by putKeyed.
func withKey(object *record.Plain, key string) *record.Plain {
	object = cmp.Or(object, &record.Plain{})
	object.Key = key
	return object
}

// Source returns an inode's, or nil.
func (v View) Source(ino Ino) (source *record.Source, err error) {
	var broken error
	err = v.scanKind(ino, kindSource, func(item tree.Item) bool {
		source = &record.Source{}
		broken = record.Decode(item.Value, source)
		source.Object = withKey(source.GetObject(), string(item.Key[prefixLen:]))
		return false
	})
	if err = cmp.Or(err, broken); err != nil {
		return nil, err
	}
	return source, nil
}

// SetSource replaces an inode's, which with nil has none.
func (t *Txn) SetSource(ino Ino, source *record.Source) {
	t.batch.DeleteRange(key(ino, kindSource), key(ino, kindSource+1))
	if source != nil {
		t.addSource(ino, source)
	}
}

func (t *Txn) addSource(ino Ino, source *record.Source) {
	source.Version = record.Version
	t.putKeyed(namedKey(ino, kindSource, source.GetObject().GetKey()), source, source.GetObject())
}

// Known returns that of a key, or nil.
func (v View) Known(objectKey string) (*record.Known, error) {
	item, ok, err := v.Tree.Get(namedKey(0, kindKnown, objectKey))
	if !ok {
		return nil, err
	}
	known := &record.Known{}
	err = record.Decode(item.Value, known)
	known.Object = withKey(known.GetObject(), objectKey)
	return known, err
}

// knowsName reports whether a path is Known as an object or as a folder.
func (v View) knowsName(path string) (bool, error) {
	_, asFile, err := v.Tree.Get(namedKey(0, kindKnown, path))
	if asFile || err != nil {
		return asFile, err
	}
	_, asFolder, err := v.Tree.Get(namedKey(0, kindKnown, path+"/"))
	return asFolder, err
}

// KnownIn returns up to limit of the Known keys that are directly in a folder, after a given one.
func (v View) KnownIn(folder, after string, limit int) ([]string, error) {
	return v.keysIn(kindKnown, folder, after, limit, func(k []byte) string { return string(k[prefixLen:]) })
}

// keysIn steps over all that lies deeper, and names the folders that hold it.
func (v View) keysIn(kind byte, folder, after string, limit int, keyOf func([]byte) string) (keys []string, err error) {
	for after = max(after, folder); len(keys) < limit; keys = append(keys, after) {
		from, found := after+pastKey, false
		if IsFolder(after) && after != folder {
			from = after + pastPrefix
		}
		err = v.Tree.Scan(namedKey(0, kind, from), namedKey(0, kind, folder+pastPrefix), func(item tree.Item) bool {
			after, found = keyOf(item.Key), true
			return false
		})
		if !found {
			break
		} else if name, _, deeper := strings.Cut(after[len(folder):], "/"); deeper {
			after = folder + name + "/"
		}
	}
	return keys, err
}

func placedKey(ino Ino, objectKey string) []byte {
	return append(key(0, kindPlaced, uint64(ino)), objectKey...)
}

// SetKnown adds or replaces one.
func (t *Txn) SetKnown(known *record.Known) {
	known.Version = record.Version
	t.putKeyed(namedKey(0, kindKnown, known.GetObject().GetKey()), known, known.GetObject())
	t.Place(Ino(known.GetInode()), known.GetObject().GetKey())
}

// DropKnown removes one.
func (t *Txn) DropKnown(known *record.Known) {
	t.batch.Delete(namedKey(0, kindKnown, known.GetObject().GetKey()))
	t.Unplace(Ino(known.GetInode()), known.GetObject().GetKey())
}

// Place notes that an inode has to do with a key, in a way that outlasts the inode.
func (t *Txn) Place(ino Ino, objectKey string) {
	t.batch.Put(tree.Item{Key: placedKey(ino, objectKey)})
}

// Unplace undoes Place.
func (t *Txn) Unplace(ino Ino, objectKey string) { t.batch.Delete(placedKey(ino, objectKey)) }

// Unlinked drops all that a tree knows of a bucket from which it needs nothing more.
func (t *Txn) Unlinked() { t.batch.DeleteRange(key(0, kindKnown), key(0, kindDoubt+1)) }

// TraitsOf returns those that an inode's object should have. A directory's time is left out, since it changes
// with every entry.
func TraitsOf(a Attr) *record.Traits {
	traits := &record.Traits{Mode: a.Mode, Uid: a.UID, Gid: a.GID}
	if !a.IsDir() {
		traits.ModifiedSeconds, traits.ModifiedNanos = a.Modified.Unix(), int64(a.Modified.Nanosecond())
	}
	return traits
}

// Look is a hash of traits.
func Look(t *record.Traits) uint64 {
	h := fnv.New64a()
	_, _ = fmt.Fprintln(h, t.GetMode(), t.GetUid(), t.GetGid(), t.GetModifiedSeconds(), t.GetModifiedNanos())
	return h.Sum64()
}

// hasObject reports whether an inode of a type can be in a bucket.
func hasObject(fileType uint32) bool {
	return fileType == syscall.S_IFREG || fileType == syscall.S_IFDIR || fileType == syscall.S_IFLNK
}
