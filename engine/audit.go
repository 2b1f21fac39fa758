package engine

import (
	"errors"
	"fmt"

	"github.com/coppicefs/coppice/internal/errs"
)

// Those with no valid token get this many refusals logged a second, and this many at once.
const refusalLogRate, refusalLogBurst = 5, 500

// Redact hides any token or S3 access key in a message. People pass them where names go, and errors repeat names.
func Redact(message string) string { return errs.Redact(message) }

// audit logs a change or a refusal, with who asked. It is deferred, so that it runs with no lock held.
func (a *Access) audit(err *error, action string, target any, details ...any) {
	if *err == nil {
		a.e.opts.Log.Info("changed", append(a.attributes(action, target), details...)...)
	}
	a.auditRead(err, action, target)
}

// auditRead logs only a refusal. It also makes sure that a failure did not come from stale state.
func (a *Access) auditRead(err *error, action string, target any) {
	if *err != nil {
		a.e.settleCatalog(err)
	}
	if *err == nil || !errors.Is(*err, ErrDenied) && !errors.Is(*err, ErrBadToken) && !errors.Is(*err, ErrRetained) {
		return
	} else if a.tenant == 0 && !a.e.refusalLog.Allow() {
		a.e.unloggedRefusals.Add(1)
		return
	}
	attributes := append(a.attributes(action, target), "reason", Redact((*err).Error()))
	if n := a.e.unloggedRefusals.Swap(0); n > 0 {
		attributes = append(attributes, "not_logged_before", n)
	}
	a.e.opts.Log.Warn("refused", attributes...)
}

func (a *Access) attributes(action string, target any) []any {
	by := "the operator"
	if a.token != nil {
		by = "token " + a.token.GetName()
	} else if a.tenant == 0 {
		by = "a stranger"
	}
	attributes := []any{"action", action, "target", Redact(fmt.Sprintf("%.200s", target)), "tenant", a.tenantName, "by", by}
	if a.from != "" {
		attributes = append(attributes, "from", a.from)
	}
	return attributes
}
