package linked

import (
	"context"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

var (
	// errRestart starts a job again, since the disk or the bucket has changed under it.
	errRestart = errors.New("the disk or the bucket changed during write-back")
	// errWaiting leaves an inode in the queue, until another inode's job has freed what it needs.
	errWaiting = errors.New("write-back is waiting for another file")
)

// job makes the bucket match one inode: it puts the keys that the inode should have, and then removes those
// that it should not. Each step goes by what the tree says then, so a job can stop anywhere and start again.
type job struct {
	*Link
	ctx  context.Context
	disk Disk
	ino  filesys.Ino
	// renames counts the directory moves of a Flush. It is nil for a job in the background.
	renames *renameCounter
	// allowNameClash lets an object and a folder have the same name for a while, which some stores show badly.
	allowNameClash bool
	queued         bool // the present edit has added other inodes to the queue
	advanced       bool // the job has taken a key, or given one up
}

func (j *job) run() error {
	const tries = 6
	for range tries {
		s, err := j.stateOf(j.ino)
		if err == nil && s.Provisional {
			err = j.diskLoader().await(j.ctx, importRequest{need: filesys.NeedAttrs, dirent: dirent{dir: j.ino}},
				requestTimeout)
			if err == nil {
				continue
			}
		} else if err == nil {
			err = j.reconcile(s)
		}
		if !errors.Is(err, errRestart) && !errors.Is(err, backends.ErrCondition) {
			return withPath(s, err)
		}
	}
	return errWaiting
}

func (j *job) reconcile(s linkfs.InodeState) error {
	for _, key := range s.Keys {
		if err := j.withKey(key, j.resolveLostWrite); err != nil {
			return err
		}
	}
	for _, route := range s.Routes {
		if err := j.putRoute(route); err != nil {
			return err
		}
	}
	var waiting error
	for _, key := range slices.Backward(s.Keys) { // One folder that the inode has left may be inside another.
		if s.Wants(key) {
			continue
		}
		if err := j.vacate(key); errors.Is(err, errWaiting) {
			waiting = err // The file that it waits for may itself wait for one of the remaining keys.
		} else if err != nil {
			return err
		}
	}
	if waiting != nil {
		return waiting
	}
	return j.edit(j.finish)
}

func (j *job) putRoute(route filesys.Route) error {
	key := linkfs.KeyOf(route)
	if err := objectfs.CheckKey(key); err != nil {
		return err
	}
	if linkfs.IsFolder(key) {
		return j.putDirectory(route)
	}
	if err := j.assignFolders(route[:len(route)-1]); err != nil {
		return err
	}
	return j.withKey(key, j.put)
}

func (j *job) vacate(key string) error {
	if linkfs.IsFolder(key) {
		return j.removeFolder(key)
	}
	return j.withKey(key, j.remove)
}

// finish takes the inode out of the queue, unless it has changed again.
func (j *job) finish(t *filesys.Txn) error {
	s, err := linkfs.StateOf(t.View, j.ino)
	if err != nil || len(s.Keys) != len(s.Routes) || s.Source.GetMoving() && len(s.Routes) > 0 {
		return err
	}
	for _, route := range s.Routes {
		known, err := linkfs.Known(t.View, linkfs.KeyOf(route))
		if !s.Matches(known) || known.GetNonce() != "" || s.IsDir() && lacksMarker(s, known) {
			return err
		}
	}
	linkfs.Dequeue(t, j.ino)
	return nil
}

func (j *job) withKey(key string, work func(key string) error) error {
	if err := j.writer.keys.lock(j.ctx, key); err != nil {
		return err
	}
	defer j.writer.keys.unlock(key)
	return work(key)
}

func (j *job) edit(operate func(*filesys.Txn) error) error { return j.editAs(Change{}, operate) }

func (j *job) editAs(c Change, operate func(*filesys.Txn) error) error {
	err := j.disk.Edit(j.ctx, c, operate)
	if j.queued {
		j.writer.queueEdits.Add(1)
	}
	j.queued = false
	return err
}

func (j *job) stateOf(ino filesys.Ino) (linkfs.InodeState, error) {
	return get(j.disk, func(v filesys.View) (linkfs.InodeState, error) { return linkfs.StateOf(v, ino) })
}

func (j *job) known(key string) (*record.Known, error) {
	return get(j.disk, func(v filesys.View) (*record.Known, error) { return linkfs.Known(v, key) })
}

func (j *job) setKnown(known *record.Known) error {
	return j.edit(func(t *filesys.Txn) error {
		linkfs.SetKnown(t, known)
		j.watches.touch(known.GetObject().GetKey())
		return nil
	})
}

// isInBucket reports whether an inode's file is in the bucket under a key that it should have, or needs no key.
func isInBucket(v filesys.View, s linkfs.InodeState) (bool, error) {
	for _, route := range s.Routes {
		if known, err := linkfs.Known(v, linkfs.KeyOf(route)); s.Owns(known) || err != nil {
			return err == nil, err
		}
	}
	return len(s.Routes) == 0, nil
}

// forget drops what the disk knew of a key that it has left.
func (j *job) forget(t *filesys.Txn, known *record.Known) {
	j.advanced = true
	linkfs.DropKnown(t, known)
	linkfs.RemoveInodeKey(t, j.ino, known.GetObject().GetKey())
	j.watches.touch(known.GetObject().GetKey())
}
