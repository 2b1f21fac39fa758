package push

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/internal/errs"
)

// sender is the sending end of a stream.
type sender struct {
	*Service
	frames   frameWriter
	progress Progress
	report   func(Progress) // may be nil

	replies chan *Frame
	stopped chan struct{} // closed once no more replies can come
	failure error         // why that is
}

// send runs the sending end of a stream.
func (s *Service) send(
	ctx context.Context, caller *auth.Caller, conn io.ReadWriteCloser, report func(Progress),
	work func(context.Context, *sender) error,
) error {
	return s.converse(ctx, caller, conn, func(ctx context.Context) error {
		out := &sender{
			Service: s, frames: frameWriter{out: conn}, report: report,
			replies: make(chan *Frame, 1), stopped: make(chan struct{}),
		}
		// A failure can come at any time, and the receiver reads nothing more of use after it.
		go func() {
			out.failure = out.readReplies(ctx, conn)
			close(out.stopped)
			_ = conn.Close()
		}()
		if err := out.write(&Frame{Version: version}); err != nil {
			return err
		}
		return work(ctx, out)
	})
}

func (s *sender) readReplies(ctx context.Context, in io.Reader) error {
	frames := frameReader{in: in, limit: maxFrame}
	for {
		f, err := frames.read()
		if err != nil {
			return err
		}
		if f.GetFailure() != nil {
			return f.GetFailure().err()
		}
		select {
		case s.replies <- f:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *sender) write(f *Frame) error {
	err := s.frames.write(f)
	s.progress.SentBytes = s.frames.written
	if s.report != nil {
		s.report(s.progress)
	}
	if !errors.Is(err, errs.ErrUnavailable) {
		return err
	}
	select { // The receiver may have said why it hung up.
	case <-s.stopped:
		return s.failure
	case <-time.After(time.Second):
		return err
	}
}

// ask writes a frame, and returns the reply.
func (s *sender) ask(f *Frame) (*Frame, error) {
	if err := s.write(f); err != nil {
		return nil, err
	}
	select {
	case reply := <-s.replies:
		return reply, nil
	case <-s.stopped:
	}
	if len(s.replies) > 0 { // The receiver hung up just after it.
		return <-s.replies, nil
	}
	return nil, s.failure
}

func (s *sender) askForHoldings(f *Frame) (*Holdings, error) {
	reply, err := s.ask(f)
	if err == nil && reply.GetHoldings() == nil {
		return nil, malformed("the receiver did not say what it has")
	}
	return reply.GetHoldings(), err
}

func (s *sender) askUntilDone(f *Frame) error {
	reply, err := s.ask(f)
	if err == nil && !reply.GetDone() {
		return malformed("the receiver did not say that it was done")
	}
	return err
}
