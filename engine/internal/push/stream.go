package push

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"slices"

	"github.com/klauspost/compress/s2"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/errs"
)

// A frame is a header and a body. The body is a Frame, compressed as one S2 block.
//
//	header = length, checksum of the body, checksum of those two        4 little-endian bytes each
//
// Each body's checksum continues from the previous body's, so a frame that is lost or repeated is noticed too.

const (
	version    = 1
	headerSize = 12
	// maxFrame bounds a frame, before it is compressed, from anyone who has a token. A move's may be larger.
	maxFrame     = 16 << 20
	maxMoveFrame = 1 << 30
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type frameWriter struct {
	out            io.Writer
	checksum       uint32
	written        int64
	plain, encoded []byte
}

func (w *frameWriter) write(f *Frame) (err error) {
	w.plain, err = proto.MarshalOptions{}.MarshalAppend(w.plain[:0], f)
	if err != nil {
		return err
	}
	w.encoded = slices.Grow(w.encoded[:0], headerSize+s2.MaxEncodedLen(len(w.plain)))
	body := s2.Encode(w.encoded[headerSize:cap(w.encoded)], w.plain)
	w.checksum = crc32.Update(w.checksum, castagnoli, body)
	header := binary.LittleEndian.AppendUint32(w.encoded, uint32(len(body)))
	header = binary.LittleEndian.AppendUint32(header, w.checksum)
	header = binary.LittleEndian.AppendUint32(header, crc32.Checksum(header, castagnoli))
	n, err := w.out.Write(header[:headerSize+len(body)])
	w.written += int64(n)
	if err != nil {
		return errCut(err)
	}
	return nil
}

type frameReader struct {
	in          io.Reader
	limit       int
	checksum    uint32
	body, plain []byte
}

func (r *frameReader) read() (*Frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r.in, header[:]); err != nil {
		return nil, errCut(err)
	}
	if crc32.Checksum(header[:8], castagnoli) != binary.LittleEndian.Uint32(header[8:]) {
		return nil, errCorrupt
	}
	length := int(binary.LittleEndian.Uint32(header[:]))
	if length > s2.MaxEncodedLen(r.limit) {
		return nil, r.errTooLarge()
	}
	r.body = slices.Grow(r.body[:0], length)[:length]
	if _, err := io.ReadFull(r.in, r.body); err != nil {
		return nil, errCut(err)
	}
	r.checksum = crc32.Update(r.checksum, castagnoli, r.body)
	if r.checksum != binary.LittleEndian.Uint32(header[4:]) {
		return nil, errCorrupt
	}
	return r.decode()
}

func (r *frameReader) decode() (_ *Frame, err error) {
	if size, _ := s2.DecodedLen(r.body); size > r.limit { // Decode reports any error.
		return nil, r.errTooLarge()
	}
	r.plain, err = s2.Decode(r.plain[:cap(r.plain)], r.body)
	if err != nil {
		return nil, malformed(err.Error())
	}
	f := &Frame{}
	if err := proto.Unmarshal(r.plain, f); err != nil {
		return nil, malformed(err.Error())
	}
	return f, nil
}

func (r *frameReader) errTooLarge() error {
	return errs.New(errs.ErrTooLarge,
		"one message of the stream is over %d MiB; push fewer checkpoints at a time", r.limit>>20)
}
