package journal

// This file reads journal files without changing them, so that they can be compared with a bucket.

// End returns the file offset past the last byte that the files hold.
func (c *Copy) End() (int64, error) {
	_, end, err := c.files.list(c.opts.Start)
	return end, err
}

// LastOp returns the file offset at which the last sound op record ends, or zero if the files hold none.
func (c *Copy) LastOp() (int64, error) {
	end, err := c.End()
	if err != nil {
		return 0, err
	}
	// The last op is nearly always close to the end, so the scan starts there and doubles its reach.
	for reach := int64(scanChunk); ; reach *= 2 {
		from := max(c.Floor(), (end-reach)/blockSize*blockSize)
		var last int64
		s := scanner{files: c.files, id: c.opts.ID, emit: func(f scanned) error {
			if f.kind == Op {
				last = f.end
			}
			return nil
		}}
		if err := s.scanFiles(from, end); err != nil {
			return 0, err
		}
		if last > 0 || from == c.Floor() {
			return last, nil
		}
	}
}

// ReadBefore fills p with the last bytes of the record that ends at a position. It fails with ErrDamaged if the files
// have no sound record of that position's epoch there, and it asks no other replica.
func (c *Copy) ReadBefore(p []byte, end Position) error { return c.Reader(nil).ReadBefore(p, end) }

// ReadBefore fills p with the last bytes of the record that ends at a position.
func (j *Journal) ReadBefore(p []byte, end Position) error {
	addr := end.Addr()
	addr.Offset -= int64(len(p))
	return j.ReadAt(p, addr)
}
