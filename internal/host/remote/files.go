package remote

import (
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// file is a vfs.File, which each new connection opens again.
type file struct {
	s        *session
	number   uint64
	ino      vfs.Ino
	writable bool
	wasAhead bool // it was opened ahead
	born     *wire.Time
	era      atomic.Int64 // the disk's era at the file's last successful request
	stale    atomic.Bool  // it could not be opened again, so no server knows its number

	checkedBy atomic.Pointer[delegation] // the last one under which the file was known not to be stale
	hasLocked atomic.Bool
	reads     sequence

	owners map[uint64]struct{} // the owners that may have taken fcntl locks through it; session.mu guards it
}

func (s *session) newFile(writable bool) (*file, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The server also counts the files that are being opened or closed.
	if s.opened >= wire.MaxFiles-2*wire.MaxCalls {
		return nil, fmt.Errorf("a mount has at most %d files open", wire.MaxFiles-2*wire.MaxCalls)
	}
	s.lastFile++
	return &file{s: s, number: s.lastFile, writable: writable}, nil
}

// opened adds the file to the session's table. The caller holds session.mu.
func (f *file) opened(attr *wire.Attr) {
	f.ino, f.born = vfs.Ino(attr.GetIno()), attr.GetBorn()
	f.s.files[f.ino] = append(f.s.files[f.ino], f)
	f.s.opened++
}

func (s *session) Open(ino vfs.Ino, writable bool) (vfs.File, error) {
	f, err := s.newFile(writable)
	if err != nil {
		return nil, err
	}
	c := &call{
		request: &wire.Request{
			Op:       wire.Op_OP_OPEN,
			At:       &wire.Place{Ino: uint64(ino), Handle: f.number},
			Writable: writable,
		},
		file: f,
	}
	c.answered = func(reply *wire.Reply) {
		if reply.GetError() == nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			f.era.Store(reply.GetEra())
			f.opened(reply.GetAttr())
		}
	}
	if err := s.do(c); err != nil {
		return nil, err
	}
	return f, nil
}

func (s *session) Create(dir vfs.Ino, name string, spec vfs.Spec) (vfs.File, vfs.Attr, error) {
	f, err := s.newFile(true)
	if err != nil {
		return nil, vfs.Attr{}, err
	}
	c := newChange(&wire.Request{Op: wire.Op_OP_CREATE, At: target(dir, name), Spec: wire.NewSpec(spec)})
	c.file, c.request.At.Handle = f, f.number
	c.succeeded = func(reply *wire.Reply) {
		f.era.Store(reply.GetEra())
		f.opened(reply.GetAttr())
	}
	attr, err := s.editAttr(c, 0)
	if err != nil && c.survived {
		_ = f.Close() // The file was created, but its attributes could not be read.
	}
	if err != nil {
		return nil, attr, err
	}
	return f, attr, nil
}

func (s *session) Copy(to vfs.File, offset int64, source vfs.File, from, n int64) (int64, error) {
	c := to.(*file).newChange(wire.Op_OP_COPY, offset)
	c.source = source.(*file)
	c.request.From, c.request.Count = c.source.at(from), n
	err := s.change(c)
	return c.reply.GetCount(), err
}

func (f *file) at(offset int64) *wire.Place {
	return &wire.Place{Ino: uint64(f.ino), Handle: f.number, Offset: offset}
}

func (f *file) newCall(op wire.Op, offset int64) *call {
	return &call{request: &wire.Request{Op: op, At: f.at(offset)}, file: f}
}

func (f *file) newChange(op wire.Op, offset int64) *change {
	c := newChange(&wire.Request{Op: op, At: f.at(offset)})
	c.file = f
	c.succeeded = func(reply *wire.Reply) {
		if !c.survived {
			f.era.Store(reply.GetEra())
		}
	}
	return c
}

// do makes a request that fails if the file is stale, so on success the file is known to be of the current era.
func (f *file) do(c *call) error {
	defer f.s.noteCached(c)
	err := f.s.do(c)
	if err == nil {
		f.era.Store(c.reply.GetEra())
	}
	return err
}

func (f *file) change(c *change) error {
	defer f.s.noteCached(&c.call)
	return f.s.change(c)
}

func (f *file) Close() error {
	s := f.s
	s.mu.Lock()
	s.files[f.ino] = slices.DeleteFunc(s.files[f.ino], func(o *file) bool { return o == f })
	if len(s.files[f.ino]) == 0 {
		delete(s.files, f.ino)
	}
	s.opened--
	s.mu.Unlock()
	return s.do(f.newCall(wire.Op_OP_CLOSE, 0))
}

func (f *file) ReadAt(p []byte, offset int64) (n int, err error) {
	for part := range slices.Chunk(p, wire.MaxPayload) {
		c := f.newCall(wire.Op_OP_READ, offset+int64(n))
		c.into, c.request.Count = part, int64(len(part))
		if err := f.do(c); err != nil {
			return n, err
		}
		n += len(c.data)
		if len(c.data) < len(part) {
			return n, io.EOF
		}
	}
	return n, nil
}

func (f *file) Stat() (vfs.Attr, error) {
	c := f.newCall(wire.Op_OP_STAT, 0)
	return attrOf(c, f.do(c))
}

func (f *file) SetAttr(change vfs.AttrChange) (vfs.Attr, error) {
	c := f.newChange(wire.Op_OP_SET_ATTR, 0)
	c.request.Change = wire.NewAttrChange(change)
	return f.s.editAttr(c, f.ino)
}

func (f *file) Write(p []byte, offset int64, opts vfs.WriteOptions) error {
	c := f.newChange(wire.Op_OP_WRITE, offset)
	c.payload = p
	c.request.Append, c.request.DropSetId, c.request.Mapped = opts.Append, opts.DropSetID, opts.Mapped
	return f.change(c)
}

func (f *file) Punch(offset, n int64) error {
	c := f.newChange(wire.Op_OP_PUNCH, offset)
	c.request.Count = n
	return f.change(c)
}

func (f *file) Allocate(offset, n int64, opts vfs.AllocateOptions) error {
	c := f.newChange(wire.Op_OP_ALLOCATE, offset)
	c.request.Count, c.request.KeepSize, c.request.Zero = n, opts.KeepSize, opts.Zero
	return f.change(c)
}

func (f *file) SeekData(offset int64) (int64, error) { return f.seek(wire.Op_OP_SEEK_DATA, offset) }
func (f *file) SeekHole(offset int64) (int64, error) { return f.seek(wire.Op_OP_SEEK_HOLE, offset) }

func (f *file) seek(op wire.Op, offset int64) (int64, error) {
	c := f.newCall(op, offset)
	err := f.s.do(c)
	return c.reply.GetCount(), err
}

func (f *file) Sync() error { return f.s.sync(f.newCall(wire.Op_OP_SYNC, 0)) }
