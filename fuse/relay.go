package fuse

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/vfs"
)

// This file serves a kernel on another machine, whose messages something there relays.

const (
	opLink = 13
	opInit = 26

	// RelayedRequestBytes is the most data that a relayed request may carry or ask for. It is the mount's max_read.
	RelayedRequestBytes = maxRequest / 8
	// relayBudget bounds the memory of a relay's unanswered requests.
	relayBudget = 32 << 20
)

// A Link carries messages to the device of a mount on another machine. Its methods may be called concurrently, and must
// not keep their arguments.
type Link interface {
	// Reply sends a message that the kernel takes at once.
	Reply(message []byte)
	// Notify sends a message that the kernel may hold up until a request is answered. That must not delay any reply.
	Notify(message []byte)
	// AwaitNotifications returns once the kernel has taken those that have been sent, or has had time to.
	AwaitNotifications()
}

// Relay answers the requests of a mount on another machine.
//
// The parser trusts its kernel, and a malformed request can make it panic. A kernel that is not trusted must therefore
// be served by a process of its own.
type Relay struct {
	link      Link
	fs        trackedSession
	loop      *loop
	budget    *semaphore.Weighted
	ready     atomic.Bool // set once there is a loop
	suspended atomic.Bool
	// copies holds the inode that stands in for each one that the kernel has open and that the disk has lost. It does
	// not change once requests are served.
	copies map[vfs.Ino]vfs.Ino
}

// NewRelay opens a session, and prepares to serve it. The caller closes the session.
func NewRelay(open vfs.Opener, link Link, log *slog.Logger) (*Relay, error) {
	r := &Relay{link: link, budget: semaphore.NewWeighted(relayBudget), copies: map[vfs.Ino]vfs.Ino{}}
	fs, err := open((*relayCache)(r))
	if err != nil {
		return nil, err
	}
	r.fs = trackedSession{fs, &heldLocks{byIno: map[vfs.Ino][]heldLock{}}}
	h := newHandler(r.fs, &echo{log: log, ended: true}, log)
	r.loop = newLoop(&device{}, h, Options{Lean: true, Log: log}, 0)
	h.expireAttrs = func(ino vfs.Ino) { link.Reply(attrsNotification(ino)) }
	r.ready.Store(true)
	return r, nil
}

// Serve starts to answer a request, which it keeps. It waits while the relay is suspended or busy, and fails for a
// request that no kernel would send. Calls must not overlap.
func (r *Relay) Serve(message []byte) error {
	q, l := request(message), r.loop
	if err := r.check(q); err != nil {
		return err
	}
	weight := int64(len(q) + q.replyData())
	_ = r.budget.Acquire(context.Background(), weight) // It fails only if its context ends.
	l.gate.enter()
	done := func() {
		l.gate.leave()
		r.budget.Release(weight)
	}
	if q.opcode() == opInit {
		defer done()
		reply, err := l.negotiate(q)
		if err == nil {
			r.link.Reply(reply)
		}
		return err
	}
	go func() {
		defer done()
		r.answer(q)
	}()
	return nil
}

func (r *Relay) check(q request) error {
	const headerSize, readSize = 40, 24
	if len(q) < headerSize || len(q) > RelayedRequestBytes+headroom || int(binary.NativeEndian.Uint32(q)) != len(q) {
		return fmt.Errorf("the kernel has sent a malformed request of %d bytes", len(q))
	}
	op := q.opcode()
	isRead := op == opRead || op == opReadDir || op == opReadDirPlus
	isCutShort := isRead && len(q) < headerSize+readSize || op == opLink && len(q) < headerSize+8
	if isCutShort || q.replyData() > RelayedRequestBytes || (op == opInit) != (r.loop.init == nil) {
		return fmt.Errorf("the kernel has sent a malformed request with opcode %d", op)
	}
	return nil
}

func (r *Relay) answer(q request) {
	const nodeAt, linkedNodeAt = 16, 40
	if !q.isForget() {
		r.redirect(q[nodeAt:])
	}
	if q.opcode() == opLink {
		r.redirect(q[linkedNodeAt:])
	}
	out := buffers.Get(q.replyData())
	defer buffers.Put(out)
	handle := r.loop.handle
	if q.opcode() == opSetLkw {
		handle = r.loop.awaitLock
	}
	if reply := handle(q, out); len(reply) > 0 {
		r.link.Reply(reply)
	}
}

// redirect replaces the id of an inode that the disk has lost by that of its copy. A rollback may bring the inode back.
func (r *Relay) redirect(id []byte) {
	ino := vfs.Ino(binary.NativeEndian.Uint64(id))
	if standIn, isCopied := r.copies[ino]; isCopied {
		if _, err := r.fs.Stat(ino); isGone(err) {
			binary.NativeEndian.PutUint64(id, uint64(standIn))
		}
	}
}

// Suspend returns once no request is in progress. Those that wait for locks are withdrawn, and left unanswered. The
// caller must call Resume to go on, even if Suspend fails.
func (r *Relay) Suspend(ctx context.Context) error {
	r.loop.gate.close()
	delays := backoff.Backoff{First: time.Millisecond, Max: 16 * time.Millisecond}
	for !r.loop.gate.isEmpty() {
		r.loop.suspendLockWaits()
		if err := delays.Wait(ctx); err != nil {
			return fmt.Errorf("some calls are still waiting for their server: %w", err)
		}
	}
	r.suspended.Store(true)
	return nil
}

// Resume has the relay take requests again, and returns once the kernel knows what has changed meanwhile.
func (r *Relay) Resume() {
	r.suspended.Store(false)
	r.loop.gate.open()
	r.link.AwaitNotifications()
}

// relayCache is the vfs.Cache of a Relay.
type relayCache Relay

func (c *relayCache) InvalidateInode(ino vfs.Ino) {
	if c.ready.Load() {
		c.loop.handler.fs.forget(ino)
		c.link.Notify(inodeNotification(ino))
	}
}

// InvalidateName leaves alone a directory that is still there. A kernel before Linux 6.2 would drop its name, and
// getcwd would then fail below it.
func (c *relayCache) InvalidateName(dir vfs.Ino, name string) {
	if !c.ready.Load() {
		return
	}
	dirs := &c.loop.handler.echo.dirs
	if known := dirs.at(vfs.Notice{Ino: dir, Name: name}); known != 0 {
		if now, err := c.fs.Lookup(dir, name); err == nil && now.Ino == known {
			return
		}
		dirs.forget(known)
	}
	c.link.Notify(nameNotification(dir, name))
}

// Changed holds up whoever made the changes until the kernel knows of them. A suspended relay's kernel may be stopped.
func (c *relayCache) Changed([]vfs.Notice) {
	if c.ready.Load() && !c.suspended.Load() {
		c.link.AwaitNotifications()
	}
}
