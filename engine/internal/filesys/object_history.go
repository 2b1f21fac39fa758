package filesys

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"strconv"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/engine/internal/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// A kept version is an inode with no name, which shares its extents with the file that it was made with.
// So a mount can do anything to that file, and no version changes. Where the file no longer matches the
// newest kept version, the file, or its absence, is the latest version. That one is live: it changes
// with the file, and is kept only when a change to the object is about to replace it.

// NullVersion is the id of what was stored while a disk made no versions. A key has at most one.
const NullVersion = "null"

// version is one step in a key's history. Its item's value is three varints: inode null at.
type version struct {
	sequence uint64 // rises along the history, and is about the time in nanoseconds; zero for no version
	ino      Ino    // zero for a delete marker
	null     bool
	at       int64 // a delete marker's time
	live     bool
}

func (ver version) id() string {
	if ver.null {
		return NullVersion
	}
	return formatID(ver.sequence)
}

func formatID(n uint64) string { return fmt.Sprintf("%016x", n) }

// parseID returns zero for anything that formatID does not make.
func parseID(id string) uint64 {
	if n, err := strconv.ParseUint(id, 16, 63); err == nil && formatID(n) == id {
		return n
	}
	return 0
}

// keyed is the key of an item that belongs to an object's key. A zero byte ends that, and sorts first.
func keyed(kind byte, objectKey string, n uint64) []byte {
	return binary.BigEndian.AppendUint64(append(namedKey(0, kind, objectKey), 0), n)
}

func cutKeyed(k []byte) (objectKey string, n uint64) {
	if len(k) < prefixLen+9 {
		return "", 0
	}
	return string(k[prefixLen : len(k)-9]), binary.BigEndian.Uint64(k[len(k)-8:])
}

func endOfKeyed(kind byte, objectKey string) []byte { return append(namedKey(0, kind, objectKey), 1) }

// nextKey returns the least key that has items of a kind, from a given one on.
func (v View) nextKey(kind byte, from string) (found string, err error) {
	err = v.Tree.Scan(namedKey(0, kind, from), key(0, kind+1), func(item tree.Item) bool {
		found, _ = cutKeyed(item.Key)
		return false
	})
	return found, err
}

func decodeVersion(item tree.Item) (version, error) {
	in := wire.NewReader(item.Value)
	_, inverted := cutKeyed(item.Key)
	ver := version{sequence: ^inverted, ino: Ino(in.Uint()), null: in.Size(1) == 1, at: in.Int()}
	return ver, in.Finish("a version")
}

func (t *Txn) putVersion(objectKey string, ver version) {
	var null byte
	if ver.null {
		null = 1
		t.batch.Put(tree.Item{Key: namedKey(0, kindNull, objectKey), Value: binary.AppendUvarint(nil, ver.sequence)})
	}
	value := binary.AppendVarint(append(binary.AppendUvarint(nil, uint64(ver.ino)), null), ver.at)
	t.batch.Put(tree.Item{Key: keyed(kindVersion, objectKey, ^ver.sequence), Value: value})
}

// keptVersions visits those of a key from a sequence down, until visit returns false.
func (v View) keptVersions(objectKey string, from uint64, visit func(version) bool) error {
	var broken error
	err := v.Tree.Scan(keyed(kindVersion, objectKey, ^from), endOfKeyed(kindVersion, objectKey), func(item tree.Item) bool {
		var ver version
		ver, broken = decodeVersion(item)
		return broken == nil && visit(ver)
	})
	return cmp.Or(err, broken)
}

const newest = ^uint64(0)

func (v View) keptFrom(objectKey string, from uint64) (found version, err error) {
	err = v.keptVersions(objectKey, from, func(ver version) bool {
		found = ver
		return false
	})
	return found, err
}

// sequenceOf returns zero for an id that no kept version of the key can have.
func (v View) sequenceOf(objectKey, id string) (uint64, error) {
	if id != NullVersion {
		return parseID(id), nil
	}
	item, _, err := v.Tree.Get(namedKey(0, kindNull, objectKey))
	sequence, _ := binary.Uvarint(item.Value)
	return sequence, err
}

// history is a key as it stands.
type history struct {
	key    string
	place  place
	file   labelled // its Ino is zero if there is none
	kept   version  // the newest
	latest version
}

func (v View) history(objectKey string) (h history, err error) {
	h.key = objectKey
	if h.place, err = v.locate(objectKey); err == nil {
		h.file, err = v.objectAt(h.place)
	}
	if err == nil {
		err = v.findLatest(&h)
	}
	return h, err
}

// findLatest fills in a history that has its key and its file.
func (v View) findLatest(h *history) (err error) {
	h.kept, err = v.keptFrom(h.key, newest)
	switch h.latest = h.kept; {
	case h.file.Ino == 0 && h.kept.ino != 0:
		h.latest = version{sequence: h.kept.sequence + 1, at: int64(h.kept.sequence), live: true}
	case h.file.Ino != 0 && (h.kept.ino == 0 || h.file.label.GetKept() != uint64(h.kept.ino)):
		// An old file that is renamed here still comes last, and two such still differ.
		written := uint64(h.file.written)
		null := h.kept.sequence == 0 && (v.VersionedAt == 0 || h.file.written <= v.VersionedAt)
		h.latest = version{sequence: max(written, h.kept.sequence+2+written%999_983), ino: h.file.Ino, null: null, live: true}
	}
	return err
}

// version returns the one with an id, or with none the latest. Its sequence is zero if there is none.
func (v View) version(h history, id string) (version, error) {
	if id == "" || h.latest.sequence != 0 && id == h.latest.id() {
		return h.latest, nil
	}
	sequence, err := v.sequenceOf(h.key, id)
	if sequence == 0 {
		return version{}, err
	}
	ver, err := v.keptFrom(h.key, sequence)
	if ver.sequence != sequence || ver.id() != id {
		return version{}, err
	}
	return ver, err
}

func (v View) describe(h history, ver version) (o Object, err error) {
	o = Object{Key: h.key, Version: ver.id(), Latest: ver == h.latest, DeleteMarker: ver.ino == 0, Modified: time.Unix(0, ver.at)}
	l := h.file
	if o.DeleteMarker {
		return o, nil
	} else if !ver.live {
		l, err = v.loadLabelled(ver.ino)
	}
	o.ino, o.Size, o.Modified = l.Ino, l.Size, l.Modified
	o.setLabel(l.label, v.Disk)
	return o, err
}

func (o *Object) setLabel(label *record.Label, disk uint64) {
	o.Sums, o.PartCount, o.Lock = decodeSums(label.GetSums()), int(label.GetParts()), decodeLock(label.GetLock(), disk)
	if o.hasHeaders = label.GetHeaders(); label.GetUpload() != 0 {
		o.Upload = formatID(label.GetUpload())
	}
}

// Object describes the version with an id, or with none the latest, which may be a delete marker.
func (v View) Object(objectKey, id string) (Object, error) {
	h, ver, err := v.findVersion(objectKey, id)
	if err != nil {
		return Object{}, err
	}
	return v.describe(h, ver)
}

func (v View) findVersion(objectKey, id string) (h history, ver version, err error) {
	if CheckKey(objectKey) == nil {
		if h, err = v.history(objectKey); err == nil {
			ver, err = v.version(h, id)
		}
	}
	if err == nil && ver.sequence == 0 {
		err = errs.New(errs.ErrNotFound, "there is no such object")
	}
	return h, ver, err
}
