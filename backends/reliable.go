package backends

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/coppicefs/coppice/internal/backoff"
)

// Policy says how long Reliable tries. The zero value is ready to use.
type Policy struct {
	// Attempts limits the attempts at one call. The default is 6.
	Attempts int
	// Timeout bounds the first attempt, on top of the time that its bytes take at 256 KiB/s. It doubles after each
	// attempt that times out, so a stall is cut short and a slow store still gets through. The call fails once
	// three have timed out. The default is 15 s.
	Timeout time.Duration
	// Observe, if set, is called after every attempt. It must be safe for concurrent use.
	Observe func(Try)
}

const (
	slowestRate = 256 << 10
	maxTimeouts = 3
	firstDelay  = 100 * time.Millisecond
	// throttledDelay is the shortest delay after ErrThrottled. R2 and GCS take one write to a key a second.
	throttledDelay = time.Second
	longestDelay   = 10 * time.Second
)

// Try describes one attempt at a request to a store.
type Try struct {
	// Verb is get, put, list, delete or describe.
	Verb string
	// Bytes is the number of bytes transferred, if the attempt succeeded.
	Bytes int64
	Time  time.Duration
	// Failed is not set for ErrNotFound or ErrCondition, which are answers, nor if the caller gave up.
	Failed bool
}

// Reliable is a Bucket that retries, times out and observes another's requests.
type Reliable struct {
	renewal
	policy Policy
}

// NewReliable wraps a provider's bucket.
func NewReliable(b Bucket, p Policy) *Reliable {
	p.Attempts, p.Timeout = cmp.Or(p.Attempts, 6), cmp.Or(p.Timeout, 15*time.Second)
	return &Reliable{renewal: renewal{bucket: b}, policy: p}
}

// Close closes the provider's bucket.
func (r *Reliable) Close() error { return r.provider().Close() }

// call is one request that may be attempted several times. Its try function returns the bytes transferred.
type call struct {
	verb, key string
	size      int64
	try       func(context.Context) (int64, error)
}

func (r *Reliable) do(ctx context.Context, c call) error {
	timeout := r.policy.Timeout + time.Duration(c.size/slowestRate)*time.Second
	delays := backoff.Backoff{First: firstDelay, Max: longestDelay, Jitter: true}
	for attempt, timeouts := 1, 0; ; attempt++ {
		provider := r.provider()
		err := r.attempt(ctx, c, timeout)
		if errors.Is(err, ErrDenied) && r.renew(provider) {
			err = r.attempt(ctx, c, timeout)
		}
		if errors.Is(err, errTimedOut) {
			timeouts++
		}
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case Permanent(err):
			return fmt.Errorf("%s %q: %w", c.verb, c.key, err)
		case attempt >= r.policy.Attempts || timeouts == maxTimeouts:
			return fmt.Errorf("%s %q: after %d tries: %w", c.verb, c.key, attempt, err)
		case errors.Is(err, errTimedOut):
			timeout *= 2
		case errors.Is(err, ErrThrottled):
			delays.AtLeast(throttledDelay)
		}
		if err := delays.Wait(ctx); err != nil {
			return err
		}
	}
}

var errTimedOut = errors.New("the store did not answer in time")

func (r *Reliable) attempt(ctx context.Context, c call, timeout time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimedOut)
	defer cancel()
	began := time.Now()
	moved, err := c.try(ctx)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if r.policy.Observe != nil {
		observed := Try{Verb: c.verb, Time: time.Since(began)}
		if err == nil {
			observed.Bytes = moved
		} else {
			observed.Failed = !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrCondition) &&
				(ctx.Err() == nil || errors.Is(err, errTimedOut))
		}
		r.policy.Observe(observed)
	}
	return err
}

// Get is part of Bucket.
func (r *Reliable) Get(ctx context.Context, key string, offset int64, p []byte) (o Object, err error) {
	err = r.do(ctx, call{"get", key, int64(len(p)), func(ctx context.Context) (_ int64, err error) {
		o, err = r.provider().Get(ctx, key, offset, p)
		return int64(o.Filled(offset, len(p))), explainDenial(ctx, r.provider(), key, err)
	}})
	return o, err
}

// Put is part of Bucket. An attempt whose reply was lost makes the next one's condition fail, so after a retry, finding
// the same bytes at the key counts as success. Writers that race for a key must therefore never write the same bytes.
func (r *Reliable) Put(ctx context.Context, key string, body *io.SectionReader, when Condition) (v Version, err error) {
	tries := 0
	err = r.do(ctx, call{"put", key, body.Size(), func(ctx context.Context) (_ int64, err error) {
		tries++
		v, err = r.provider().Put(ctx, key, body, when)
		return body.Size(), err
	}})
	if tries == 1 || !errors.Is(err, ErrCondition) {
		return v, err
	}
	found, checkErr := r.holds(ctx, key, body)
	if checkErr != nil {
		return "", fmt.Errorf("put %q may or may not have happened: %s", key, checkErr.Error())
	}
	if found == "" {
		return "", err
	}
	return found, nil
}

// holds returns the key's version if its content is body.
func (r *Reliable) holds(ctx context.Context, key string, body *io.SectionReader) (version Version, err error) {
	const chunk = 4 << 20
	got, want := make([]byte, min(chunk, body.Size())), make([]byte, min(chunk, body.Size()))
	for offset := int64(0); offset == 0 || offset < body.Size(); offset += chunk {
		o, err := r.Get(ctx, key, offset, got)
		if errors.Is(err, ErrNotFound) {
			return "", nil
		}
		if err != nil {
			return "", err
		}
		n, err := body.ReadAt(want, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return "", err
		}
		version = cmp.Or(version, o.Version)
		if o.Version != version || o.Size != body.Size() || !bytes.Equal(got[:n], want[:n]) {
			return "", nil
		}
	}
	return version, nil
}

// List is part of Bucket.
func (r *Reliable) List(ctx context.Context, prefix string, from Token, limit int) (page Page, err error) {
	err = r.do(ctx, call{"list", prefix, 0, func(ctx context.Context) (_ int64, err error) {
		page, err = r.provider().List(ctx, prefix, from, limit)
		return 0, err
	}})
	return page, err
}

// Delete is part of Bucket.
func (r *Reliable) Delete(ctx context.Context, key string) error {
	return r.do(ctx, call{"delete", key, 0, func(ctx context.Context) (int64, error) {
		return 0, r.provider().Delete(ctx, key)
	}})
}
