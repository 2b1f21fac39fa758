package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/errs"
)

func failure(code connect.Code, format string, args ...any) error {
	return connect.NewError(code, fmt.Errorf(format, args...))
}

func invalid(format string, args ...any) error {
	return failure(connect.CodeInvalidArgument, format, args...)
}

func unauthenticated(message string) error {
	return failure(connect.CodeUnauthenticated, "%s", message)
}

// unsupported is the error for a feature of E2B that Coppice lacks.
func unsupported(feature string) error {
	return failure(connect.CodeUnimplemented, "Coppice does not support %s", feature)
}

// notRunning is the error for a sandbox that has gone. The SDKs recognise that by the words "was not found".
func notRunning(why string) error {
	return failure(connect.CodeUnavailable, "a running sandbox was not found: %s", why)
}

func messageOf(err error) string {
	if coded, ok := errors.AsType[*connect.Error](err); ok {
		return coded.Message()
	}
	return err.Error()
}

// statuses never gives 409 but for a name that is taken, since the SDKs take that for "already paused".
var statuses = map[connect.Code]int{
	connect.CodeInvalidArgument:    http.StatusBadRequest,
	connect.CodeFailedPrecondition: http.StatusBadRequest,
	connect.CodeUnauthenticated:    http.StatusUnauthorized,
	connect.CodePermissionDenied:   http.StatusForbidden,
	connect.CodeNotFound:           http.StatusNotFound,
	connect.CodeAlreadyExists:      http.StatusConflict,
	connect.CodeResourceExhausted:  http.StatusInsufficientStorage,
	connect.CodeUnimplemented:      http.StatusNotImplemented,
	connect.CodeUnavailable:        http.StatusBadGateway,
	connect.CodeAborted:            http.StatusBadGateway,
}

func writeError(w http.ResponseWriter, err error) {
	writeStatus(w, cmp.Or(statuses[connect.CodeOf(err)], http.StatusInternalServerError), messageOf(err))
}

func writeStatus(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, map[string]any{"code": status, "message": errs.Redact(message)})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // A failure means that the client has gone.
}
