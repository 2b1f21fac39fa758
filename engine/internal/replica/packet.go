package replica

import (
	"encoding/binary"
	"io"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/errs"
)

// After the hellos, a connection carries Raft's messages one way. An append goes without its entries,
// which the other end reads off the batches' seals. Numbers are little-endian.
//
//	0                8                16               24
//	+----------------+----------------+----------------+---------+---------+
//	| message length | batches length | batches' offset| message | batches |
//	+----------------+----------------+----------------+---------+---------+
const (
	packetHeader = 24
	maxPacket    = 1 << 30
)

// appendPacket leaves out a message whose batches the log no longer has.
func (g *Group) appendPacket(buf []byte, m *pb.Message) []byte {
	entries, start := m.GetEntries(), len(buf)
	m.Entries = nil
	packet, err := proto.MarshalOptions{}.MarshalAppend(append(buf, make([]byte, packetHeader)...), m)
	messageEnd, offset := len(packet), int64(0)
	if err == nil && len(entries) > 0 {
		packet, offset, err = g.appendBatches(packet, entries[0].GetIndex(), entries[len(entries)-1])
	}
	if err != nil {
		return packet[:start]
	}
	for i, n := range [...]int{messageEnd - start - packetHeader, len(packet) - messageEnd, int(offset)} {
		binary.LittleEndian.PutUint64(packet[start+8*i:], uint64(n))
	}
	return packet
}

func (g *Group) appendBatches(buf []byte, first uint64, last *pb.Entry) (_ []byte, offset int64, err error) {
	var opening []byte
	locate := func() (s span, held, committed bool) {
		g.mu.Lock()
		defer g.mu.Unlock()
		if first <= g.log.baseIndex() || !g.log.holds(last.GetIndex(), last.GetTerm()) || g.term == nil {
			return s, false, false
		}
		if last.GetIndex() == g.term.opening.Index { // which may not be in the files yet
			opening = g.term.openingBytes
		}
		end := g.log.at(last.GetIndex()).End - int64(len(opening))
		return span{g.log.at(first).Start, end}, true, first <= g.applied
	}
	s, held, _ := locate()
	if !held {
		return buf, 0, ErrCompacted
	}
	start := len(buf)
	buf = slices.Grow(buf, int(s.end-s.start))[:start+int(s.end-s.start)]
	if s.end > s.start {
		_, err = g.read(buf[start:], s.start)
	}
	if err != nil {
		if _, held, committed := locate(); held && !committed { // nothing could ever be committed again
			g.fail(err)
		} else if held {
			g.node.warn("a follower must wait for the bucket to have what this journal has lost", "error", err)
		}
	}
	return append(buf, opening...), s.start, err
}

// incoming is a message from a peer, with the batches of its entries.
type incoming struct {
	sender  *Member
	lineage lineage.Lineage // the sender's, when it connected
	message *pb.Message
	batches []journal.Batch
	bytes   []byte
	buf     []byte // nil once the writer has it
}

// from returns the batch with an index, and the bytes from there on.
func (a *incoming) from(index uint64) (journal.Batch, []byte) {
	if a == nil || index-a.message.GetIndex()-1 >= uint64(len(a.batches)) {
		return journal.Batch{}, nil
	}
	b := a.batches[index-a.message.GetIndex()-1]
	return b, a.bytes[b.Start-a.batches[0].Start:]
}

// keep holds on to the bytes until done is called.
func (a *incoming) keep() (done func()) {
	if a == nil || a.buf == nil {
		return func() {}
	}
	buf := a.buf
	a.buf = nil
	return func() { bufpool.Put(buf) }
}

var errBadPacket = errs.New(errs.ErrDamaged, "a peer's message is malformed")

func (g *Group) readPacket(in io.Reader) (*incoming, error) {
	var header [packetHeader]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return nil, err
	}
	length, batchesLength := binary.LittleEndian.Uint64(header[:]), binary.LittleEndian.Uint64(header[8:])
	if length > maxMessage || batchesLength > maxPacket {
		return nil, errBadPacket
	}
	a := &incoming{message: &pb.Message{}, buf: bufpool.Get(int(length + batchesLength))}
	if _, err := io.ReadFull(in, a.buf); err != nil {
		return nil, err
	}
	m := a.message
	if proto.Unmarshal(a.buf[:length], m) != nil || len(m.GetEntries()) > 0 || m.GetTo() != g.id {
		return nil, errBadPacket
	}
	a.bytes = a.buf[length:]
	if batchesLength == 0 {
		return a, nil
	}
	var err error
	a.batches, err = g.files.Verify(a.bytes, int64(binary.LittleEndian.Uint64(header[16:])))
	if err != nil || a.batches[0].Index != m.GetIndex()+1 || a.batches[0].PrevTerm != m.GetLogTerm() {
		return nil, errBadPacket
	}
	for _, b := range a.batches {
		m.Entries = append(m.Entries, entryOf(b))
	}
	return a, nil
}
