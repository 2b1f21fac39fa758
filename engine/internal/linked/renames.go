package linked

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

const maxMoves, maxCountedDirs = 16, 4096

// renameCounter counts how often one Flush has given each directory a new folder. Each time, the write-back of all the
// directory's files starts over.
type renameCounter struct {
	mu      sync.Mutex
	moves   *simplelru.LRU[filesys.Ino, int]
	failure error
}

func newRenameCounter() *renameCounter {
	moves, _ := simplelru.NewLRU[filesys.Ino, int](maxCountedDirs, nil)
	return &renameCounter{moves: moves}
}

// add counts one move. A nil renameCounter counts nothing.
func (c *renameCounter) add(dir filesys.Ino, key string) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	n, _ := c.moves.Get(dir)
	c.moves.Add(dir, n+1)
	if n >= maxMoves {
		c.failure = errs.New(errs.ErrBusy, "the directory %q keeps being renamed, so the bucket has not caught up; "+
			"try again", key)
	}
}

// err returns an error once the Flush should give up.
func (c *renameCounter) err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure
}
