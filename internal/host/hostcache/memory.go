package hostcache

import "container/list"

// pieceOverhead is the memory that a piece takes besides its data: itself, and its places in a queue and the index.
const pieceOverhead = 224

// piece is a piece in memory. Its data never changes, so it can be read with no lock held, even after its eviction.
type piece struct {
	span
	secret secret
	data   []byte

	queue   *queue
	element *list.Element
}

func (p *piece) cost() int64 { return int64(cap(p.data)) + pieceOverhead }

// queue is a list of pieces, oldest first.
type queue struct {
	pieces list.List
	bytes  int64
}

func (q *queue) oldest() *piece { return q.pieces.Front().Value.(*piece) }

// push moves a piece to the end of the queue, from whichever it was in.
func (q *queue) push(p *piece) {
	p.dequeue()
	p.queue, p.element = q, q.pieces.PushBack(p)
	q.bytes += p.cost()
}

func (p *piece) dequeue() {
	if p.queue != nil {
		p.queue.pieces.Remove(p.element)
		p.queue.bytes -= p.cost()
		p.queue, p.element = nil, nil
	}
}

// memory holds the newest pieces and the hot ones. Each is in one of its two queues. Cache.mu guards it.
type memory struct {
	limit     int64
	pieces    index[*piece]
	unwritten queue // waiting for the writer
	evictable queue
}

// find returns the piece that contains a range, or nil.
func (m *memory) find(want span, key secret) *piece {
	if _, found := m.pieces.find(want); found != nil && found.secret == key {
		return found
	}
	return nil
}

// add makes room first, so that the new piece stays even if it is larger than the limit.
func (m *memory) add(p *piece, forDisk bool) {
	if _, held := m.pieces.find(p.span); held != nil {
		held.queue.push(held)
		return
	}
	m.trim(m.limit - p.cost())
	for _, contained := range m.pieces.add(&p.span, p) {
		contained.dequeue()
	}
	if forDisk {
		m.unwritten.push(p)
	} else {
		m.evictable.push(p)
	}
}

// takeUnwritten returns the piece that has waited longest for the disk, or nil. It stays in memory.
func (m *memory) takeUnwritten() *piece {
	if m.unwritten.bytes == 0 {
		return nil
	}
	p := m.unwritten.oldest()
	m.evictable.push(p)
	return p
}

func (m *memory) setLimit(limit int64) {
	m.limit = limit
	m.trim(max(limit, 2*MaxPiece)) // The newest piece must stay readable.
}

// trim evicts pieces until they take at most the given bytes.
func (m *memory) trim(bytes int64) {
	bytes = max(bytes, 0)
	for m.unwritten.bytes > bytes/4*3 { // The disk is not keeping up, and hot pieces need the rest.
		m.takeUnwritten()
	}
	for m.unwritten.bytes+m.evictable.bytes > bytes {
		p := m.evictable.oldest()
		if p.earnsRound() {
			m.evictable.push(p)
			continue
		}
		p.dequeue()
		m.pieces.remove(&p.span)
	}
}
