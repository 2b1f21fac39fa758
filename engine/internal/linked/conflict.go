package linked

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what write-back does when an outsider, meaning any other user of the bucket, has changed a key first.

func dirOf(route filesys.Route) filesys.Ino {
	if len(route) == 1 {
		return filesys.Root
	}
	return route[len(route)-2].Ino
}

// renameForConflict leaves a key to the outsider's version, and gives the disk's own version another name beside it.
// It returns errRestart once it has.
func (j *job) renameForConflict(ino filesys.Ino, key string, known *record.Known) error {
	defer j.diskLoader().Expire()
	return j.editAndRestart(func(t *filesys.Txn) error {
		s, err := linkfs.StateOf(t.View, ino)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(s.Routes, func(route filesys.Route) bool { return linkfs.KeyOf(route) == key })
		if i < 0 {
			return nil
		}
		route := s.Routes[i]
		dir, name := dirOf(route), route[len(route)-1].Name
		newName, err := freeName(t, dir, route.Path())
		if err != nil {
			return err
		}
		j.queued = true
		if known != nil {
			j.forget(t, known)
		}
		if err := t.Rename(dir, name, dir, newName, vfs.RenameNoReplace); err != nil {
			return err
		}
		return linkfs.AddConflict(t, route.Path(), ino, newName)
	})
}

// editAndRestart makes a change that sessions can see, and returns errRestart once it has.
func (j *job) editAndRestart(operate func(*filesys.Txn) error) error {
	despiteFlags := func(t *filesys.Txn) error {
		t.IgnoresFlags = true
		return operate(t)
	}
	if err := j.editAs(Change{Effect: LocalChange}, despiteFlags); err != nil {
		return err
	}
	return errRestart
}

// avoidNameClash renames an inode if an outsider has made a folder with the name of our new object, or an object with
// the name of our new folder. A write's condition cannot detect that, and one of the two would be hidden. The caller
// holds the key's lock.
func (j *job) avoidNameClash(ino filesys.Ino, key string, known *record.Known) error {
	clashing, isFolder := strings.CutSuffix(key, "/")
	if !isFolder {
		clashing += "/"
	}
	if ours, err := j.known(clashing); ours != nil || err != nil {
		return err
	}
	exists, err := j.exists(j.ctx, clashing)
	if err != nil || !exists {
		return err
	}
	if ours, err := j.known(clashing); ours != nil || err != nil {
		return cmp.Or(err, errRestart)
	}
	return j.renameForConflict(ino, key, known)
}

// freeName returns an unused name for the losing side of a conflict. For "report.txt" it is like
// "report.conflict-20260102-150405.txt".
func freeName(t *filesys.Txn, dir filesys.Ino, key string) (string, error) {
	const longestExtension = 16
	folder, name := path.Split(key)
	extension := path.Ext(name)
	if extension == name || len(extension) > longestExtension {
		extension = ""
	}
	mark := ".conflict-" + t.Now.UTC().Format("20060102-150405")
	for suffix, n := mark+extension, 2; ; suffix, n = fmt.Sprintf("%s-%d%s", mark, n, extension), n+1 {
		stem := strings.TrimSuffix(name, extension)
		maxStem := max(0, min(filesys.MaxName, objectfs.MaxKey-len(folder))-len(suffix))
		candidate := strings.ToValidUTF8(stem[:min(len(stem), maxStem)], "") + suffix
		_, err := t.Lookup(dir, candidate)
		if errors.Is(err, errs.ErrNotFound) {
			return candidate, nil
		}
		if err != nil {
			return "", err
		}
	}
}

var errPartlyGone = errs.New(errs.ErrStale,
	"somebody else replaced or deleted the object that holds the rest of this file; save what was written to it, and "+
		"remove it")

// copyIn copies the inode's remote bytes into the tree. If an outsider has taken those away, a file with no bytes of
// its own is removed, since it was only the outsider's object under another name or mode.
func (j *job) copyIn() error {
	err := j.diskLoader().copyInAll(j.ctx, j.ino)
	if errors.Is(err, ErrGone) {
		err = j.copyInFromOtherObjects()
	}
	if !errors.Is(err, ErrGone) {
		return err
	}
	return j.editAndRestart(func(t *filesys.Txn) error {
		s, err := linkfs.StateOf(t.View, j.ino)
		if err != nil || s.Source == nil || len(s.Routes) == 0 {
			return err
		}
		object, route := s.Source.GetObject(), s.Routes[0]
		if !s.Extends(s.Source.GetChanges()) || s.Size != object.GetSize() || t.BeingWritten(j.ino) {
			return errPartlyGone
		}
		j.queued = true // The removal queues the file's directory, which may now need a marker.
		if err := t.Remove(dirOf(route), route[len(route)-1].Name, false); err != nil {
			return err
		}
		return linkfs.AddConflict(t, object.GetKey(), 0, "")
	})
}

// copyInAndRestart returns errRestart once the inode's remote bytes are in the tree.
func (j *job) copyInAndRestart() error {
	if err := j.copyIn(); err != nil {
		return err
	}
	return errRestart
}

// copyInFromOtherObjects copies what it can from the file's other objects, which a move has yet to delete, and then
// tries the source again.
func (j *job) copyInFromOtherObjects() error {
	s, err := j.stateOf(j.ino)
	if err != nil {
		return err
	}
	for _, key := range s.Keys {
		var spare *record.Plain
		err := j.edit(func(t *filesys.Txn) error {
			known, err := linkfs.Known(t.View, key)
			spare = nil
			if !s.Owns(known) || linkfs.IDOf(known.GetObject()) == linkfs.IDOf(s.Source.GetObject()) {
				return err
			}
			if s.Extends(known.GetChanges()) {
				spare = known.GetObject()
			}
			known.Since = 0 // Other states can no longer rely on the object's successor.
			linkfs.SetKnown(t, known)
			return nil
		})
		if err == nil && spare != nil {
			err = j.diskLoader().copyInFrom(j.ctx, j.ino, spare, 0, spare.GetSize())
		}
		if err != nil && !errors.Is(err, ErrGone) {
			return err
		}
	}
	return j.diskLoader().copyInAll(j.ctx, j.ino)
}
