package remote

import (
	"errors"
	"slices"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// This file reads files through the host's cache. A session with a delegation finds a file's addresses in its view, and
// a read-only one asks the server for them. A session that shares its disk with other writers sends plain reads, which
// never take more than one round trip.

// cellSize is the unit in which data is fetched. Cells are aligned in the file, so every branch that has an extent asks
// for the same pieces of it.
const cellSize = 32 << 10

// manyReads is how many more requests a reader must need for its file, to make it worth filling the view again.
const manyReads = 64

// piece is the part of an extent that lies in one cell of its file.
type piece struct {
	ino vfs.Ino
	filesys.Extent
}

// isOwnWrite reports whether the piece has an address that only this session's view knows.
func (pc piece) isOwnWrite() bool { return view.IsWritten(pc.Data.Addr) }

// appendPieces cuts the part of an extent between two offsets into pieces. It leaves out allocated zeros.
func appendPieces(pieces []piece, ino vfs.Ino, e filesys.Extent, from, to int64) []piece {
	if e.Data.Len == 0 {
		return pieces
	}
	for at, end := max(from, e.From), min(to, e.To); at < end; {
		next := min(end, (at/cellSize+1)*cellSize)
		pieces, at = append(pieces, piece{ino, e.Clip(at, next)}), next
	}
	return pieces
}

// location is where some cells of a file are.
type location struct {
	size   int64 // the file's
	pieces []piece
}

// reader reads one open file on one connection.
type reader struct {
	s    *session
	conn *connection
	d    *delegation // nil for a read-only session that has none
	f    *file
}

// readByAddress answers a read, or fails with errNotLocal.
func (s *session) readByAddress(conn *connection, d *delegation, c *call) error {
	offset, n := c.request.GetAt().GetOffset(), int64(len(c.into))
	if d == nil && (!s.readOnly || conn.rules == 0) || filesys.CheckSpan(offset, n+cellSize) != nil {
		return errNotLocal
	}
	isNear := s.opts.Server == ""
	if isNear && (d == nil || s.device || offset+n > view.SmallFile) {
		return errNotLocal
	}
	r := reader{s, conn, d, c.file}
	at, era, err := r.locate(offset, offset+n)
	if err != nil {
		return err
	}
	if isNear && at.size > view.SmallFile {
		return errNotLocal
	}
	isLong := r.isSequential(offset, n) && at.size-offset > manyReads*n
	hasOwnWrites := slices.ContainsFunc(at.pieces, piece.isOwnWrite)
	if !hasOwnWrites {
		r.readAhead(at.size)
	}
	p := c.into[:max(0, min(n, at.size-offset))]
	at.pieces = slices.DeleteFunc(at.pieces, func(pc piece) bool {
		return pc.To <= offset || pc.From >= offset+int64(len(p))
	})
	if err := r.fetchMissing(at); err != nil {
		return err
	}
	extents := make([]filesys.Extent, len(at.pieces))
	for i, pc := range at.pieces {
		extents[i] = pc.Extent
	}
	err = filesys.ReadExtents(r, p, offset, extents)
	if errors.Is(err, view.ErrNotKept) {
		// Only the server's addresses can be fetched ahead, or together with those of a small file's neighbours.
		if d != nil && hasOwnWrites && (isLong || at.size <= keptFile) {
			d.forgetAddresses()
		}
		return errNotLocal
	}
	if err != nil {
		return err
	}
	c.data, c.reply = p, &wire.Reply{Era: era}
	return nil
}

// ReadAt is part of filesys.Reader. It reads only what this machine has.
func (r reader) ReadAt(p []byte, addr address.Addr) error {
	if r.d != nil && view.IsWritten(addr) {
		return r.d.disk.ReadAt(p, addr)
	}
	if space := r.conn.spaceOf(addr.Epoch); space == nil || !space.ReadAt(p, addr.Offset) {
		return view.ErrNotKept
	}
	return nil
}

// locate returns the pieces of the cells that overlap a span, and the disk's era.
func (r reader) locate(from, to int64) (at location, era int64, err error) {
	from, to = from/cellSize*cellSize, (to+cellSize-1)/cellSize*cellSize
	if r.d == nil {
		return r.locateOnServer(from, to)
	}
	if err := r.d.check(r.f); err != nil {
		return at, 0, err
	}
	err = r.d.run(func() (err error) {
		at, err = r.d.locate(r.f.ino, from, to)
		return err
	})
	return at, r.d.grant.GetEra(), err
}

func (r reader) locateOnServer(from, to int64) (at location, era int64, err error) {
	reply, err := r.conn.roundTrip(&wire.Request{Op: wire.Op_OP_LOCATE, At: r.f.at(from), Count: to - from})
	if err != nil {
		return at, 0, err
	}
	if reply.GetNoAddresses() {
		return at, 0, errNotLocal
	}
	r.s.learnScopes(r.conn, reply)
	at.size = reply.GetCount()
	for _, e := range reply.GetExtents() {
		at.pieces = appendPieces(at.pieces, r.f.ino, e.Filesys(), from, to)
		if n := len(at.pieces); n > 1 && at.pieces[n-2].To > at.pieces[n-1].From {
			return at, 0, errors.New("the server sent extents that are out of order")
		}
	}
	return at, reply.GetEra(), nil
}

// locate needs the stream's lock.
func (d *delegation) locate(ino vfs.Ino, from, to int64) (at location, err error) {
	files := d.disk.Files()
	if d.s.device {
		at.size = d.grant.GetSize()
		for cell := from / cellSize; cell*cellSize < to; cell++ {
			if _, overwritten := d.overwritten[cell]; overwritten {
				return at, errNotLocal
			}
		}
	} else {
		attr, err := files.Stat(ino)
		if err != nil {
			return at, err
		}
		at.size = attr.Size
	}
	if from >= at.size {
		return at, nil
	}
	err = files.Extents(ino, from, min(to, at.size), func(e filesys.Extent) bool {
		at.pieces = appendPieces(at.pieces, ino, e, from, to)
		return len(at.pieces) <= wire.MaxExtents
	})
	if err == nil && len(at.pieces) > wire.MaxExtents {
		return at, errNotLocal
	}
	return at, err
}
