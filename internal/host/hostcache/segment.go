package hostcache

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/uncached"
)

const (
	dataKind  = "data"
	tableKind = "table"

	recordSize = 28
	// maxTableSize bounds the memory that loading a segment needs.
	maxTableSize = 2 * maxSegmentPieces * recordSize
	// hostBlockSize is the unit in which the host is assumed to give a file space.
	hostBlockSize = 4096
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// segment is a file of sealed pieces, and a table of them. Any goroutine may call read. The rest is the writer's.
type segment struct {
	number              int64
	data                *os.File
	dataSize, tableSize int64
	pieces              []*span // those that have been in the index
}

func segmentName(number int64, kind string) string { return fmt.Sprintf("%012d.%s", number, kind) }

func parseSegmentName(name string) (number int64, ok bool) {
	digits, _, _ := strings.Cut(name, ".")
	number, err := strconv.ParseInt(digits, 10, 64)
	return number, err == nil && (name == segmentName(number, dataKind) || name == segmentName(number, tableKind))
}

// hostSpace returns what the segment's files take on the host.
func (s *segment) hostSpace() int64 {
	roundUp := func(n int64) int64 { return (n + hostBlockSize - 1) / hostBlockSize * hostBlockSize }
	return roundUp(s.dataSize) + roundUp(s.tableSize)
}

func createSegment(f *folder, number int64) (*segment, error) {
	data, err := f.OpenFile(segmentName(number, dataKind), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return &segment{number: number, data: data}, nil
}

// openSegment returns a segment that an earlier run wrote, and the sound records of its table, oldest first.
func openSegment(f *folder, number int64) (*segment, []*span, error) {
	tableFile, err := f.Open(segmentName(number, tableKind))
	if err != nil {
		return nil, nil, err
	}
	defer tableFile.Close()
	table, err := io.ReadAll(io.LimitReader(tableFile, maxTableSize+1))
	if err != nil {
		return nil, nil, err
	}
	if len(table) > maxTableSize {
		return nil, nil, errors.New("the table is too long")
	}
	data, err := f.OpenFile(segmentName(number, dataKind), os.O_RDWR, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := data.Stat()
	if err != nil {
		return nil, nil, errors.Join(err, data.Close())
	}
	s := &segment{number: number, data: data, dataSize: info.Size(), tableSize: int64(len(table))}
	var records []*span
	for encoded := range slices.Chunk(table, recordSize) {
		if at := decodeRecord(encoded); at != nil && int64(at.position)+sealedSize(int64(at.length)) <= s.dataSize {
			records = append(records, at)
		}
	}
	return s, records, nil
}

func appendRecord(table []byte, at *span) []byte {
	start := len(table)
	table = binary.LittleEndian.AppendUint64(table, at.space)
	table = binary.LittleEndian.AppendUint64(table, uint64(at.offset))
	table = binary.LittleEndian.AppendUint32(table, uint32(at.length))
	table = binary.LittleEndian.AppendUint32(table, at.position)
	return binary.LittleEndian.AppendUint32(table, crc32.Checksum(table[start:], castagnoli))
}

// decodeRecord returns nil for a record that is torn or damaged.
func decodeRecord(b []byte) *span {
	le := binary.LittleEndian
	if len(b) < recordSize || le.Uint32(b[24:]) != crc32.Checksum(b[:24], castagnoli) {
		return nil
	}
	offset, length := int64(le.Uint64(b[8:])), int32(le.Uint32(b[16:]))
	if !isPiece(offset, int64(length)) {
		return nil
	}
	return &span{space: le.Uint64(b), offset: offset, length: length, position: le.Uint32(b[20:])}
}

// batch is sealed pieces that are written together.
type batch struct {
	data   []byte
	pieces []*span // in the order of data
}

func (b *batch) reset() { b.data, b.pieces = b.data[:0], b.pieces[:0] }

// hostSpaceFor returns the most that a batch of so many pieces and bytes can add to the host's disk.
func hostSpaceFor(pieces int, bytes int64) int64 {
	return bytes + int64(pieces)*recordSize + 2*hostBlockSize
}

// append writes a batch, and sets the positions of its pieces. The data comes first, so that a killed process leaves no
// record of a piece that is not there. After a failure the sizes count all of the batch, and nothing may be appended.
func (s *segment) append(f *folder, b *batch) error {
	dataStart, tableStart := s.dataSize, s.tableSize
	table := make([]byte, 0, len(b.pieces)*recordSize)
	for _, at := range b.pieces {
		at.position = uint32(s.dataSize)
		table = appendRecord(table, at)
		s.dataSize += sealedSize(int64(at.length))
		s.tableSize += recordSize
	}
	if _, err := s.writeData(b.data, dataStart); err != nil {
		return err
	}
	tableFile, err := f.OpenFile(segmentName(s.number, tableKind), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = tableFile.WriteAt(table, tableStart)
	return errors.Join(err, tableFile.Close())
}

// copyTo adds a piece to a batch as it is stored, which needs no key. A piece that cannot be read is left out.
func (s *segment) copyTo(b *batch, stored span) {
	size := int(sealedSize(int64(stored.length)))
	grown := slices.Grow(b.data, size)[:len(b.data)+size]
	if _, err := s.data.ReadAt(grown[len(b.data):], int64(stored.position)); err == nil {
		b.data, b.pieces = grown, append(b.pieces, &stored)
	}
}

// sealedBuffers has headroom for the nonces and tags of the largest piece.
var sealedBuffers = bufpool.Pool{Headroom: MaxPiece / blockSize * blockOverhead}

// read fills p from a piece that contains the range, if the blocks that hold it verify. It fails harmlessly once the
// segment has been closed.
func (s *segment) read(stored *span, cipher blockCipher, p []byte, offset int64) bool {
	skip := offset - stored.offset
	from := skip / blockSize * blockSize
	to := min((skip+int64(len(p))+blockSize-1)/blockSize*blockSize, int64(stored.length))

	sealed, plain := sealedBuffers.Get(int(to - from))[:sealedSize(to-from)], bufpool.Get(int(to-from))
	defer sealedBuffers.Put(sealed)
	defer bufpool.Put(plain)
	if _, err := s.data.ReadAt(sealed, int64(stored.position)+sealedSize(from)); err != nil {
		return false
	}
	opened, err := cipher.open(plain[:0], sealed, stored.offset+from)
	if err != nil {
		return false
	}
	copy(p, opened[skip-from:])
	return true
}

// removeSegment deletes whichever of a segment's files exist. The next start finds any that stay.
func removeSegment(f *folder, number int64) {
	_ = f.Remove(segmentName(number, tableKind))
	_ = f.Remove(segmentName(number, dataKind))
}

// bulkBytes is the size from which a write bypasses the page cache. The mount that read those bytes has them there.
const bulkBytes = 512 << 10

func (s *segment) writeData(p []byte, offset int64) (int, error) {
	if len(p) >= bulkBytes {
		return uncached.WriteAt(s.data, p, offset)
	}
	return s.data.WriteAt(p, offset)
}
