package linked

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

const maxMoves, maxChased = 16, 4096

// chase counts how often one Flush has given each directory a new folder. Each time, all of its files start over.
type chase struct {
	mu      sync.Mutex
	moves   *simplelru.LRU[filesys.Ino, int]
	failure error
}

func newChase() *chase {
	moves, _ := simplelru.NewLRU[filesys.Ino, int](maxChased, nil)
	return &chase{moves: moves}
}

func (c *chase) follow(dir filesys.Ino, key string) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	n, _ := c.moves.Get(dir)
	if c.moves.Add(dir, n+1); n >= maxMoves {
		c.failure = errs.New(errs.ErrBusy, "the directory %q keeps being renamed, so the bucket has not caught up; try again", key)
	}
}

// lost returns an error once it is time to give up.
func (c *chase) lost() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failure
}
