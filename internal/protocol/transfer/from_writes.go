package transfer

import (
	"bytes"
	"io"
	"syscall"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// FromWrites returns a Source of the raw image that build writes. It may write the image's 4 KiB blocks in any
// order, but must write each of them once, from its start towards its end. Consecutive blocks are sent together.
func FromWrites(size int64, build func(io.WriterAt) error) Source {
	return func(put Sink) error {
		return send(put, func(s *sender) error {
			w := &imageSender{sender: s, size: size, sent: size}
			if err := build(w); err != nil {
				return err
			}
			return w.flush()
		})
	}
}

func imageEntry(size int64) *coppicev1.Entry {
	return &coppicev1.Entry{Path: []byte(engine.ImageName), Mode: syscall.S_IFREG, Size: size}
}

type imageSender struct {
	*sender
	size     int64
	sent     int64 // the end of what was last sent
	unsent   bytes.Buffer
	unsentAt int64
}

func (w *imageSender) WriteAt(p []byte, offset int64) (int, error) {
	end := w.unsentAt + int64(w.unsent.Len())
	gap := offset - end
	startsNextBlock := gap > 0 && gap < holeSize && offset%holeSize == 0
	if startsNextBlock {
		w.unsent.Write(zeros[:gap])
	}
	if gap != 0 && !startsNextBlock || w.unsent.Len() >= pieceSize {
		if err := w.flush(); err != nil {
			return 0, err
		}
		w.unsentAt = offset
	}
	return w.unsent.Write(p)
}

func (w *imageSender) flush() error {
	if w.unsentAt < w.sent { // An entry's pieces are in order of offset, so going back takes a new one.
		if err := w.entry(imageEntry(w.size)); err != nil {
			return err
		}
	}
	length := int64(w.unsent.Len())
	w.sent = w.unsentAt + length
	return w.data(&w.unsent, w.unsentAt, length)
}
