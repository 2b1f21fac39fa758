// Package hostcache keeps the bytes that a machine's mounts and devices have fetched, by address. The bytes at an
// address never change, so nothing is ever invalidated. Any fault, such as damage or a full disk, only causes a miss.
//
// A piece is put in memory, and one goroutine appends it to the newest segment on disk. Nothing is synced. If that
// goroutine falls behind, pieces leave memory unwritten.
//
// # Format
//
// The files are in a locked subfolder of Options.Dir, whose name has the format's version. A segment is two files,
// NUMBER.data and NUMBER.table. Integers are little-endian.
//
//	data   = piece*
//	piece  = block*                                    each with 4 KiB of the piece, or what is left of it
//	block  = nonce:12 ciphertext tag:16                AES-256-GCM, with the block's offset as additional data
//	table  = record*
//	record = space:8 offset:8 length:4 position:4 CRC-32C:4
//
// HKDF derives a space's cipher key and its id from its scope and its key, neither of which is stored. A space with no
// key is encrypted all the same: that keeps nothing secret, but the tag serves as its checksum. A table is only a guide
// to where pieces are, since a block verifies under no other space or offset.
//
// # Bounds
//
// The files take at most Options.Size, and shrink so as to leave the host a tenth of its disk or 4 GiB, whichever is
// less. A segment is about 1/128 of the cache, and keeps one descriptor open.
//
// The index of the disk takes at most half of Options.Memory, which by default is enough for about 400,000 pieces. So
// if pieces are small, the cache is full before it reaches its size. Pieces in memory get what the index and the
// writer's buffers leave. Each read that is in progress also borrows two buffers.
//
// Both memory and disk evict the oldest first, but a piece that has been read twice over is hot. It is kept for one
// more round for each time beyond the first that it was read, up to eight. So a scan does not push out what is read
// often. Reads are not remembered across restarts.
package hostcache

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"

	"github.com/coppicefs/coppice/internal/errs"
)

// MaxPiece is the most bytes that one Put may store.
const MaxPiece = 64 << 10

const defaultMemory = 64 << 20

// Options configures a Cache.
type Options struct {
	// Dir is the cache's folder, which is created if need be. If it is empty, the cache is only in memory, and has no
	// goroutine or timer.
	Dir string
	// Size is the most bytes on disk. The default is a tenth of the host's disk, up to 10 GiB.
	Size int64
	// Memory is the most bytes in memory, the index included. The default is 64 MiB.
	Memory int64
	// Log gets warnings about the disk. It may be nil.
	Log *slog.Logger
}

// Cache holds pieces of any number of spaces. It is safe for concurrent use.
type Cache struct {
	writer *writer // nil with no folder

	mu       sync.Mutex // never held during I/O
	inMemory memory
	onDisk   index[*segment]
	closed   bool
}

// Open returns a cache with whatever an earlier one left in its folder. It waits at most half a second for that to be
// listed, and the rest follows in the background.
//
// If another process has the folder, or the disk is full or failing, the cache works from memory and takes the folder
// when it can. Open fails if the folder cannot be used for any other reason.
func Open(opts Options) (*Cache, error) { return open(opts, (*folder).capacity) }

func open(opts Options, measure measureFunc) (*Cache, error) {
	if opts.Size < 0 || opts.Memory < 0 {
		return nil, errs.New(errs.ErrInvalid, "the host cache's size and memory must not be negative")
	}
	opts.Memory, opts.Log = cmp.Or(opts.Memory, defaultMemory), cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	c := &Cache{inMemory: memory{pieces: newIndex[*piece](), limit: opts.Memory}, onDisk: newIndex[*segment]()}
	if opts.Dir == "" {
		return c, nil
	}
	c.writer = newWriter(c, opts, measure)
	if err := c.writer.start(); err != nil {
		return nil, fmt.Errorf("open the host cache in %s: %w", opts.Dir, err)
	}
	return c, nil
}

// Close writes what is waiting for the disk, and unlocks the folder. Afterwards puts do nothing, and reads miss.
func (c *Cache) Close() (err error) {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	if c.writer != nil {
		err = c.writer.stop()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inMemory = memory{pieces: newIndex[*piece]()}
	return err
}
