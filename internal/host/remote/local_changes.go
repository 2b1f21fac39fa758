package remote

import (
	"context"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// This file makes changes under a delegation. A change that is at all unusual fails with errNotLocal, and the server
// then answers it with no delegation. So a change that is streamed is one that the server will accept.

const (
	// opCost is what each change counts for against the credit, besides its data.
	opCost = 1 << 10
	// keptFile is the size of a file up to which its writes stay in memory. The kernel caches the whole pages of larger
	// ones. So writes that cover parts of pages, as tar's do, stay up to keptUnalignedFile.
	keptFile, keptUnalignedFile = 1 << 20, 8 << 20
	pageSize                    = 4096
	// maxOverwritten is how many cells a device may write before its view is emptied.
	maxOverwritten = 1 << 15
)

// change answers a change, and streams it. The caller has a slot of session.changes.
func (d *delegation) change(c *change) error {
	if !d.conn.acquire(d.s.calls) {
		return errDisconnected
	}
	defer func() { <-d.s.calls }()
	if c.request.GetOp() != wire.Op_OP_CREATE {
		for _, f := range []*file{c.file, c.source} {
			if err := d.check(f); err != nil {
				return err
			}
		}
	}
	if d.s.device {
		return d.run(func() error { return d.changeImage(c) })
	}
	return d.run(func() error { return d.changeFiles(c) })
}

func (d *delegation) changeFiles(c *change) error {
	r := c.request
	if vfs.IsVirtual(r.GetAt().Inode()) || vfs.IsVirtual(r.GetFrom().Inode()) {
		return errNotLocal
	}
	t, reply := d.disk.Begin(d.s.now()), d.newReply()
	t.Limit = d.grant.GetSize() // A view knows of less data than the disk has, and the credit covers the difference.
	var attr vfs.Attr
	var err error
	if c.file != nil && r.GetOp() != wire.Op_OP_CREATE && r.GetOp() != wire.Op_OP_SET_ATTR {
		reply.Count, err = d.editContent(t, c)
	} else {
		attr, err = d.editInodes(t, r, c.payload)
	}
	if err != nil {
		return err
	}
	reply.Attr, reply.Orphaned = wire.NewAttr(attr), uint64(t.Orphaned)
	edits := t.Finish()
	if len(edits) == 0 {
		c.reply = reply
		return nil
	}
	cost := int64(opCost + len(c.payload))
	if d.grant.GetSize() > 0 { // What a file shares or allocates counts against the disk's size too.
		cost += min(r.GetCount(), filesys.MaxFileSize)
	}
	if err := d.stream(c, reply, t.Now.UnixNano(), cost); err != nil {
		return err
	}
	d.disk.Commit(t, edits)
	if r.GetOp() == wire.Op_OP_CREATE {
		c.file.checkedBy.Store(d)
	}
	return nil
}

// stream numbers a change, sends it, and puts it in the backlog with its reply.
func (d *delegation) stream(c *change, reply *wire.Reply, unixNano, cost int64) error {
	s := d.s
	s.mu.Lock()
	s.backlog.sequence++
	sequence := s.backlog.sequence
	s.mu.Unlock()
	reply.Step = &wire.Step{Sequence: sequence, Awaited: sequence, UnixNano: unixNano, Others: d.grant.GetOthers()}
	c.request.Step = reply.GetStep()
	if err := d.conn.stream.send(c.request, c.payload, cost); err != nil {
		return err
	}
	// The change joins the backlog only now, so that no sync which counts it as durable can overtake it.
	reply.Step.Replay = true
	c.reply = reply
	s.noteReply(c, reply)
	return context.Cause(s.ended) // A session that has just failed does not know that it may have lost this change.
}

func (d *delegation) editInodes(t *filesys.Txn, r *wire.Request, payload []byte) (attr vfs.Attr, err error) {
	at, from := r.GetAt(), r.GetFrom()
	for _, place := range []*wire.Place{at, from} {
		if place == nil {
			continue
		}
		if _, err := d.statHeld(place.Inode()); err != nil {
			return attr, err
		}
	}
	if !r.HasValidMode() {
		return attr, errNotLocal
	}
	switch r.GetOp() {
	case wire.Op_OP_MAKE:
		return t.Make(at.Inode(), at.Text(), r.GetSpec().VFS())
	case wire.Op_OP_CREATE:
		return t.Create(at.Inode(), at.Text(), r.GetSpec().VFS())
	case wire.Op_OP_LINK:
		return t.Link(from.Inode(), at.Inode(), at.Text())
	case wire.Op_OP_UNLINK, wire.Op_OP_RMDIR:
		return attr, t.Remove(at.Inode(), at.Text(), r.GetOp() == wire.Op_OP_RMDIR)
	case wire.Op_OP_RENAME:
		return attr, t.Rename(from.Inode(), from.Text(), at.Inode(), at.Text(), vfs.RenameMode(r.GetMode()))
	case wire.Op_OP_SET_ATTR:
		return t.SetAttr(at.Inode(), r.GetChange().VFS())
	case wire.Op_OP_SET_XATTR:
		return attr, t.SetXattr(at.Inode(), at.Text(), payload, vfs.XattrMode(r.GetMode()))
	case wire.Op_OP_REMOVE_XATTR:
		return attr, t.RemoveXattr(at.Inode(), at.Text())
	}
	return attr, errNotLocal
}

// spanOf returns the part of its file that a change is about, or false if that is empty or the server would refuse it.
func spanOf(c *change) (from, to int64, ok bool) {
	from, n := c.request.GetAt().GetOffset(), c.request.GetCount()
	if c.request.GetOp() == wire.Op_OP_WRITE {
		n = int64(len(c.payload))
	}
	return from, from + n, c.file.writable && n > 0 && filesys.CheckSpan(from, n) == nil
}

// editContent changes a file's bytes, and returns how many it has copied.
func (d *delegation) editContent(t *filesys.Txn, c *change) (copied int64, err error) {
	r := c.request
	if r.GetOp() == wire.Op_OP_COPY {
		return d.copy(t, c)
	}
	from, to, ok := spanOf(c)
	if !ok {
		return 0, errNotLocal
	}
	content, err := t.EditFile(c.file.ino, r.GetDropSetId())
	if err != nil {
		return 0, err
	}
	switch r.GetOp() {
	case wire.Op_OP_WRITE:
		if r.GetAppend() {
			from = content.Size()
		}
		return 0, content.Write(from, []address.Range{d.store(t, c.payload, from)})
	case wire.Op_OP_PUNCH:
		return 0, content.Punch(from, to)
	case wire.Op_OP_ALLOCATE:
		if !r.GetKeepSize() {
			if err := content.Extend(to); err != nil {
				return 0, err
			}
		}
		reached, err := content.Allocate(from, to, r.GetZero())
		if err != nil || reached == to {
			return 0, err
		}
	}
	return 0, errNotLocal
}

// Every write fits in a view.
const _ = uint(view.MaxWrite - wire.MaxPayload)

// store returns the addresses that stand for a write in the view.
func (d *delegation) store(t *filesys.Txn, p []byte, offset int64) address.Range {
	end := offset + int64(len(p))
	isAligned := offset%pageSize == 0 && end%pageSize == 0
	if end > keptUnalignedFile || end > keptFile && isAligned {
		return d.disk.Reserve(len(p))
	}
	stored, _ := t.PutData(p) // A view's Put never fails.
	return stored
}

// copy also cuts the request down to what the source has.
func (d *delegation) copy(t *filesys.Txn, c *change) (int64, error) {
	source, sourceFrom := c.source.ino, c.request.GetFrom().GetOffset()
	attr, err := t.Stat(source)
	if err != nil {
		return 0, err
	}
	if _, _, ok := spanOf(c); !ok || sourceFrom < 0 || source == c.file.ino {
		return 0, errNotLocal
	}
	n := min(c.request.GetCount(), attr.Size-sourceFrom)
	if n <= 0 {
		return 0, nil
	}
	content, err := t.EditFile(c.file.ino, false)
	if err != nil {
		return 0, err
	}
	copied, err := content.Copy(c.request.GetAt().GetOffset(), source, sourceFrom, n)
	if err != nil {
		return 0, err
	}
	if copied < n {
		return 0, errNotLocal
	}
	c.request.Count = n
	return n, nil
}

// changeImage streams a device's change to its bytes.
func (d *delegation) changeImage(c *change) error {
	op := c.request.GetOp()
	if op != wire.Op_OP_WRITE && op != wire.Op_OP_PUNCH && op != wire.Op_OP_ALLOCATE {
		return errNotLocal
	}
	from, to, ok := spanOf(c)
	if !ok || to > d.grant.GetSize() || c.request.GetAppend() {
		return errNotLocal
	}
	if err := d.stream(c, d.newReply(), d.s.now().UnixNano(), int64(opCost+len(c.payload))); err != nil {
		return err
	}
	if (to-from)/cellSize > maxOverwritten {
		d.empty()
		return nil
	}
	for cell := from / cellSize; cell*cellSize < to; cell++ {
		d.overwritten[cell] = struct{}{}
	}
	return nil
}
