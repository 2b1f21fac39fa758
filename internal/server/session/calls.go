package session

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", engine.ErrInvalid, fmt.Sprintf(format, args...))
}

// call runs a request that changes no file. It frees the request's slot before it replies, so a client that keeps to
// wire.MaxCalls is never refused.
func (c *connection) call(r request) {
	lease, reply := c.lease.Load(), &wire.Reply{}
	var payload []byte
	var err error
	if r.GetAt().GetHandle() != 0 {
		reply.Era = lease.Era()
	}
	switch n := r.GetCount(); {
	case r.GetOp() != wire.Op_OP_READ:
		payload, err = c.callSession(lease, r, reply)
	case n < 0 || n > wire.MaxPayload:
		err = invalid("cannot read %d bytes in one request", n)
	case c.reads.Acquire(c.ctx, n) == nil:
		defer c.reads.Release(n)
		var giveBack func()
		payload, giveBack, err = c.borrow(c.forRead, int(n), func() {})
		if err == nil {
			defer giveBack()
			payload, err = c.readFile(r.GetAt(), payload)
		}
	}
	c.calls.Release(1)
	c.answer(r, reply, payload, err)
}

func (c *connection) readFile(at *wire.Place, p []byte) ([]byte, error) {
	f, err := c.file(at)
	if err != nil {
		return nil, err
	}
	n, err := f.ReadAt(p, at.GetOffset())
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return p[:n], err
}

func withAttr(reply *wire.Reply) func(engine.Attr, error) error {
	return func(attr engine.Attr, err error) error {
		reply.Attr = wire.NewAttr(attr)
		return err
	}
}

func (c *connection) callSession(lease *engine.Lease, r request, reply *wire.Reply) (payload []byte, err error) {
	at := r.GetAt()
	switch op := r.GetOp(); {
	case op == wire.Op_OP_OPEN:
		return nil, c.open(lease, r, reply)
	case op == wire.Op_OP_CLOSE:
		return nil, c.closeFile(at.GetHandle())
	case at.GetHandle() != 0:
		return nil, c.callFile(r, reply)
	}
	switch r.GetOp() {
	case wire.Op_OP_REPLAYED:
		err = lease.Replayed()
	case wire.Op_OP_REOPEN:
		err = c.reopen(lease, r.GetReopen(), reply)
	case wire.Op_OP_RESUMED:
		err = lease.Resumed()
	case wire.Op_OP_GOODBYE:
		err = lease.Close()
	case wire.Op_OP_ABANDON:
		err = lease.Abandon()
	case wire.Op_OP_AWAIT_PAUSE:
		if hold, ended := lease.AwaitPause(c.ctx); ended == nil {
			c.hold.Store(&hold)
		} else {
			<-c.ctx.Done() // A reply would end the connection, perhaps before the reply to a goodbye.
		}
	case wire.Op_OP_PAUSED:
		if hold := c.hold.Swap(nil); hold != nil {
			(*hold)(r.GetFailure().Err())
		}
	case wire.Op_OP_SETTLE:
		err = lease.Settle()
	case wire.Op_OP_SYNC:
		err = lease.Sync()
	case wire.Op_OP_USAGE:
		var u engine.Usage
		u, err = lease.Usage()
		reply.Usage = &wire.Usage{Used: u.Used, Free: u.Free, Inodes: u.Inodes}
	case wire.Op_OP_STAT:
		err = withAttr(reply)(lease.Stat(at.Inode()))
	case wire.Op_OP_LOOKUP:
		err = withAttr(reply)(lease.Lookup(at.Inode(), at.Text()))
	case wire.Op_OP_READ_DIR:
		err = readDir(lease, r, reply)
	case wire.Op_OP_READLINK:
		var target string
		target, err = lease.Readlink(at.Inode())
		payload = []byte(target)
	case wire.Op_OP_XATTR:
		payload, err = lease.Xattr(at.Inode(), at.Text())
	case wire.Op_OP_XATTRS:
		var names []string
		names, err = lease.Xattrs(at.Inode())
		for _, name := range names {
			reply.Names = append(reply.Names, []byte(name))
		}
	default:
		err = invalid("%v is not a request about a session", r.GetOp())
	}
	return payload, err
}

func readDir(lease *engine.Lease, r request, reply *wire.Reply) error {
	limit := int(min(max(r.GetCount(), 1), wire.MaxEntries))
	page, err := lease.ReadDirPage(r.GetAt().Inode(), engine.Cookie(r.GetAt().GetOffset()), limit, r.GetWithAttrs())
	if err != nil {
		return err
	}
	reply.Count = int64(page.Parent)
	for i, e := range page.Entries {
		entry := &wire.Entry{Name: []byte(e.Name), Ino: uint64(e.Ino), Type: e.Type, Cookie: uint64(e.Cookie)}
		if r.GetWithAttrs() {
			entry.Attr = wire.NewAttr(page.Attrs[i])
		}
		reply.Entries = append(reply.Entries, entry)
	}
	return nil
}

func (c *connection) callFile(r request, reply *wire.Reply) error {
	f, err := c.file(r.GetAt())
	if err != nil {
		return err
	}
	switch r.GetOp() {
	case wire.Op_OP_STAT:
		err = withAttr(reply)(f.Stat())
	case wire.Op_OP_SYNC:
		err = f.Sync()
	case wire.Op_OP_SEEK_DATA:
		reply.Count, err = f.SeekData(r.GetAt().GetOffset())
	case wire.Op_OP_SEEK_HOLE:
		reply.Count, err = f.SeekHole(r.GetAt().GetOffset())
	case wire.Op_OP_TRY_LOCK:
		err = f.TryLock(r.GetLock().VFS())
	case wire.Op_OP_TEST_LOCK:
		var blocker engine.Lock
		blocker, _, err = f.TestLock(r.GetLock().VFS())
		blocker.Owner = 0 // An owner means nothing to another kernel.
		reply.Lock = wire.NewLock(blocker)
	default:
		err = invalid("%v is not a request about an open file", r.GetOp())
	}
	return err
}

// startLock waits for a lock in the background. It records the wait before the next request is read, since that may be
// the one that interrupts it. It returns false if too many locks are waiting.
func (c *connection) startLock(r request) bool {
	if !c.waits.TryAcquire(1) {
		return false
	}
	ctx, cancel := context.WithCancel(c.ctx)
	c.mu.Lock()
	c.waiting[r.GetId()] = cancel
	c.mu.Unlock()
	c.tasks.Go(func() {
		defer cancel()
		f, err := c.file(r.GetAt())
		if err == nil {
			err = f.Lock(ctx, r.GetLock().VFS())
		}
		c.stopWaiting(r.GetId())
		c.waits.Release(1)
		c.answer(r, &wire.Reply{}, nil, err)
	})
	return true
}

func (c *connection) stopWaiting(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancel := c.waiting[id]; cancel != nil {
		cancel()
		delete(c.waiting, id)
	}
}
