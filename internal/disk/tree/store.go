package tree

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/lru"
)

// Source holds stored nodes.
type Source interface {
	// ReadNode reads a node's bytes. If they are only in the bucket and wait is false, it fails with errs.ErrCold.
	ReadNode(p []byte, addr address.Addr, wait bool) error
}

// Cold is the error for a node that is only in the bucket. The caller releases its locks, passes
// the node to Fetch, and tries again.
type Cold struct{ Node address.Range }

func (Cold) Error() string { return errs.ErrCold.Error() }
func (Cold) Unwrap() error { return errs.ErrCold }

// Store is what all trees share: the source of their nodes, and one bounded cache of them.
type Store struct {
	source Source
	owners atomic.Uint64
	dirty  atomic.Int64
	cache  *lru.Cache[address.Addr, *node]
}

// NewStore returns a Store whose cache takes at most cacheBytes.
func NewStore(source Source, cacheBytes int64) *Store {
	return &Store{source: source, cache: lru.New[address.Addr, *node](cacheBytes, nil)}
}

// Dirtied returns the total memory that changes to trees have allocated since the Store was made.
func (s *Store) Dirtied() int64 { return s.dirty.Load() }

// Trim evicts nodes until the cache takes at most the given bytes.
func (s *Store) Trim(bytes int64) { s.cache.Trim(bytes) }

// Cached fills p with a node's stored bytes from the cache alone, and reports whether it could.
func (s *Store) Cached(p []byte, addr address.Addr) bool {
	n, ok := s.cache.Peek(addr)
	if !ok {
		return false
	}
	encoded := n.encode(nil)
	return len(encoded) == len(p) && copy(p, encoded) > 0
}

// Forget drops a node that nothing refers to any more.
func (s *Store) Forget(addr address.Addr) { s.cache.Remove(addr) }

var emptyLeaf = &node{}

// Fetch brings a node into the cache, waiting for the bucket if need be.
func (s *Store) Fetch(stored address.Range) error {
	_, err := s.load(Ref{stored: stored}, true)
	return err
}

func (s *Store) load(ref Ref, wait bool) (*node, error) {
	n, stored := ref.resolve()
	if n != nil {
		return n, nil
	}
	if stored.Len == 0 {
		return emptyLeaf, nil
	}
	if n, ok := s.cache.Get(stored.Addr); ok {
		return n, nil
	}
	n, err := s.read(stored, wait)
	if err == nil {
		s.cache.Add(stored.Addr, n, n.memory())
	}
	return n, err
}

// read gets a node from the source.
func (s *Store) read(stored address.Range, wait bool) (n *node, err error) {
	b := make([]byte, stored.Len)
	err = s.source.ReadNode(b, stored.Addr, wait)
	if errors.Is(err, errs.ErrCold) {
		return nil, Cold{stored}
	}
	if err == nil {
		n, err = decodeNode(b)
	}
	if err != nil {
		return nil, fmt.Errorf("load a tree node: %w", err)
	}
	return n, nil
}

// Write passes each unwritten node of a frozen tree to put, children first. After a failure it can
// be called again, and goes on where it stopped. Only one Write may run at a time.
func (s *Store) Write(root Ref, put func([]byte) (address.Range, error)) error {
	var buf []byte
	var write func(Ref) error
	write = func(ref Ref) error {
		n, _ := ref.resolve()
		if n == nil {
			return nil
		}
		for _, childRef := range n.children {
			if err := write(childRef); err != nil {
				return err
			}
		}
		buf = n.encode(buf[:0])
		stored, err := put(buf)
		if err != nil {
			return err
		}
		s.cache.Add(stored.Addr, n, n.memory())
		ref.draft.stored = stored
		ref.draft.node.Store(nil)
		return nil
	}
	return write(root)
}

// Refs visits the ranges that a stored node refers to: an interior node's children, or a leaf's data.
func (s *Store) Refs(stored address.Range, wait bool, child, data func(address.Range)) error {
	n, err := s.load(Ref{stored: stored}, wait)
	if err != nil {
		return err
	}
	for _, childRef := range n.children {
		child(childRef.Stored())
	}
	for i := range n.slots {
		if r := n.slots[i].data; r.Len > 0 {
			data(r)
		}
	}
	return nil
}
