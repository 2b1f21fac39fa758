package linked

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	// requestTimeout is how long a caller waits for a bucket that answers nothing. shortTimeout applies instead if the
	// bucket is known to be failing, or if an old answer can be used.
	requestTimeout = 20 * time.Second
	shortTimeout   = 3 * time.Second
	// reconnectInterval is how often credentials are read again while the bucket refuses them.
	reconnectInterval = 2 * time.Second
)

// bucket makes a link's requests, and tracks whether they are failing.
type bucket struct {
	link *Link

	mu       sync.Mutex
	current  *connection
	answered time.Time
	failure  error // the error of the last read, if that failed
}

type connection struct {
	backends.Origin
	opened time.Time
	users  sync.WaitGroup
}

func (b *bucket) connect() (*connection, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.link.ended.Err(); err != nil {
		return nil, err
	}
	if b.current == nil {
		origin, err := b.link.host.Open()
		if err != nil {
			return nil, err
		}
		b.current = &connection{Origin: origin, opened: time.Now()}
	}
	b.current.users.Add(1)
	return b.current, nil
}

// disconnect closes the given connection once it is idle, if it is still the current one. With nil, it closes
// whichever is current.
func (b *bucket) disconnect(only *connection) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c := b.current; c != nil && (only == nil || c == only) {
		b.current = nil
		go func() {
			c.users.Wait()
			_ = c.Close() // The connection holds nothing unsent.
		}()
	}
}

// isAnswer reports whether an error only says what a key holds.
func isAnswer(err error) bool {
	return errors.Is(err, backends.ErrNotFound) || errors.Is(err, backends.ErrCondition)
}

// do makes one request. Its error matches ErrUnreadable or ErrBucket, and also whatever the provider's error matches.
func (b *bucket) do(ctx context.Context, reads bool, request func(context.Context, backends.Origin) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(b.link.ended, cancel)()
	c, err := b.connect()
	if err == nil {
		err = request(ctx, c.Origin)
		c.users.Done()
		if errors.Is(err, backends.ErrDenied) && time.Since(c.opened) > reconnectInterval {
			b.disconnect(c)
		}
	}
	if errors.Is(err, context.Canceled) {
		return errs.New(errs.ErrClosed, "the request to %s was cancelled: %w", b.link.name, err)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = errNoAnswer
	}
	if reads && errors.Is(err, backends.ErrObject) {
		err = errs.New(errs.ErrUnreadable, "%s: %w", b.link.name, err)
	} else if err != nil {
		err = errs.New(errs.ErrBucket, "%s: %w", b.link.name, err)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil || isAnswer(err) || errors.Is(err, backends.ErrRefused) {
		b.answered, b.failure = time.Now(), nil
	} else if reads {
		b.failure = err
	}
	return err
}

var errNoAnswer = errors.New("the bucket does not answer")

// readError returns why the last read of the bucket failed, or nil if it did not.
func (b *bucket) readError() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.failure
}

func (b *bucket) timeout() time.Duration {
	if b.readError() != nil {
		return shortTimeout
	}
	return requestTimeout
}

// await waits for background requests to close done. It fails once the bucket has answered no request at all for the
// given time.
func (b *bucket) await(ctx context.Context, done <-chan struct{}, timeout time.Duration) error {
	for timer := time.NewTimer(timeout); ; {
		select {
		case <-done:
			timer.Stop()
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-timer.C:
		}
		b.mu.Lock()
		left := timeout - time.Since(b.answered)
		if left <= 0 && b.failure == nil {
			b.failure = errs.New(errs.ErrBucket, "%s: %w", b.link.name, errNoAnswer)
		}
		failure := b.failure
		b.mu.Unlock()
		if left <= 0 {
			return failure
		}
		timer.Reset(left)
	}
}

// query makes a small request that only reads, with a timeout.
func (b *bucket) query(ctx context.Context, request func(context.Context, backends.Origin) error) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return b.do(ctx, true, request)
}

func (b *bucket) browse(ctx context.Context, q backends.Query) (page backends.Listing, err error) {
	err = b.query(ctx, func(ctx context.Context, o backends.Origin) (err error) {
		page, err = o.Browse(ctx, q)
		return err
	})
	return page, err
}

// describe returns nil for a key that has no object.
func (b *bucket) describe(ctx context.Context, key string) (*backends.Entry, error) {
	var e backends.Entry
	err := b.query(ctx, func(ctx context.Context, o backends.Origin) (err error) {
		e, err = o.Describe(ctx, key)
		return err
	})
	if errors.Is(err, backends.ErrNotFound) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return &e, nil
}

func (b *bucket) read(ctx context.Context, object *record.Plain, offset int64, p []byte) error {
	return b.do(ctx, true, func(ctx context.Context, o backends.Origin) error {
		return o.Read(ctx, entryOf(object), offset, p)
	})
}

// fetch reads a whole object, and describes it too. It fails if the provider cannot do that in one request.
func (b *bucket) fetch(ctx context.Context, object *record.Plain, p []byte) (e backends.Entry, err error) {
	err = b.query(ctx, func(ctx context.Context, o backends.Origin) (err error) {
		fetcher, ok := o.(backends.Fetcher)
		if !ok {
			return backends.ErrUnsupported
		}
		e, err = fetcher.Fetch(ctx, entryOf(object), p)
		return err
	})
	return e, err
}

// keepsCopies reports whether the bucket is known to keep the objects that writes replace.
func (b *bucket) keepsCopies(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var retention backends.Retention
	_ = b.do(ctx, false, func(ctx context.Context, o backends.Origin) (err error) { // It is asked again later.
		if versioned, ok := o.(backends.Versioned); ok {
			retention, err = versioned.Retention(ctx)
		}
		return err
	})
	return retention.Versions || retention.SoftDelete
}

// abort drops the parts of an upload. It succeeds if the bucket will never allow that.
func (b *bucket) abort(ctx context.Context, key, upload string) error {
	err := b.do(ctx, false, func(ctx context.Context, o backends.Origin) error {
		if aborter, ok := o.(backends.Aborter); ok {
			return aborter.Abort(ctx, key, upload)
		}
		return nil
	})
	if backends.Permanent(err) && !errors.Is(err, backends.ErrExpired) {
		return nil
	}
	return err
}

func (b *bucket) write(ctx context.Context, w backends.Write) (e backends.Entry, err error) {
	err = b.do(ctx, false, func(ctx context.Context, o backends.Origin) (err error) {
		e, err = o.Write(ctx, w)
		return err
	})
	return e, err
}

// remove deletes an object. It reports the delete as settled if none of its requests can still take effect.
func (b *bucket) remove(ctx context.Context, e *backends.Entry) (settled bool, err error) {
	err = b.do(ctx, false, func(ctx context.Context, o backends.Origin) error {
		err := o.Remove(ctx, e.Key, e.Version)
		settled = err == nil || errors.Is(err, backends.ErrCondition)
		if errors.Is(err, backends.ErrUnanswered) {
			return nil
		}
		return err
	})
	return settled, err
}
