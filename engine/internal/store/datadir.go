package store

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// These name what a Store keeps in its data directory.
const (
	lockFile        = "lock"
	storeFile       = "store.json"
	ownerFile       = "owner"
	replicaFile     = "replica"
	ballastDir      = "ballast"
	journalDir      = "journal"
	indexDir        = "index"
	damagedIndexDir = "index.damaged"
	bucketDir       = "bucket"
	cacheDir        = "cache"
	scratchDir      = "scratch"

	storeVersion = 1
	// encryptedStoreVersion is that of an encrypted data directory, which release 1 must refuse.
	encryptedStoreVersion = 2

	maxReserve  = 64 << 20
	lockTimeout = 2 * time.Second
)

// identity is the content of the store file. It is written once.
type identity struct {
	Version     uint64     `json:"version"`
	Journal     journal.ID `json:"journal"`
	SegmentSize int64      `json:"segment_size"`
	Start       int64      `json:"start"`
	Checksum    uint32     `json:"checksum"`
}

func (id identity) checksum() uint32 {
	return crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %d %d %d", id.Version, id.Journal, id.SegmentSize, id.Start))
}

// dataDir is a data directory that this process has locked.
type dataDir struct {
	fs      vfs.FS
	root    string
	working string // the folder of the journal and the index: root, or its scratch folder
	lock    io.Closer
	id      identity
	used    bool // the journal has at least one segment
	owner   *owner
	reserve int64 // host space that users' writes must leave
	ballast *index.Ballast
	onSync  func(time.Duration)
	locate  func(path string) *record.Location

	secrets [][]byte       // the user's key, and then any that it replaces
	keys    *directoryKeys // nil unless the directory is encrypted

	lastEpoch uint32 // the journal opens with a higher epoch than this
	runBegun  bool   // the owner file already has the run that the journal is about to start

	// These are set while a replica leaves its cluster.
	cluster *replica.Cluster
	synced  journal.Position
	replica *replica.Summary
}

func (d *dataDir) ownerPath() string { return d.fs.PathJoin(d.root, ownerFile) }

// lineage returns the runs that wrote the journal.
func (d *dataDir) lineage() lineage.Lineage {
	if d.replica != nil {
		return d.replica.Lineage
	}
	return d.owner.lineage()
}

func (d *dataDir) path(name string) string { return d.fs.PathJoin(d.working, name) }

func (d *dataDir) journalOptions() journal.Options {
	return journal.Options{
		FS: d.fs, Dir: d.path(journalDir), ID: d.id.Journal, SegmentSize: d.id.SegmentSize, Start: d.id.Start,
		LastEpoch: d.lastEpoch, Reserve: d.reserve, MayGrow: d.ballast.Hold, OnSync: d.onSync,
		Keys: d.journalKeys(), OnlyCopy: d.wasInFolder(),
	}
}

// newDataDir describes a data directory that has not been looked at yet.
func newDataDir(root string, opts *Options) *dataDir {
	d := &dataDir{fs: opts.FS, root: root, working: root, reserve: maxReserve, onSync: opts.OnSync, locate: opts.Locate}
	d.owner, d.secrets = &owner{dir: d}, keyList(opts.Key, opts.OldKey)
	return d
}

func openDataDir(root string, opts *Options) (*dataDir, error) {
	d := newDataDir(root, opts)
	if err := d.makeDirs(d.path(journalDir)); err != nil {
		return nil, errs.New(errs.ErrFailed, "create the data directory: %w", err)
	}
	err := d.takeLock()
	if lockIsHeld(err) {
		return nil, errs.New(errs.ErrBusy, "another Coppice server is using %s; stop it, or choose another data "+
			"directory", root)
	}
	if err != nil {
		return nil, errs.New(errs.ErrFailed, "lock the data directory: %w", err)
	}
	if usage, err := d.fs.GetDiskUsage(root); err == nil && usage.TotalBytes > 0 {
		d.reserve = min(d.reserve, int64(usage.TotalBytes/8))
	}
	d.ballast = &index.Ballast{FS: d.fs, Dir: d.path(ballastDir), Size: d.reserve / 2}
	// Space goes back a segment at a time, so they are small on a small host.
	d.id = identity{Version: storeVersion, SegmentSize: cmp.Or(opts.SegmentSize, max(1, d.reserve/4>>20)<<20)}
	if err := d.prepare(opts); err != nil {
		return nil, errors.Join(err, d.lock.Close())
	}
	return d, nil
}

// prepare reads the small files of a directory that has just been locked, and finishes what the last run left undone.
func (d *dataDir) prepare(opts *Options) error {
	if err := d.inspect(); err != nil {
		return err
	}
	if err := d.requireNotOverwritten(opts); err != nil {
		return err
	}
	if err := d.unlock(); err != nil {
		return err
	}
	_ = d.fs.RemoveAll(d.path(scratchDir)) // useScratch tries again if the folder is needed.
	d.expireCopies(opts)
	if opts.Encrypt && d.needsEncryption() {
		return d.encrypt(opts)
	}
	return d.encryptSegments(opts)
}

// takeLock waits a little for another process, since one that was just killed keeps its locks until its last thread has
// gone.
func (d *dataDir) takeLock() (err error) {
	for began := time.Now(); ; time.Sleep(lockTimeout / 100) {
		d.lock, err = d.fs.Lock(d.path(lockFile))
		if !errors.Is(err, syscall.EAGAIN) || time.Since(began) > lockTimeout {
			return err
		}
	}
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

// inspect reads the store file and the owner file.
func (d *dataDir) inspect() (err error) {
	if err = d.identify(); err == nil {
		d.owner, err = readOwner(d)
	}
	return err
}

func (d *dataDir) identify() error {
	segments, err := d.fs.List(d.path(journalDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	d.used = len(segments) > 0
	f, err := d.fs.Open(d.path(storeFile))
	switch {
	case errors.Is(err, fs.ErrNotExist) && d.used:
		return errs.New(errs.ErrDamaged, "%s is missing, but %s is not empty; restore it, or choose another data "+
			"directory", d.path(storeFile), d.path(journalDir))
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	b, err := io.ReadAll(f)
	if err = errors.Join(err, f.Close(), journal.SyncDir(d.fs, d.root)); err != nil {
		return errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	d.id, err = decodeIdentity(d.path(storeFile), b)
	return err
}

func decodeIdentity(path string, b []byte) (id identity, err error) {
	if err := json.Unmarshal(b, &id); err != nil {
		return id, errs.New(errs.ErrDamaged, "%s is damaged: %w", path, err)
	}
	if err := errs.Version(path, id.Version, encryptedStoreVersion); err != nil {
		return id, err
	}
	if id.Checksum != id.checksum() || id.SegmentSize <= 0 || id.Start < 0 {
		return id, errs.New(errs.ErrDamaged, "%s is damaged: its checksum is wrong", path)
	}
	return id, nil
}

// create gives an unused directory a new store.
func (d *dataDir) create(random io.Reader) error {
	for d.id.Journal, d.id.Start = 0, 0; d.id.Journal == 0; {
		if err := binary.Read(random, binary.LittleEndian, &d.id.Journal); err != nil {
			return errs.New(errs.ErrFailed, "create the store: %w", err)
		}
	}
	return d.save()
}

// continueAfter makes the directory's journal begin at the first segment after the end of another journal.
func (d *dataDir) continueAfter(id journal.ID, end journal.Position) {
	size := d.id.SegmentSize
	d.id.Journal, d.id.Start = id, (end.Byte+size-1)/size*size
}

// adopt empties the journal, and makes it a cluster's.
func (d *dataDir) adopt(id journal.ID) error {
	if err := d.emptyJournalIn(d.path(journalDir)); err != nil {
		return errs.New(errs.ErrFailed, "empty the journal: %w", err)
	}
	d.id.Journal, d.id.Start = id, 0
	return d.save()
}

// emptyJournalIn deletes a folder that is or holds the journal's, and makes the journal's again.
func (d *dataDir) emptyJournalIn(folder string) error {
	if err := d.fs.RemoveAll(folder); err != nil {
		return err
	}
	return d.makeDirs(d.path(journalDir))
}

// useScratch moves the journal and the index to a folder that the next start deletes.
func (d *dataDir) useScratch() error {
	d.working = d.path(scratchDir)
	d.ballast.Dir, d.ballast.Size = d.path(ballastDir), 0
	if err := d.emptyJournalIn(d.working); err != nil {
		return errs.New(errs.ErrFailed, "create a scratch folder: %w", err)
	}
	return nil
}

// useCopy is useScratch, with what the journal and the index hold. Nothing will write to the journal before the
// settled place.
func (d *dataDir) useCopy(settled int64) error {
	if err := d.useScratch(); err != nil {
		return err
	}
	if err := d.copyJournalAndIndex(d.working, 0, settled); err != nil {
		return errs.New(errs.ErrFailed, "copy the end of the journal, and the index, to a scratch folder: %w", err)
	}
	return nil
}

// save writes the store file, and deletes any index, which would belong to an earlier journal.
func (d *dataDir) save() error {
	err := d.fs.RemoveAll(d.path(indexDir))
	if err == nil {
		err = d.writeIdentity(d.id)
	}
	if err != nil {
		return errs.New(errs.ErrFailed, "create the store: %w", err)
	}
	return nil
}

func (d *dataDir) writeIdentity(id identity) error {
	id.Checksum = id.checksum()
	content, err := json.Marshal(id)
	if err != nil {
		return err
	}
	return d.replaceFile(d.path(storeFile), append(content, '\n'))
}

// replaceFile durably gives a file new content, whole or not at all.
func (d *dataDir) replaceFile(path string, content []byte) error {
	draft := path + ".new"
	f, err := d.fs.Create(draft, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if _, err := f.Write(slices.Clone(content)); err != nil { // A vfs.File may change what it is given.
		return errors.Join(err, f.Close())
	}
	if err := errors.Join(f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := d.fs.Rename(draft, path); err != nil {
		return err
	}
	return journal.SyncDir(d.fs, d.fs.PathDir(path))
}

// withSpareRoom makes a write that a start needs. If the host disk is full, it frees some ballast and tries again.
func (d *dataDir) withSpareRoom(write func() error) error {
	err := write()
	if errors.Is(err, syscall.ENOSPC) {
		d.ballast.Spare()
		err = write()
	}
	return err
}
