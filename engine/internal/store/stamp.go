package store

import (
	"errors"
	"strconv"
	"strings"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A backup that is copied over a data directory keeps the directory's inodes, so it does not look like a copy, and it
// leaves newer files among its own. To notice that, the directory is stamped with a rising number whenever it has
// changed. The number goes in the owner file, which such a copy overwrites, and in the name of an empty file, which the
// copy leaves behind.

const stampPrefix = "stamp."

// stampFiles returns the number of each stamp file, by name.
func (d *dataDir) stampFiles() (map[string]uint64, error) {
	names, err := d.fs.List(d.root)
	stamps := map[string]uint64{}
	for _, name := range names {
		suffix, isStamp := strings.CutPrefix(name, stampPrefix)
		if number, err := strconv.ParseUint(suffix, 10, 64); isStamp && err == nil {
			stamps[name] = number
		}
	}
	return stamps, err
}

// requireNotOverwritten refuses a directory over which an older copy of itself has been written.
func (d *dataDir) requireNotOverwritten(opts *Options) error {
	known := d.owner.state()
	recorded := known.GetStamp()
	isOfRelease1 := known.GetVersion() == 0 && len(known.GetTokens()) > 0
	if recorded == 0 && !isOfRelease1 || opts.ReadOnly || opts.Salvage {
		return nil
	}
	stamps, err := d.stampFiles()
	if err != nil {
		return errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	for _, number := range stamps {
		if number > recorded {
			return errs.New(errs.ErrDamaged, "a backup has been copied over %s, which now mixes old files with newer "+
				"ones; restore the backup into an empty directory instead, or if it is gone, pass --salvage and then "+
				"run check, which names what the copy has destroyed", d.root)
		}
	}
	return nil
}

// stamp raises the directory's number. Its failure fails nothing else, since a server must work on a full host disk.
func (d *dataDir) stamp(opts *Options) {
	if opts.ReadOnly {
		return
	}
	if err := d.writeStamp(); err != nil {
		opts.Log.Debug("the data directory could not be stamped", "error", err)
	}
}

// writeStamp raises the owner file's number first, so that no crash leaves a stamp file ahead of it. It keeps the
// previous file, which a backup that is running may have listed and not yet read.
func (d *dataDir) writeStamp() error {
	stamps, err := d.stampFiles()
	if err != nil {
		return err
	}
	last := d.owner.state().GetStamp()
	for _, number := range stamps {
		last = max(last, number)
	}
	if err := d.owner.update(func(next *record.Owner) { next.Stamp = last + 1 }); err != nil {
		return err
	}
	path := d.fs.PathJoin(d.root, stampPrefix+strconv.FormatUint(last+1, 10))
	file, err := d.fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	err = file.Close()
	for name, number := range stamps {
		if number < last {
			err = errors.Join(err, d.fs.Remove(d.fs.PathJoin(d.root, name)))
		}
	}
	return errors.Join(err, journal.SyncDir(d.fs, d.root))
}

// stamper keeps a Store from stamping a directory that has not changed.
type stamper struct {
	mu      sync.Mutex
	stamped bool
	// committed and flushed are where the index and the bucket were at the last stamp.
	committed, flushed int64
}

// stampIfChanged stamps the data directory the first time, and then if there has been a commit or a flush since.
func (s *Store) stampIfChanged() {
	committed, flushed := s.index.Applied().GetPosition().GetByte(), s.Flushed().Position.Byte
	s.stamper.mu.Lock()
	defer s.stamper.mu.Unlock()
	if !s.stamper.stamped || committed != s.stamper.committed || flushed != s.stamper.flushed {
		s.stamper.stamped, s.stamper.committed, s.stamper.flushed = true, committed, flushed
		s.dir.stamp(&s.opts)
	}
}
