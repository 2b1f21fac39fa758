package filesys

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// The write-back queue is a set of inodes, some of which are gone. What to do for one follows from its Standing.

// Pending is an inode in the queue.
type Pending struct {
	Ino     Ino
	Changed time.Time
}

func pendingKey(ino Ino) []byte { return key(0, kindPending, uint64(ino)) }

// Queue adds an inode to the queue, as one that has just changed.
func (t *Txn) Queue(ino Ino) {
	t.batch.Put(tree.Item{Key: pendingKey(ino), Value: binary.AppendVarint(nil, t.Now.UnixMilli())})
}

// QueueNow adds an inode that need not wait to settle, unless it is there already.
func (t *Txn) QueueNow(ino Ino) error {
	queued, err := t.IsQueued(ino)
	if !queued {
		t.batch.Put(tree.Item{Key: pendingKey(ino)})
	}
	return err
}

// IsQueued reports whether the queue has an inode.
func (v View) IsQueued(ino Ino) (bool, error) {
	_, queued, err := v.Tree.Get(pendingKey(ino))
	return queued, err
}

// Dequeue removes one.
func (t *Txn) Dequeue(ino Ino) { t.batch.Delete(pendingKey(ino)) }

// Queued returns up to limit of the queue's inodes that follow a given one.
func (v View) Queued(after Ino, limit int) (queue []Pending, err error) {
	err = v.Tree.Scan(pendingKey(after+1), key(0, kindPending+1), func(item tree.Item) bool {
		at, _ := binary.Varint(item.Value)
		queue = append(queue, Pending{Ino(number(item.Key, 0)), time.UnixMilli(at)})
		return len(queue) < limit
	})
	return queue, err
}

// Standing is how an inode relates to the bucket. Its Mode is zero if it is gone.
type Standing struct {
	Attr
	Changes uint64
	Sketch  bool
	Source  *record.Source
	// Routes lead to the keys that it should have, and Placed are those that it has or is being given.
	Routes []Route
	Placed []string

	rewritten uint64
}

func (n *inode) standing() Standing {
	return Standing{Attr: n.Attr, Changes: n.changes, Sketch: n.sketch, rewritten: n.rewritten}
}

// Key is that of the object which a route leads to.
func (r Route) Key() string {
	if len(r) > 0 && r[len(r)-1].IsDir() {
		return r.Path() + "/"
	}
	return r.Path()
}

// Standing returns an inode's.
func (v View) Standing(ino Ino) (s Standing, err error) {
	var n inode
	if err := v.load(ino, &n); err != nil && !errors.Is(err, errs.ErrStale) {
		return s, err
	}
	n.Ino = ino
	s = n.standing()
	s.Source, err = v.Source(ino)
	err = cmp.Or(err, v.Tree.Scan(key(0, kindPlaced, uint64(ino)), key(0, kindPlaced, uint64(ino)+1), func(item tree.Item) bool {
		s.Placed = append(s.Placed, string(item.Key[prefixLen+8:]))
		return true
	}))
	if err == nil && hasObject(s.Type()) {
		s.Routes, err = v.routes(ino)
	}
	return s, err
}

func (v View) routes(ino Ino) (routes []Route, err error) {
	var broken error
	err = v.scanKind(ino, kindParent, func(item tree.Item) bool {
		dir := Ino(number(item.Key, 0))
		route, errRoute := v.Route(dir)
		e, errEntry := v.entryAt(dir, Cookie(number(item.Key, 1)))
		routes, broken = append(routes, append(route, e)), cmp.Or(errRoute, errEntry)
		return broken == nil
	})
	return routes, cmp.Or(err, broken)
}

// Wants reports whether the inode should have a key.
func (s Standing) Wants(objectKey string) bool {
	return slices.ContainsFunc(s.Routes, func(r Route) bool { return r.Key() == objectKey })
}

// Extends reports whether the file still starts with all that it held at one of its changes.
func (s Standing) Extends(changes uint64) bool { return s.rewritten <= changes }

// Owns reports whether a key has an object or a folder that was made for the inode, or that it was made from.
func (s Standing) Owns(known *record.Known) bool {
	return known != nil && Ino(known.GetInode()) == s.Ino && (s.IsDir() || known.GetObject().GetTag() != "")
}

// Matches reports whether that object is all that the inode now is.
func (s Standing) Matches(known *record.Known) bool {
	return s.Owns(known) && known.GetLook() == Look(TraitsOf(s.Attr)) &&
		(s.IsDir() || s.Extends(known.GetChanges()) && s.Size == known.GetObject().GetSize())
}

// At returns the entry that a key leads to, if it is of the key's kind.
func (v View) At(objectKey string) (Ino, error) {
	p, err := v.locate(objectKey)
	switch {
	case err != nil || len(p.missing) > 0:
		return 0, err
	case IsFolder(objectKey):
		return p.dir(), nil
	case p.entry.IsDir() || !hasObject(p.entry.Type):
		return 0, nil
	}
	return p.entry.Ino, nil
}

// Headers returns those that a file was stored with over S3, unless it has been written since.
func (v View) Headers(ino Ino) (Facets, error) {
	l, err := v.loadLabelled(ino)
	if err != nil {
		return Facets{}, err
	}
	return v.Facets(Object{ino: ino, hasHeaders: l.label.GetHeaders()})
}

const (
	maxConflicts = 256
	// conflictTime is how long one is shown that left no file to deal with.
	conflictTime = 7 * 24 * time.Hour
)

// Conflict is a key that an outsider changed before the linked disk could.
type Conflict struct {
	Key string
	// KeptAs is the path of the disk's own version, if it had one.
	KeptAs string
	Time   time.Time
}

// Conflicts returns those that still matter, oldest first, and the keys of the rest. One is resolved once
// the file with the disk's version is renamed or removed.
func (v View) Conflicts(now time.Time) (open []Conflict, resolved []string, err error) {
	var broken error
	err = v.scanKind(0, kindConflict, func(item tree.Item) bool {
		stored := &record.Conflict{}
		if broken = record.Decode(item.Value, stored); broken != nil {
			return false
		}
		c := Conflict{Key: string(item.Key[prefixLen:]), Time: time.Unix(0, stored.GetUnixNano())}
		var routes []Route
		if stored.GetInode() != 0 {
			routes, broken = v.routes(Ino(stored.GetInode()))
		}
		for _, r := range routes {
			if r[len(r)-1].Name == string(stored.GetName()) {
				c.KeptAs = r.Path()
			}
		}
		if c.KeptAs != "" || stored.GetInode() == 0 && now.Sub(c.Time) < conflictTime {
			open = append(open, c)
		} else {
			resolved = append(resolved, c.Key)
		}
		return broken == nil
	})
	slices.SortStableFunc(open, func(a, b Conflict) int { return a.Time.Compare(b.Time) })
	return open, resolved, cmp.Or(err, broken)
}

// AddConflict notes one, and the inode and the name of the disk's version if there is one.
func (t *Txn) AddConflict(objectKey string, ours Ino, name string) error {
	open, drop, err := t.Conflicts(t.Now)
	if len(open) >= maxConflicts {
		drop = append(drop, open[0].Key)
	}
	for _, k := range drop {
		t.batch.Delete(namedKey(0, kindConflict, k))
	}
	stored := &record.Conflict{Version: record.Version, UnixNano: t.Now.UnixNano(), Inode: uint64(ours), Name: []byte(name)}
	t.batch.Put(tree.Item{Key: namedKey(0, kindConflict, objectKey), Value: encode(stored)})
	return err
}
