package hostcache

import (
	"cmp"
	"slices"
)

const (
	maxDefaultSize = 10 << 30
	// maxHostReserve is the most free space that the cache leaves to the host.
	maxHostReserve = 4 << 30

	// A segment is finished once it has this fraction of the cache's bytes or of its pieces.
	segmentsPerCache = 128
	maxSegmentSize   = 1 << 30
	maxSegmentPieces = 1 << 16
	// maxSegments bounds the descriptors, even if failed writes leave many short segments.
	maxSegments = 4 * segmentsPerCache

	maxBatchBytes  = 1 << 20
	maxBatchPieces = 1024

	// indexEntryCost is the memory that a piece on disk takes: its span, and its places in the index and its segment.
	indexEntryCost = 80
)

// disk is the segments in a folder. It keeps Cache.onDisk in step with them. Only the writer uses it.
type disk struct {
	cache     *Cache
	folder    *folder
	measure   measureFunc
	size      int64
	maxPieces int
	// batchBytes is the size at which a batch is full, and batch is the one buffer for all of them.
	batchBytes int64
	batch      batch

	finished   []*segment // in the order of eviction
	current    *segment   // the one that is being appended to, or nil
	nextNumber int64
	hostSpace  int64 // of all segments
	pieces     int   // of all segments, including those that have left the index
}

func newDisk(c *Cache, f *folder, opts Options, measure measureFunc) *disk {
	d := &disk{cache: c, folder: f, measure: measure, maxPieces: int(opts.Memory / 2 / indexEntryCost)}
	total, _ := measure(f)
	d.size = cmp.Or(opts.Size, min(total/10, maxDefaultSize), maxDefaultSize)
	d.batchBytes = min(batchBytesFor(opts.Memory), d.size/segmentsPerCache)
	d.batch.data = make([]byte, 0, d.batchBytes+sealedSize(MaxPiece))
	return d
}

func batchBytesFor(memory int64) int64 { return min(memory/64, maxBatchBytes) }

// load lists the pieces that the folder has. It starts with the newest, which stay if the index cannot take them all,
// and which may be sound copies of older ones that were found damaged.
func (d *disk) load() error {
	numbers, err := d.folder.segmentNumbers()
	if err != nil {
		return err
	}
	for _, number := range slices.Backward(numbers) {
		d.nextNumber = max(d.nextNumber, number+1)
		if d.pieces >= d.maxPieces || len(d.finished) >= maxSegments {
			removeSegment(d.folder, number)
			continue
		}
		s, records, err := openSegment(d.folder, number)
		if err != nil {
			removeSegment(d.folder, number)
			continue
		}
		d.hostSpace += s.hostSpace()
		slices.Reverse(records)
		d.list(s, records[:min(len(records), d.maxPieces-d.pieces)])
		isWhole := s.tableSize == int64(len(records))*recordSize
		if number == d.nextNumber-1 && isWhole && !d.isFull(s) {
			d.current = s
		} else {
			d.finished = append(d.finished, s)
		}
	}
	slices.Reverse(d.finished)
	return nil
}

// list adds pieces of a segment to the index.
func (d *disk) list(s *segment, pieces []*span) {
	c := d.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, at := range pieces {
		if !c.onDisk.has(*at) {
			c.onDisk.add(at, s)
			s.pieces = append(s.pieces, at)
			d.pieces++
		}
	}
}

func (d *disk) isFull(s *segment) bool {
	return s.dataSize >= min(d.size/segmentsPerCache, maxSegmentSize) ||
		s.tableSize/recordSize >= int64(min(d.maxPieces/segmentsPerCache, maxSegmentPieces))
}

func (d *disk) isFullBatch(pieces int, bytes int64) bool {
	return bytes > d.batchBytes || pieces > min(d.maxPieces/segmentsPerCache, maxBatchPieces)
}

// store seals pieces and writes them as one batch, unless there is no room for it.
func (d *disk) store(pieces []*piece) error {
	var bytes int64
	for _, p := range pieces {
		bytes += sealedSize(int64(p.length))
	}
	if len(pieces) == 0 || !d.makeRoom(hostSpaceFor(len(pieces), bytes), len(pieces)) {
		return nil
	}
	b := &d.batch
	b.reset()
	var cipher blockCipher
	for i, p := range pieces {
		if i == 0 || p.secret != pieces[i-1].secret {
			cipher = newBlockCipher(p.secret)
		}
		b.data = cipher.seal(b.data, p.data, p.offset)
		b.pieces = append(b.pieces, &span{space: p.space, offset: p.offset, length: p.length})
	}
	return d.append(b)
}

// memoryUsed counts the index, the batch's buffer, and as much again for evicted pieces that are still being sealed.
func (d *disk) memoryUsed() int64 { return int64(d.pieces*indexEntryCost + 2*cap(d.batch.data)) }

// append writes a batch, for which the caller has made room.
func (d *disk) append(b *batch) error {
	if len(b.pieces) == 0 {
		return nil
	}
	if d.current == nil {
		d.nextNumber++
		created, err := createSegment(d.folder, d.nextNumber-1)
		if err != nil {
			return err
		}
		d.current = created
	}
	s := d.current
	before := s.hostSpace()
	err := s.append(d.folder, b)
	d.hostSpace += s.hostSpace() - before
	if err == nil {
		d.list(s, b.pieces)
	}
	if err != nil || d.isFull(s) {
		d.finishCurrent()
	}
	return err
}

func (d *disk) finishCurrent() {
	s := d.current
	d.current = nil
	if len(s.pieces) == 0 {
		d.unlist(s)
		d.remove(s)
		return
	}
	d.finished = append(d.finished, s)
}

// unlist takes a segment's pieces out of the index.
func (d *disk) unlist(s *segment) {
	c := d.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, at := range s.pieces {
		c.onDisk.remove(at)
	}
	d.pieces -= len(s.pieces)
	s.pieces = nil
}

func (d *disk) remove(s *segment) {
	removeSegment(d.folder, s.number)
	_ = s.data.Close() // The file has been deleted.
	d.hostSpace -= s.hostSpace()
}

// close empties the index, and unlocks the folder.
func (d *disk) close() error {
	d.cache.mu.Lock()
	d.cache.onDisk = newIndex[*segment]()
	d.cache.mu.Unlock()
	if d.current != nil {
		d.finishCurrent()
	}
	for _, s := range d.finished {
		_ = s.data.Close() // A write that failed late only causes a miss.
	}
	return d.folder.close()
}
