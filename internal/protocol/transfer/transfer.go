// Package transfer moves a disk's content to and from folders, tar archives and raw images. Every
// form is read into, or written from, one stream of pieces, which is also what the API carries.
// Holes and runs of zeros are left out of the stream.
package transfer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// Sink takes a piece, whose data is valid only during the call.
type Sink func(*coppicev1.Piece) error

// Source passes every piece to a Sink, in order.
type Source func(Sink) error

const (
	pieceSize = 1 << 20
	holeSize  = 4 << 10 // the shortest run of zeros worth leaving out
)

var zeros [pieceSize]byte

func fileType(e *coppicev1.Entry) uint32 { return e.GetMode() & syscall.S_IFMT }

func hasData(e *coppicev1.Entry) bool { return fileType(e) == syscall.S_IFREG && e.GetLinkTo() == nil }

// keepsXattr reports whether an import keeps one of an entry's attributes. See narrowForACLs for those that it drops.
func keepsXattr(e *coppicev1.Entry, xattr *coppicev1.Xattr) bool {
	return !bytes.HasPrefix(xattr.GetName(), []byte("system.")) || storableACL(e, xattr) != nil
}

// cleanPath refuses a path that leads out of the root.
func cleanPath(raw []byte) (string, error) {
	name := string(raw)
	if path.IsAbs(name) || strings.Contains("/"+name+"/", "/../") {
		return "", fmt.Errorf("%w: the path %.500q leads outside the disk", engine.ErrInvalid, name)
	}
	return path.Clean(name), nil
}

func errThroughSymlink(link string) error {
	return fmt.Errorf("%w: its path goes through the symbolic link %q, which could lead outside the disk",
		engine.ErrInvalid, link)
}

// sender cuts files into pieces. A file's entry travels with its first data, if it has any.
type sender struct {
	put          Sink
	buf          []byte
	pendingEntry *coppicev1.Entry
}

// send runs a source's work, and sends the last entry.
func send(put Sink, work func(*sender) error) error {
	s := &sender{put: put, buf: make([]byte, pieceSize)}
	if err := work(s); err != nil {
		return err
	}
	return s.entry(nil)
}

func (s *sender) entry(e *coppicev1.Entry) (err error) {
	if s.pendingEntry != nil {
		err = s.put(&coppicev1.Piece{Entry: s.pendingEntry})
	}
	s.pendingEntry = e
	return err
}

// data sends the next n bytes of r, which belong at offset in the last entry.
func (s *sender) data(r io.Reader, offset, n int64) error {
	for end := offset + n; offset < end; {
		buf := s.buf[:min(end-offset, pieceSize)]
		_, err := io.ReadFull(r, buf)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		}
		if err != nil {
			return err
		}
		for len(buf) > 0 {
			run, isZero := leadingRun(buf)
			if !isZero {
				if err := s.put(&coppicev1.Piece{Entry: s.pendingEntry, Offset: offset, Data: buf[:run]}); err != nil {
					return err
				}
				s.pendingEntry = nil
			}
			buf, offset = buf[run:], offset+int64(run)
		}
	}
	return nil
}

// leadingRun measures the blocks at the start of b that are all zeros, or that all are not.
func leadingRun(b []byte) (n int, isZero bool) {
	for block := range slices.Chunk(b, holeSize) {
		zero := bytes.Equal(block, zeros[:len(block)])
		if n > 0 && zero != isZero {
			break
		}
		n, isZero = n+len(block), zero
	}
	return n, isZero
}

// writer is a destination, with the steps that every one has.
type writer interface {
	// start adds an entry, whose path is clean.
	start(name string, e *coppicev1.Entry) error
	// write adds data to the last entry, within its size and after its earlier data.
	write(offset int64, data []byte) error
	// finish completes the last entry.
	finish(name string, e *coppicev1.Entry) error
}

// receive checks a source's pieces and passes them to w.
func receive(source Source, w writer) error {
	var name string
	var last *coppicev1.Entry
	var written int64
	withPath := func(err error) error {
		if err != nil {
			return fmt.Errorf("%.500q: %w", name, err)
		}
		return nil
	}
	finish := func() error {
		if last == nil {
			return nil
		}
		return withPath(w.finish(name, last))
	}
	err := source(func(p *coppicev1.Piece) (err error) {
		if p.GetEntry() != nil {
			if err := finish(); err != nil {
				return err
			}
			if name, err = cleanPath(p.GetEntry().GetPath()); err != nil {
				return err
			}
			last, written = p.GetEntry(), 0
			if err := w.start(name, last); err != nil {
				return withPath(err)
			}
		}
		n := int64(len(p.GetData()))
		if n == 0 {
			return nil
		}
		if !hasData(last) || p.GetOffset() < written || last.GetSize() < n || p.GetOffset() > last.GetSize()-n {
			return withPath(fmt.Errorf("%w: its data is out of order, or past its size", engine.ErrInvalid))
		}
		written = p.GetOffset() + n
		return withPath(w.write(p.GetOffset(), p.GetData()))
	})
	if err != nil {
		return err
	}
	return finish()
}
