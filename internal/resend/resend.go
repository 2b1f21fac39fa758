// Package resend carries, from hop to hop, when a request was first sent. The header holds an age, so that a client's clock does not matter.
package resend

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/errs"
)

// Stamp is called just before a request is passed on.
func Stamp(h http.Header, firstSent time.Time) {
	h.Set(coppicev1.RequestAgeHeader, strconv.FormatInt(time.Since(firstSent).Milliseconds(), 10))
}

// Age is zero for a first try.
func Age(h http.Header) (time.Duration, error) {
	ms, err := strconv.ParseUint(cmp.Or(h.Get(coppicev1.RequestAgeHeader), "0"), 10, 40)
	if err != nil {
		return 0, errs.New(errs.ErrInvalid, "%s is a whole number of milliseconds", coppicev1.RequestAgeHeader)
	}
	return time.Duration(ms) * time.Millisecond, nil
}
