package remote

import (
	"errors"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// While a session is its disk's only writer, the server delegates the disk to it. The session then answers requests
// from a view of the disk, and streams those that the server must know of. A delegation belongs to one connection. When
// that is lost, the backlog has the changes that the server may lack, as it does without a delegation.
//
// This file is a delegation's life. local_calls.go and local_changes.go answer the requests.

// errNotLocal is for a request that only the server can answer.
var errNotLocal = errors.New("the request needs the server")

// maxFetches is how many times one request may fetch keys. One that needs more is left to the server.
const maxFetches = 16

// delegation is a disk that only this session can change, or a checkpoint.
type delegation struct {
	s     *session
	conn  *connection
	grant *wire.Grant

	// The stream's lock guards the rest.
	over bool
	disk *view.Disk
	// overwritten holds the cells that a device has written since its view was emptied. A device's writes do not edit
	// the view, so that they never wait for a fetch, and the view's extents in these cells mean nothing.
	overwritten map[int64]struct{}
	prefetch    prefetchState
}

// hasSameRules reports whether the server runs each operation as this client would.
func (conn *connection) hasSameRules() bool { return conn.rules == filesys.RulesVersion }

// delegate asks for a delegation. No change may be on its way, and none may start meanwhile.
func (s *session) delegate(conn *connection) {
	reply, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_DELEGATE})
	if err != nil { // Another writer has come first, or the connection is lost.
		return
	}
	d := &delegation{s: s, conn: conn, grant: reply.GetGrant(), overwritten: map[int64]struct{}{}}
	d.disk = view.New(vfs.Ino(d.grant.GetNextIno()))
	conn.stream.setCredit(d.grant.GetCredit())
	conn.hasStreamed.Store(true)
	conn.delegation.Store(d)
}

// manageDelegation takes the server's offers and meets its demands, until the connection is lost. No change joins
// the backlog under a delegation after it returns.
func (s *session) manageDelegation(conn *connection) {
	for {
		select {
		case <-conn.offers:
			s.takeOffer(conn)
		case <-conn.demands.arrived:
			if d, demand := conn.delegation.Load(), conn.demands.take(); d != nil {
				d.meet(demand)
			}
		case <-conn.ended.Done():
			conn.stream.lock()
			defer conn.stream.unlock()
			conn.delegation.Load().end()
			return
		}
	}
}

// takeOffer holds all of the session's changes back while it asks for a delegation.
func (s *session) takeOffer(conn *connection) {
	if conn.delegation.Load() != nil || !conn.hasSameRules() {
		return
	}
	for range cap(s.changes) {
		if !conn.acquire(s.changes) {
			return
		}
		defer func() { <-s.changes }()
	}
	if conn.acquire(s.calls) {
		defer func() { <-s.calls }()
		s.delegate(conn)
	}
}

func (d *delegation) meet(demand *wire.Demand) {
	if demand.GetRecall() {
		d.giveBack()
		return
	}
	d.conn.stream.lock()
	defer d.conn.stream.unlock()
	d.tell(&wire.Request{Op: wire.Op_OP_DRAINED, Count: int64(demand.GetDrain())})
}

// giveBack ends the delegation, behind every change that was made under it.
func (d *delegation) giveBack() {
	d.conn.stream.lock()
	defer d.conn.stream.unlock()
	if !d.over {
		d.tell(&wire.Request{Op: wire.Op_OP_RETURN})
		d.end()
	}
}

// tell streams a request that somebody is waiting for. The caller holds the stream's lock.
func (d *delegation) tell(r *wire.Request) {
	if d.conn.stream.send(r, nil, 0) == nil { // If the connection is lost, the next one's replay serves instead.
		d.conn.stream.flush()
	}
}

// end needs the stream's lock. It does nothing for nil.
func (d *delegation) end() {
	if d != nil {
		d.over = true
		d.empty()
		d.conn.delegation.Store(nil)
	}
}

// empty forgets all that the view knows. It needs the stream's lock.
func (d *delegation) empty() {
	d.disk.Empty()
	clear(d.overwritten)
}

// awaitLease returns once the server is known to have renewed the lease lately. Nobody else can have changed the disk
// then, whichever server leads.
func (d *delegation) awaitLease() error {
	for d.conn.ended.Err() == nil {
		if d.s.cache.isTrusted() {
			return nil
		}
		select {
		case <-time.After(renewal / 10):
		case <-d.conn.ended.Done():
		}
	}
	return errDisconnected
}

// run runs an operation on the view, with the stream locked. It fetches the keys that the operation lacks, and runs it
// again. The caller has a slot of session.calls.
func (d *delegation) run(operate func() error) error {
	var wanted []byte
	for range maxFetches {
		from, generation, err := d.try(operate, wanted)
		unknown, lacksKey := errors.AsType[tree.Unknown](err)
		if !lacksKey {
			return err
		}
		wanted = unknown.Key
		if err := d.fetchKeys(from, generation); err != nil {
			return err
		}
	}
	return errNotLocal
}

// try runs an operation once. If that lacks a key, try also returns where to fetch from, and the view's generation.
func (d *delegation) try(operate func() error, lastWanted []byte) (from []byte, generation uint64, err error) {
	d.conn.stream.lock()
	defer d.conn.stream.unlock()
	if err := d.awaitLease(); err != nil {
		return nil, 0, err
	}
	if d.over {
		return nil, 0, errNotLocal
	}
	if lastWanted == nil && (d.disk.IsFull() || len(d.overwritten) > maxOverwritten) {
		d.empty()
	}
	err = operate()
	if unknown, lacksKey := errors.AsType[tree.Unknown](err); lacksKey {
		from = unknown.Key
		if string(from) != string(lastWanted) { // Otherwise the last fetch has fallen short of it.
			from = d.disk.FetchFrom(from)
		}
	}
	return from, d.disk.Generation(), err
}

// fetchKeys adds some keys to the view. The request follows every change that was made before the view was emptied.
func (d *delegation) fetchKeys(from []byte, generation uint64) error {
	c := d.conn.start(&call{request: &wire.Request{Op: wire.Op_OP_READ_KEYS, Key: from}})
	if err := c.wait(); err != nil {
		return err
	}
	d.s.learnScopes(d.conn, c.reply)
	d.conn.stream.lock()
	defer d.conn.stream.unlock()
	if d.disk.Generation() != generation {
		return nil
	}
	return d.disk.Learn(tree.KeyRange{From: from, To: c.reply.GetKey()}, c.data)
}

// check asks the server, once for each delegation, whether a file that was opened before it can still be used. Only a
// rollback or a merge makes a file stale, and those recall the delegation. The file may be nil.
func (d *delegation) check(f *file) error {
	if f == nil || f.checkedBy.Load() == d {
		return nil
	}
	if _, err := d.conn.roundTrip(&wire.Request{Op: wire.Op_OP_STAT, At: f.at(0)}); err != nil {
		return err
	}
	f.checkedBy.Store(d)
	return nil
}
