package objectfs

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// A kept version is a hidden inode, which shares its extents with the file that it was made with. So a mount can
// do anything to that file, and no kept version changes.
//
// Where the file no longer matches the newest kept version, the file, or its absence, is the latest version. Such a
// version is called live. It changes with the file, and is kept only when a change to the object is about to
// replace it.

// NullVersion is the id of what was stored while a disk made no versions. A key has at most one such version.
const NullVersion = "null"

// version is one step in a key's history. A kept one is stored as three varints: ino, null and deletedAt.
type version struct {
	sequence  uint64  // rises along the history, and is about the time in nanoseconds; zero for no version
	ino       vfs.Ino // zero for a delete marker
	null      bool
	deletedAt int64 // a delete marker's time, in Unix nanoseconds
	live      bool
}

// maxSequence is above the sequence of every version.
const maxSequence = ^uint64(0)

func (ver version) exists() bool { return ver.sequence != 0 }

func (ver version) id() string {
	if ver.null {
		return NullVersion
	}
	return formatID(ver.sequence)
}

func formatID(n uint64) string { return fmt.Sprintf("%016x", n) }

// parseID returns the sequence in a version's id, or zero if formatID could not have made the id.
func parseID(id string) uint64 {
	n, err := strconv.ParseUint(id, 16, 63)
	if err != nil || formatID(n) != id {
		return 0
	}
	return n
}

// versionKey inverts the sequence, so that the newest version sorts first.
func versionKey(objectKey string, sequence uint64) []byte {
	return fskey.Series(fskey.Version, objectKey, ^sequence)
}

func nullVersionKey(objectKey string) []byte { return fskey.Named(0, fskey.NullVersion, objectKey) }

// nextKeyWith returns the least object key, from a given one on, that has versions or uploads, as kind says.
func (v View) nextKeyWith(kind fskey.Kind, from string) (found string, err error) {
	err = v.Tree.Scan(fskey.Named(0, kind, from), fskey.End(0, kind), func(item tree.Item) bool {
		found, _ = fskey.CutSeries(item.Key)
		return false
	})
	return found, err
}

func decodeVersion(item tree.Item) (version, error) {
	in := wire.NewReader(item.Value)
	_, inverted := fskey.CutSeries(item.Key)
	ver := version{sequence: ^inverted, ino: vfs.Ino(in.Uint()), null: in.Size(1) == 1, deletedAt: in.Int()}
	return ver, in.Finish("a version")
}

func (t *Txn) putVersion(objectKey string, ver version) {
	var null byte
	if ver.null {
		null = 1
		t.fs.Batch.Put(tree.Item{Key: nullVersionKey(objectKey), Value: binary.AppendUvarint(nil, ver.sequence)})
	}
	value := binary.AppendVarint(append(binary.AppendUvarint(nil, uint64(ver.ino)), null), ver.deletedAt)
	t.fs.Batch.Put(tree.Item{Key: versionKey(objectKey, ver.sequence), Value: value})
}

// keptVersions returns up to limit of a key's kept versions, newest first, from a sequence down.
func (v View) keptVersions(objectKey string, from uint64, limit int) (versions []version, err error) {
	end := fskey.EndOfSeries(fskey.Version, objectKey)
	err = v.Scan(versionKey(objectKey, from), end, func(item tree.Item) (bool, error) {
		ver, err := decodeVersion(item)
		versions = append(versions, ver)
		return len(versions) < limit, err
	})
	return versions, err
}

// newestKept returns the newest kept version whose sequence is at most from, or the zero version.
func (v View) newestKept(objectKey string, from uint64) (version, error) {
	versions, err := v.keptVersions(objectKey, from, 1)
	if err != nil || len(versions) == 0 {
		return version{}, err
	}
	return versions[0], nil
}

// sequenceOf returns the sequence that an id stands for, or zero if no kept version of the key can have that id.
func (v View) sequenceOf(objectKey, id string) (uint64, error) {
	if id != NullVersion {
		return parseID(id), nil
	}
	item, _, err := v.Tree.Get(nullVersionKey(objectKey))
	sequence, _ := binary.Uvarint(item.Value)
	return sequence, err
}

// history is the present state of one object key.
type history struct {
	key      string
	location location
	file     labelled // its Ino is zero if the key has no file
	kept     version  // the newest kept version
	latest   version  // either kept or a live version
}

func (v View) history(objectKey string) (h history, err error) {
	h.key = objectKey
	h.location, err = v.locate(objectKey)
	if err != nil {
		return h, err
	}
	h.file, err = v.objectAt(h.location)
	if err != nil {
		return h, err
	}
	err = v.findLatest(&h)
	return h, err
}

// findLatest completes a history that has its key and its file.
func (v View) findLatest(h *history) (err error) {
	h.kept, err = v.newestKept(h.key, maxSequence)
	if err != nil {
		return err
	}
	hasFile := h.file.Ino != 0
	switch {
	case !hasFile && h.kept.ino != 0: // A mount has removed the file.
		h.latest = version{sequence: h.kept.sequence + 1, deletedAt: int64(h.kept.sequence), live: true}
	case hasFile && (h.kept.ino == 0 || h.file.label.GetKept() != uint64(h.kept.ino)):
		// An old file that is renamed to this key must still come last, and two such files must get different ids.
		written := uint64(h.file.Written)
		sequence := max(written, h.kept.sequence+2+written%999_983)
		null := !h.kept.exists() && (v.versionedAt == 0 || h.file.Written <= v.versionedAt)
		h.latest = version{sequence: sequence, ino: h.file.Ino, null: null, live: true}
	default:
		h.latest = h.kept
	}
	return nil
}

// version returns the version with an id, or with no id the latest. It is zero if there is no such version.
func (v View) version(h history, id string) (version, error) {
	if id == "" || h.latest.exists() && id == h.latest.id() {
		return h.latest, nil
	}
	sequence, err := v.sequenceOf(h.key, id)
	if err != nil || sequence == 0 {
		return version{}, err
	}
	ver, err := v.newestKept(h.key, sequence)
	if err != nil || ver.sequence != sequence || ver.id() != id {
		return version{}, err
	}
	return ver, nil
}

func (v View) describe(h history, ver version) (o Object, err error) {
	o = Object{Key: h.key, Version: ver.id(), Latest: ver == h.latest}
	if ver.ino == 0 {
		o.DeleteMarker, o.Modified = true, time.Unix(0, ver.deletedAt)
		if byMount := uint64(ver.deletedAt)+1 == ver.sequence; !byMount {
			o.stored = ver.deletedAt
		}
		return o, nil
	}
	l := h.file
	if !ver.live {
		l, err = v.loadLabelled(ver.ino)
		if err != nil {
			return Object{}, err
		}
	}
	o.ino, o.Size, o.Modified = l.Ino, l.Size, l.Modified
	o.setLabel(l.label, v.disk)
	o.stored = l.Written
	if o.Latest && v.expires {
		o.stored, err = v.arrival(h)
	}
	return o, err
}

// arrival returns when a key's file last changed or came to its path, by its own rename or by a directory's.
func (v View) arrival(h history) (unixNano int64, err error) {
	l, err := v.locate(h.key)
	unixNano = max(h.file.Written, h.file.Changed.UnixNano())
	for i := 1; i < len(l.dirs) && err == nil; i++ {
		var dir filesys.Inode
		err = v.Load(l.dirs[i].Ino, &dir)
		unixNano = max(unixNano, dir.Written)
	}
	return unixNano, err
}

var errNoObject = errs.New(errs.ErrNotFound, "there is no such object")

// findVersion is like version, but starts from a key, and fails if there is no such version. It then still returns
// the key's history, unless the key is not a valid one.
func (v View) findVersion(objectKey, id string) (history, version, error) {
	if CheckKey(objectKey) != nil {
		return history{}, version{}, errNoObject
	}
	h, err := v.history(objectKey)
	if err != nil {
		return h, version{}, err
	}
	ver, err := v.version(h, id)
	if err == nil && !ver.exists() {
		return h, ver, errNoObject
	}
	return h, ver, err
}
