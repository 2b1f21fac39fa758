package routing

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet"
)

// An administrator's token is stored on one cluster, and works on all of them. Another cluster asks that one to vouch
// for it, and keeps the connection. The verdict is repeated on it until the token ends, so that a revocation ends the
// guest's sessions everywhere, and so does silence.

// A verdict is repeated at the first of these intervals, and is trusted for the second.
const verdictInterval, verdictTimeout = time.Second, 5 * time.Second

// verdict is what a token's own cluster says of it.
type verdict struct {
	// Refusal is set if the token is not valid, and says why.
	Refusal string
	Tenant  string
	Admin   bool
	// SecretKey goes with an administrator's S3 access key, so that the other cluster can check signatures.
	SecretKey string
}

// vouch answers an errand about one of this cluster's tokens. If it cannot tell, it only closes the connection.
func (l *Leader) vouch(conn net.Conn, e errand) {
	var v verdict
	var a *engine.Access
	var err error
	switch where := l.engine.WhereIsToken(e.Claim.Token); {
	case !where.Here: // Authenticating it would ask yet another cluster.
		return
	case e.IsKey:
		a, err = l.engine.AuthenticateKey(e.Claim.Token, e.Origin, func(secretKey string) bool {
			v.SecretKey = secretKey
			return true
		})
	default:
		a, err = l.engine.Authenticate(e.Claim.Token, e.Origin)
	}
	if err == nil && !a.Admin() {
		_ = send(conn, verdict{Tenant: a.Tenant()}) // A failure means that the other cluster has gone.
		return
	}
	if err == nil {
		v.Tenant, v.Admin = a.Tenant(), true
		err = repeatVerdict(conn, a, v)
	}
	if errors.Is(err, engine.ErrBadToken) {
		_ = send(conn, verdict{Refusal: err.Error()})
	}
}

func repeatVerdict(conn net.Conn, a *engine.Access, v verdict) error {
	ended := make(chan struct{})
	defer a.OnEnd(func() { close(ended) })()
	for {
		if err := a.Confirm(); err != nil { // A deposed leader would not know of a revocation.
			return err
		}
		_ = conn.SetDeadline(time.Now().Add(verdictTimeout))
		if err := send(conn, v); err != nil {
			return err
		}
		select {
		case <-ended:
			return a.Err()
		case <-time.After(verdictInterval):
		}
	}
}

// askToVouch returns the first verdict on a token, and the connection on which any others follow.
func (rt *Router) askToVouch(ctx context.Context, e errand) (_ net.Conn, v verdict, err error) {
	e.Kind = forVouching
	ctx, cancel := context.WithTimeout(ctx, locateTimeout)
	defer cancel()
	var home fleet.Route
	for range 2 { // The first route may be stale.
		home, err = rt.opts.Directory().Locate(ctx, e.Claim, home.Cluster.Name)
		if errors.Is(err, engine.ErrNotFound) {
			return nil, v, errs.New(engine.ErrBadToken, "the token is wrong, or was revoked")
		}
		var conn net.Conn
		if err == nil {
			conn, err = rt.callLeader(ctx, home, e)
		}
		if err == nil {
			err = exchangeWithin(ctx, conn, func() (err error) {
				v, err = nextVerdict(conn)
				return err
			})
		}
		if err == nil || errors.Is(err, engine.ErrBadToken) {
			return conn, v, err
		}
	}
	return nil, v, errs.New(engine.ErrUnavailable, "%w", rt.errUnreachable(err))
}

func nextVerdict(conn net.Conn) (v verdict, err error) {
	_ = conn.SetDeadline(time.Now().Add(verdictTimeout))
	if err := receive(conn, &v); err != nil {
		return v, errs.New(engine.ErrUnavailable, "the cluster that holds the token has stopped vouching for it")
	}
	if v.Refusal != "" {
		return v, errs.New(engine.ErrBadToken, "%s", v.Refusal)
	}
	return v, nil
}

// guests maps the hash of each credential that is being vouched for to its engine.Guest.
type guests struct{ sync.Map }

// admit is the engine's way to check a token that it does not hold.
func (l *Leader) admit(credential string, isKey bool, from string) (engine.Guest, error) {
	key := sha256.Sum256(fmt.Append(nil, isKey, credential))
	if known, ok := l.guests.Load(key); ok {
		return known.(engine.Guest), nil
	}
	e := errand{Origin: from, Claim: Claim{Token: credential}, IsKey: isKey}
	conn, v, err := l.rt.askToVouch(l.life, e)
	if err != nil {
		return engine.Guest{}, err
	}
	if !v.Admin {
		_ = conn.Close()
		return engine.Guest{}, errs.New(engine.ErrDenied, "only an administrator may do that")
	}
	ended, end := context.WithCancelCause(l.life)
	guest := engine.Guest{SecretKey: v.SecretKey, Ended: ended}
	if known, raced := l.guests.LoadOrStore(key, guest); raced {
		end(conn.Close())
		return known.(engine.Guest), nil
	}
	go func() {
		err := l.followVerdicts(conn, e)
		l.guests.Delete(key)
		end(err)
	}()
	return guest, nil
}

// followVerdicts returns once a token is refused, or nobody has vouched for it for verdictTimeout. That is long enough
// for its cluster to change leaders. It closes the connection.
func (l *Leader) followVerdicts(conn net.Conn, e errand) error {
	for {
		heard := time.Now()
		err := exchangeWithin(l.life, conn, func() error {
			for ; ; heard = time.Now() {
				if _, err := nextVerdict(conn); err != nil {
					return err
				}
			}
		})
		ctx, cancel := context.WithDeadline(l.life, heard.Add(verdictTimeout))
		for errors.Is(err, engine.ErrUnavailable) && backoff.Sleep(ctx, verdictInterval/10) == nil {
			conn, _, err = l.rt.askToVouch(ctx, e)
		}
		cancel()
		if err != nil {
			return err
		}
	}
}
