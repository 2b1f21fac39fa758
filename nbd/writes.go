package nbd

import (
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// maxBatch bounds how many writes wait for one another's replies.
const maxBatch = 32

// writeBatch is writes that a client has queued one after another. Their payloads are still in the connection's buffer.
type writeBatch struct {
	requests []nbdwire.Request
	writes   []engine.BatchedWrite
}

func (b *writeBatch) add(r nbdwire.Request, payload []byte) {
	b.requests = append(b.requests, r)
	b.writes = append(b.writes, engine.BatchedWrite{Data: payload, Offset: int64(r.Offset)})
}

// isPlainWrite reports whether a request is a valid write that asks for no sync.
func (c *connection) isPlainWrite(r nbdwire.Request) bool {
	return r.Command == nbdwire.CmdWrite && !r.WantsSync() && c.check(r, engine.ErrNoSpace) == nil
}

// serveQueuedWrites makes a plain write together with those that have already arrived behind it. It never waits for
// more.
func (c *connection) serveQueuedWrites(first nbdwire.Request, payload []byte) error {
	b := &c.batch
	b.requests, b.writes = b.requests[:0], b.writes[:0]
	b.add(first, payload)

	arrived, err := c.in.Peek(c.in.Buffered())
	if err != nil {
		return err
	}
	rest := arrived
	for len(b.writes) < maxBatch && len(rest) >= nbdwire.RequestSize {
		r, ok := nbdwire.ParseRequest(rest[:nbdwire.RequestSize])
		body := rest[nbdwire.RequestSize:]
		if !ok || !c.isPlainWrite(r) || int64(r.Length) > int64(len(body)) {
			break
		}
		b.add(r, body[:r.Length])
		rest = body[r.Length:]
	}

	for next := 0; next < len(b.writes); {
		done, err := c.disk.WriteBatch(b.writes[next:])
		for _, r := range b.requests[next:][:done] {
			c.out = c.appendStatus(c.out, r, nil)
		}
		next += done
		if err != nil {
			c.out = c.appendStatus(c.out, b.requests[next], err)
			next++
		}
	}
	_, err = c.in.Discard(len(arrived) - len(rest))
	return err
}
