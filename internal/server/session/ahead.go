package session

import (
	"errors"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// This file serves a client that opens small files before a program asks for them.

// openAhead opens those of a request's files that it can read into p at once, and returns the part of p that they fill.
func (c *connection) openAhead(lease *engine.Lease, r request, reply *wire.Reply, p []byte) ([]byte, error) {
	if len(r.GetFiles()) > wire.MaxEntries {
		return nil, invalid("cannot open %d files in one request", len(r.GetFiles()))
	}
	reply.Era = lease.Era()
	filled := 0
	for _, h := range r.GetFiles() {
		room := p[filled:min(len(p), filled+wire.MaxAheadSize)]
		f, content, err := lease.OpenCached(engine.Ino(h.GetIno()), room)
		if err != nil { // If a program opens the file, it meets any error then.
			continue
		}
		if err := c.keep(lease, h.GetNumber(), f); err != nil {
			return nil, err
		}
		filled += len(content)
		reply.Files = append(reply.Files, &wire.Handle{
			Number: h.GetNumber(), Ino: h.GetIno(), Born: wire.NewTime(new(f.Born())), Size: int64(len(content)),
		})
	}
	return p[:filled], lease.Confirm()
}

func (c *connection) closeFiles(handles []*wire.Handle) (err error) {
	for _, h := range handles {
		err = errors.Join(err, c.closeFile(h.GetNumber()))
	}
	return err
}
