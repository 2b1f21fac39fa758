package s3gw

import (
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

var (
	errCondition   = failf(gofakes3.ErrPreconditionFailed, "a condition of the request does not hold")
	errNotModified = errors.New("not modified")
	errNoSuchKey   = failf(gofakes3.ErrNoSuchKey, "there is no such object")
)

// matches reports whether a list of ETags, with or without their quotes, includes an object's ETag.
func matches(list string, o *engine.Object) bool {
	for etag := range strings.SplitSeq(list, ",") {
		etag = strings.Trim(strings.TrimPrefix(strings.TrimSpace(etag), "W/"), `"`)
		if etag == "*" || etag == o.ETag && etag != "" {
			return true
		}
	}
	return false
}

// checkRead tests the conditions whose headers start with a prefix. A condition on the ETag overrides one on the date.
func (r *request) checkRead(prefix string, o engine.Object) error {
	match, noneMatch := r.Header.Get(prefix+"If-Match"), r.Header.Get(prefix+"If-None-Match")
	modified := o.Modified.Truncate(time.Second)
	if limit, err := http.ParseTime(r.Header.Get(prefix + "If-Unmodified-Since")); match != "" && !matches(match, &o) ||
		match == "" && err == nil && modified.After(limit) {
		return errCondition
	}
	if limit, err := http.ParseTime(r.Header.Get(prefix + "If-Modified-Since")); matches(noneMatch, &o) ||
		noneMatch == "" && err == nil && !modified.After(limit) {
		return errNotModified
	}
	return nil
}

// writeCondition returns the condition in a write's If-Match and If-None-Match headers, or nil if it has neither.
func (r *request) writeCondition() engine.Condition {
	match, noneMatch := r.Header.Get("If-Match"), r.Header.Get("If-None-Match")
	if match == "" && noneMatch == "" {
		return nil
	}
	return func(o *engine.Object) error {
		switch exists := o != nil && !o.DeleteMarker; {
		case !exists && match != "":
			return errNoSuchKey
		case exists && (match != "" && !matches(match, o) || matches(noneMatch, o)):
			return errCondition
		}
		return nil
	}
}

// deleteCondition describes the version that a conditional delete may remove. An empty field matches anything.
type deleteCondition struct{ ETag, LastModifiedTime, Size string }

// errNothingToDelete stops a conditional delete from leaving a delete marker. The client is not told of it.
var errNothingToDelete = errors.New("nothing to delete")

func (c deleteCondition) check() engine.Condition {
	if c == (deleteCondition{}) {
		return nil
	}
	return func(o *engine.Object) error {
		if o == nil {
			return errNothingToDelete
		}
		at, _ := http.ParseTime(c.LastModifiedTime)
		if c.ETag != "" && !matches(c.ETag, o) || c.Size != "" && c.Size != strconv.FormatInt(o.Size, 10) ||
			c.LastModifiedTime != "" && at.Unix() != o.Modified.Unix() {
			return errCondition
		}
		return nil
	}
}
