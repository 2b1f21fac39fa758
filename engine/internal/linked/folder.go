package linked

import (
	"cmp"
	"strings"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file writes directories back. A folder needs no object, so most of this work makes no request.

// assignFolders assigns to each directory on a route the folder of its path, from the top down.
func (j *job) assignFolders(route filesys.Route) error {
	for i, e := range route {
		if err := j.withKey(linkfs.KeyOf(route[:i+1]), func(key string) error {
			return j.assignFolder(e.Ino, key)
		}); err != nil {
			return err
		}
	}
	return nil
}

// assignFolder makes a folder belong to a directory. It first imports whatever that directory, or the folder's previous
// directory, has yet to list, while the objects are still where those directories expect them. The caller holds the
// key's lock.
func (j *job) assignFolder(dir filesys.Ino, key string) error {
	known, err := j.known(key)
	if err != nil {
		return err
	}
	source, err := get(j.disk, func(v filesys.View) (*record.Source, error) { return linkfs.Source(v, dir) })
	if err != nil {
		return err
	}
	if filesys.Ino(known.GetInode()) == dir && source.GetObject().GetKey() == key {
		return nil
	}
	file, err := j.known(strings.TrimSuffix(key, "/"))
	if err != nil {
		return err
	}
	if file != nil && !j.allowNameClash {
		return errWaiting
	}
	for _, ino := range []filesys.Ino{dir, filesys.Ino(known.GetInode())} {
		if err := j.importAll(ino); err != nil {
			return err
		}
	}
	if known == nil {
		if err := j.avoidNameClash(dir, key, nil); err != nil {
			return err
		}
		if err := j.recordPrevious(j.ctx, key, nil); err != nil {
			return err
		}
	}
	began := j.diskLoader().beginCheck()
	defer j.diskLoader().listed(dir, began, 1, true)
	return j.edit(func(t *filesys.Txn) error { return j.recordAssignment(t, dir, key, source != nil) })
}

// recordAssignment makes the edit that assigns a folder to a directory. Moving is set if the directory had another
// folder before.
func (j *job) recordAssignment(t *filesys.Txn, dir filesys.Ino, key string, moving bool) error {
	at, err := linkfs.InodeAt(t.View, key)
	if err != nil {
		return err
	}
	if at != dir {
		return errRestart
	}
	known, err := linkfs.Known(t.View, key)
	if err != nil {
		return err
	}
	if known == nil {
		folder := j.folder(key)
		known = &record.Known{Object: folder, Look: linkfs.HashTraits(j.defaultTraits(folder))}
	} else {
		linkfs.DropKnown(t, known)
		if err := linkfs.QueueNow(t, filesys.Ino(known.GetInode())); err != nil {
			return err
		}
	}
	known.Inode = uint64(dir)
	j.queued = j.queued || moving
	j.advanced = true
	j.renames.add(dir, key)
	linkfs.SetKnown(t, known)
	linkfs.SetSource(t, dir, &record.Source{Object: j.folder(key), Listed: true, Moving: moving})
	j.watches.touch(key)
	return linkfs.QueueNow(t, dir)
}

// importAll gives a directory its attributes and a whole, fresh listing.
func (j *job) importAll(dir filesys.Ino) error {
	s, err := j.stateOf(dir)
	if err != nil || s.Source == nil || s.Links == 0 {
		return err
	}
	if s.Provisional {
		err = j.diskLoader().describe(j.ctx, dir)
	}
	if err != nil || s.Source.GetListed() && j.diskLoader().isFresh(dir) {
		return err
	}
	return j.diskLoader().await(j.ctx, wholeListing(dir), requestTimeout)
}

// putDirectory gives a directory the folder of its present path, with a marker if it needs one.
func (j *job) putDirectory(route filesys.Route) error {
	if err := j.assignFolders(route); err != nil {
		return err
	}
	if err := j.queueEntries(linkfs.KeyOf(route)); err != nil {
		return err
	}
	return j.withKey(linkfs.KeyOf(route), j.putMarker)
}

// queueEntries adds to the queue all that a directory has taken along to a new folder.
func (j *job) queueEntries(key string) (err error) {
	for after, more := filesys.Cookie(0), true; more && err == nil; {
		var entries []filesys.DirEntry
		err = j.edit(func(t *filesys.Txn) error {
			source, err := linkfs.Source(t.View, j.ino)
			entries = nil
			if err != nil || !source.GetMoving() {
				return err
			}
			if source.GetObject().GetKey() != key {
				return errRestart
			}
			entries, err = t.ReadDir(j.ino, after, queueBatch)
			if err != nil {
				return err
			}
			if len(entries) < queueBatch {
				source.Moving = false
				linkfs.SetSource(t, j.ino, source)
			}
			for _, e := range entries {
				j.queued = true
				if err := linkfs.QueueNow(t, e.Ino); err != nil {
					return err
				}
			}
			return nil
		})
		more = len(entries) == queueBatch
		if more {
			after = entries[len(entries)-1].Cookie
		}
	}
	return err
}

// lacksMarker reports whether nothing in the bucket shows an empty directory.
func lacksMarker(s linkfs.InodeState, known *record.Known) bool {
	return s.Size == 0 && known.GetObject().GetTag() == ""
}

// putMarker writes a directory's marker, which is an empty object with the folder's key. It does so if the directory
// is empty, if its attributes are not those in the bucket, or if it had a marker before it moved. The caller holds the
// key's lock.
func (j *job) putMarker(key string) error {
	s, err := j.stateOf(j.ino)
	if err != nil {
		return err
	}
	if s.Size == 0 && !s.Source.GetListed() {
		return j.listAndRestart()
	}
	known, err := j.known(key)
	if err != nil {
		return err
	}
	if !s.Wants(key) || !s.Owns(known) {
		return errRestart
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
	if current == nil || current.Size == 0 { // A marker with content is somebody's data, and is left alone.
		w := backends.Write{Key: key, Body: backends.Text(""), When: conditionFor(current)}
		w.Headers.ContentType = "application/x-directory"
		if earlier := cmp.Or(current, former); earlier != nil {
			w.Properties = *earlier.Properties
		}
		w.Properties = j.withTraits(w.Properties, traits, true)
		if err := j.beforeMarkerChanges(known, current); err != nil {
			return err
		}
		stored, err := j.bucket.write(j.ctx, w)
		current = &stored
		if err != nil {
			return err
		}
	}
	known.Object, known.Look = plainOf(*current), linkfs.HashTraits(traits)
	return j.setKnown(known)
}

// listAndRestart is for a directory that may only seem empty, since it has never been listed. It returns errRestart
// once the directory has an entry, or is known to have none.
func (j *job) listAndRestart() error {
	if err := j.diskLoader().list(j.ctx, j.ino, 1); err != nil {
		return err
	}
	s, err := j.stateOf(j.ino)
	if err != nil {
		return err
	}
	if s.Size == 0 {
		if err := j.importAll(j.ino); err != nil {
			return err
		}
	}
	return errRestart
}

// formerMarker returns the marker that a directory has left behind in another folder, or nil.
func (j *job) formerMarker(s linkfs.InodeState, key string) (*backends.Entry, error) {
	for _, other := range s.Keys {
		known, err := j.known(other)
		if err != nil {
			return nil, err
		}
		if other != key && s.Owns(known) && known.GetObject().GetTag() != "" {
			return j.bucket.describe(j.ctx, other)
		}
	}
	return nil, nil
}

// beforeMarkerChanges makes durable what other states need of a marker. It also forgets the marker's attributes, so
// that the marker is written again if the reply is lost.
func (j *job) beforeMarkerChanges(known *record.Known, current *backends.Entry) error {
	key := known.GetObject().GetKey()
	known.Look = 0
	if err := j.setKnown(known); err != nil {
		return err
	}
	held := j.provisional(j.folder(key)).Plain
	if current != nil {
		held = j.fromMetadata(*current).Plain
	}
	if err := j.recordPrevious(j.ctx, key, held); err != nil {
		return err
	}
	return j.host.Sync()
}

// removeFolder gives up a folder that the directory has left, once everything in the folder has left too.
func (j *job) removeFolder(key string) error {
	nextOwner, err := get(j.disk, func(v filesys.View) (filesys.Route, error) {
		ino, err := linkfs.InodeAt(v, key)
		if ino == 0 || ino == j.ino {
			return nil, err
		}
		return v.Route(ino)
	})
	if err == nil {
		err = j.assignFolders(nextOwner)
	}
	if err != nil {
		return err
	}
	return j.withKey(key, j.removeMarker)
}

func (j *job) removeMarker(key string) error {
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
	if err == nil {
		err = j.removeHadoopMarker(key)
	}
	if err != nil {
		return err
	}
	return j.edit(func(t *filesys.Txn) error { j.forget(t, known); return nil })
}
