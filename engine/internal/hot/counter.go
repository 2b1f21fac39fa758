package hot

import "github.com/coppicefs/coppice/internal/disk/address"

const (
	// hotReads is the read at which bytes become hot. A scan may read them twice, since a read that finds part of its
	// data cold starts again.
	hotReads = 3

	pointsPerWord = 32
	memoryPerWord = 40
)

// counter counts recent reads exactly, in two bits for each 4 KiB.
//
// Reads have any alignment, so it counts at points: the addresses that are multiples of blockSize. A pass over some
// data meets each point once, whatever the size of its reads. A read that is too short to hold a point is counted at
// its own start.
//
// Counts last for one or two generations, so data that is read three times in a year does not become hot.
type counter struct {
	current, last map[wordKey]uint64
	bytes         int64 // read in this generation

	maxBytes int64 // of a generation
	maxWords int   // likewise
}

// wordKey names the counts of pointsPerWord consecutive points, or with a negative index that of one short read.
type wordKey struct {
	epoch address.Epoch
	index int64
}

func newCounter(generationBytes, memory int64) counter {
	return counter{current: map[wordKey]uint64{}, maxBytes: generationBytes, maxWords: int(memory / 2 / memoryPerWord)}
}

func (c *counter) clear() { c.current, c.last, c.bytes = map[wordKey]uint64{}, nil, 0 }

// count records a read, and returns the parts of it that have just become hot. Their counts start again.
func (c *counter) count(r Range) (hot []Range) {
	if c.bytes >= c.maxBytes || len(c.current) >= c.maxWords {
		c.current, c.last, c.bytes = map[wordKey]uint64{}, c.current, 0
	}
	c.bytes += r.Len

	first, end := (r.Offset+blockSize-1)/blockSize, (r.End()+blockSize-1)/blockSize
	if first == end {
		if c.countWord(wordKey{r.Epoch, -1 - r.Offset}, 0, 1) != 0 {
			return []Range{r}
		}
		return nil
	}
	for point := first; point < end; {
		index := point / pointsPerWord
		base, next := index*pointsPerWord, min(end, (index+1)*pointsPerWord)
		reached := c.countWord(wordKey{r.Epoch, index}, point-base, next-base)
		for ; reached != 0 && point < next; point++ {
			if reached>>(point-base)&1 != 0 {
				hot = appendJoined(hot, blockOf(r, point-first, end-first))
			}
		}
		point = next
	}
	return hot
}

// countWord adds one to some counts of a word. It returns a bit for each that has reached hotReads.
func (c *counter) countWord(key wordKey, from, to int64) (reached uint32) {
	current, last := c.current[key], c.last[key]
	for i := from; i < to; i++ {
		mask := uint64(3) << (2 * i)
		if (current&mask)>>(2*i)+(last&mask)>>(2*i)+1 < hotReads {
			current += 1 << (2 * i)
		} else {
			current, last, reached = current&^mask, last&^mask, reached|1<<i
		}
	}
	c.current[key] = current
	if _, counted := c.last[key]; counted && reached != 0 {
		c.last[key] = last
	}
	return reached
}

// blockOf returns the part of a read for which the i'th of its points stands.
func blockOf(r Range, i, points int64) Range {
	if i == points-1 {
		return r.Slice(i*blockSize, r.Len-i*blockSize)
	}
	return r.Slice(i*blockSize, blockSize)
}

// appendJoined adds a range, or lengthens the last one if the two touch.
func appendJoined(ranges []Range, r Range) []Range {
	if last := len(ranges) - 1; last >= 0 && ranges[last].End() == r.Offset {
		ranges[last].Len += r.Len
		return ranges
	}
	return append(ranges, r)
}
