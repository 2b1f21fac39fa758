package linked

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what write-back does when an outsider has come first.

func dirOf(route filesys.Route) filesys.Ino {
	if len(route) == 1 {
		return filesys.Root
	}
	return route[len(route)-2].Ino
}

// stepAside leaves a key to the outsider's version, and gives the disk's own another name beside it.
func (j *job) stepAside(ino filesys.Ino, key string, known *record.Known) error {
	defer j.diskVisitor().Expire()
	return cmp.Or(j.editAs(Change{Effect: Made}, func(t *filesys.Txn) error {
		s, err := linkfs.StateOf(t.View, ino)
		for _, route := range s.Routes {
			if linkfs.KeyOf(route) != key {
				continue
			}
			dir, name := dirOf(route), route[len(route)-1].Name
			aside, err := freeName(t, dir, route.Path())
			if j.queued = true; known != nil {
				j.forget(t, known)
			}
			return cmp.Or(err, t.Rename(dir, name, dir, aside, vfs.RenameNoReplace), linkfs.AddConflict(t, route.Path(), ino, aside))
		}
		return err
	}), errOvertaken)
}

// yieldToNamesake steps aside if an outsider has made a folder with the name of a new object, or an object with that
// of a new folder. No condition tells of those, and one of the two would be hidden. It holds the key.
func (j *job) yieldToNamesake(ino filesys.Ino, key string, known *record.Known) error {
	namesake, isFolder := strings.CutSuffix(key, "/")
	if !isFolder {
		namesake += "/"
	}
	if ours, err := j.known(namesake); ours != nil || err != nil {
		return err
	}
	there, err := j.exists(j.ctx, namesake)
	if err != nil || !there {
		return err
	} else if ours, err := j.known(namesake); ours != nil || err != nil {
		return cmp.Or(err, errOvertaken)
	}
	return j.stepAside(ino, key, known)
}

// freeName makes "report.conflict-20260102-150405.txt" of "report.txt".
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
		room := max(0, min(filesys.MaxName, objectfs.MaxKey-len(folder))-len(suffix))
		aside := strings.ToValidUTF8(stem[:min(len(stem), room)], "") + suffix
		if _, err := t.Lookup(dir, aside); errors.Is(err, errs.ErrNotFound) {
			return aside, nil
		} else if err != nil {
			return "", err
		}
	}
}

var errPartlyGone = errs.New(errs.ErrStale,
	"somebody else replaced or deleted the object that holds the rest of this file; save what was written to it, and remove it")

// takeIn copies the inode's remote bytes in. If an outsider has taken those away, a file with none of its own
// goes too, since it was only their object under another name or mode.
func (j *job) takeIn() error {
	err := j.diskVisitor().takeInAll(j.ctx, j.ino)
	if errors.Is(err, ErrGone) {
		err = j.takeInSpares()
	}
	if !errors.Is(err, ErrGone) {
		return err
	}
	return cmp.Or(j.editAs(Change{Effect: Made}, func(t *filesys.Txn) error {
		s, err := linkfs.StateOf(t.View, j.ino)
		if err != nil || s.Source == nil || len(s.Routes) == 0 {
			return err
		} else if object := s.Source.GetObject(); !s.Extends(s.Source.GetChanges()) || s.Size != object.GetSize() || t.BeingWritten(j.ino) {
			return errPartlyGone
		}
		route := s.Routes[0]
		j.queued = true // its directory, which may now need a marker
		return cmp.Or(t.Remove(dirOf(route), route[len(route)-1].Name, false), linkfs.AddConflict(t, s.Source.GetObject().GetKey(), 0, ""))
	}), errOvertaken)
}

// takeInSpares copies what it can from the file's other objects, which a move has yet to delete, and then the rest.
func (j *job) takeInSpares() error {
	s, err := j.standing(j.ino)
	if err != nil {
		return err
	}
	for _, key := range s.Keys {
		var spare *record.Plain
		err := j.edit(func(t *filesys.Txn) error {
			known, err := linkfs.Known(t.View, key)
			if spare = nil; !s.Owns(known) || linkfs.IDOf(known.GetObject()) == linkfs.IDOf(s.Source.GetObject()) {
				return err
			} else if s.Extends(known.GetChanges()) {
				spare = known.GetObject()
			}
			known.Since = 0 // other states can no longer rely on its successor
			linkfs.SetKnown(t, known)
			return nil
		})
		if err == nil && spare != nil {
			err = j.diskVisitor().takeInFrom(j.ctx, j.ino, spare, 0, spare.GetSize())
		}
		if err != nil && !errors.Is(err, ErrGone) {
			return err
		}
	}
	return j.diskVisitor().takeInAll(j.ctx, j.ino)
}
