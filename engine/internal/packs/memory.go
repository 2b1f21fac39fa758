package packs

import (
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"
)

// Memory is the caches and the read-ahead budget that all of an engine's stores share.
type Memory struct {
	frames     *lru.Cache[frameKey, []byte]
	footers    footerCache
	prefetches *semaphore.Weighted
	work       sync.WaitGroup
}

// NewMemory is told the engine's budget. With the stores' buffers, it takes about a fifth.
func NewMemory(budget int64) *Memory {
	m := &Memory{prefetches: semaphore.NewWeighted(min(budget/16/chunkSize, 256))}
	m.frames, _ = lru.New[frameKey, []byte](int(budget / 64 / frameSize))
	m.footers.init(budget / 32)
	return m
}

// Close waits for read-ahead, which ends with the stores' life.
func (m *Memory) Close() { m.work.Wait() }

// Rest lets go of what is cached.
func (m *Memory) Rest() {
	m.frames.Purge()
	m.footers.trim(0)
}
