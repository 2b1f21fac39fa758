package store

import (
	"errors"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A backup that is copied over a data directory keeps the directory's inodes, so it does not look like a copy, and it
// leaves newer files among its own. To notice that, each start is counted twice: in the owner file, which such a copy
// overwrites, and in the name of an empty marker file, which it leaves behind.

const startMarkerPrefix = "start."

// startMarkers returns the numbers of the markers, by name.
func (d *dataDir) startMarkers() (map[string]uint64, error) {
	names, err := d.fs.List(d.root)
	markers := map[string]uint64{}
	for _, name := range names {
		suffix, isMarker := strings.CutPrefix(name, startMarkerPrefix)
		if number, err := strconv.ParseUint(suffix, 10, 64); isMarker && err == nil {
			markers[name] = number
		}
	}
	return markers, err
}

// requireUnmixed refuses a directory over which an older copy of itself has been written.
func (d *dataDir) requireUnmixed(opts *Options) error {
	starts := d.owner.state().GetStarts()
	if starts == 0 || opts.ReadOnly || opts.Salvage {
		return nil
	}
	markers, err := d.startMarkers()
	if err != nil {
		return errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	for _, number := range markers {
		if number > starts {
			return errs.New(errs.ErrDamaged, "a backup has been copied over %s, which now mixes old files with newer "+
				"ones; restore the backup into an empty directory instead, or pass --salvage if it is gone", d.root)
		}
	}
	return nil
}

// countStart does not fail the start, which must work on a full host disk.
func (d *dataDir) countStart(opts *Options) {
	if opts.ReadOnly {
		return
	}
	if err := d.writeStartMarker(); err != nil {
		opts.Log.Warn("the data directory does not record this start", "error", err)
	}
}

// writeStartMarker raises the owner file's count first, so that no crash leaves a marker ahead of it.
func (d *dataDir) writeStartMarker() error {
	markers, err := d.startMarkers()
	if err != nil {
		return err
	}
	last := d.owner.state().GetStarts()
	for _, number := range markers {
		last = max(last, number)
	}
	if err := d.owner.update(func(next *record.Owner) { next.Starts = last + 1 }); err != nil {
		return err
	}
	path := d.fs.PathJoin(d.root, startMarkerPrefix+strconv.FormatUint(last+1, 10))
	marker, err := d.fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	err = marker.Close()
	for name := range markers {
		err = errors.Join(err, d.fs.Remove(d.fs.PathJoin(d.root, name)))
	}
	return errors.Join(err, journal.SyncDir(d.fs, d.root))
}
