package remote

import (
	"errors"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// This file answers the requests that change nothing, as the server would.

// answerLocally answers a call without sending it, or fails with errNotLocal. The caller has a slot of session.calls.
func (s *session) answerLocally(conn *connection, c *call) error {
	d, r := conn.delegation.Load(), c.request
	if d != nil { // The server asks no quorum for this session, so what it answers is only as good as the lease.
		if err := d.awaitLease(); err != nil {
			return err
		}
	}
	at := r.GetAt()
	if vfs.IsVirtual(at.Inode()) || at.Inode() == vfs.Root && at.Text() == vfs.DotDir {
		return errNotLocal
	}
	if d == nil && s.answerAhead(conn, c) {
		return nil
	}
	switch op := r.GetOp(); {
	case op == wire.Op_OP_READ:
		return s.readByAddress(conn, d, c)
	case d == nil || s.device:
		return errNotLocal
	case op == wire.Op_OP_OPEN:
		return d.run(func() error { return d.open(c) })
	case op == wire.Op_OP_CLOSE:
		return d.run(func() error { return d.close(c) })
	case op == wire.Op_OP_SYNC || op == wire.Op_OP_TEST_LOCK || at == nil:
		return errNotLocal
	}
	if err := d.check(c.file); err != nil {
		return err
	}
	return d.run(func() (err error) {
		reply := d.newReply()
		c.data, err = d.read(r, reply)
		if errors.Is(err, view.ErrNotKept) {
			return errNotLocal
		}
		c.reply = reply
		return err
	})
}

func (d *delegation) newReply() *wire.Reply { return &wire.Reply{Era: d.grant.GetEra()} }

func (d *delegation) open(c *call) error {
	r := c.request
	if r.GetWritable() && d.s.readOnly {
		return vfs.ErrReadOnly
	}
	attr, err := d.statHeld(r.GetAt().Inode())
	if err != nil {
		return err
	}
	if err := filesys.RequireFile(attr); err != nil {
		return err
	}
	if err := d.conn.stream.send(r, nil, 0); err != nil {
		return err
	}
	c.reply = d.newReply()
	c.reply.Attr = &wire.Attr{Ino: uint64(attr.Ino), Born: wire.NewTime(&attr.Born)}
	c.file.checkedBy.Store(d)
	c.answered(c.reply)
	return nil
}

// close leaves a file that has had locks to the server, so that they are free when it returns.
func (d *delegation) close(c *call) error {
	c.file.checkedBy.Store(nil)
	if c.file.hasLocked.Load() {
		return errNotLocal
	}
	return d.conn.stream.send(c.request, nil, 0)
}

// statHeld is Stat for an inode that a streamed request is to use. It fails with errNotLocal if the inode has no name
// and this session does not hold it, since the server may have destroyed it.
func (d *delegation) statHeld(ino vfs.Ino) (vfs.Attr, error) {
	attr, err := d.disk.Files().Stat(ino)
	if err == nil && attr.Links == 0 && !d.s.holds(ino) {
		return attr, errNotLocal
	}
	return attr, err
}

func (d *delegation) read(r *wire.Request, reply *wire.Reply) (payload []byte, err error) {
	files, at := d.disk.Files(), r.GetAt()
	var attr vfs.Attr
	var blob filesys.Blob
	switch r.GetOp() {
	case wire.Op_OP_STAT:
		attr, err = d.statHeld(at.Inode())
	case wire.Op_OP_LOOKUP:
		attr, err = files.Lookup(at.Inode(), at.Text())
	case wire.Op_OP_READ_DIR:
		err = readDir(files, r, reply)
	case wire.Op_OP_SEEK_DATA, wire.Op_OP_SEEK_HOLE:
		attr, err = files.Stat(at.Inode())
		if err == nil {
			reply.Count, err = files.Seek(attr.Ino, at.GetOffset(), attr.Size, r.GetOp() == wire.Op_OP_SEEK_HOLE)
		}
	case wire.Op_OP_READLINK:
		blob, err = files.Readlink(at.Inode())
	case wire.Op_OP_XATTR:
		blob, err = files.Xattr(at.Inode(), at.Text())
	case wire.Op_OP_XATTRS:
		var names []string
		names, err = files.Xattrs(at.Inode())
		reply.Names = wire.NewNames(names)
	default:
		err = errNotLocal
	}
	if err != nil {
		return nil, err
	}
	reply.Attr = wire.NewAttr(attr)
	return blob.Read(d.disk)
}

func readDir(files filesys.View, r *wire.Request, reply *wire.Reply) error {
	page, err := files.ReadDirPage(r.GetAt().Inode(), vfs.Cookie(r.GetAt().GetOffset()), r.Entries())
	if err != nil {
		return err
	}
	if r.GetWithAttrs() {
		page.Attrs = make([]vfs.Attr, len(page.Entries))
		for i, entry := range page.Entries {
			page.Attrs[i], err = files.Stat(entry.Ino)
			if err != nil {
				return err
			}
		}
	}
	reply.SetDirPage(page)
	return nil
}

// Forget sends a request only for an unlinked inode that the server is keeping. It keeps none for a new connection.
func (s *session) Forget(ino vfs.Ino) {
	s.mu.Lock()
	_, kept := s.orphans[ino]
	delete(s.orphans, ino)
	conn := s.conn
	s.mu.Unlock()
	if !kept || conn == nil {
		return
	}
	request := &wire.Request{Op: wire.Op_OP_FORGET, At: target(ino, "")}
	if !conn.hasStreamed.Load() {
		conn.send(request, nil)
		return
	}
	conn.stream.lock() // It must not overtake the streamed change that unlinked the inode.
	defer conn.stream.unlock()
	_ = conn.stream.send(request, nil, 0) // It fails only if the connection is lost.
	if d := conn.delegation.Load(); d != nil && !s.holds(ino) {
		d.disk.DropIfNameless(ino)
	}
}

// holds reports whether the server keeps an inode for this session even if it has no name.
func (s *session) holds(ino vfs.Ino) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, isOrphan := s.orphans[ino]
	return isOrphan || len(s.files[ino]) > 0
}
