package nbd

import (
	"context"
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// maxSpans bounds one block status reply. The client asks again from where it stops.
const maxSpans = 1024

// check refuses a request with unknown flags, or that reaches past the end of the disk.
func (c *connection) check(r nbdwire.Request, pastEnd error) error {
	if r.Flags&^nbdwire.CmdFlagsKnown != 0 {
		return fmt.Errorf("%w: unknown flags %#x", engine.ErrInvalid, r.Flags)
	}
	if size := uint64(c.size); r.Offset > size || uint64(r.Length) > size-r.Offset {
		return fmt.Errorf("%w: past the end of the disk", pastEnd)
	}
	return nil
}

// execute carries out a command that returns no data. It leaves any sync to replyStatus.
func (c *connection) execute(r nbdwire.Request, payload []byte) error {
	pastEnd := engine.ErrInvalid
	if r.Command == nbdwire.CmdWrite || r.Command == nbdwire.CmdWriteZeroes {
		pastEnd = engine.ErrNoSpace
	}
	if err := c.check(r, pastEnd); err != nil {
		return err
	}
	switch offset, n := int64(r.Offset), int64(r.Length); {
	case r.Command == nbdwire.CmdFlush:
		return nil
	case r.Command == nbdwire.CmdWrite:
		return c.disk.Write(payload, offset, engine.WriteOptions{})
	case r.Command == nbdwire.CmdWriteZeroes && r.Flags&nbdwire.CmdFlagNoHole != 0:
		return c.disk.Allocate(offset, n, engine.AllocateOptions{Zero: true})
	case r.Command == nbdwire.CmdWriteZeroes || r.Command == nbdwire.CmdTrim:
		return c.disk.Punch(offset, n)
	}
	return fmt.Errorf("%w: unknown command %d", engine.ErrInvalid, r.Command)
}

func (c *connection) read(ctx context.Context, r nbdwire.Request) error {
	err := c.check(r, engine.ErrInvalid)
	if r.Length > maxRequest {
		err = fmt.Errorf("%w: a read must be at most %d bytes", engine.ErrInvalid, maxRequest)
	}
	if err == nil && !c.confirmed {
		err = c.disk.Confirm()
		c.confirmed = err == nil
	}
	if err != nil || r.Length == 0 {
		c.out = c.appendStatus(c.out, r, err)
		return nil
	}

	if err := c.readWithoutWaiting(ctx, r); !errors.Is(err, engine.ErrCold) {
		return err
	}
	err = c.flush(nil) // Starting another goroutine may block, so send the replies that are ready.
	c.background.Go(func() error {
		return c.server.coldBuffers.Borrow(ctx, int(r.Length), func(data []byte) error {
			if _, err := c.disk.ReadAt(data, int64(r.Offset)); err != nil {
				return c.send(c.appendStatus(nil, r, err))
			}
			return c.send(c.appendReadHead(nil, r), data)
		})
	})
	return err
}

// readWithoutWaiting answers a read whose data is at hand. Otherwise it returns ErrCold, so that the caller can wait
// for the data on another goroutine and not hold up later requests.
func (c *connection) readWithoutWaiting(ctx context.Context, r nbdwire.Request) error {
	refuse := func(err error) error {
		if errors.Is(err, engine.ErrCold) {
			return err
		}
		c.out = c.appendStatus(c.out, r, err)
		return nil
	}
	n := int(r.Length)
	if maxReplyHead+n > bufferSize {
		return c.server.buffers.Borrow(ctx, n, func(data []byte) error {
			if _, err := c.disk.TryReadAt(data, int64(r.Offset)); err != nil {
				return refuse(err)
			}
			c.out = c.appendReadHead(c.out, r)
			return c.withStallTimeout(func() error { return c.flush(data) })
		})
	}
	if len(c.out)+maxReplyHead+n > bufferSize {
		if err := c.flush(nil); err != nil {
			return err
		}
	}
	withHead := c.appendReadHead(c.out, r)
	withData := withHead[:len(withHead)+n]
	if _, err := c.disk.TryReadAt(withData[len(withHead):], int64(r.Offset)); err != nil {
		return refuse(err)
	}
	c.out = withData
	return nil
}

func (c *connection) blockStatus(r nbdwire.Request) {
	err := c.check(r, engine.ErrInvalid)
	if !c.allocation || r.Length == 0 {
		err = fmt.Errorf("%w: block status needs a length, and the %s context", engine.ErrInvalid, allocationContext)
	}
	offset, end := int64(r.Offset), int64(r.Offset)+int64(r.Length)
	limit := maxSpans
	if r.Flags&nbdwire.CmdFlagReqOne != 0 {
		limit = 2 // Asking for two spans ensures that the first is complete.
	}
	var spans []engine.Span
	if err == nil {
		spans, err = c.disk.Spans(offset, end-offset, limit)
	}
	if err != nil {
		c.out = c.appendStatus(c.out, r, err)
		return
	}

	list := be.AppendUint32(nil, allocationContextID)
	describe := func(until int64, state uint32) {
		if offset < until {
			list, offset = be.AppendUint32(be.AppendUint32(list, uint32(until-offset)), state), until
		}
	}
	for _, span := range spans {
		describe(span.Offset, stateHole|stateZero)
		if span.Zero {
			describe(span.Offset+span.Length, stateZero)
		} else {
			describe(span.Offset+span.Length, 0)
		}
	}
	if len(spans) < limit {
		describe(end, stateHole|stateZero)
	}
	if r.Flags&nbdwire.CmdFlagReqOne != 0 {
		list = list[:4+8]
	}
	c.out = append(appendChunkHead(c.out, r, replyBlockStatus, len(list)), list...)
}
