package session

import (
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// A connection's files stay open when it ends. The engine closes them when the lease moves to another, or ends.

func (c *connection) file(at *wire.Place) (*engine.File, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.files[at.GetHandle()]; f != nil {
		return f, nil
	}
	return nil, fmt.Errorf("%w: file %d is not open", engine.ErrStale, at.GetHandle())
}

// keep records an open file under the number that the client gave it.
func (c *connection) keep(lease *engine.Lease, number uint64, f *engine.File) error {
	lease.Number(f, number)
	c.mu.Lock()
	defer c.mu.Unlock()
	if number == 0 || c.files[number] != nil || len(c.files) >= wire.MaxFiles+wire.MaxAhead {
		c.end(fmt.Errorf("file %d is open already, or too many files are open", number))
		return engine.ErrClosed
	}
	c.files[number] = f
	return nil
}

func (c *connection) open(lease *engine.Lease, r request, reply *wire.Reply) error {
	f, err := lease.Open(r.GetAt().Inode(), r.GetWritable())
	if err != nil {
		return err
	}
	reply.Attr = &wire.Attr{Ino: r.GetAt().GetIno(), Born: wire.NewTime(new(f.Born()))}
	return c.keep(lease, r.GetAt().GetHandle(), f)
}

func (c *connection) reopen(lease *engine.Lease, handles []*wire.Handle, reply *wire.Reply) error {
	reply.Era = lease.Era()
	for _, h := range handles {
		f, err := lease.Reopen(
			engine.Handle{
				Ino:      engine.Ino(h.GetIno()),
				Writable: h.GetWritable(),
				Born:     h.GetBorn().VFS(),
				Era:      h.GetEra(),
			},
		)
		if errors.Is(err, engine.ErrStale) || errors.Is(err, engine.ErrDamaged) {
			reply.Stale = append(reply.Stale, h.GetNumber())
		} else if err != nil {
			return err
		} else if err := c.keep(lease, h.GetNumber(), f); err != nil {
			return err
		}
	}
	return nil
}

// closeFile closes a file. It is no error if the file was not reopened on this connection.
func (c *connection) closeFile(number uint64) error {
	c.mu.Lock()
	f := c.files[number]
	delete(c.files, number)
	c.mu.Unlock()
	if f == nil {
		return nil
	}
	return f.Close()
}
