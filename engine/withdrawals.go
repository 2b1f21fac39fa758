package engine

import (
	"context"
	"errors"
	"time"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/internal/errs"
)

// A withdrawal is a change that takes access away: revoking or reissuing a token, removing a tenant, ending an image,
// changing the credentials of a tenant's linked disks, purging a disk or a checkpoint, or removing one that a token is
// limited to. It takes effect here at once, like any change. But a take-over and a read-only server know only what
// the bucket holds, so a withdrawal succeeds only once the bucket has it too.

// WithdrawalTimeout is how long a call that takes access away waits for the bucket.
const WithdrawalTimeout = 15 * time.Second

// ConfirmWithdrawal returns once the bucket has every withdrawal of access that has been made here, and otherwise
// fails with ErrBucket. The calls that withdraw access do this themselves. It is for a caller that has only their
// Receipt.
func (a *Access) ConfirmWithdrawal(ctx context.Context) (err error) {
	a.confirmWithdrawal(ctx, &err, "the change has been made")
	return err
}

// confirmWithdrawal is deferred by a call that takes access away. The outcome says what the call has achieved.
//
// A call that found nothing to withdraw waits too. It may be repeating one that did not reach the bucket, and its
// caller will take ErrNotFound to mean that the access is gone.
func (a *Access) confirmWithdrawal(ctx context.Context, err *error, outcome string) {
	if errors.Is(*err, ErrNotFound) {
		outcome = (*err).Error()
	} else if *err != nil {
		return
	}
	// The caller's context ends with its token, which may be the one that was just revoked.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), WithdrawalTimeout)
	defer cancel()
	failure := a.engine.flushWithdrawals(ctx)
	// Without a bucket, the data directory is the store and has the change.
	if failure == nil || a.engine.store.InFolder() {
		return
	}
	*err = a.explainUnconfirmed(outcome, failure)
}

// confirmPurge is confirmWithdrawal for a purge. Without a bucket, the journal is enough.
func (a *Access) confirmPurge(ctx context.Context, err *error, ref Ref) {
	if !a.engine.store.InFolder() {
		a.confirmWithdrawal(ctx, err, ref.String()+" is purged")
	}
}

func (a *Access) explainUnconfirmed(outcome string, failure error) error {
	// In a cluster, the client asks the next leader.
	if ending := lifetime.Cause(a.engine.store.Lifetime()); ending != nil {
		return errs.New(ending,
			"%s on this server, which stopped before the bucket had that; run the command again", outcome)
	}
	if errors.Is(failure, ErrFenced) {
		return errs.New(ErrBucket,
			"%s on this server, but another server has taken the store over; run the command there", outcome)
	}
	a.engine.opts.Log.Warn("access was withdrawn, and the bucket does not have that yet", "error", failure)
	cause := "The server's operator can see why"
	if a.Admin() {
		cause = "The cause: " + failure.Error()
	}
	return errs.New(ErrBucket, "%s on this server, but the bucket does not have that yet, so a take-over would "+
		"bring the access back and read-only servers still allow it. The server keeps trying; the change is safe "+
		"once \"coppice flush\" succeeds. %s", outcome, cause)
}

// flushWithdrawals returns once the server's bucket has every op so far. Tenants' own buckets hold no tokens or
// images, so they may lag.
func (e *Engine) flushWithdrawals(ctx context.Context) error {
	err := e.store.AwaitFlush(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return errs.New(ErrBucket, "no flush has finished within %v", WithdrawalTimeout)
	}
	return err
}
