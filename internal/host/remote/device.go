package remote

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// Device is a session on a block disk, for a kernel's block device.
//
// A kernel forgets a write that has failed, and a file system goes on from there. So where a mount's call would give up
// and leave the next to try again, a Device fails for good: at a call that takes longer than Options.Patience, and at
// a change or a sync that fails. The disk is then as a power cut would have left it. A change for which the quota or
// the journal has no room waits, within the same patience.
type Device struct {
	*session
	patience time.Duration
	waitLog  rate.Sometimes
	noRoom   atomic.Pointer[error] // the refusal that a change is waiting out, if any
}

// OpenDevice starts a session, which is exclusive if it can write. Only that start is bound by ctx. The cache is
// told when the disk may have another size.
func OpenDevice(ctx context.Context, dial Dial, opts Options, cache vfs.Cache) (*Device, error) {
	d, opts := newDevice(opts)
	d.session = newSession(dial, opts, cache)
	d.device = true
	if err := d.start(ctx); err != nil {
		return nil, err
	}
	return d, nil
}

// newDevice returns a device that has no session yet, and the options for that session.
func newDevice(opts Options) (*Device, Options) {
	d := &Device{patience: opts.Patience, waitLog: rate.Sometimes{Interval: 10 * time.Second}}
	opts.Patience, opts.Exclusive = math.MaxInt64, !opts.ReadOnly && opts.Ref.Checkpoint == ""
	return d, opts
}

// Blank reports whether the disk had never been written when the session began.
func (d *Device) Blank() bool { return d.blank }

// Err returns why the session has ended, or nil if it has not.
func (d *Device) Err() error { return context.Cause(d.ended) }

// AwaitServer returns once there is a server, or the session or ctx has ended.
func (d *Device) AwaitServer(ctx context.Context) error {
	_, err := d.await(ctx)
	return err
}

// Fail ends the session, and tells a server that can be reached, so that nobody waits for the lease.
func (d *Device) Fail(cause error) {
	if d.Err() == nil {
		d.fail(cause)
		d.opts.Log.Error("the device has failed", "cause", d.Err())
		Abandon(context.Background(), d.dial, d.opts.Ref, d.lease)
	}
}

// Abandon ends the lease of a session that has died, and reports whether it succeeded. If not, the lease expires
// by itself.
func Abandon(ctx context.Context, dial Dial, ref vfs.Ref, lease uint64) bool {
	return endLease(ctx, dial, ref, lease, wire.Op_OP_ABANDON)
}

// SayGoodbye is like Abandon, for a session that ended with every change durable while there was no server to tell.
func SayGoodbye(ctx context.Context, dial Dial, ref vfs.Ref, lease uint64) bool {
	return endLease(ctx, dial, ref, lease, wire.Op_OP_GOODBYE)
}

func endLease(ctx context.Context, dial Dial, ref vfs.Ref, lease uint64, how wire.Op) bool {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	socket, err := dial(ctx)
	if err != nil {
		return false
	}
	conn := newConnection(socket)
	context.AfterFunc(ctx, func() { conn.disconnect(ctx.Err()) })
	_, err = conn.roundTrip(
		&wire.Request{Op: wire.Op_OP_HELLO, Hello: &wire.Hello{Ref: ref.String(), Lease: lease, Resume: true}},
	)
	if err == nil {
		_, err = conn.roundTrip(&wire.Request{Op: how})
	}
	return err == nil
}

// ServePauses answers the server until the session ends. Pause must write back all that the kernel holds, and may keep
// more from being written until resume is called. It is called even if the server is lost.
func (d *Device) ServePauses(pause func() (resume func(), err error)) {
	d.calls <- struct{}{}
	for {
		conn, err := d.await(context.Background())
		if err != nil {
			return
		}
		if _, err := conn.roundTrip(&wire.Request{Op: wire.Op_OP_AWAIT_PAUSE}); err != nil {
			conn.disconnect(err)
			continue
		}
		resume, failure := pause()
		_, _ = conn.roundTrip(&wire.Request{Op: wire.Op_OP_PAUSED, Failure: wire.NewError(failure)})
		if failure == nil {
			resume()
		}
	}
}

// bounded makes a call, and fails the device if the call takes too long.
func (d *Device) bounded(call func() error) error {
	timeout := time.AfterFunc(d.patience, func() {
		if refusal := d.noRoom.Load(); refusal != nil {
			d.Fail(fmt.Errorf("a write has waited %v for room: %w", d.patience, *refusal))
		} else {
			d.Fail(fmt.Errorf("a request has had no answer for %v", d.patience))
		}
	})
	defer timeout.Stop()
	return call()
}

// vital is like bounded, but also fails the device if the call fails.
func (d *Device) vital(call func() error) error {
	err := d.bounded(func() error { return d.awaitRoom(call) })
	if err != nil {
		d.Fail(err)
	}
	return err
}

func lacksRoom(err error) bool { return errors.Is(err, vfs.ErrNoSpace) || errors.Is(err, vfs.ErrQuota) }

// awaitRoom repeats a call for as long as the server has no room for it, or until the device fails.
func (d *Device) awaitRoom(call func() error) error {
	err := call()
	if !lacksRoom(err) || d.opts.FailWhenFull {
		return err
	}
	d.noRoom.Store(new(err))
	defer d.noRoom.Store(nil)
	for delays := (backoff.Backoff{First: firstDelay, Max: time.Second}); lacksRoom(err); err = call() {
		d.waitLog.Do(func() { d.opts.Log.Warn("the device is waiting for room", "cause", err) })
		if delays.Wait(d.ended) != nil {
			break
		}
	}
	return err
}

// WaitingForRoom returns the refusal that a change is waiting out, or nil.
func (d *Device) WaitingForRoom() error {
	if refusal := d.noRoom.Load(); refusal != nil {
		return *refusal
	}
	return nil
}

// Close makes the writes durable and ends the session.
func (d *Device) Close() error { return d.bounded(d.session.Close) }

// Copy always fails, since a device has no use for it.
func (d *Device) Copy(vfs.File, int64, vfs.File, int64, int64) (int64, error) {
	return 0, vfs.ErrNotPermitted
}

// Open opens the disk's image.
func (d *Device) Open(ino vfs.Ino, writable bool) (f vfs.File, err error) {
	if err := d.bounded(func() (err error) {
		f, err = d.session.Open(ino, writable)
		return err
	}); err != nil {
		return nil, err
	}
	return image{f, d}, nil
}

// image is a Device's open file.
type image struct {
	vfs.File
	d *Device
}

func (m image) ReadAt(p []byte, offset int64) (n int, err error) {
	err = m.d.bounded(func() (err error) {
		n, err = m.File.ReadAt(p, offset)
		return err
	})
	if errors.Is(err, vfs.ErrStale) { // The disk was rolled back.
		m.d.Fail(err)
	}
	return n, err
}

func (m image) Write(p []byte, offset int64, opts vfs.WriteOptions) error {
	return m.d.vital(func() error { return m.File.Write(p, offset, opts) })
}

func (m image) Punch(offset, n int64) error {
	return m.d.vital(func() error { return m.File.Punch(offset, n) })
}

func (m image) Allocate(offset, n int64, opts vfs.AllocateOptions) error {
	return m.d.vital(func() error { return m.File.Allocate(offset, n, opts) })
}

func (m image) Sync() error { return m.d.vital(m.File.Sync) }

func (m image) Close() error { return m.d.bounded(m.File.Close) }
