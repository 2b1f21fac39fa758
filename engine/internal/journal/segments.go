package journal

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/uncached"
)

const (
	plainSuffix     = ".seg"
	encryptedSuffix = ".enc.seg"
	maxOpenReads    = 2048 // segment files kept open for reading
)

// segments presents files of one size, each named for its first byte, as one stream.
type segments struct {
	fs   vfs.FS
	dir  string
	size int64
	keys *Keys // nil if the files are not encrypted

	floor     atomic.Int64            // the bytes before this are gone, except for the kept segments
	kept      atomic.Pointer[[]int64] // the starts of the segments that stay below the floor, in order
	trimMu    sync.Mutex
	first     int64   // the start of the first file that no trim has passed
	undeleted []int64 // the starts of trimmed segments whose files could not be deleted

	sparseBefore atomic.Int64 // the kept segments may have holes before this file offset

	writingMu sync.Mutex
	writing   map[int64]vfs.File // keyed by first byte; covers the synced point to the allocated end
	created   bool               // a file was opened since the directory was last synced

	mu      sync.Mutex
	reading *simplelru.LRU[int64, *sharedFile]
}

// sharedFile stays open until the cache and every reader have let go of it.
type sharedFile struct {
	vfs.File
	refs atomic.Int32
}

func (f *sharedFile) release() {
	if f.refs.Add(-1) == 0 {
		_ = f.Close() // The file is read-only, so closing it can lose nothing.
	}
}

func newSegments(opts Options) *segments {
	reading, _ := simplelru.NewLRU(maxOpenReads, func(_ int64, f *sharedFile) { f.release() })
	s := &segments{
		fs: opts.FS, dir: opts.Dir, size: opts.SegmentSize, keys: opts.Keys,
		writing: map[int64]vfs.File{}, reading: reading,
	}
	s.kept.Store(new([]int64))
	return s
}

func (s *segments) suffix() string {
	if s.keys != nil {
		return encryptedSuffix
	}
	return plainSuffix
}

func (s *segments) path(start int64) string {
	return s.fs.PathJoin(s.dir, segmentName(start, s.suffix()))
}

func segmentName(start int64, suffix string) string { return fmt.Sprintf("%016x%s", start, suffix) }

func startOf(name, suffix string) (int64, error) {
	return strconv.ParseInt(strings.TrimSuffix(name, suffix), 16, 64)
}

// EndsBy reports whether a file's name is that of a segment which lies wholly before a file offset.
func EndsBy(name string, segmentSize, fileOffset int64) bool {
	start, err := startOf(strings.TrimSuffix(name, encryptedSuffix), plainSuffix)
	return err == nil && start+segmentSize <= fileOffset
}

// describe names a file offset in the stream as a person would look for it.
func (s *segments) describe(fileOffset int64) string {
	return fmt.Sprintf("byte %d of %s", fileOffset%s.size, s.path(fileOffset-fileOffset%s.size))
}

// damageAt returns the error for bytes that do not verify.
func (s *segments) damageAt(fileOffset int64) error {
	path := s.path(fileOffset - fileOffset%s.size)
	if _, err := s.fs.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return errs.New(errs.ErrDamaged, "%s is missing", path)
	}
	return errs.New(errs.ErrDamaged, "bad checksum near %s", s.describe(fileOffset))
}

// each calls visit for every segment that holds some of the n bytes at fileOffset. The segment begins at the file
// offset start, and holds bytes lo to hi of the n at offset within its file.
func (s *segments) each(fileOffset, n int64, visit func(start, offset, lo, hi int64) error) error {
	for lo := int64(0); lo < n; {
		offset := (fileOffset + lo) % s.size
		hi := min(n, lo+s.size-offset)
		if err := visit(fileOffset+lo-offset, offset, lo, hi); err != nil {
			return err
		}
		lo = hi
	}
	return nil
}

// list returns the starts of the segments that hold anything, in order, and the file offset past the last. That offset
// is never less than least.
func (s *segments) list(least int64) (starts []int64, end int64, err error) {
	names, err := s.fs.List(s.dir)
	if err != nil {
		return nil, 0, errs.New(errs.ErrFailed, "list the journal: %w", err)
	}
	end = least
	for _, name := range names {
		start, err := startOf(name, s.suffix())
		if err != nil {
			continue // The file is not a segment.
		}
		info, err := s.fs.Stat(s.path(start))
		if err != nil {
			return nil, 0, errs.New(errs.ErrFailed, "list the journal: %w", err)
		}
		if info.Size() > 0 {
			starts, end = append(starts, start), max(end, start+info.Size())
		}
	}
	slices.Sort(starts)
	return starts, end, nil
}

// cachePolicy says how a read or a write uses the host's page cache.
type cachePolicy int

const (
	keepCached cachePolicy = iota
	bypassCache
	onlyIfCached // a read fails rather than wait for the disk
	direct       // a read goes to the disk even for cached bytes
)

type transfer func(uncached.File, []byte, int64) (int, error)

// readAt fills p. Bytes that no file holds read as zeros, which never verify.
func (s *segments) readAt(p []byte, fileOffset int64, policy cachePolicy) error {
	read := [...]transfer{
		keepCached: uncached.File.ReadAt, bypassCache: uncached.ReadAt, onlyIfCached: uncached.TryReadAt,
		direct: uncached.ReadDirect,
	}[policy]
	open := s.reader
	if policy == direct { // Such a read changes the flags of its descriptor.
		open = s.openReader
	}
	return s.each(fileOffset, int64(len(p)), func(start, offset, lo, hi int64) error {
		f, err := open(start)
		if errors.Is(err, fs.ErrNotExist) {
			clear(p[lo:hi])
			return nil
		}
		if err != nil {
			return err
		}
		defer f.release()
		n, err := read(f.File, p[lo:hi], offset)
		if s.keys != nil {
			s.keys.crypt(p[lo:], p[lo:lo+int64(n)], start+offset)
		}
		if errors.Is(err, io.EOF) {
			clear(p[lo+int64(n) : hi])
			return nil
		}
		return err
	})
}

// openReader opens a segment for the caller alone, who must release it.
func (s *segments) openReader(start int64) (*sharedFile, error) {
	file, err := s.fs.Open(s.path(start))
	if err != nil {
		return nil, err
	}
	f := &sharedFile{File: file}
	f.refs.Store(1)
	return f, nil
}

// reader is like openReader, but keeps the file open for later callers.
func (s *segments) reader(start int64) (_ *sharedFile, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f, ok := s.reading.Get(start)
	if !ok {
		f, err = s.openReader(start)
		if err != nil {
			return nil, err
		}
		s.reading.Add(start, f)
	}
	f.refs.Add(1)
	return f, nil
}

func (s *segments) writer(start int64) (vfs.File, error) {
	s.writingMu.Lock()
	defer s.writingMu.Unlock()
	if f, ok := s.writing[start]; ok {
		return f, nil
	}
	f, err := s.fs.OpenReadWrite(s.path(start), vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	s.writing[start], s.created = f, true
	return f, nil
}

// withStored passes on bytes as the files store them at an offset.
func (s *segments) withStored(p []byte, fileOffset int64, use func(stored []byte) error) error {
	if s.keys == nil {
		return use(p)
	}
	stored := bufpool.Get(len(p))
	defer bufpool.Put(stored)
	s.keys.crypt(stored, p, fileOffset)
	return use(stored)
}

func (s *segments) writeAt(p []byte, fileOffset int64, policy cachePolicy) error {
	return s.withStored(p, fileOffset, func(stored []byte) error { return s.writeStored(stored, fileOffset, policy) })
}

// writeZeros writes at most len(zeros) bytes. They are not encrypted, since that would show the key stream.
func (s *segments) writeZeros(fileOffset, n int64) error {
	return s.writeStored(zeros[:n], fileOffset, keepCached)
}

func (s *segments) writeStored(p []byte, fileOffset int64, policy cachePolicy) error {
	write := [...]transfer{keepCached: uncached.File.WriteAt, bypassCache: uncached.WriteAt}[policy]
	return s.each(fileOffset, int64(len(p)), func(start, offset, lo, hi int64) error {
		f, err := s.writer(start)
		if err == nil {
			_, err = write(f, p[lo:hi], offset)
		}
		return err
	})
}

// patch durably replaces bytes that were synced long ago.
func (s *segments) patch(p []byte, fileOffset int64) error {
	return s.withStored(p, fileOffset, func(stored []byte) error { return s.patchStored(stored, fileOffset) })
}

func (s *segments) patchStored(p []byte, fileOffset int64) error {
	return s.each(fileOffset, int64(len(p)), func(start, offset, lo, hi int64) error {
		f, err := s.fs.OpenReadWrite(s.path(start), vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
		if _, err := f.WriteAt(p[lo:hi], offset); err != nil {
			return errors.Join(err, f.Close())
		}
		if err := errors.Join(f.SyncData(), f.Close()); err != nil {
			return err
		}
		return SyncDir(s.fs, s.dir)
	})
}

// allocate has the host set aside n bytes at fileOffset, where its file system can.
func (s *segments) allocate(fileOffset, n int64) error {
	return s.each(fileOffset, n, func(start, offset, lo, hi int64) error {
		f, err := s.writer(start)
		if err != nil {
			return err
		}
		err = f.Preallocate(offset, hi-lo)
		for errors.Is(err, syscall.EINTR) {
			err = f.Preallocate(offset, hi-lo)
		}
		if errors.Is(err, errors.ErrUnsupported) {
			return nil
		}
		return err
	})
}

// syncer returns a function that makes everything before end durable. The function runs without
// the journal's lock, and only one may be outstanding.
func (s *segments) syncer(end int64) func() error {
	s.writingMu.Lock()
	defer s.writingMu.Unlock()
	var files []vfs.File
	for start, f := range s.writing {
		if start < end {
			files = append(files, f)
		}
	}
	created := s.created
	s.created = false
	return func() error {
		for _, f := range files {
			if err := f.SyncData(); err != nil {
				return err
			}
		}
		if created {
			return SyncDir(s.fs, s.dir)
		}
		return nil
	}
}

// closeBefore closes the segments that lie wholly before synced.
func (s *segments) closeBefore(synced int64) {
	s.writingMu.Lock()
	defer s.writingMu.Unlock()
	for start, f := range s.writing {
		if start+s.size <= synced {
			_ = f.Close() // The file is already durable.
			delete(s.writing, start)
		}
	}
}

// remove deletes a segment that is no longer written. Readers that have it open can finish.
func (s *segments) remove(start int64) error {
	err := s.fs.Remove(s.path(start))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reading.Remove(start)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (s *segments) close() {
	s.closeBefore(math.MaxInt64) // The caller has already synced, or reported why it could not.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reading.Purge()
}

// SyncDir makes the names in a directory durable.
func SyncDir(fsys vfs.FS, dir string) error {
	d, err := fsys.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}
