// Package push connects the engine's pushes to other servers. It dials a receiver, and dials again after a break.
//
// The caller chooses the receiver, so this package keeps the server from becoming a way into its own network: unless
// the caller is an administrator, each address is checked as it is dialled, and no file is read. A receiver's token
// reaches no log and no error.
package push

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// reconnectTimeout is how long a push keeps reconnecting while it gets no further.
	reconnectTimeout = 30 * time.Second
	// A connection that has sent progressBytes has got further, since the receiver keeps all but the last few frames.
	progressBytes = 8 << 20
	// The delay before each new connection doubles from the first of these to the second.
	firstDelay, longestDelay = 100 * time.Millisecond, 4 * time.Second
)

// Request describes a push.
type Request struct {
	Ref engine.Ref
	// To is the receiver. Run sets its AllowPrivate.
	To engine.Receiver
	// As is the disk's name there. The default is its name here.
	As    string
	Force bool
	// Every, if it is set, makes the push the first of a standing copy.
	Every *time.Duration
	// Progress counts from the start of the first connection. The error is set while the push is reconnecting.
	Progress func(progress engine.PushProgress, interruption error)
}

// Run pushes a disk or a checkpoint.
func Run(ctx context.Context, a *engine.Access, r Request) (pushed engine.Pushed, err error) {
	if err := r.prepare(ctx, a); err != nil {
		return engine.Pushed{}, err
	}
	destination := engine.Destination{URL: r.To.URL, Tenant: r.To.Tenant, As: r.As}
	opts := engine.PushOptions{To: destination.String(), As: r.As, Force: r.Force}
	s := sender{
		dial: func(ctx context.Context) (io.ReadWriteCloser, error) { return Dial(ctx, r.To) },
		push: func(ctx context.Context, conn io.ReadWriteCloser, report progressFunc) (engine.Pushed, error) {
			opts.Progress = report
			pushed, err := a.Push(ctx, r.Ref, conn, opts)
			if errors.Is(err, engine.ErrBadToken) && a.Err() == nil { // It is the receiver's token that has ended.
				err = errs.New(engine.ErrDenied, "%v", err)
			}
			return pushed, err
		},
		sourceErr: a.Err, progress: r.Progress,
	}
	if r.Every == nil {
		return s.send(ctx)
	}
	err = a.AddStandingCopy(ctx, r.Ref.Disk, engine.StandingCopyOptions{
		To: r.To, As: r.As, Every: *r.Every,
		FirstPush: func(ctx context.Context) (_ engine.Ref, err error) {
			pushed, err = s.send(ctx)
			return pushed.Checkpoint, err
		},
	})
	return pushed, err
}

// prepare checks a request and fills in its defaults, so that nothing is dialled for a caller that cannot push.
func (r *Request) prepare(ctx context.Context, a *engine.Access) (err error) {
	if r.Ref.Checkpoint == "" {
		_, err = a.Disk(ctx, r.Ref.Disk)
	} else {
		_, err = a.DescribeCheckpoint(ctx, r.Ref)
	}
	if err != nil {
		return err
	}
	if r.To.URL, err = CanonicalURL(r.To.URL); err != nil {
		return err
	}
	r.As, r.To.AllowPrivate = cmp.Or(r.As, r.Ref.Disk), a.Admin()
	if err := engine.CheckName(r.As); err != nil {
		return err
	}
	if r.To.Tenant != "" {
		if err := engine.CheckName(r.To.Tenant); err != nil {
			return err
		}
	}
	switch {
	case r.Every != nil && r.Ref.Checkpoint != "":
		return errs.New(engine.ErrInvalid, "only a disk has standing copies, and %s is a checkpoint", r.Ref)
	case r.To.Token != "" && r.To.TokenFile != "" || len(r.To.CA) > 0 && r.To.CAFile != "":
		return errs.New(engine.ErrInvalid, "give the receiver's token and its CA directly or as files, but not both")
	}
	return a.CheckReceiver(r.To)
}

type progressFunc = func(engine.PushProgress)

// sender makes one push, over as many connections as it takes.
type sender struct {
	dial      func(context.Context) (io.ReadWriteCloser, error)
	push      func(context.Context, io.ReadWriteCloser, progressFunc) (engine.Pushed, error)
	sourceErr func() error // says why this server can no longer push, such as the end of its lead
	progress  func(engine.PushProgress, error)

	total engine.PushProgress // of every connection so far
}

// send does not retry the first dial, since a receiver that has never answered is more likely mistyped than restarting.
func (s *sender) send(ctx context.Context) (engine.Pushed, error) {
	conn, err := s.dial(ctx)
	if err != nil {
		return engine.Pushed{}, err
	}
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay}
	var deadline time.Time
	for {
		began, before := time.Now(), s.total
		pushed, err := s.sendOnce(ctx, conn)
		if !s.isBreak(ctx, err) {
			return pushed, err
		}
		if deadline.IsZero() || s.total.SentBytes-before.SentBytes >= progressBytes {
			deadline = time.Now().Add(reconnectTimeout)
			delays.Reset()
		} else {
			deadline = deadline.Add(time.Since(began)) // Only the time between connections counts.
		}
		if conn, err = s.reconnect(ctx, err, &delays, deadline); err != nil {
			return engine.Pushed{}, err
		}
	}
}

func (s *sender) sendOnce(ctx context.Context, conn io.ReadWriteCloser) (engine.Pushed, error) {
	before := s.total
	add := func(p engine.PushProgress) {
		s.total = engine.PushProgress{
			SentBytes: before.SentBytes + p.SentBytes, Sent: before.Sent + p.Sent, Total: before.Sent + p.Total,
		}
	}
	pushed, err := s.push(ctx, conn, func(p engine.PushProgress) {
		add(p)
		s.progress(s.total, nil)
	})
	if err == nil {
		add(pushed.Progress)
	}
	pushed.Progress = s.total
	return pushed, err
}

func (s *sender) isBreak(ctx context.Context, err error) bool {
	return errors.Is(err, engine.ErrUnavailable) && ctx.Err() == nil && s.sourceErr() == nil
}

// reconnect dials until the deadline. Cause is the error that ended the last connection.
func (s *sender) reconnect(
	ctx context.Context, cause error, delays *backoff.Backoff, deadline time.Time,
) (io.ReadWriteCloser, error) {
	for time.Now().Before(deadline) {
		s.progress(s.total, cause)
		if err := delays.Wait(ctx); err != nil {
			return nil, err
		}
		conn, err := s.dial(ctx)
		if !s.isBreak(ctx, err) {
			return conn, err
		}
		cause = err
	}
	return nil, errs.New(engine.ErrUnavailable,
		"the push was cut off, and got no further for %v (%v); push again to resume it", reconnectTimeout, cause)
}
