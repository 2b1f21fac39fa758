package push

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// maxStreamsPerTenant bounds the memory that one tenant's senders can take.
	maxStreamsPerTenant = 8
	// lingerTime is how long a receiver that has failed goes on reading. Closing at once could reset the connection,
	// and the sender would never learn why.
	lingerTime = 5 * time.Second
)

// receiver is the receiving end of a stream.
type receiver struct {
	*Service
	caller *auth.Caller
	in     frameReader
	out    frameWriter
}

// receive runs the receiving end of a stream, and tells the sender of any failure.
func (s *Service) receive(
	ctx context.Context, caller *auth.Caller, conn io.ReadWriteCloser, frameLimit int,
	work func(context.Context, *receiver) error,
) error {
	return s.converse(ctx, caller, conn, func(ctx context.Context) error {
		r := &receiver{
			Service: s, caller: caller, in: frameReader{in: conn, limit: frameLimit}, out: frameWriter{out: conn},
		}
		err := r.greet(ctx)
		if err == nil {
			err = work(ctx, r)
		}
		if err != nil {
			defer time.AfterFunc(lingerTime, func() { _ = conn.Close() }).Stop()
			_ = r.out.write(&Frame{Failure: newFailure(err)}) // The sender may have gone.
			_, _ = io.Copy(io.Discard, conn)
		}
		return err
	})
}

func (r *receiver) greet(ctx context.Context) error {
	if err := r.caller.Require(ctx, auth.MayManage); err != nil {
		return err
	}
	f, err := r.in.read()
	if err != nil {
		return err
	}
	if f.GetVersion() != version {
		return errs.New(errs.ErrNewerFormat,
			"the stream has version %d, and this server reads version %d; upgrade it", f.GetVersion(), version)
	}
	return r.requireFormat()
}

// admitStream refuses too many streams for one tenant. Done must be called after the stream.
func (s *Service) admitStream(t *auth.Tenant) (done func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.receiving[t] == maxStreamsPerTenant {
		return nil, errs.New(errs.ErrUnavailable,
			"a tenant receives at most %d pushes at once; try again soon", maxStreamsPerTenant)
	}
	s.receiving[t]++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.receiving[t]--
		if s.receiving[t] == 0 {
			delete(s.receiving, t)
		}
	}, nil
}

// change makes a change to the catalog that need not be durable yet.
func (r *receiver) change(ctx context.Context, priority journal.Priority, build func(*catalog.Change) error) error {
	return r.Catalog.ChangeUnsynced(ctx, r.caller, catalog.Request{Right: auth.MayManage, Priority: priority}, build)
}

// mayResume reports whether a stream that has failed is likely to be tried again, and to get further.
func mayResume(err error) bool {
	return errors.Is(err, errs.ErrUnavailable) || errors.Is(err, errCorrupt) || errors.Is(err, errs.ErrClosed) ||
		errors.Is(err, context.Canceled) || errors.Is(err, errs.ErrBusy) || errors.Is(err, errs.ErrBadToken)
}
