package session

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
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
	n := r.GetCount()
	if r.GetOp() == wire.Op_OP_READ_EXTENTS {
		n = extentBytes(r)
	}
	switch {
	case !readsData(r.GetOp()):
		payload, err = c.callSession(lease, r, reply)
	case n < 0 || n > wire.MaxPayload:
		err = invalid("cannot read %d bytes in one request", n)
	case c.reads.Acquire(c.ctx, n) == nil:
		defer c.reads.Release(n)
		var giveBack func()
		payload, giveBack, err = c.borrow(c.forRead, int(n), func() {})
		if err == nil {
			defer giveBack()
			payload, err = c.readData(lease, r, reply, payload)
		}
	}
	c.calls.Release(1)
	c.answer(r, reply, payload, err)
}

func readsData(op wire.Op) bool {
	return op == wire.Op_OP_READ || op == wire.Op_OP_READ_EXTENTS || op == wire.Op_OP_OPEN_AHEAD
}

// readData returns the part of p that a read has filled.
func (c *connection) readData(lease *engine.Lease, r request, reply *wire.Reply, p []byte) ([]byte, error) {
	switch r.GetOp() {
	case wire.Op_OP_READ:
		return c.readFile(r.GetAt(), p)
	case wire.Op_OP_OPEN_AHEAD:
		return c.openAhead(lease, r, reply, p)
	}
	if err := c.readExtents(lease, r, reply, p); err != nil {
		return nil, err
	}
	return p, nil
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
		return nil, c.callFile(lease, r, reply)
	}
	switch r.GetOp() {
	case wire.Op_OP_REPLAYED:
		err = lease.Replayed()
	case wire.Op_OP_REOPEN:
		err = c.reopen(lease, r.GetReopen(), reply)
	case wire.Op_OP_CLOSE_FILES:
		err = c.closeFiles(r.GetFiles())
	case wire.Op_OP_RESUMED:
		err = lease.Resumed()
		reply.Offer = err == nil && lease.MayDelegate()
	case wire.Op_OP_DELEGATE:
		err = delegate(lease, reply)
	case wire.Op_OP_READ_KEYS:
		payload, err = readKeys(lease, r, reply)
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
	case wire.Op_OP_PATHS:
		err = paths(lease, r.GetInos(), reply)
	case wire.Op_OP_READLINK:
		var target string
		target, err = lease.Readlink(at.Inode())
		payload = []byte(target)
	case wire.Op_OP_XATTR:
		payload, err = lease.Xattr(at.Inode(), at.Text())
	case wire.Op_OP_XATTRS:
		var names []string
		names, err = lease.Xattrs(at.Inode())
		reply.Names = wire.NewNames(names)
	default:
		err = invalid("%v is not a request about a session", r.GetOp())
	}
	return payload, err
}

func readDir(lease *engine.Lease, r request, reply *wire.Reply) error {
	at := r.GetAt()
	page, err := lease.ReadDirPage(at.Inode(), engine.Cookie(at.GetOffset()), r.Entries(), r.GetWithAttrs())
	if err != nil {
		return err
	}
	reply.SetDirPage(page)
	return nil
}

func paths(lease *engine.Lease, numbers []uint64, reply *wire.Reply) error {
	if len(numbers) > vfs.MaxPathInodes {
		return invalid("cannot find the paths of %d inodes in one request", len(numbers))
	}
	var inos []vfs.Ino
	for _, number := range numbers {
		inos = append(inos, vfs.Ino(number))
	}
	found, err := lease.Paths(inos)
	for _, p := range found {
		reply.Paths = append(reply.Paths, &wire.Path{Ino: uint64(p.Ino), Dir: uint64(p.Dir), Path: []byte(p.Path)})
	}
	return err
}

func (c *connection) callFile(lease *engine.Lease, r request, reply *wire.Reply) error {
	f, err := c.file(r.GetAt())
	if err != nil {
		return err
	}
	switch r.GetOp() {
	case wire.Op_OP_STAT:
		err = withAttr(reply)(f.Stat())
	case wire.Op_OP_SYNC:
		err = f.Sync()
	case wire.Op_OP_LOCATE:
		err = locate(lease, f, r, reply)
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
	c.afterStreamed(func() {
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
