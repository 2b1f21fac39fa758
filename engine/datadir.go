package engine

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// What the engine keeps in a data directory.
const (
	lockFile   = "lock"
	storeFile  = "store.json"
	ballastDir = "ballast"
	journalDir = "journal"
	indexDir   = "index"

	storeVersion = 1
	maxReserve   = 64 << 20
)

// identity is the content of the store file. It is written once.
type identity struct {
	Version     uint64     `json:"version"`
	Journal     journal.ID `json:"journal"`
	SegmentSize int64      `json:"segment_size"`
	Checksum    uint32     `json:"checksum"`
}

func (id identity) checksum() uint32 {
	return crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %d %d", id.Version, id.Journal, id.SegmentSize))
}

// dataDir is a data directory that this process has locked.
type dataDir struct {
	fs      vfs.FS
	root    string
	lock    io.Closer
	id      identity
	reserve int64 // host space that users' writes must leave
	ballast *index.Ballast
}

func (d *dataDir) path(name string) string { return d.fs.PathJoin(d.root, name) }

func openDataDir(root string, opts *Options) (*dataDir, error) {
	d := &dataDir{fs: opts.fs, root: root, reserve: maxReserve}
	if err := d.makeDirs(d.path(journalDir)); err != nil {
		return nil, errs.New(ErrFailed, "create the data directory: %w", err)
	}
	var err error
	if d.lock, err = d.fs.Lock(d.path(lockFile)); lockIsHeld(err) {
		return nil, errs.New(ErrBusy, "another Coppice server is using %s; stop it, or choose another data directory", root)
	} else if err != nil {
		return nil, errs.New(ErrFailed, "lock the data directory: %w", err)
	}
	if d.id, err = d.identify(opts); err != nil {
		return nil, errors.Join(err, d.lock.Close())
	}
	if usage, err := d.fs.GetDiskUsage(root); err == nil && usage.TotalBytes > 0 {
		d.reserve = min(d.reserve, int64(usage.TotalBytes/8))
	}
	d.ballast = &index.Ballast{FS: d.fs, Dir: d.path(ballastDir), Size: d.reserve / 2}
	return d, nil
}

// lockIsHeld knows the text of the error that Pebble gives when this very process has the lock.
func lockIsHeld(err error) bool {
	return errors.Is(err, syscall.EAGAIN) || err != nil && strings.Contains(err.Error(), "lock held by current process")
}

// makeDirs is MkdirAll, made durable.
func (d *dataDir) makeDirs(path string) error {
	if _, err := d.fs.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(path)
	if err := d.makeDirs(parent); err != nil {
		return err
	}
	if err := d.fs.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return journal.SyncDir(d.fs, parent)
}

func (d *dataDir) identify(opts *Options) (identity, error) {
	f, err := d.fs.Open(d.path(storeFile))
	if errors.Is(err, fs.ErrNotExist) {
		return d.createIdentity(opts)
	} else if err != nil {
		return identity{}, errs.New(ErrFailed, "open the store: %w", err)
	}
	b, err := io.ReadAll(f)
	if err = errors.Join(err, f.Close(), journal.SyncDir(d.fs, d.root)); err != nil {
		return identity{}, errs.New(ErrFailed, "open the store: %w", err)
	}
	return decodeIdentity(d.path(storeFile), b)
}

func decodeIdentity(path string, b []byte) (id identity, err error) {
	if err := json.Unmarshal(b, &id); err != nil {
		return id, errs.New(ErrDamaged, "%s is damaged: %w", path, err)
	}
	if err := errs.Version(path, id.Version, storeVersion); err != nil {
		return id, err
	}
	if id.Checksum != id.checksum() || id.SegmentSize <= 0 {
		return id, errs.New(ErrDamaged, "%s is damaged: its checksum is wrong", path)
	}
	return id, nil
}

func (d *dataDir) createIdentity(opts *Options) (identity, error) {
	id := identity{Version: storeVersion, SegmentSize: opts.segmentSize}
	segments, err := d.fs.List(d.path(journalDir))
	if len(segments) > 0 {
		return id, errs.New(ErrDamaged, "%s is missing, but %s is not empty; restore it, or choose another data directory",
			d.path(storeFile), d.path(journalDir))
	}
	if err == nil {
		err = binary.Read(opts.random, binary.LittleEndian, &id.Journal)
	}
	if err == nil {
		id.Checksum = id.checksum()
		err = d.writeIdentity(id)
	}
	if err != nil {
		return id, errs.New(ErrFailed, "create the store: %w", err)
	}
	return id, nil
}

func (d *dataDir) writeIdentity(id identity) error {
	draft := d.path(storeFile + ".new")
	f, err := d.fs.Create(draft, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if err := errors.Join(json.NewEncoder(f).Encode(id), f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := d.fs.Rename(draft, d.path(storeFile)); err != nil {
		return err
	}
	return journal.SyncDir(d.fs, d.root)
}
