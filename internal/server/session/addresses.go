package session

import (
	"errors"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// This file serves a client that caches keys, and caches data by its address.

// keyBytes is about how much of a tree one request reads. It is the keys of some hundreds of small files.
const keyBytes = 128 << 10

// addScope names an address's epoch in a reply, unless the reply has that already.
func addScope(lease *engine.Lease, reply *wire.Reply, r address.Range) {
	if _, named := reply.GetScopes()[uint64(r.Epoch)]; named || r.Len == 0 {
		return
	}
	scope, ok := lease.EpochScope(r.Epoch)
	if !ok {
		return
	}
	if reply.Scopes == nil {
		reply.Scopes = map[uint64][]byte{}
	}
	reply.Scopes[uint64(r.Epoch)] = scope[:]
}

func readKeys(lease *engine.Lease, r request, reply *wire.Reply) (payload []byte, err error) {
	keys, err := lease.ReadKeys(r.GetKey(), keyBytes)
	if err != nil {
		return nil, err
	}
	for item := range keys.Items.Edits() {
		addScope(lease, reply, item.Data)
	}
	reply.Key = keys.Until
	return keys.Items, nil
}

func locate(lease *engine.Lease, f *engine.File, r request, reply *wire.Reply) error {
	if r.GetCount() > 2*wire.MaxPayload {
		return invalid("cannot locate %d bytes in one request", r.GetCount())
	}
	at, err := lease.Locate(f, r.GetAt().GetOffset(), r.GetCount(), wire.MaxExtents)
	if errors.Is(err, engine.ErrNoAddresses) {
		reply.NoAddresses = true
		return nil
	}
	reply.Count = at.Size
	for _, e := range at.Extents {
		if e.Data.Len > 0 {
			reply.Extents = append(reply.Extents, wire.NewExtent(r.GetAt().Inode(), e))
			addScope(lease, reply, e.Data)
		}
	}
	return err
}

// extentBytes returns the total length of a request's extents, or -1 if they cannot be read at once.
func extentBytes(r request) (total int64) {
	if len(r.GetExtents()) > wire.MaxExtents {
		return -1
	}
	for _, e := range r.GetExtents() {
		if e.GetLength() <= 0 || e.GetLength() > wire.MaxPayload {
			return -1
		}
		total += e.GetLength()
	}
	return total
}

// readExtents fills p, which is as long as all of the request's extents.
func (c *connection) readExtents(lease *engine.Lease, r request, reply *wire.Reply, p []byte) error {
	if f, err := c.file(r.GetAt()); err == nil { // The file may have been closed while the client was reading ahead.
		lease.NoteRead(f, r.GetAt().GetOffset(), int64(len(p)))
	}
	extents := r.GetExtents()
	read := func(i int, part []byte) (found bool, err error) {
		e, needed := extents[i], int64(i) < r.GetCount()
		found, err = lease.ReadExtent(part, engine.Ino(e.GetIno()), e.GetOffset(), e.Filesys().Data.Addr, needed)
		if !needed {
			return found, nil
		}
		return found, err
	}
	if len(extents) > 1 && r.GetCount() >= int64(len(extents)) && areAdjacent(extents) { // as in a large file
		if found, err := read(0, p); found || err != nil {
			return err
		}
	}
	for i, e := range extents {
		part := p[:e.GetLength()]
		p = p[len(part):]
		found, err := read(i, part)
		if err != nil {
			return err
		}
		if !found {
			clear(part) // The buffer holds what its last user left.
			reply.Missing = append(reply.Missing, uint32(i))
		}
	}
	return nil
}

// areAdjacent reports whether each extent follows the one before, both in its file and in its epoch.
func areAdjacent(extents []*wire.Extent) bool {
	for i, e := range extents[1:] {
		last := extents[i]
		if e.GetIno() != last.GetIno() || e.GetOffset() != last.GetOffset()+last.GetLength() ||
			e.GetEpoch() != last.GetEpoch() || e.GetEpochOffset() != last.GetEpochOffset()+last.GetLength() {
			return false
		}
	}
	return true
}
