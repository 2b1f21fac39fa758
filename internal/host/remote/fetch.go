package remote

import (
	"crypto/sha256"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/host/hostcache"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// This file brings pieces into the host's cache. Sessions that want one piece at the same time fetch it once.

// sharedFetchTimeout is how long a read waits for another's fetch, which may be to a server that is slow.
const sharedFetchTimeout = time.Second

// maxScopes bounds the epochs whose data one connection caches.
const maxScopes = 1 << 16

// scopedSpace is the part of the host's cache that holds one epoch.
type scopedSpace struct {
	*hostcache.Space
	scope hostcache.Scope
}

// learnScopes takes in the names of the epochs that a reply mentions. Each is combined with the client's own name for
// the server, so that no server can pass its bytes off as another's.
func (s *session) learnScopes(conn *connection, reply *wire.Reply) {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	for epoch, name := range reply.GetScopes() {
		if conn.spaces[address.Epoch(epoch)] != nil || len(conn.spaces) >= maxScopes {
			continue
		}
		server := sha256.Sum256([]byte(s.opts.Server))
		scope := hostcache.Scope(sha256.Sum256(slices.Concat(server[:], name)))
		conn.spaces[address.Epoch(epoch)] = &scopedSpace{s.hostCache.Space(scope, conn.cacheKey), scope}
	}
}

// spaceOf returns nil for an epoch whose bytes cannot be cached.
func (conn *connection) spaceOf(epoch address.Epoch) *scopedSpace {
	conn.mu.Lock()
	defer conn.mu.Unlock()
	return conn.spaces[epoch]
}

// pieceID names a piece among those of all sessions.
type pieceID struct {
	cache          *hostcache.Cache
	scope          hostcache.Scope
	offset, length int64
}

// fetching holds a channel for each piece that some session has asked for. It is closed when that fetch has ended.
var fetching = struct {
	sync.Mutex
	pieces map[pieceID]chan struct{}
}{pieces: map[pieceID]chan struct{}{}}

// fetch is one request for pieces.
type fetch struct {
	reader
	pieces []piece
	ids    []pieceID
	bytes  int64
	// needed is how many of the first pieces are worth a wait for the bucket.
	needed int
	done   chan struct{}
}

func (r reader) newFetch() *fetch { return &fetch{reader: r, done: make(chan struct{})} }

func (f *fetch) hasRoomFor(pc piece) bool {
	return len(f.pieces) < wire.MaxExtents && f.bytes+pc.Data.Len <= wire.MaxPayload
}

// add puts a piece in the request, unless the cache has it or cannot take it. If another fetch is bringing the piece,
// add returns that one's channel instead.
func (f *fetch) add(pc piece) (other <-chan struct{}) {
	space := f.conn.spaceOf(pc.Data.Epoch)
	if space == nil || space.Has(pc.Data.Offset, pc.Data.Len) {
		return nil
	}
	id := pieceID{f.s.hostCache, space.scope, pc.Data.Offset, pc.Data.Len}
	fetching.Lock()
	defer fetching.Unlock()
	if other := fetching.pieces[id]; other != nil {
		return other
	}
	fetching.pieces[id] = f.done
	f.pieces, f.ids, f.bytes = append(f.pieces, pc), append(f.ids, id), f.bytes+pc.Data.Len
	return nil
}

// run makes the request, and puts what it brings in the cache. The caller has a slot of session.calls.
func (f *fetch) run() error {
	defer f.finish()
	if len(f.pieces) == 0 {
		return nil
	}
	buffer := bufpool.Get(int(f.bytes))
	defer bufpool.Put(buffer)
	c := &call{
		request: &wire.Request{Op: wire.Op_OP_READ_EXTENTS, At: f.f.at(f.pieces[0].From), Count: int64(f.needed)},
		into:    buffer,
	}
	for _, pc := range f.pieces {
		c.request.Extents = append(c.request.Extents, wire.NewExtent(pc.ino, pc.Extent))
	}
	if err := f.conn.start(c).wait(); err != nil {
		return err
	}
	if len(c.data) != len(buffer) {
		return errNotLocal
	}
	missing := c.reply.GetMissing()
	for i, pc := range f.pieces {
		if _, isMissing := slices.BinarySearch(missing, uint32(i)); !isMissing {
			f.conn.spaceOf(pc.Data.Epoch).Put(pc.Data.Offset, slices.Clone(c.data[:pc.Data.Len]))
		}
		c.data = c.data[pc.Data.Len:]
	}
	if f.d != nil && len(missing) > 0 && int(missing[0]) < f.needed {
		f.d.forgetAddresses()
	}
	return nil
}

func (f *fetch) finish() {
	fetching.Lock()
	defer fetching.Unlock()
	for _, id := range f.ids {
		delete(fetching.pieces, id)
	}
	close(f.done)
}

// forgetAddresses is for a view whose data the server has moved, as it does when it merges extents.
func (d *delegation) forgetAddresses() {
	d.conn.stream.lock()
	defer d.conn.stream.unlock()
	d.empty()
}

// fetchMissing tries to have all of a read's pieces in the cache. The caller has a slot of session.calls.
func (r reader) fetchMissing(at location) error {
	var others []<-chan struct{}
	f := r.newFetch()
	for _, pc := range at.pieces {
		if !f.hasRoomFor(pc) {
			f.needed = len(f.pieces)
			if err := f.run(); err != nil {
				return err
			}
			f = r.newFetch()
		}
		if other := f.add(pc); other != nil {
			others = append(others, other)
		}
	}
	f.needed = len(f.pieces)
	if f.needed > 0 && r.d != nil && !r.s.device && at.size <= view.SmallFile {
		f.addNeighbours()
	}
	if err := f.run(); err != nil || len(others) == 0 {
		return err
	}
	timeout := time.After(sharedFetchTimeout)
	for _, other := range others {
		select {
		case <-other:
		case <-timeout:
			return errNotLocal
		}
	}
	return nil
}
