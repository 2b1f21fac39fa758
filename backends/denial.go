package backends

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// A store answers 403 to credentials that have lapsed, to a request for one forbidden object, and sometimes to one for
// a missing object. This file tells those apart, and renews the credentials.

// renewalInterval is how often credentials are read again while the bucket refuses them.
const renewalInterval = 2 * time.Second

// renewal holds the provider's bucket, which is opened again when its credentials fail.
type renewal struct {
	reopen func() (Bucket, error) // nil if it cannot be

	mu     sync.Mutex
	bucket Bucket
	opened time.Time // when the bucket was last opened again
}

func (r *renewal) provider() Bucket {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.bucket
}

// renew reports whether there is now another provider than the one that was denied. It does not close that one, which
// may have requests under way, and holds only idle connections afterwards.
func (r *renewal) renew(denied Bucket) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reopen != nil && r.bucket == denied && time.Since(r.opened) >= renewalInterval {
		r.opened = time.Now()
		if bucket, err := r.reopen(); err == nil { // Otherwise the denial is the better error.
			r.bucket = bucket
		}
	}
	return r.bucket != denied
}

// explainDenial takes the outcome of reading a key. If access was denied, it asks a listing whether the key exists.
// Ceph denies a missing key to credentials that may list only a prefix (ceph/ceph#68577).
func explainDenial(ctx context.Context, b Bucket, key string, err error) error {
	if !errors.Is(err, ErrDenied) || errors.Is(err, ErrExpired) || errors.Is(err, ErrNoCredentials) {
		return err
	}
	page, listErr := b.List(ctx, key, "", 1)
	switch {
	case listErr != nil: // Unlike the answer to a HEAD, this one says why.
		return listErr
	case len(page.Objects) > 0 && page.Objects[0].Key == key:
		return fmt.Errorf("%w: %s", ErrObject, err.Error())
	case len(page.Objects) == 0 && page.Next != "":
		return err
	}
	return ErrNotFound
}
