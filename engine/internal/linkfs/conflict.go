package linkfs

import (
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/vfs"
)

const (
	maxConflicts = 256
	// conflictLifetime is how long a conflict is shown if it left no file for the user to deal with.
	conflictLifetime = 7 * 24 * time.Hour
)

// Conflict is a key that someone else changed in the bucket before the linked disk could write its own change.
type Conflict struct {
	Key string
	// KeptAs is the path of the disk's own version, if it had one.
	KeptAs string
	Time   time.Time
}

func conflictKey(objectKey string) []byte { return fskey.Named(0, fskey.Conflict, objectKey) }

// Conflicts returns the open conflicts, oldest first, and the keys of the resolved ones. A conflict is resolved once
// the file with the disk's version is renamed or removed.
func Conflicts(v filesys.View, now time.Time) (open []Conflict, resolved []string, err error) {
	err = v.Scan(conflictKey(""), fskey.End(0, fskey.Conflict), func(item tree.Item) (bool, error) {
		stored := &record.Conflict{}
		if err := record.Decode(item.Value, stored); err != nil {
			return false, err
		}
		keptAs, err := pathOfOurVersion(v, stored)
		if err != nil {
			return false, err
		}
		c := Conflict{Key: string(fskey.Suffix(item.Key)), KeptAs: keptAs, Time: time.Unix(0, stored.GetUnixNano())}
		if keptAs != "" || stored.GetInode() == 0 && now.Sub(c.Time) < conflictLifetime {
			open = append(open, c)
		} else {
			resolved = append(resolved, c.Key)
		}
		return true, nil
	})
	slices.SortStableFunc(open, func(a, b Conflict) int { return a.Time.Compare(b.Time) })
	return open, resolved, err
}

// pathOfOurVersion returns the path of the file that a conflict set aside, or "" if that no longer has its name.
func pathOfOurVersion(v filesys.View, c *record.Conflict) (path string, err error) {
	if c.GetInode() == 0 {
		return "", nil
	}
	routes, err := v.Routes(vfs.Ino(c.GetInode()))
	for _, r := range routes {
		if r[len(r)-1].Name == string(c.GetName()) {
			path = r.Path()
		}
	}
	return path, err
}

// AddConflict records a conflict, with the inode and the name of the disk's version if there is one. It drops the
// resolved conflicts, and the oldest open one if there are too many.
func AddConflict(t *filesys.Txn, objectKey string, ours vfs.Ino, name string) error {
	open, drop, err := Conflicts(t.View, t.Now)
	if err != nil {
		return err
	}
	if len(open) >= maxConflicts {
		drop = append(drop, open[0].Key)
	}
	for _, key := range drop {
		t.Batch.Delete(conflictKey(key))
	}
	stored := &record.Conflict{
		Version: record.Version, UnixNano: t.Now.UnixNano(), Inode: uint64(ours), Name: []byte(name),
	}
	t.Batch.Put(tree.Item{Key: conflictKey(objectKey), Value: record.Encode(stored)})
	return nil
}
