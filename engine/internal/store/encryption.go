package store

// cacheKey returns the key that encrypts the cache, or nil if the data directory is not encrypted.
func (d *dataDir) cacheKey() []byte { return nil }
