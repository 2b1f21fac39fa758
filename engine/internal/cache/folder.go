package cache

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"math/bits"
	"os"
	"slices"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine/internal/fdcache"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/uncached"
)

// This file is how pieces become files. With a key, a piece of plaintext is stored as
//
//	file = iv ciphertext
//
// The IV is 16 random bytes, and the cipher is AES-256 in counter mode, so any range can be read by itself. Nothing
// says which key was used: under another, a piece reads as noise and fails its caller's checksum.

// Key encrypts a cache.
type Key [32]byte

// Form says whether a piece needs the cache's encryption. It must be read in the form that it was put in.
type Form bool

const (
	// Plaintext is encrypted if the cache has a key.
	Plaintext Form = false
	// Ciphertext has been encrypted by the caller, and is stored as it is.
	Ciphertext Form = true
)

const maxOpenFiles = 1024

type (
	iv       [aes.BlockSize]byte
	transfer func(uncached.File, []byte, int64) (int, error)
)

// folder reads, writes and deletes the files of pieces. It is safe for concurrent use.
type folder struct {
	fs     vfs.FS
	dir    string
	cipher cipher.Block // nil with no key
	open   *fdcache.Cache[*pieceFile]
}

type closableFile interface {
	uncached.File
	io.Closer
}

type pieceFile struct {
	closableFile
	iv atomic.Pointer[iv] // nil until a read has needed it
}

func newFolder(fsys vfs.FS, dir string, key *Key) *folder {
	f := &folder{fs: fsys, dir: dir, open: fdcache.New[*pieceFile](maxOpenFiles)}
	if key != nil {
		f.cipher, _ = aes.NewCipher(key[:]) // It fails only for a key of another size.
	}
	return f
}

func (f *folder) path(name string) string { return f.fs.PathJoin(f.dir, name) }

func (f *folder) encrypts(form Form) bool { return f.cipher != nil && form == Plaintext }

// fileSize returns the size of the file for a piece.
func (f *folder) fileSize(piece []byte, form Form) int64 {
	if f.encrypts(form) {
		return int64(len(piece) + len(iv{}))
	}
	return int64(len(piece))
}

// list returns the files whose names match, oldest first.
func (f *folder) list(match func(name string) bool) (found []fs.FileInfo) {
	names, _ := f.fs.List(f.dir) // A folder that cannot be listed counts as empty.
	for _, name := range names {
		if !match(name) {
			continue
		}
		if info, err := f.fs.Stat(f.path(name)); err == nil {
			found = append(found, info)
		}
	}
	slices.SortFunc(found, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	return found
}

func (f *folder) write(name string, piece []byte, form Form, write transfer) error {
	if f.encrypts(form) {
		encrypted := bufpool.Get(int(f.fileSize(piece, form)))
		defer bufpool.Put(encrypted)
		var start iv
		_, _ = rand.Read(start[:]) // It never fails.
		f.keystream(start, 0).XORKeyStream(encrypted[copy(encrypted, start[:]):], piece)
		piece = encrypted
	}
	if err := f.fs.MkdirAll(f.dir, 0o700); err != nil {
		return err
	}
	file, err := f.fs.Create(f.path(name), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = write(file, piece, 0)
	return errors.Join(err, file.Close())
}

// read fills p from a piece.
func (f *folder) read(name string, p []byte, offset int64, form Form, read transfer) error {
	handle, err := f.open.Acquire(name, f.openFile)
	if err != nil {
		return err
	}
	defer handle.Release()
	file := handle.File
	if !f.encrypts(form) {
		return readFull(file, p, offset, read)
	}
	start := file.iv.Load()
	if start == nil {
		start = new(iv)
		if err := readFull(file, start[:], 0, read); err != nil {
			return err
		}
		file.iv.Store(start)
	}
	if err := readFull(file, p, offset+int64(len(start)), read); err != nil {
		return err
	}
	f.keystream(*start, offset).XORKeyStream(p, p)
	return nil
}

func readFull(file uncached.File, p []byte, offset int64, read transfer) error {
	n, err := read(file, p, offset)
	switch {
	case n == len(p):
		return nil
	case err != nil:
		return err
	}
	return io.ErrUnexpectedEOF
}

// keystream returns the cipher of a piece, from an offset on.
func (f *folder) keystream(counter iv, offset int64) cipher.Stream {
	low, carry := bits.Add64(binary.BigEndian.Uint64(counter[8:]), uint64(offset/aes.BlockSize), 0)
	binary.BigEndian.PutUint64(counter[:], binary.BigEndian.Uint64(counter[:])+carry)
	binary.BigEndian.PutUint64(counter[8:], low)
	stream := cipher.NewCTR(f.cipher, counter[:])
	skipped := counter[:offset%aes.BlockSize]
	stream.XORKeyStream(skipped, skipped)
	return stream
}

// openFile goes straight to the host if it can. os.Open would also offer the file to the poller, which costs more than
// reading a small piece does.
func (f *folder) openFile(name string) (*pieceFile, error) {
	path := f.path(name)
	if f.fs != vfs.Default {
		file, err := f.fs.Open(path)
		return &pieceFile{closableFile: file}, err
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &pieceFile{closableFile: os.NewFile(uintptr(fd), path)}, nil
}

func (f *folder) remove(name string) {
	_ = f.fs.Remove(f.path(name)) // A file that stays is found at the next start.
	f.open.Forget(name)
}
