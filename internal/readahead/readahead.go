// Package readahead notices that a file is being read in order, and says which part of it to fetch next.
package readahead

const (
	// A deep queue reorders reads, so a read still counts as sequential if it lands within reorderReads times its own
	// length of the last, up to maxReorderBytes.
	reorderReads    = 32
	maxReorderBytes = 16 << 20
)

// Policy says how eagerly to read ahead.
type Policy struct {
	// Read-ahead starts once a streak of sequential reads has MinBytes, and is MinReads times as long as its last read.
	MinBytes, MinReads int64
	// The window past the last read is Growth times the streak, and at most MaxWindow bytes.
	Growth    float64
	MaxWindow int64
}

// Detector follows the reads of one open file. The zero Detector is ready to use. It is not safe for concurrent use.
type Detector struct {
	next   int64 // the offset that the reads have reached
	streak int64 // the bytes that they have read in order

	// The part of the window that has yet to be requested.
	from, to int64
}

// Observe records a read of n bytes, and reports whether the file is being read in order.
func (d *Detector) Observe(offset, n int64, policy Policy) bool {
	slack := min(reorderReads*n, maxReorderBytes)
	if offset < d.next-slack || offset > d.next+slack {
		*d = Detector{next: offset}
	}
	d.next = max(d.next, offset+n)
	d.streak += n
	if d.streak < max(policy.MinBytes, policy.MinReads*n) {
		return false
	}
	d.from = max(d.from, d.next)
	d.to = d.next + min(int64(policy.Growth*float64(d.streak)), policy.MaxWindow)
	return true
}

// Pending returns the part of the window that has yet to be requested. It may reach past the end of the file.
func (d *Detector) Pending() (from, to int64) { return d.from, max(d.from, d.to) }

// Due reports whether more than an eighth of the window is pending. Waiting for that lets chunks share requests.
func (d *Detector) Due() bool { return d.to-d.from > max(0, d.to-d.next)/8 }

// Requested records that the bytes between two offsets are on their way. It does nothing if the reader has since
// jumped elsewhere.
func (d *Detector) Requested(from, to int64) {
	if from <= d.from && d.from < to {
		d.from = to
	}
}
