package fdcache

import (
	"testing"

	"github.com/stretchr/testify/require"
)

type file struct{ closes int }

func (f *file) Close() error {
	f.closes++
	return nil
}

func acquire(t *testing.T, c *Cache[*file], name string) *Handle[*file] {
	h, err := c.Acquire(name, func(string) (*file, error) { return &file{}, nil })
	require.NoError(t, err)
	return h
}

func TestAFileIsOpenedOnceAndClosedAfterItsLastReader(t *testing.T) {
	for name, drop := range map[string]func(*Cache[*file]){
		"forgotten": func(c *Cache[*file]) { c.Forget("a") },
		"evicted":   func(c *Cache[*file]) { acquire(t, c, "b").Release() },
		"closed":    (*Cache[*file]).Close,
	} {
		c := New[*file](1)
		first := acquire(t, c, "a")
		first.Release()
		second := acquire(t, c, "a")
		require.Same(t, first, second, name)
		drop(c)
		require.Zero(t, second.File.closes, name)
		second.Release()
		require.Equal(t, 1, second.File.closes, name)
	}
}

func TestAClosedCacheKeepsNothingOpen(t *testing.T) {
	c := New[*file](1)
	c.Close()
	h := acquire(t, c, "a")
	h.Release()
	require.Equal(t, 1, h.File.closes)
}
