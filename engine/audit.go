package engine

import (
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/internal/errs"
)

// Each of Access's methods defers one of the three functions here, so that it runs with no lock held.

// Redact hides any token or S3 access key in a message. People pass those where names go, and errors repeat names.
func Redact(message string) string { return errs.Redact(message) }

// audit logs a change or its refusal, with who asked.
func (a *Access) audit(err *error, action string, target any, details ...any) {
	if *err == nil {
		a.engine.opts.Log.Info("changed", append(a.logAttributes(action, target), details...)...)
	}
	a.auditRefusal(err, action, target)
}

// auditAnswer is for a call that only reads the catalog. It makes sure that the answer is not stale, and logs a
// refusal.
func (a *Access) auditAnswer(err *error, action string, target any) {
	if *err == nil {
		a.engine.catalog.SettleAnswer(err)
		return
	}
	a.auditRefusal(err, action, target)
}

// auditRefusal makes sure that a failure did not come from stale state, and logs it if it is a refusal of access.
func (a *Access) auditRefusal(err *error, action string, target any) {
	if *err == nil {
		return
	}
	e := a.engine
	e.catalog.SettleAnswer(err)
	if !errors.Is(*err, ErrDenied) && !errors.Is(*err, ErrBadToken) && !errors.Is(*err, ErrRetained) {
		return
	}
	if a.caller.Tenant() == nil && !e.refusals.Allow() {
		e.refusals.unlogged.Add(1)
		return
	}
	attributes := append(a.logAttributes(action, target), "reason", Redact((*err).Error()))
	if n := e.refusals.unlogged.Swap(0); n > 0 {
		attributes = append(attributes, "not_logged_before", n)
	}
	e.opts.Log.Warn("refused", attributes...)
}

func (a *Access) logAttributes(action string, target any) []any {
	tenant, by := "", "a stranger"
	if a.caller.Tenant() != nil {
		tenant, by = a.Tenant(), "the operator"
	}
	if id := a.caller.TokenID(); id != "" {
		by = "token " + id
	}
	attributes := []any{"action", action, "target", Redact(fmt.Sprintf("%.200s", target)), "tenant", tenant, "by", by}
	if from := a.caller.From(); from != "" {
		attributes = append(attributes, "from", from)
	}
	return attributes
}

// refusalLimiter keeps callers with no valid token from flooding the log.
type refusalLimiter struct {
	*rate.Limiter
	unlogged atomic.Int64 // counts the refusals that were left out since the last one in the log
}

func newRefusalLimiter() *refusalLimiter {
	const perSecond, atOnce = 5, 500
	return &refusalLimiter{Limiter: rate.NewLimiter(perSecond, atOnce)}
}
