package packs

import (
	"os"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/engine/internal/fdcache"
	"github.com/coppicefs/coppice/engine/internal/fetch"
	"github.com/coppicefs/coppice/internal/lru"
)

// Memory is the caches and the read-ahead budget that all of an engine's stores share.
type Memory struct {
	frames     *lru.Cache[frameKey, []byte]
	footers    *lru.Cache[string, *footer] // by the pack's name
	files      *fdcache.Cache[*os.File]    // of packs in a folder, by name
	prefetches *semaphore.Weighted         // in chunks
	work       sync.WaitGroup
}

// NewMemory takes the engine's whole memory budget. Together with the stores' buffers, it uses about a fifth of that.
func NewMemory(budget int64) *Memory {
	return &Memory{
		frames:     lru.New[frameKey, []byte](budget/64, nil),
		footers:    lru.New[string, *footer](budget/32, nil),
		files:      fdcache.New[*os.File](maxOpenPacks),
		prefetches: semaphore.NewWeighted(min(budget/16/fetch.ChunkSize, 256)),
	}
}

// start runs read-ahead in the background, which it always can.
func (m *Memory) start(work func()) bool {
	m.work.Go(work)
	return true
}

// Close waits for read-ahead, which ends with the stores' contexts, and closes the packs that are open.
func (m *Memory) Close() {
	m.work.Wait()
	m.files.Close()
}

// Rest empties the caches.
func (m *Memory) Rest() {
	m.frames.Trim(0)
	m.footers.Trim(0)
}
