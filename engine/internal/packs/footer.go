package packs

import (
	"encoding/binary"
	"sort"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
)

// A pack's content is its ranges, end to end in order of address. That is cut into frames, and one
// more frame, the footer, says where everything is:
//
//	footer = frames size* ranges ( epoch gap length )*       all varints
//
// A size is a frame's as stored. An epoch is the rise since the range before. A gap is from the end
// of the range before, or from zero if the epoch rose.
//
// From format 2 on, a whole frame of data that is not compressed is split: it is stored as sixteen frames of one block
// each, so that a small read verifies little. The footer counts those as one frame, which it knows by its size.
const (
	// frameSize is what compression has to work with, and so what a read of compressed data must decompress.
	frameSize = 64 << 10
	// blockSize is the content of each part of a split frame.
	blockSize      = 4 << 10
	blocksPerFrame = frameSize / blockSize
	// splitFormat is the first format that has split frames.
	splitFormat = 2

	maxRanges    = 1 << 16
	maxPackBytes = 1 << 30
	maxOffset    = 1 << 61
)

// ErrAbsent is the error for an address that no pack holds. Unless it died as it was being read,
// that is damage.
var ErrAbsent = errs.New(errs.ErrDamaged, "the bucket does not hold it")

func absent(addr journal.Addr) error {
	return errs.New(ErrAbsent, "the data at %v is in neither the journal nor the bucket", addr)
}

type footer struct {
	frameEnds []int64
	ranges    []packedRange
	bytes     int64       // of content
	codec     frame.Codec // set in Memory.footers, since deriving a key costs more than a small read
}

// packedRange is a range, and where it starts in the content.
type packedRange struct {
	journal.Range
	at int64
}

func (f *footer) add(r journal.Range) {
	if last := len(f.ranges) - 1; last >= 0 && f.ranges[last].Next().Compare(r.Addr) == 0 {
		f.ranges[last].Len += r.Len
	} else {
		f.ranges = append(f.ranges, packedRange{r, f.bytes})
	}
	f.bytes += r.Len
}

// frameAt returns the offset and size of a stored frame.
func (f *footer) frameAt(i int) (offset, size int64) {
	if i > 0 {
		offset = f.frameEnds[i-1]
	}
	return offset, f.frameEnds[i] - offset
}

func (f *footer) encode() []byte {
	buf := wire.AppendSize(nil, len(f.frameEnds))
	for i := range f.frameEnds {
		_, size := f.frameAt(i)
		buf = wire.AppendSize(buf, size)
	}
	buf = wire.AppendSize(buf, len(f.ranges))
	var next journal.Addr
	for _, r := range f.ranges {
		buf = binary.AppendUvarint(buf, uint64(r.Epoch-next.Epoch))
		if r.Epoch != next.Epoch {
			next.Offset = 0
		}
		buf, next = wire.AppendSize(wire.AppendSize(buf, r.Offset-next.Offset), r.Len), r.Next()
	}
	return buf
}

// decodeFooter is told where the footer lies, which is where the frames must end.
func decodeFooter(b []byte, offset int64) (*footer, error) {
	in := wire.NewReader(b)
	f := &footer{frameEnds: make([]int64, in.Size(int64(len(b))))}
	var end int64
	for i := range f.frameEnds {
		size := in.Size(frameSize + blocksPerFrame*frame.Overhead)
		in.Require(!isSplit(size) || size%blocksPerFrame == 0)
		end += size
		f.frameEnds[i] = end
	}
	f.ranges = make([]packedRange, in.Size(int64(len(b))))
	var next journal.Addr
	for i := range f.ranges {
		if rise := journal.Epoch(in.Uint()); rise > 0 {
			in.Require(next.Epoch+rise > next.Epoch)
			next = journal.Addr{Epoch: next.Epoch + rise}
		}
		next.Offset += in.Size(maxOffset)
		r := journal.Range{Addr: next, Len: in.Size(maxPackBytes)}
		in.Require(r.Len > 0 && r.End() < maxOffset)
		f.ranges[i], f.bytes, next = packedRange{r, f.bytes}, f.bytes+r.Len, r.Next()
	}
	in.Require(end == offset && int64(len(f.frameEnds)) == (f.bytes+frameSize-1)/frameSize)
	return f, in.Finish("a pack's footer")
}

// part is what one frame holds of a range.
type part struct {
	frame     int
	skip, len int64
	run       int64 // how far the range goes on, through the frames that follow
}

// locate returns where the start of a range lies, and how far it goes on there.
func (f *footer) locate(r journal.Range) (part, bool) {
	i := sort.Search(len(f.ranges), func(i int) bool { return f.ranges[i].Next().Compare(r.Addr) > 0 })
	if i == len(f.ranges) || f.ranges[i].Compare(r.Addr) > 0 {
		return part{}, false
	}
	at := f.ranges[i].at + r.Offset - f.ranges[i].Offset
	run := min(r.Len, f.ranges[i].End()-r.Offset)
	return part{int(at / frameSize), at % frameSize, min(run, frameSize-at%frameSize), run}, true
}

// isSplit tells a split frame by its stored size.
func isSplit(size int64) bool { return size > frameSize+frame.Overhead }

// span is the stored frames that hold a part: one frame, or some blocks of a split one.
type span struct {
	offset, size int64 // in the pack
	stride       int64 // the size of each stored frame
	skip         int64 // the content before the part
}

// spanOf returns the least that must be read for a part.
func (f *footer) spanOf(at part) span {
	offset, size := f.frameAt(at.frame)
	if !isSplit(size) {
		return span{offset, size, size, at.skip}
	}
	stride, first, end := size/blocksPerFrame, at.skip/blockSize, (at.skip+at.len+blockSize-1)/blockSize
	return span{offset + first*stride, (end - first) * stride, stride, at.skip % blockSize}
}

// open fills p with a part's content, given the stored bytes of its span.
func (s span) open(codec frame.Codec, p, stored []byte) error {
	scratch := bufpool.Get(int(s.stride))
	defer bufpool.Put(scratch)
	for at, skip := int64(0), s.skip; at < s.size; at, skip = at+s.stride, 0 {
		content, err := codec.OpenTo(scratch, stored[at:][:s.stride], s.offset+at)
		if err != nil {
			return err
		}
		p = p[copy(p, content[min(skip, int64(len(content))):]):]
	}
	if len(p) > 0 {
		return errShortFrame
	}
	return nil
}

var errShortFrame = errs.New(errs.ErrDamaged, "a frame is shorter than its pack's footer says")

// contentBytes returns how much content a frame holds.
func (f *footer) contentBytes(i int) int64 { return min(frameSize, f.bytes-int64(i)*frameSize) }

// whole returns the part that is all of a frame.
func (f *footer) whole(i int) part { return part{frame: i, len: f.contentBytes(i)} }

func (f *footer) memory() int64 { return int64(1280 + 8*len(f.frameEnds) + 40*len(f.ranges)) }
