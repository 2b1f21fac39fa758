package store

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

// A replica learns that a write was committed only after the leader has acknowledged it. If other members have been put
// back to snapshots, such a write may be one that a later leader lacks. So before a replica drops a tail of its log
// that it cannot vouch for, it keeps a copy of itself, which opens like any replica's data directory.

const (
	keptDir = "kept"
	// keptTimeLayout names a copy, so that names sort by age.
	keptTimeLayout = "20060102T150405.000Z"
	KeptFor        = 7 * 24 * time.Hour
	maxKept        = 8
)

// keepCopy copies a replica's files, with the journal from one place on. Nothing may be writing to them. The journal's
// segments before the settled place never change again, and are linked.
func (d *dataDir) keepCopy(opts *Options, from, settled int64) error {
	folder := d.fs.PathJoin(d.root, keptDir)
	draft, path := d.fs.PathJoin(d.root, scratchDir), d.fs.PathJoin(folder, opts.Now().UTC().Format(keptTimeLayout))
	err := d.copyReplica(draft, from, settled)
	if err == nil {
		err = d.makeDirs(folder)
	}
	if err == nil {
		err = d.fs.Rename(draft, path)
	}
	if err == nil {
		err = journal.SyncDir(d.fs, folder)
	}
	if err != nil {
		return errs.New(errs.ErrFailed, "keep a copy of the replica, before it drops the end of its journal: %w",
			errors.Join(err, d.fs.RemoveAll(draft)))
	}
	opts.Log.Warn("this replica drops the end of its journal, which the rest of the cluster went on without. That is "+
		"usual after a crash, and loses no synced write unless other nodes were put back to snapshots. A copy is kept "+
		"for a week, and opens with --alone --read-only", "copy", path)
	d.expireCopies(opts)
	return nil
}

func (d *dataDir) copyReplica(to string, from, settled int64) error {
	if err := d.fs.RemoveAll(to); err != nil {
		return err
	}
	if err := d.copyJournalAndIndex(to, from, settled); err != nil {
		return err
	}
	names := []string{storeFile, replicaFile}
	if d.keys != nil {
		names = append(names, keyFiles[:]...)
	}
	for _, name := range names {
		if err := vfs.Copy(d.fs, d.fs.PathJoin(d.root, name), d.fs.PathJoin(to, name)); err != nil {
			return err
		}
	}
	return journal.SyncDir(d.fs, to)
}

// copyJournalAndIndex leaves out the segments before one place. It links the files that nothing writes to: the index's
// tables, and the segments before another place.
func (d *dataDir) copyJournalAndIndex(to string, from, settled int64) error {
	size := d.id.SegmentSize
	err := d.copyFolder(journalDir, to, func(name string) (wanted, immutable bool) {
		return !journal.EndsBy(name, size, from), journal.EndsBy(name, size, settled)
	})
	if err != nil {
		return err
	}
	return d.copyFolder(indexDir, to, func(name string) (wanted, immutable bool) {
		return true, strings.HasSuffix(name, ".sst")
	})
}

func (d *dataDir) copyFolder(name, to string, judge func(name string) (wanted, immutable bool)) error {
	source, target := d.fs.PathJoin(d.root, name), d.fs.PathJoin(to, name)
	files, err := d.fs.List(source)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := d.makeDirs(target); err != nil {
		return err
	}
	for _, file := range files {
		wanted, immutable := judge(file)
		if !wanted {
			continue
		}
		duplicate := vfs.Copy
		if immutable {
			duplicate = vfs.LinkOrCopy
		}
		if err := duplicate(d.fs, d.fs.PathJoin(source, file), d.fs.PathJoin(target, file)); err != nil {
			return err
		}
	}
	return journal.SyncDir(d.fs, target)
}

// expireCopies deletes the copies that are too old, and the oldest of too many.
func (d *dataDir) expireCopies(opts *Options) {
	folder := d.fs.PathJoin(d.root, keptDir)
	names, err := d.fs.List(folder)
	slices.Sort(names)
	for i, name := range names {
		made, notOurs := time.Parse(keptTimeLayout, name)
		if notOurs == nil && (opts.Now().Sub(made) > KeptFor || len(names)-i > maxKept) {
			err = errors.Join(err, d.fs.RemoveAll(d.fs.PathJoin(folder, name)))
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		opts.Log.Warn("old copies of this replica could not be deleted", "folder", folder, "error", err)
	}
}

func (d *dataDir) expireCopiesDaily(ctx context.Context, opts *Options) {
	for {
		select {
		case <-time.After(24 * time.Hour):
			d.expireCopies(opts)
		case <-ctx.Done():
			return
		}
	}
}
