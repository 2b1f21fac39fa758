package wire

import (
	"encoding/binary"
	"io"
	"net"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/internal/bufpool"
)

const (
	// maxQueued is how many bytes of frames may wait. Waking the other side costs more than copying them.
	maxQueued = 256 << 10
	// maxCopied is the largest payload that is copied to the queue. A larger one is sent at once.
	maxCopied = 64 << 10
)

// Writer writes frames. It is safe for concurrent use, and its first failure is final.
type Writer struct {
	// busy is a lock. It is held while waiting for the network, and a test's clock would stand still for a sync.Mutex.
	busy    chan struct{}
	out     io.Writer
	failure error
	message []byte
	queued  []byte // from bufpool, so that an idle connection holds none
}

// NewWriter returns a Writer with nothing queued.
func NewWriter(out io.Writer) *Writer { return &Writer{busy: make(chan struct{}, 1), out: out} }

func (w *Writer) lock()   { w.busy <- struct{}{} }
func (w *Writer) unlock() { <-w.busy }

// Send writes one frame, and returns once that and all queued frames have been sent.
func (w *Writer) Send(m proto.Message, payload []byte) error {
	w.lock()
	defer w.unlock()
	if err := w.queue(m, payload); err != nil {
		return err
	}
	return w.flush(nil)
}

// Queue writes one frame, which may wait until the next Send or Flush.
func (w *Writer) Queue(m proto.Message, payload []byte) error {
	w.lock()
	defer w.unlock()
	return w.queue(m, payload)
}

// Flush sends the queued frames.
func (w *Writer) Flush() error {
	w.lock()
	defer w.unlock()
	return w.flush(nil)
}

func (w *Writer) queue(m proto.Message, payload []byte) (err error) {
	w.message, err = proto.MarshalOptions{}.MarshalAppend(w.message[:0], m)
	if err != nil {
		return err
	}
	copied := payload
	if len(payload) > maxCopied {
		copied = nil
	}
	size := headerSize + len(w.message) + len(copied)
	if len(w.queued)+size > maxQueued {
		if err := w.flush(nil); err != nil {
			return err
		}
	}
	w.queued = bufpool.Grow(w.queued, size)
	w.queued = binary.BigEndian.AppendUint32(w.queued, uint32(len(w.message)))
	w.queued = binary.BigEndian.AppendUint32(w.queued, uint32(len(payload)))
	w.queued = append(append(w.queued, w.message...), copied...)
	if len(copied) < len(payload) {
		return w.flush(payload)
	}
	return w.failure
}

// flush sends the queue, and then any payload that belongs to its last frame.
func (w *Writer) flush(payload []byte) error {
	if w.failure == nil && len(payload) > 0 {
		_, w.failure = (&net.Buffers{w.queued, payload}).WriteTo(w.out)
	} else if w.failure == nil && len(w.queued) > 0 {
		_, w.failure = w.out.Write(w.queued)
	}
	bufpool.Put(w.queued)
	w.queued = nil
	return w.failure
}
