package rpc

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/errs"
)

// SetRequestAge records how long ago a request was first sent. Call it just before each attempt, and before forwarding.
// The header holds an age and not a time, so that the client's clock does not matter.
func SetRequestAge(h http.Header, firstSent time.Time) {
	h.Set(coppicev1.RequestAgeHeader, strconv.FormatInt(time.Since(firstSent).Milliseconds(), 10))
}

// RequestAge returns how long ago a request was first sent, which is zero for a first attempt.
func RequestAge(h http.Header) (time.Duration, error) {
	ms, err := strconv.ParseUint(cmp.Or(h.Get(coppicev1.RequestAgeHeader), "0"), 10, 40)
	if err != nil {
		return 0, errs.New(errs.ErrInvalid, "%s must be a whole number of milliseconds", coppicev1.RequestAgeHeader)
	}
	return time.Duration(ms) * time.Millisecond, nil
}
