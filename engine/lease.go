package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/lease"
	"github.com/coppicefs/coppice/engine/internal/store"
)

type (
	// LeaseOptions are the OpenOptions of a session whose client is another process, the client's ID for it, whether
	// the client wants to Resume it, and whether it is a kernel's Device.
	LeaseOptions = lease.Options
	// Change is one of a lease's numbered changes: its Sequence, whether it is a Replay, and what a replay must bring.
	Change = lease.Change
	// Handle is what a client knows of a file that it has open: its Ino, whether it is Writable, when it was Born, and
	// an Era.
	Handle = lease.Handle
)

// Lease is one connection's use of a session that is in the journal. The session, with its locks and its exclusive use,
// outlasts the connection and the engine, until it has not been renewed for LeaseTime.
//
// A client replays the changes after Applied, calls Replayed, reopens its files, and calls Resumed. It makes every
// change through Apply, and gives every file that it opens a number.
type Lease struct {
	*Files
	// Applied is the sequence of the last change that the disk has. That change is durable.
	Applied uint64
	// Results holds the last changes that succeeded, by sequence: the inode that each made, if any.
	Results map[uint64]uint64
	// Refusal is set if the lease has been lost for good. Nothing but Applied can then be used.
	Refusal error
	// Blank is set for a block disk that has never been written, nor has any disk that it came from.
	Blank bool

	conn  *lease.Conn
	store *store.Store
}

// OpenLease starts or resumes a session, and ends any other connection's use of it.
func (a *Access) OpenLease(ctx context.Context, ref Ref, opts LeaseOptions) (*Lease, error) {
	action := "mount"
	if opts.Device {
		action = "attach"
	}
	conn, err := a.engine.catalog.OpenLease(ctx, a.caller, ref, opts)
	if err != nil {
		a.auditRefusal(&err, action, ref)
		return nil, err
	}
	l := &Lease{
		Applied: conn.Applied, Results: conn.Results, Refusal: conn.Refusal, Blank: conn.Blank,
		conn: conn, store: a.engine.store,
	}
	if conn.Session == nil { // The lease has been refused.
		return l, nil
	}
	l.Files = &Files{conn.Session}
	if !opts.Resume {
		a.audit(&err, action, ref, "holder", opts.Holder,
			"read_only", l.ReadOnly(), "exclusive", conn.Session.Exclusive(), "force", opts.Force)
	}
	return l, nil
}

// Renew extends the lease, and the client's right to its cache. It writes nothing.
func (l *Lease) Renew() error { return l.conn.Renew() }

// Apply runs one change to the session's files, and returns its error. Calls must not overlap. Run returns what Results
// should give for a piecemeal change.
func (l *Lease) Apply(c *Change, run func() (uint64, error)) error { return l.conn.Apply(c, run) }

// Settle is Sync, but waits for no cache.
func (l *Lease) Settle() error { return l.conn.Settle() }

// Notices waits until the client's cache has something to drop. The first notice on each connection drops everything.
// Other sessions' syncs wait until delivered is called.
func (l *Lease) Notices(ctx context.Context) (_ []Notice, delivered func(), err error) {
	return l.session.AwaitNotices(ctx)
}

// Replayed says that the client has nothing more to replay, and returns once the disk's other clients have nothing.
func (l *Lease) Replayed() error { return l.conn.Replayed() }

// Era returns a value that changes with each rollback of the disk.
func (l *Lease) Era() int64 { return l.conn.Era() }

// Number gives a file that has just been opened its client's number for it, by which its locks are kept.
func (l *Lease) Number(f *File, number uint64) { l.session.SetHandle(f.file, number) }

// Reopen opens a file that an earlier connection had open. It fails with ErrStale if that file is gone, or if a
// rollback has changed it since.
func (l *Lease) Reopen(was Handle) (*File, error) { return newFile(l.conn.Reopen(was)) }

// OpenCached opens a regular file for reading, and returns its content, which it reads into p. It fails with
// ErrTooLarge if that does not fit, and with ErrCold rather than ask a bucket. Like File.TryReadAt, it needs a Confirm.
func (l *Lease) OpenCached(ino Ino, p []byte) (_ *File, content []byte, _ error) {
	file, content, err := l.session.OpenCached(ino, p)
	if err != nil {
		return nil, nil, err
	}
	return &File{file}, content, nil
}

// Resumed says that the client has reopened its files. The locks of those that it has not are dropped.
func (l *Lease) Resumed() error { return l.conn.Resumed() }

// AwaitPause returns when the disk's state is about to be saved, or ctx ends. The client must then write back all that
// it holds, and call hold with the outcome. Hold returns once the client may go on. Both are bound by ctx, which must
// end with the connection.
func (l *Lease) AwaitPause(ctx context.Context) (hold func(error), err error) {
	return l.conn.AwaitPause(ctx)
}

// Close ends the session for good, and returns once that is durable.
func (l *Lease) Close() error { return l.conn.Close() }

// Abandon is Close for a client that has died or failed, and so may have lost writes.
func (l *Lease) Abandon() error { return l.conn.Abandon() }
