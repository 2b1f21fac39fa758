package remote

import (
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// Without a delegation, a small file costs three round trips: its open, its read and its close. So when a program is
// going through a directory, one request opens and reads the files that it is likely to want next, and one more closes
// them. walk.go chooses the files, and this file holds them.
//
// What must hold:
//   - A file that a program gets is open on the server already, so it outlasts its name as any open file does.
//   - A file is dropped when the server announces a change to it, and before a change that this session makes returns.
//     That includes a file whose reply is still on its way.
//   - A file is used only for as long as the kernel's cache could be trusted when it was asked for.

const (
	// A connection keeps its last maxBatches batches, each of which has at most batchBytes of content.
	maxBatches, batchBytes = 8, 256 << 10
	// closeDelay is how long a close waits for others to share its request.
	closeDelay = 50 * time.Millisecond
)

// filesAhead holds the files that one connection has opened ahead.
type filesAhead struct {
	mu      sync.Mutex
	files   map[vfs.Ino]*fileAhead
	batches []*batch       // oldest first
	closing []*wire.Handle // for the next OP_CLOSE_FILES
	// held counts the files that the server may have open and no program has. It is at most wire.MaxAhead.
	held      int
	wantClose chan struct{} // signalled when closing is no longer empty
}

// batch is the files of one request.
type batch struct {
	files   []*fileAhead
	expires time.Time
	era     int64
}

// fileAhead is one file of a batch. It is dropped by taking it out of filesAhead.files.
type fileAhead struct {
	batch   *batch
	ino     vfs.Ino
	number  uint64
	opened  *wire.Handle // nil until the server has answered
	content []byte
	taken   bool // a program has opened it, and will close it
}

// answerAhead answers a call from the files that were opened ahead, and reports whether it could.
func (s *session) answerAhead(conn *connection, c *call) bool {
	switch c.request.GetOp() {
	case wire.Op_OP_OPEN:
		return !c.file.writable && s.openFromAhead(conn, c.file, c.request.GetAt().Inode())
	case wire.Op_OP_READ:
		return c.file.wasAhead && conn.ahead.read(c)
	case wire.Op_OP_CLOSE: // A file's locks must be free when its close returns.
		return c.file.wasAhead && !c.file.hasLocked.Load() && conn.ahead.closeLater(c.file)
	}
	return false
}

func (s *session) openFromAhead(conn *connection, f *file, ino vfs.Ino) bool {
	page, count := s.walk.noteOpen(ino)
	if s.takeAhead(conn, f, ino) {
		return true
	}
	if count == 0 {
		return false
	}
	s.openAhead(conn, append([]vfs.Ino{ino}, s.walk.unopened(page, ino)...), count)
	if s.takeAhead(conn, f, ino) {
		return true
	}
	s.walk.slowDown()
	return false
}

// noteListing tells the walk of a page, unless the session has a better way to read small files: a delegation, or the
// host cache, with which a distant session that only reads fetches nothing twice.
func (s *session) noteListing(page vfs.DirPage) {
	s.mu.Lock()
	conn := s.conn
	s.mu.Unlock()
	if conn != nil && conn.delegation.Load() == nil && (!s.readOnly || s.opts.Server == "") {
		s.walk.noteListing(page)
	}
}

// takeAhead makes f the file that was opened ahead for an inode, and reports whether there was one.
func (s *session) takeAhead(conn *connection, f *file, ino vfs.Ino) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != conn { // The next connection may have reopened the session's files already.
		return false
	}
	a := &conn.ahead
	a.mu.Lock()
	defer a.mu.Unlock()
	ahead := a.usable(ino)
	if ahead == nil || ahead.taken {
		return false
	}
	ahead.taken = true
	a.held--
	f.number, f.wasAhead = ahead.number, true
	f.era.Store(ahead.batch.era)
	f.opened(&wire.Attr{Ino: uint64(ino), Born: ahead.opened.GetBorn()})
	return true
}

// openAhead asks for up to count of some inodes. It leaves any error for an ordinary open to meet. The caller has a
// slot of session.calls.
func (s *session) openAhead(conn *connection, inos []vfs.Ino, count int) {
	b := &batch{expires: *s.cache.trusted.Load()}
	s.mu.Lock()
	first := s.lastFile + 1
	s.lastFile += uint64(count)
	s.mu.Unlock()
	c := &call{request: &wire.Request{Op: wire.Op_OP_OPEN_AHEAD, Count: batchBytes}}
	c.request.Files = conn.ahead.begin(b, inos, first, count)
	if len(c.request.GetFiles()) == 0 {
		return
	}
	_ = conn.start(c).wait()
	conn.ahead.finish(b, c)
	time.AfterFunc(time.Until(b.expires), func() { conn.ahead.expire(b) })
}

// begin fills a batch with up to count inodes that no other has, numbers them from first, and returns their handles.
func (a *filesAhead) begin(b *batch, inos []vfs.Ino, first uint64, count int) (handles []*wire.Handle) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !time.Now().Before(b.expires) || a.held >= wire.MaxAhead {
		return nil
	}
	if len(a.batches) == maxBatches {
		a.dropBatch(a.batches[0])
	}
	for _, ino := range inos {
		if a.files[ino] == nil && len(b.files) < count && a.held < wire.MaxAhead {
			f := &fileAhead{batch: b, ino: ino, number: first + uint64(len(b.files))}
			a.files[ino], b.files = f, append(b.files, f)
			a.held++
			handles = append(handles, &wire.Handle{Number: f.number, Ino: uint64(ino)})
		}
	}
	a.batches = append(a.batches, b)
	return handles
}

// finish takes in the reply to a batch's request, which lists the files that were opened in the request's order.
func (a *filesAhead) finish(b *batch, c *call) {
	a.mu.Lock()
	defer a.mu.Unlock()
	b.era = c.reply.GetEra()
	opened, data := c.reply.GetFiles(), c.data
	for _, f := range b.files {
		if len(opened) == 0 || opened[0].GetNumber() != f.number {
			a.held--
			a.drop(f)
			continue
		}
		size := opened[0].GetSize()
		if c.reply.GetError() != nil || size < 0 || size > int64(len(data)) {
			a.drop(f)
			data, size = nil, 0
		}
		f.opened, opened = opened[0], opened[1:]
		if a.files[f.ino] == f {
			f.content = data[:size]
		} else { // It was dropped while its reply was on its way.
			a.queueClose(f.number)
		}
		data = data[size:]
	}
}

// usable returns the file that was opened ahead for an inode, if its content is known and can be trusted. The caller
// holds mu.
func (a *filesAhead) usable(ino vfs.Ino) *fileAhead {
	f := a.files[ino]
	if f == nil || f.opened == nil || !time.Now().Before(f.batch.expires) {
		return nil
	}
	return f
}

// read answers a read, and reports whether it could.
func (a *filesAhead) read(c *call) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	f, offset := a.usable(c.file.ino), c.request.GetAt().GetOffset()
	if f == nil || f.number != c.file.number || offset < 0 {
		return false
	}
	n := copy(c.into, f.content[min(offset, int64(len(f.content))):])
	c.data, c.reply = c.into[:n], &wire.Reply{Era: c.file.era.Load()}
	return true
}

// closeLater takes over the close of a program's file, and reports false if too many are waiting for that.
func (a *filesAhead) closeLater(f *file) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if ahead := a.files[f.ino]; ahead != nil && ahead.number == f.number {
		a.drop(ahead)
	}
	if a.held >= wire.MaxAhead {
		return false
	}
	a.held++
	a.queueClose(f.number)
	return true
}

// invalidate drops an inode's file, or all files for inode zero.
func (a *filesAhead) invalidate(ino vfs.Ino) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if f := a.files[ino]; f != nil {
		a.drop(f)
	}
	for ino == 0 && len(a.batches) > 0 {
		a.dropBatch(a.batches[0])
	}
}

func (a *filesAhead) expire(b *batch) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.dropBatch(b)
}

// dropBatch needs mu.
func (a *filesAhead) dropBatch(b *batch) {
	for _, f := range b.files {
		a.drop(f)
	}
	a.batches = slices.DeleteFunc(a.batches, func(other *batch) bool { return other == b })
}

// drop forgets a file's content, and closes the file unless a program has it. It needs mu.
func (a *filesAhead) drop(f *fileAhead) {
	if a.files[f.ino] != f {
		return
	}
	delete(a.files, f.ino)
	f.content = nil
	if f.opened != nil && !f.taken {
		a.queueClose(f.number)
	}
}

// queueClose needs mu.
func (a *filesAhead) queueClose(number uint64) {
	if len(a.closing) == 0 {
		signal(a.wantClose)
	}
	a.closing = append(a.closing, &wire.Handle{Number: number})
}

// closeInBackground closes the files that are queued for that, until the connection is lost. The next connection does
// not reopen those that are left.
func (s *session) closeInBackground(conn *connection) {
	for {
		select {
		case <-conn.ahead.wantClose:
		case <-conn.ended.Done():
			return
		}
		if backoff.Sleep(conn.ended, closeDelay) == nil {
			s.sendCloses(conn)
		}
	}
}

func (s *session) sendCloses(conn *connection) {
	if !conn.acquire(s.calls) {
		return
	}
	defer func() { <-s.calls }()
	a := &conn.ahead
	a.mu.Lock()
	closing := a.closing
	a.closing = nil
	a.mu.Unlock()
	_, _ = conn.roundTrip(&wire.Request{Op: wire.Op_OP_CLOSE_FILES, Files: closing}) // They have no locks to drop.
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held -= len(closing)
}
