package hostcache

import (
	"log/slog"
	"sync"
)

// shared holds the caches that this process's sessions are using, by folder.
var shared = struct {
	sync.Mutex
	caches map[string]*sharedCache
}{caches: map[string]*sharedCache{}}

type sharedCache struct {
	*Cache
	users int
}

// Share returns this process's cache for a folder, which may be empty as in Options. The first user's size holds until
// the last user has called release. Calling that again does nothing.
func Share(dir string, size int64, log *slog.Logger) (c *Cache, release func(), err error) {
	shared.Lock()
	defer shared.Unlock()
	entry := shared.caches[dir]
	if entry == nil {
		c, err := Open(Options{Dir: dir, Size: size, Log: log})
		if err != nil {
			return nil, nil, err
		}
		entry = &sharedCache{Cache: c}
		shared.caches[dir] = entry
	}
	entry.users++
	return entry.Cache, sync.OnceFunc(func() {
		shared.Lock()
		defer shared.Unlock()
		entry.users--
		if entry.users == 0 {
			delete(shared.caches, dir)
			_ = entry.Close() // Whatever was not written is fetched again.
		}
	}), nil
}
