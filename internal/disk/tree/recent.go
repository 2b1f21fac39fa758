package tree

import "github.com/coppicefs/coppice/internal/disk/address"

// RecentlyUsed returns the addresses of the nodes in the cache, starting with the one that was used last.
func (s *Store) RecentlyUsed() []address.Addr { return s.cache.Keys() }

// Encoded returns a node's stored bytes from the cache alone, or nil. It does not count as a use.
func (s *Store) Encoded(addr address.Addr) []byte {
	n, ok := s.cache.Peek(addr)
	if !ok {
		return nil
	}
	return n.encode(nil)
}
