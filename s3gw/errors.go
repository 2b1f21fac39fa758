package s3gw

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

type code = gofakes3.ErrorCode

// These are the error codes that gofakes3 lacks.
const (
	codeAccessDenied     code = "AccessDenied"
	codeBadAuthorization code = "AuthorizationHeaderMalformed"
	codeBadPresigning    code = "AuthorizationQueryParametersError"
	codeBadSignature     code = "SignatureDoesNotMatch"
	codeBadKey           code = "InvalidAccessKeyId"
	codeBadPayloadHash   code = "XAmzContentSHA256Mismatch"
	codeBadTrailer       code = "MalformedTrailerError"
	codeBadState         code = "InvalidBucketState"
	codeBadRetention     code = "InvalidRetentionPeriod"
	codeAlreadyOwned     code = "BucketAlreadyOwnedByYou"
	codeInvalidRequest   code = "InvalidRequest"
	codeHeadersTooLarge  code = "RequestHeaderSectionTooLarge"
	codeMessageTooLarge  code = "MaxMessageLengthExceeded"
	codeTooLarge         code = "EntityTooLarge"
	codeTooSmall         code = "EntityTooSmall"
	codeTimeout          code = "RequestTimeout"
	codeNoLockSettings   code = "ObjectLockConfigurationNotFoundError"
	codeNoLock           code = "NoSuchObjectLockConfiguration"
	codeNoCORS           code = "NoSuchCORSConfiguration"
	codeNoLifecycle      code = "NoSuchLifecycleConfiguration"
	codeNoEncryption     code = "ServerSideEncryptionConfigurationNotFoundError"
	codeNoPolicy         code = "NoSuchBucketPolicy"
	codeNoTags           code = "NoSuchTagSet"
	codeNoWebsite        code = "NoSuchWebsiteConfiguration"
	codeNoReplication    code = "ReplicationConfigurationNotFoundError"
	codeOriginRefused    code = "AccessForbidden"
	codeBadPolicy        code = "InvalidPolicyDocument"
	codeBadForm          code = "MalformedPOSTRequest"
	codeQuota            code = "QuotaExceeded"
	codeNoSpace          code = "InsufficientStorage"
	codeSlowDown         code = "SlowDown"
	codeUnavailable      code = "ServiceUnavailable"
	codePathConflict     code = "KeyConflictsWithPath" // S3 itself has no such conflict, and so no code for it.
)

var statuses = map[int][]code{
	http.StatusBadRequest: {
		codeBadAuthorization, codeBadPresigning, codeBadPayloadHash, codeBadTrailer, codeBadRetention,
		codeInvalidRequest, codeBadPolicy, codeBadForm,
		codeHeadersTooLarge, codeMessageTooLarge, codeTooLarge, codeTooSmall, codeTimeout,
	},
	http.StatusForbidden: {codeAccessDenied, codeBadSignature, codeBadKey, codeQuota, codeOriginRefused},
	http.StatusNotFound: {
		codeNoLockSettings, codeNoLock, codeNoCORS, codeNoLifecycle, codeNoEncryption, codeNoPolicy, codeNoTags,
		codeNoWebsite, codeNoReplication,
	},
	http.StatusConflict:            {codeBadState, codeAlreadyOwned, codePathConflict},
	http.StatusServiceUnavailable:  {codeSlowDown, codeUnavailable},
	http.StatusInsufficientStorage: {codeNoSpace},
}

// failure is an error with an S3 error code.
type failure struct {
	code    code
	message string
}

func (f *failure) Error() string { return f.message }

func (f *failure) status() int {
	for status, codes := range statuses {
		if slices.Contains(codes, f.code) {
			return status
		}
	}
	return f.code.Status()
}

func failf(c code, format string, args ...any) error {
	return &failure{c, fmt.Sprintf(format, args...)}
}

// recode gives err the code c if it is of the given kind. It is for codes that depend on the operation.
func recode(err, kind error, c code) error {
	if errors.Is(err, kind) {
		return &failure{c, err.Error()}
	}
	return err
}

var codes = []struct {
	kind error
	code code
	// publicMessage, if set, replaces the engine's message, which may reveal the server's paths and buckets.
	publicMessage string
}{
	{kind: engine.ErrBadToken, code: codeBadKey},
	{kind: engine.ErrDenied, code: codeAccessDenied},
	{kind: engine.ErrReadOnly, code: codeAccessDenied},
	{kind: engine.ErrRetained, code: codeAccessDenied},
	{kind: engine.ErrProtected, code: codeAccessDenied},
	{engine.ErrUnreadable, codeAccessDenied, "the object is forbidden or archived in the disk's linked bucket"},
	{kind: engine.ErrQuota, code: codeQuota},
	{engine.ErrNoSpace, codeNoSpace, "the disk, or the server, is full"},
	{engine.ErrFenced, codeUnavailable, "another server has taken the disk over"},
	{engine.ErrBucket, codeUnavailable, "the storage behind the disk is not responding"},
	{kind: engine.ErrTryRunning, code: codeSlowDown},
	{kind: engine.ErrNotDrained, code: codeSlowDown},
	{kind: engine.ErrUnavailable, code: codeUnavailable},
	{kind: engine.ErrClosed, code: codeUnavailable},
	{kind: context.Canceled, code: codeUnavailable},
	{
		engine.ErrBusy, gofakes3.ErrOperationAborted,
		"the disk is in use by a mount or a connection that does not allow that",
	},
	{kind: engine.ErrStale, code: gofakes3.ErrOperationAborted},
	{kind: engine.ErrNotEmpty, code: gofakes3.ErrBucketNotEmpty},
	{kind: engine.ErrNotDir, code: codePathConflict},
	{kind: engine.ErrIsDir, code: codePathConflict},
	{kind: engine.ErrExists, code: codePathConflict},
	{kind: engine.ErrNotPermitted, code: codeBadState},
	{kind: engine.ErrNameTooLong, code: gofakes3.ErrKeyTooLong},
	{kind: engine.ErrTooLarge, code: codeTooLarge},
	{kind: engine.ErrInvalid, code: gofakes3.ErrInvalidArgument},
}

// toFailure converts an error to what the client is told. It logs a server error, whose cause the client may not see.
func (r *request) toFailure(err error) *failure {
	if errors.Is(err, engine.ErrMoved) || r.caller != nil && errors.Is(r.caller.Err(), engine.ErrMoved) {
		return &failure{codeUnavailable, engine.ErrMoved.Error()}
	}
	if f, ok := errors.AsType[*failure](err); ok {
		return &failure{f.code, engine.Redact(f.message)}
	}
	if errors.Is(err, engine.ErrNotFound) {
		return &failure{r.notFoundCode(), engine.Redact(err.Error())}
	}
	f := &failure{gofakes3.ErrInternal, "the server failed, and its log says why"}
	for _, known := range codes {
		if errors.Is(err, known.kind) {
			f = &failure{known.code, cmp.Or(known.publicMessage, engine.Redact(err.Error()))}
			break
		}
	}
	if f.status() >= http.StatusInternalServerError && !errors.Is(err, context.Canceled) &&
		!errors.Is(err, engine.ErrTryRunning) {
		r.g.Log.Warn("an S3 request failed", "request", r.id, "bucket", r.bucket, "error", err)
	}
	return f
}

// notFoundCode returns the "not found" code for whatever the request names.
func (r *request) notFoundCode() code {
	switch {
	case r.query.Has("uploadId"):
		return gofakes3.ErrNoSuchUpload
	case r.query.Has("versionId"):
		return gofakes3.ErrNoSuchVersion
	case r.key == "":
		return gofakes3.ErrNoSuchBucket
	}
	return gofakes3.ErrNoSuchKey
}

func (r *request) fail(err error) {
	f := r.toFailure(err)
	_ = r.sendXML(f.status(), "Error", gofakes3.ErrorResult{Code: f.code, Message: f.message, RequestID: r.id})
}
