package cache

import (
	"strings"

	"github.com/coppicefs/coppice/internal/uncached"
)

// A pinned piece is never evicted, so whoever pins it must bound it. It counts against the cache's limit, and the other
// pieces make way for it. It is always Plaintext.

const pinnedPrefix = "hot-"

func isPinned(name string) bool  { return strings.HasPrefix(name, pinnedPrefix) }
func notPinned(name string) bool { return !isPinned(name) }

// Pinned is a pinned piece.
type Pinned struct {
	name string
	// Size is the piece's length, and Space is the host space that it takes.
	Size, Space int64
}

// FindPinned returns the pinned pieces that an earlier run left, oldest first. Only from then on do they count as used.
// It must be called at most once, and before Pin.
func (c *Cache) FindPinned() (pieces []Pinned) {
	for _, info := range c.folder.list(isPinned) {
		size := info.Size() - c.folder.fileSize(nil, Plaintext)
		pieces = append(pieces, Pinned{name: info.Name(), Size: size, Space: spaceFor(info.Size())})
		c.pinned.Add(spaceFor(info.Size()))
	}
	return pieces
}

// PinnedSpace is the part of Used that pinned pieces take.
func (c *Cache) PinnedSpace() int64 { return c.pinned.Load() }

// Pin stores a piece under a new name, and reports whether it could.
func (c *Cache) Pin(name string, content []byte) (Pinned, bool) {
	piece := Pinned{
		name: pinnedPrefix + name, Size: int64(len(content)), Space: spaceFor(c.folder.fileSize(content, Plaintext)),
	}
	if !c.reservePinned(piece.Space) {
		return Pinned{}, false
	}
	if err := c.folder.write(piece.name, content, Plaintext, uncached.File.WriteAt); err != nil {
		c.Unpin(piece)
		return Pinned{}, false
	}
	return piece, true
}

func (c *Cache) reservePinned(space int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false
	}
	c.pinned.Add(space)
	c.resize()
	return true
}

// ReadPinned fills p from a pinned piece. Unless it may wait for the host's disk, it fails with uncached.ErrWouldWait
// rather than do so.
func (c *Cache) ReadPinned(piece Pinned, p []byte, offset int64, wait bool) error {
	if wait {
		return c.folder.read(piece.name, p, offset, Plaintext, uncached.File.ReadAt)
	}
	return c.folder.read(piece.name, p, offset, Plaintext, uncached.TryReadAt)
}

// Unpin deletes a pinned piece.
func (c *Cache) Unpin(piece Pinned) {
	c.folder.remove(piece.name)
	c.pinned.Add(-piece.Space)
}
