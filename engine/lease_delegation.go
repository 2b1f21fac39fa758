package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/address"
)

// A client that is its disk's only writer may have a delegation. It then answers changes by itself, from a cached view
// of the disk's keys, and sends each afterwards as a Change that is Delegated.

type (
	// Grant is what a client needs to use a delegation: the disk's NextIno, Era and Size, the Others of its changes,
	// and its first Credit.
	Grant = lease.Grant
	// Demand asks a client with a delegation to send its changes, and then the number Drain. If Recall is set, it must
	// return the delegation.
	Demand = lease.Demand
	// Keys is a range of a disk's tree: its Items, and the key Until which it reaches.
	Keys = volume.Keys
	// Location is the Size of a file, and the Extents of a part of it.
	Location = volume.Location
)

// ErrNoAddresses is the ErrInvalid for a part of a file that can be read, but not located.
var ErrNoAddresses = volume.ErrNoAddresses

// MayDelegate reports whether Delegate would now succeed.
func (l *Lease) MayDelegate() bool { return l.conn.MayDelegate() }

// Delegate gives the session a delegation, or fails with ErrBusy. It lasts until Return, or until the client has
// replayed its changes on another connection. The client must have no change on its way.
func (l *Lease) Delegate() (Grant, error) { return l.conn.Delegate() }

// Credit returns how many bytes the client may add to those that the disk has had from it.
func (l *Lease) Credit() int64 { return l.conn.Credit() }

// AwaitDemand returns once others want something new of the client, or ctx ends. Calls must not overlap.
func (l *Lease) AwaitDemand(ctx context.Context) (Demand, error) { return l.conn.AwaitDemand(ctx) }

// Drained says that the disk has every change that the client had answered when it got a Demand.
func (l *Lease) Drained(drain uint64) { l.conn.Drained(drain) }

// Return ends the delegation. The disk must have every change that the client has answered.
func (l *Lease) Return() error { return l.conn.Return() }

// ReadKeys returns about limit bytes of the disk's tree, from a key on. It is only for a session that has had a
// delegation.
func (l *Lease) ReadKeys(from []byte, limit int) (Keys, error) {
	if !l.conn.HasGrant() {
		return Keys{}, ErrNotPermitted
	}
	return l.session.ReadKeys(from, limit)
}

// Locate returns where n bytes of an open file are stored. It fails with ErrNoAddresses if that takes more than limit
// extents, or if the bytes are not in the store.
func (l *Lease) Locate(f *File, offset, n int64, limit int) (Location, error) {
	return f.file.Locate(offset, n, limit)
}

// ReadExtent fills p from an offset of a file, and reports true, if the file has those bytes at an address. Unless it
// may wait, it also reports false for bytes that are only in a bucket.
func (l *Lease) ReadExtent(p []byte, ino Ino, offset int64, addr address.Addr, wait bool) (bool, error) {
	return l.session.ReadExtent(p, ino, offset, addr, wait)
}

// NoteRead says that the client is reading a part of an open file by its extents, so that the server can read ahead.
func (l *Lease) NoteRead(f *File, offset, n int64) { f.file.NoteRead(offset, n) }

// EpochScope returns a name for the bytes of an epoch. Two stores give one name only if equal addresses in that epoch
// hold equal bytes.
func (l *Lease) EpochScope(epoch address.Epoch) (scope [32]byte, ok bool) {
	return l.store.EpochScope(epoch)
}

// CacheKey returns the key with which a client must encrypt what it stores of the disk, or nil.
func (l *Lease) CacheKey() []byte { return l.store.HostCacheKey() }
