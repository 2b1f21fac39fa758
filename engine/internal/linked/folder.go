package linked

import (
	"cmp"
	"strings"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file writes directories back. A folder needs no object, so most of it makes no request.

// placeFolders gives each directory on a route the folder of its path, from the top down.
func (j *job) placeFolders(route filesys.Route) error {
	for i, e := range route {
		if err := j.withKey(linkfs.KeyOf(route[:i+1]), func(key string) error { return j.claim(e.Ino, key) }); err != nil {
			return err
		}
	}
	return nil
}

// claim makes a folder a directory's. Whatever that, or the folder's last directory, has yet to list is listed
// first, while it is still where they expect it. So is what others have changed there.
func (j *job) claim(dir filesys.Ino, key string) error {
	known, errKnown := j.known(key)
	source, errSource := get(j.disk, func(v filesys.View) (*record.Source, error) { return linkfs.Source(v, dir) })
	if err := cmp.Or(errKnown, errSource); err != nil || filesys.Ino(known.GetInode()) == dir && source.GetObject().GetKey() == key {
		return err
	} else if file, err := j.known(strings.TrimSuffix(key, "/")); err != nil || file != nil && !j.impatient {
		return cmp.Or(err, errWaiting)
	}
	for _, ino := range []filesys.Ino{dir, filesys.Ino(known.GetInode())} {
		if err := j.visitWholly(ino); err != nil {
			return err
		}
	}
	if known == nil {
		if err := j.yieldToNamesake(dir, key, nil); err != nil {
			return err
		} else if err := j.remember(j.ctx, key, nil); err != nil {
			return err
		}
	}
	began := j.diskVisitor().beginCheck()
	defer j.diskVisitor().listed(dir, began, 1, true)
	return j.edit(func(t *filesys.Txn) error {
		if at, err := linkfs.InodeAt(t.View, key); at != dir {
			return cmp.Or(err, errOvertaken)
		}
		folder := j.folder(key)
		claimed, err := linkfs.Known(t.View, key)
		if claimed == nil {
			claimed = &record.Known{Object: folder, Look: linkfs.HashTraits(j.defaultTraits(folder))}
		} else {
			linkfs.DropKnown(t, claimed)
			err = linkfs.QueueNow(t, filesys.Ino(claimed.GetInode()))
		}
		claimed.Inode, j.queued = uint64(dir), j.queued || source != nil
		j.advanced = true
		j.chase.follow(dir, key)
		linkfs.SetKnown(t, claimed)
		linkfs.SetSource(t, dir, &record.Source{Object: j.folder(key), Listed: true, Moving: source != nil})
		j.watches.touch(key)
		return cmp.Or(err, linkfs.QueueNow(t, dir))
	})
}

func (j *job) visitWholly(dir filesys.Ino) error {
	s, err := j.standing(dir)
	if err != nil || s.Source == nil || s.Links == 0 {
		return err
	} else if s.Provisional {
		err = j.diskVisitor().describe(j.ctx, dir)
	}
	if err != nil || s.Source.GetListed() && j.diskVisitor().isFresh(dir) {
		return err
	}
	return j.diskVisitor().await(j.ctx, errand{filesys.NeedListing, place{dir: dir}, 0}, patience)
}

// placeDirectory is the part of a directory's own job that is about where it is now.
func (j *job) placeDirectory(route filesys.Route) error {
	if err := j.placeFolders(route); err != nil {
		return err
	} else if err := j.queueEntries(linkfs.KeyOf(route)); err != nil {
		return err
	}
	return j.withKey(linkfs.KeyOf(route), j.mark)
}

// queueEntries adds to the queue all that a directory has taken along to a new folder.
func (j *job) queueEntries(key string) (err error) {
	for after, more := filesys.Cookie(0), true; more && err == nil; {
		var entries []filesys.DirEntry
		err = j.edit(func(t *filesys.Txn) error {
			source, err := linkfs.Source(t.View, j.ino)
			if entries = nil; err != nil || !source.GetMoving() {
				return err
			} else if source.GetObject().GetKey() != key {
				return errOvertaken
			} else if entries, err = t.ReadDir(j.ino, after, queueBatch); len(entries) < queueBatch {
				source.Moving = false
				linkfs.SetSource(t, j.ino, source)
			}
			for _, e := range entries {
				err, j.queued = cmp.Or(err, linkfs.QueueNow(t, e.Ino)), true
			}
			return err
		})
		if more = len(entries) == queueBatch; more {
			after = entries[len(entries)-1].Cookie
		}
	}
	return err
}

// lacksMarker reports whether nothing in the bucket shows an empty directory.
func lacksMarker(s linkfs.InodeState, known *record.Known) bool {
	return s.Size == 0 && known.GetObject().GetTag() == ""
}

// mark writes a directory's marker if it is empty, if its traits are not those in the bucket, or if it had one
// where it came from. It holds the key.
func (j *job) mark(key string) error {
	s, err := j.standing(j.ino)
	if err == nil && s.Size == 0 && !s.Source.GetListed() { // it may only seem empty
		err = j.diskVisitor().list(j.ctx, j.ino, 1)
		if s, _ = j.standing(j.ino); err == nil && s.Size == 0 {
			err = j.visitWholly(j.ino)
		}
		return cmp.Or(err, errOvertaken)
	}
	known, failure := j.known(key)
	if err = cmp.Or(err, failure); err != nil || !s.Wants(key) || !s.Owns(known) {
		return cmp.Or(err, errOvertaken)
	}
	former, err := j.formerMarker(s, key)
	if err != nil || s.Matches(known) && !lacksMarker(s, known) && (former == nil || known.GetObject().GetTag() != "") {
		return err
	}

	current, err := j.bucket.describe(j.ctx, key)
	if err != nil {
		return err
	}
	traits := linkfs.TraitsOf(s.Attr)
	if current == nil || current.Size == 0 { // one with content is somebody's data
		w := backends.Write{Key: key, Body: backends.Text(""), When: backends.Condition{Absent: current == nil, Version: backends.Version(tagOf(current))}}
		if w.Headers.ContentType = "application/x-directory"; cmp.Or(current, former) != nil {
			w.Properties = *cmp.Or(current, former).Properties
		}
		w.Properties = withTraits(w.Properties, traits, true)
		if err := j.beforeMarkerChanges(known, current); err != nil {
			return err
		}
		stored, err := j.bucket.write(j.ctx, w)
		if current = &stored; err != nil {
			return err
		}
	}
	known.Object, known.Look = plainOf(*current), linkfs.HashTraits(traits)
	return j.setKnown(known)
}

// formerMarker returns one that a directory has left behind, or nil.
func (j *job) formerMarker(s linkfs.InodeState, key string) (*backends.Entry, error) {
	for _, other := range s.Keys {
		if known, err := j.known(other); err != nil {
			return nil, err
		} else if other != key && s.Owns(known) && known.GetObject().GetTag() != "" {
			return j.bucket.describe(j.ctx, other)
		}
	}
	return nil, nil
}

// beforeMarkerChanges also forgets the marker's traits, so that it is written again if the reply is lost.
func (j *job) beforeMarkerChanges(known *record.Known, current *backends.Entry) error {
	key := known.GetObject().GetKey()
	known.Look = 0
	if err := j.setKnown(known); err != nil {
		return err
	}
	held := j.sketch(j.folder(key)).Plain
	if current != nil {
		held = j.found(*current).Plain
	}
	if err := j.remember(j.ctx, key, held); err != nil {
		return err
	}
	return j.host.Sync()
}

// removeFolder gives up a folder that the directory has left, once all that was in it has.
func (j *job) removeFolder(key string) error {
	heir, err := get(j.disk, func(v filesys.View) (filesys.Route, error) {
		ino, err := linkfs.InodeAt(v, key)
		if ino == 0 || ino == j.ino {
			return nil, err
		}
		return v.Route(ino)
	})
	if err == nil {
		err = j.placeFolders(heir)
	}
	if err != nil {
		return err
	}
	return j.withKey(key, j.unmark)
}

func (j *job) unmark(key string) error {
	if ours, err := j.mayVacate(key); !ours {
		return err
	}
	inside, err := get(j.disk, func(v filesys.View) ([]string, error) { return linkfs.KnownIn(v, key, "", 1) })
	if err != nil || len(inside) > 0 {
		return cmp.Or(err, errWaiting)
	}
	known, err := j.known(key)
	if known == nil {
		return err
	}
	current, err := j.bucket.describe(j.ctx, key)
	if err == nil {
		err = j.beforeMarkerChanges(known, current)
	}
	if err == nil && current != nil && current.Size == 0 {
		err = j.delete(current)
	}
	if err != nil {
		return err
	}
	return j.edit(func(t *filesys.Txn) error { j.forget(t, known); return nil })
}
