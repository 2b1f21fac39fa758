package filesys

import (
	"bytes"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file holds the rules for one item, whatever else is in its tree. The messages that objectfs and linkfs store are
// not audited. Their readers check them.

// shape is what the items of one kind have in common.
type shape struct {
	unowned              bool // stored under inode 0
	linked               bool // only in a tree that shows a linked bucket
	minSuffix, maxSuffix int
	noValue              bool
	maxData              int64 // the longest range that an item may have in place of a value
}

const (
	numberLen = 8
	// maxMetadata has room for the list of an object's 10,000 parts.
	maxMetadata = 16 << 20
)

// shapes has an element for each kind that the tree of a disk or a checkpoint may hold.
var shapes = map[fskey.Kind]shape{
	fskey.Inode:   {},
	fskey.Parent:  {minSuffix: 2 * numberLen, maxSuffix: 2 * numberLen, noValue: true},
	fskey.Target:  {maxData: MaxTarget},
	fskey.Xattr:   {minSuffix: 1, maxSuffix: MaxName, maxData: MaxXattr},
	fskey.Name:    {maxSuffix: MaxName},
	fskey.Listing: {minSuffix: numberLen, maxSuffix: numberLen},
	fskey.Extent:  {minSuffix: numberLen, maxSuffix: numberLen, maxData: MaxFileSize},
	fskey.Orphan:  {unowned: true, minSuffix: numberLen, maxSuffix: numberLen, noValue: true},
	fskey.Depth:   {},
	fskey.Stamp:   {},

	fskey.Metadata:    {minSuffix: 1, maxSuffix: 1, maxData: maxMetadata},
	fskey.Part:        {minSuffix: numberLen, maxSuffix: numberLen},
	fskey.Version:     {unowned: true, maxSuffix: tree.MaxKey},
	fskey.NullVersion: {unowned: true, maxSuffix: tree.MaxKey},
	fskey.Upload:      {unowned: true, maxSuffix: tree.MaxKey},
	fskey.Lock:        {unowned: true, minSuffix: 3 * numberLen, maxSuffix: 3 * numberLen, noValue: true},

	fskey.Known:     {unowned: true, linked: true, maxSuffix: tree.MaxKey},
	fskey.InodeKey:  {unowned: true, linked: true, minSuffix: numberLen, maxSuffix: tree.MaxKey, noValue: true},
	fskey.Pending:   {unowned: true, linked: true, minSuffix: numberLen, maxSuffix: numberLen},
	fskey.Conflict:  {unowned: true, linked: true, maxSuffix: tree.MaxKey},
	fskey.Uncertain: {unowned: true, linked: true, maxSuffix: tree.MaxKey},
	fskey.Source:    {maxSuffix: tree.MaxKey}, // Some outlast the link: see checkSource.
}

func blobLen(item tree.Item) int64 { return int64(len(item.Value)) + item.Data.Len }

func (a *Audit) checkShape(item tree.Item) {
	if problem := a.problemWith(item); problem != "" {
		a.fail(errs.New(errs.ErrDamaged, "an item of kind %d under inode %d %s",
			fskey.KindOf(item.Key), Owner(item.Key), problem))
	}
}

// problemWith returns what is wrong with an item's shape, or "".
func (a *Audit) problemWith(item tree.Item) string {
	ino, kind := Owner(item.Key), fskey.KindOf(item.Key)
	s, known := shapes[kind]
	if !known {
		return "is of no kind that a disk holds"
	}
	suffix := fskey.Suffix(item.Key)
	switch {
	case s.unowned != (ino == 0) || kind == fskey.Depth && ino != Root:
		return "does not belong there"
	case s.linked && !a.change.Linked:
		return "is about a linked bucket, but the disk has none"
	case len(suffix) < s.minSuffix || len(suffix) > s.maxSuffix:
		return "has a malformed key"
	case len(item.Value) > 0 && (s.noValue || item.Data.Len > 0):
		return "cannot have a value"
	case item.Data.Len > s.maxData:
		return "has too much data"
	case kind == fskey.Xattr && checkXattrName(string(suffix)) != nil:
		return "has an impossible name of an attribute"
	case kind == fskey.Target && (blobLen(item) == 0 || bytes.IndexByte(item.Value, 0) >= 0):
		return "has an impossible link target"
	case kind == fskey.Stamp && !isStamp(item.Value):
		return "has a malformed stamp of a merge"
	}
	return ""
}

func isStamp(value []byte) bool {
	_, _, err := decodeStamp(value)
	return err == nil
}
