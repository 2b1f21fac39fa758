package session

import (
	"cmp"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// makeChanges runs the client's changes in the order in which they came. Once a replay has failed it makes no more,
// since the later changes would meet a state that they were not made for.
func (c *connection) makeChanges() {
	var broken error
	var reportDue <-chan time.Time
	for {
		select {
		case r, ok := <-c.changes:
			if !ok {
				return
			}
			if r.GetStreamed() {
				c.runStreamed(r)
			} else if err := c.answerChange(r, broken); r.GetStep().GetReplay() {
				broken = err
			}
			if c.isReportDue() {
				c.reportProgress()
			} else if c.stream.untold > 0 && reportDue == nil {
				reportDue = time.After(progressDelay)
			}
		case <-reportDue:
			reportDue = nil
			c.reportProgress()
		}
	}
}

// answerChange makes a change for which the client is waiting, unless there is a refusal, and returns the outcome.
func (c *connection) answerChange(r request, refusal error) error {
	reply, err := &wire.Reply{}, cmp.Or(c.ctx.Err(), refusal)
	if err == nil {
		err = c.makeChange(c.lease.Load(), r, reply)
	}
	r.giveBack()
	c.awaited.Release(1)
	c.answer(r, reply, nil, err)
	return err
}

func (c *connection) makeChange(lease *engine.Lease, r request, reply *wire.Reply) error {
	step := r.GetStep()
	change := &engine.Change{
		Sequence: step.GetSequence(), Awaited: step.GetAwaited(),
		Piecemeal: r.GetOp() == wire.Op_OP_ALLOCATE || r.GetOp() == wire.Op_OP_COPY,
		Replay:    step.GetReplay(), Delegated: r.GetStreamed(),
		Time: time.Unix(0, step.GetUnixNano()), Others: step.GetOthers(), Only: onlyInode(r),
	}
	reply.Era = lease.Era()
	err := lease.Apply(change, func() (uint64, error) {
		var err error
		if r.GetAt().GetHandle() != 0 && r.GetOp() != wire.Op_OP_CREATE {
			err = c.changeFile(lease, r, reply)
		} else {
			err = c.changeSession(lease, r, reply)
		}
		return uint64(reply.GetCount()), err
	})
	if change.Skipped { // The client compares the outcome with the first.
		reply.Attr, reply.Count = nil, 0
		switch r.GetOp() {
		case wire.Op_OP_SET_ATTR:
			reply.Attr = &wire.Attr{Ino: r.GetAt().GetIno()}
		case wire.Op_OP_COPY:
			reply.Count = r.GetCount()
		}
	}
	if err == nil && change.Edits > 0 {
		reply.Step = &wire.Step{
			Sequence: change.Sequence,
			Replay:   true,
			UnixNano: change.Time.UnixNano(),
			Others:   change.Others,
		}
		reply.Orphaned = uint64(change.Orphaned)
	}
	return err
}

// onlyInode returns engine.Change.Only.
func onlyInode(r request) engine.Ino {
	switch r.GetOp() {
	case wire.Op_OP_WRITE, wire.Op_OP_PUNCH, wire.Op_OP_ALLOCATE, wire.Op_OP_COPY, wire.Op_OP_SET_ATTR,
		wire.Op_OP_SET_XATTR, wire.Op_OP_REMOVE_XATTR:
		return r.GetAt().Inode()
	}
	return 0
}

func (c *connection) changeSession(lease *engine.Lease, r request, reply *wire.Reply) error {
	at, from := r.GetAt(), r.GetFrom()
	if !r.HasValidMode() {
		return invalid("%d is not a mode", r.GetMode())
	}
	switch r.GetOp() {
	case wire.Op_OP_MAKE:
		return withAttr(reply)(lease.Make(at.Inode(), at.Text(), r.GetSpec().VFS()))
	case wire.Op_OP_CREATE:
		f, attr, err := lease.Create(at.Inode(), at.Text(), r.GetSpec().VFS())
		reply.Attr = wire.NewAttr(attr)
		if err != nil {
			return err
		}
		if r.GetStep().GetReplay() {
			return f.Close()
		}
		return c.keep(lease, at.GetHandle(), f)
	case wire.Op_OP_LINK:
		return withAttr(reply)(lease.Link(from.Inode(), at.Inode(), at.Text()))
	case wire.Op_OP_UNLINK:
		return lease.Unlink(at.Inode(), at.Text())
	case wire.Op_OP_RMDIR:
		return lease.Rmdir(at.Inode(), at.Text())
	case wire.Op_OP_RENAME:
		return lease.Rename(from.Inode(), from.Text(), at.Inode(), at.Text(), engine.RenameMode(r.GetMode()))
	case wire.Op_OP_SET_ATTR:
		return withAttr(reply)(lease.SetAttr(at.Inode(), r.GetChange().VFS()))
	case wire.Op_OP_SET_XATTR:
		return lease.SetXattr(at.Inode(), at.Text(), r.payload, engine.XattrMode(r.GetMode()))
	case wire.Op_OP_REMOVE_XATTR:
		return lease.RemoveXattr(at.Inode(), at.Text())
	}
	return invalid("%v is not a change to names or attributes", r.GetOp())
}

// fileFor returns the open file that a change is about. For a replay it opens the file again, since the client may have
// closed it long ago.
func (c *connection) fileFor(lease *engine.Lease, r request, at *wire.Place) (_ *engine.File, done func(), err error) {
	if !r.GetStep().GetReplay() {
		f, err := c.file(at)
		return f, func() {}, err
	}
	f, err := lease.Reopen(engine.Handle{Ino: at.Inode(), Writable: true, Era: lease.Era()})
	if err != nil {
		return nil, nil, fmt.Errorf("open inode %d: %w", at.Inode(), err)
	}
	return f, func() { _ = f.Close() }, nil // The file has no locks to drop.
}

func (c *connection) changeFile(lease *engine.Lease, r request, reply *wire.Reply) error {
	f, done, err := c.fileFor(lease, r, r.GetAt())
	if err != nil {
		return err
	}
	defer done()
	switch offset := r.GetAt().GetOffset(); r.GetOp() {
	case wire.Op_OP_WRITE:
		return f.Write(r.payload, offset, engine.WriteOptions{
			Append: r.GetAppend(), DropSetID: r.GetDropSetId(), Mapped: r.GetMapped(),
		})
	case wire.Op_OP_SET_ATTR:
		return withAttr(reply)(f.SetAttr(r.GetChange().VFS()))
	case wire.Op_OP_PUNCH:
		return f.Punch(offset, r.GetCount())
	case wire.Op_OP_ALLOCATE:
		return f.Allocate(offset, r.GetCount(), engine.AllocateOptions{KeepSize: r.GetKeepSize(), Zero: r.GetZero()})
	case wire.Op_OP_COPY:
		source, done, err := c.fileFor(lease, r, r.GetFrom())
		if err != nil {
			return err
		}
		defer done()
		reply.Count, err = f.CopyFrom(source, r.GetFrom().GetOffset(), offset, r.GetCount())
		return err
	}
	return invalid("%v is not a change to an open file", r.GetOp())
}
