package sandbox

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

func failure(code connect.Code, format string, args ...any) error {
	return connect.NewError(code, fmt.Errorf(format, args...))
}

func invalid(format string, args ...any) error {
	return failure(connect.CodeInvalidArgument, format, args...)
}

var errIncompleteStream = invalid("a stream must say what it is for in its first message, and set end in its last")

// refused returns the error for a request that the present state of a sandbox, or of its host, does not allow.
func refused(format string, args ...any) error {
	return failure(connect.CodeFailedPrecondition, format, args...)
}

func isCode(err error, code connect.Code) bool { return err != nil && connect.CodeOf(err) == code }

// attachCodes maps the errors of an attachment to Connect codes.
var attachCodes = map[error]connect.Code{
	engine.ErrBusy: connect.CodeFailedPrecondition, engine.ErrNotPermitted: connect.CodeFailedPrecondition,
	engine.ErrInvalid: connect.CodeInvalidArgument, engine.ErrNotFound: connect.CodeNotFound,
	engine.ErrNoSpace: connect.CodeResourceExhausted, engine.ErrQuota: connect.CodeResourceExhausted,
	context.Canceled: connect.CodeCanceled,
}

// withCode gives an error its Connect code. It keeps all of the error's text, where Connect would send only that of a
// wrapped connect.Error.
func withCode(err error) error {
	if err == nil {
		return nil
	}
	code, text := connect.CodeInternal, err.Error()
	for kind, kindCode := range attachCodes {
		if errors.Is(err, kind) {
			code = kindCode
		}
	}
	coded, hasCode := errors.AsType[*connect.Error](err)
	if hasCode {
		code, text = coded.Code(), strings.Replace(text, coded.Error(), coded.Message(), 1)
	}
	whole := connect.NewError(code, errors.New(strings.ToValidUTF8(text, "?")))
	if hasCode && coded.Meta().Get(coppicev1.FinalHeader) != "" {
		whole.Meta().Set(coppicev1.FinalHeader, "1")
	}
	return whole
}

// errorCodes applies withCode to every handler.
var errorCodes = rpc.MapErrors(func(_ context.Context, err error) error { return withCode(err) })
