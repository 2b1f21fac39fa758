package remote

import (
	"sync"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/internal/readahead"
	"github.com/coppicefs/coppice/vfs"
)

// This file fetches data before it is read: the small files around one that was missing, and what follows in a file
// that is being read in order.

const (
	// A miss brings firstBurst bytes of small files. That doubles with each miss that follows another within burstGap.
	firstBurst = 64 << 10
	burstGap   = time.Second
	// maxReadAheads is how many of a session's requests may be reading ahead.
	maxReadAheads = 8
)

var readAheadPolicy = readahead.Policy{
	MinBytes: 128 << 10, MinReads: 2, Growth: 8, MaxWindow: maxReadAheads * wire.MaxPayload,
}

// prefetchState follows a delegation's misses of small files.
type prefetchState struct {
	lastMiss time.Time
	burst    int64
}

func (p *prefetchState) nextBurst() int64 {
	if time.Since(p.lastMiss) > burstGap {
		p.burst = firstBurst
	} else {
		p.burst = min(2*p.burst, wire.MaxPayload)
	}
	p.lastMiss = time.Now()
	return p.burst
}

// addNeighbours fills a fetch with the rest of its small file, and with the small files around that.
func (f *fetch) addNeighbours() {
	f.conn.stream.lock()
	defer f.conn.stream.unlock()
	burst := f.d.prefetch.nextBurst()
	var pieces []piece
	f.d.disk.SmallFilesNear(f.f.ino, func(ino vfs.Ino, e filesys.Extent) bool {
		pieces = appendPieces(pieces[:0], ino, e, e.From, e.To)
		for _, pc := range pieces {
			if !f.hasRoomFor(pc) || f.bytes >= burst && ino != f.f.ino {
				return false
			}
			f.add(pc)
		}
		return true
	})
}

// sequence follows the reads of one open file.
type sequence struct {
	mu       sync.Mutex
	detector readahead.Detector
	inOrder  bool
}

// isSequential notes a read, and reports whether the file is being read in order.
func (r reader) isSequential(offset, n int64) bool {
	reads := &r.f.reads
	reads.mu.Lock()
	defer reads.mu.Unlock()
	reads.inOrder = reads.detector.Observe(offset, n, readAheadPolicy)
	return reads.inOrder
}

// readAhead starts to fetch what follows the last read, if the file is being read in order.
func (r reader) readAhead(size int64) {
	reads := &r.f.reads
	reads.mu.Lock()
	defer reads.mu.Unlock()
	for reads.inOrder && reads.detector.Due() {
		from, to := reads.detector.Pending()
		to = min(to, size, from/cellSize*cellSize+wire.MaxPayload)
		if from >= to {
			return
		}
		select {
		case r.s.readAheads <- struct{}{}:
		default:
			return
		}
		reads.detector.Requested(from, to)
		go func() {
			defer func() { <-r.s.readAheads }()
			r.prefetch(from, to)
		}()
	}
}

// prefetch leaves any error for the file's reader to meet.
func (r reader) prefetch(from, to int64) {
	if !r.conn.acquire(r.s.calls) {
		return
	}
	defer func() { <-r.s.calls }()
	if at, _, err := r.locate(from, to); err == nil {
		_ = r.fetchMissing(at)
	}
}
