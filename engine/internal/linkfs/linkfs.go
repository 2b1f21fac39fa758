// Package linkfs holds the rules by which a file system shows a linked bucket: one that existed before the disk, and
// that others may change. Package linked makes the requests. This package only reads and edits trees.
//
// Such a tree starts as one directory, whose Source is the bucket's top folder. Whatever an operation needs of the
// rest is imported first, as ordinary inodes. The stored records are:
//
//   - record.Source, for an inode: the object that holds a file's remote bytes, or the folder from which a directory
//     takes its names.
//   - record.Known, for each key that the tree has ever imported or written: what was there, and which inode stands
//     for it. So a name that was removed does not come back, and the disk can tell its own changes from others'.
//   - record.Before and record.Fate, in a separate tree that the link owns: see history.go.
//
// As in package filesys, an operation only reads the tree and lists its edits. The package takes no locks.
package linkfs

import (
	"fmt"
	"hash/fnv"
	"strings"
	"syscall"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

// IsFolder reports whether an object key is a directory's.
func IsFolder(key string) bool { return strings.HasSuffix(key, "/") }

// canBeObject reports whether an inode of a type can be in a bucket.
func canBeObject(fileType uint32) bool {
	return fileType == syscall.S_IFREG || fileType == syscall.S_IFDIR || fileType == syscall.S_IFLNK
}

// KeyOf returns the object key that a route stands for.
func KeyOf(r filesys.Route) string {
	if len(r) > 0 && r[len(r)-1].IsDir() {
		return r.Path() + "/"
	}
	return r.Path()
}

// InodeAt returns the inode that an object key leads to. It is zero if there is none that could be that object.
func InodeAt(v filesys.View, objectKey string) (vfs.Ino, error) {
	e, err := objectfs.EntryAt(v, objectKey)
	if err != nil || !IsFolder(objectKey) && !canBeObject(e.Type) {
		return 0, err
	}
	return e.Ino, nil
}

// putWithoutKey stores a message that holds an object. The object's key is part of k, and so is left out of the value.
func putWithoutKey(t *filesys.Txn, k []byte, m proto.Message, object *record.Plain) {
	if object != nil {
		objectKey := object.GetKey()
		object.Key = ""
		defer func() { object.Key = objectKey }()
	}
	t.Batch.Put(tree.Item{Key: k, Value: record.Encode(m)})
}

// withKey completes an object that was stored by putWithoutKey.
func withKey(object *record.Plain, key string) *record.Plain {
	if object == nil {
		object = &record.Plain{}
	}
	object.Key = key
	return object
}

// Source returns the object or folder that an inode still depends on, or nil.
func Source(v filesys.View, ino vfs.Ino) (source *record.Source, err error) {
	err = v.Scan(fskey.New(ino, fskey.Source), fskey.End(ino, fskey.Source), func(item tree.Item) (bool, error) {
		source = &record.Source{}
		err := record.Decode(item.Value, source)
		source.Object = withKey(source.GetObject(), string(fskey.Suffix(item.Key)))
		return false, err
	})
	if err != nil {
		return nil, err
	}
	return source, nil
}

// SetSource replaces an inode's source. A nil source removes it.
func SetSource(t *filesys.Txn, ino vfs.Ino, source *record.Source) {
	t.Batch.DeleteRange(fskey.New(ino, fskey.Source), fskey.End(ino, fskey.Source))
	if source != nil {
		putSource(t, ino, source)
	}
}

// putSource is like SetSource, for an inode that has no source under any other key.
func putSource(t *filesys.Txn, ino vfs.Ino, source *record.Source) {
	source.Version = record.Version
	putWithoutKey(t, fskey.Named(ino, fskey.Source, source.GetObject().GetKey()), source, source.GetObject())
}

func knownKey(objectKey string) []byte { return fskey.Named(0, fskey.Known, objectKey) }

// Known returns what the tree last saw at an object key, or nil if it has never seen the key.
func Known(v filesys.View, objectKey string) (*record.Known, error) {
	item, found, err := v.Tree.Get(knownKey(objectKey))
	if !found {
		return nil, err
	}
	known := &record.Known{}
	err = record.Decode(item.Value, known)
	known.Object = withKey(known.GetObject(), objectKey)
	return known, err
}

// isKnownPath reports whether the tree has seen a path, as an object or as a folder.
func isKnownPath(v filesys.View, path string) (bool, error) {
	_, asFile, err := v.Tree.Get(knownKey(path))
	if asFile || err != nil {
		return asFile, err
	}
	_, asFolder, err := v.Tree.Get(knownKey(path + "/"))
	return asFolder, err
}

// KnownIn returns up to limit of the known keys that are directly in a folder, after a given key.
func KnownIn(v filesys.View, folder, after string, limit int) ([]string, error) {
	return keysIn(v, fskey.Known, folder, after, limit, func(k []byte) string { return string(fskey.Suffix(k)) })
}

// keysIn lists the object keys in a folder that have items of a kind. It steps over deeper keys, and lists the
// subfolders that hold them instead. ObjectKey extracts the object key from an item's key.
func keysIn(
	v filesys.View, kind fskey.Kind, folder, after string, limit int, objectKey func([]byte) string,
) (keys []string, err error) {
	end := fskey.Named(0, kind, folder+fskey.PastPrefix)
	last := max(after, folder)
	for len(keys) < limit {
		from := last + fskey.PastKey
		if IsFolder(last) && last != folder {
			from = last + fskey.PastPrefix
		}
		found := false
		err := v.Tree.Scan(fskey.Named(0, kind, from), end, func(item tree.Item) bool {
			last, found = objectKey(item.Key), true
			return false
		})
		if err != nil || !found {
			return keys, err
		}
		if name, _, deeper := strings.Cut(last[len(folder):], "/"); deeper {
			last = folder + name + "/"
		}
		keys = append(keys, last)
	}
	return keys, nil
}

// SetKnown records what is at an object key, and which inode stands for it.
func SetKnown(t *filesys.Txn, known *record.Known) {
	known.Version = record.Version
	putWithoutKey(t, knownKey(known.GetObject().GetKey()), known, known.GetObject())
	AddInodeKey(t, vfs.Ino(known.GetInode()), known.GetObject().GetKey())
}

// DropKnown undoes SetKnown.
func DropKnown(t *filesys.Txn, known *record.Known) {
	t.Batch.Delete(knownKey(known.GetObject().GetKey()))
	RemoveInodeKey(t, vfs.Ino(known.GetInode()), known.GetObject().GetKey())
}

func inodeKey(ino vfs.Ino, objectKey string) []byte {
	return append(fskey.New(0, fskey.InodeKey, uint64(ino)), objectKey...)
}

// AddInodeKey records that an inode has an object key, or is being given it. The record outlasts the inode, so that
// write-back can find the objects of a file that has been removed.
func AddInodeKey(t *filesys.Txn, ino vfs.Ino, objectKey string) {
	t.Batch.Put(tree.Item{Key: inodeKey(ino, objectKey)})
}

// RemoveInodeKey undoes AddInodeKey.
func RemoveInodeKey(t *filesys.Txn, ino vfs.Ino, objectKey string) {
	t.Batch.Delete(inodeKey(ino, objectKey))
}

// ForgetBucket drops all that a tree has recorded about a bucket from which it needs nothing more.
func ForgetBucket(t *filesys.Txn) {
	t.Batch.DeleteRange(fskey.New(0, fskey.Known), fskey.End(0, fskey.Uncertain))
}

// TraitsOf returns the mode, owner and time that an inode's object should carry as metadata. A directory's time is
// left out, since it changes with every entry.
func TraitsOf(a vfs.Attr) *record.Traits {
	traits := &record.Traits{Mode: a.Mode, Uid: a.UID, Gid: a.GID}
	if !a.IsDir() {
		traits.ModifiedSeconds, traits.ModifiedNanos = a.Modified.Unix(), int64(a.Modified.Nanosecond())
	}
	return traits
}

// HashTraits returns the hash that record.Known stores as its Look.
func HashTraits(t *record.Traits) uint64 {
	h := fnv.New64a()
	_, _ = fmt.Fprintln(h, t.GetMode(), t.GetUid(), t.GetGid(), t.GetModifiedSeconds(), t.GetModifiedNanos())
	return h.Sum64()
}
