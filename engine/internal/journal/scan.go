package journal

import "github.com/coppicefs/coppice/internal/errs"

const scanChunk = 256 * blockSize

// gap is the Kind that a scanner gives to bytes that do not verify. It is never stored.
const gap Kind = 0xff

// scanned is a whole record, or a gap where bytes did not verify.
type scanned struct {
	kind    Kind
	payload []byte
	end     int64
	epoch   Epoch
}

// scanner reads records in order, and steps over whatever does not verify.
type scanner struct {
	files *segments
	id    ID
	emit  func(scanned) error

	epoch    Epoch // the latest epoch so far; fragments of earlier ones are left over from a torn tail
	partial  *scanned
	validEnd int64 // the end of the last fragment that verified, of any epoch
}

// scanFiles scans from fileOffset, which must be a boundary between records, to end.
func (s *scanner) scanFiles(fileOffset, end int64) error {
	chunk := make([]byte, scanChunk)
	for fileOffset < end {
		start := fileOffset - fileOffset%blockSize
		if err := s.files.readAt(chunk, start, keepCached); err != nil {
			return errs.New(errs.ErrFailed, "read the journal: %w", err)
		}
		n := min(scanChunk, (end-start+blockSize-1)/blockSize*blockSize)
		if err := s.scanBytes(chunk[fileOffset-start:n], fileOffset); err != nil {
			return err
		}
		fileOffset = start + n
	}
	return nil
}

// scanBytes scans bytes that lie at a file offset.
func (s *scanner) scanBytes(bytes []byte, fileOffset int64) error {
	for len(bytes) > 0 {
		n := min(int64(len(bytes)), blockSize-fileOffset%blockSize)
		if err := s.scanBlock(bytes[:n], fileOffset); err != nil {
			return err
		}
		bytes, fileOffset = bytes[n:], fileOffset+n
	}
	return nil
}

func (s *scanner) scanBlock(rest []byte, fileOffset int64) error {
	for len(rest) > headerSize {
		f, skipped := nextIntact(s.id, rest, fileOffset)
		if f == nil || skipped > 0 {
			if err := s.gap(fileOffset); err != nil || f == nil {
				return err
			}
		}
		fileOffset += int64(skipped)
		if err := s.addFragment(f, fileOffset); err != nil {
			return err
		}
		rest, fileOffset = rest[skipped+len(f):], fileOffset+int64(len(f))
	}
	return nil
}

func (s *scanner) gap(fileOffset int64) error {
	s.partial = nil
	return s.emit(scanned{kind: gap, end: fileOffset + 1})
}

func (s *scanner) addFragment(f fragment, fileOffset int64) error {
	if err := errs.Version("a journal record", f.version(), frameVersion); err != nil {
		return err
	}
	s.validEnd = fileOffset + int64(len(f))
	if f.epoch(s.id) < s.epoch {
		return s.gap(fileOffset)
	}
	s.epoch = f.epoch(s.id)
	if f.first() {
		s.partial = &scanned{kind: f.kind(), epoch: s.epoch}
	}
	record := s.partial
	if record == nil || record.epoch != s.epoch {
		return s.gap(fileOffset)
	}
	if record.kind != Data {
		record.payload = append(record.payload, f.payload()...)
	}
	if !f.last() {
		return nil
	}
	record.end = fileOffset + int64(len(f))
	s.partial = nil
	return s.emit(*record)
}
