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

// refused is for what the present state of a sandbox, or of its host, does not allow.
func refused(format string, args ...any) error {
	return failure(connect.CodeFailedPrecondition, format, args...)
}

func isCode(err error, code connect.Code) bool { return err != nil && connect.CodeOf(err) == code }

// attachCodes are for the errors of an attachment.
var attachCodes = map[error]connect.Code{
	engine.ErrBusy: connect.CodeFailedPrecondition, engine.ErrNotPermitted: connect.CodeFailedPrecondition,
	engine.ErrInvalid: connect.CodeInvalidArgument, engine.ErrNotFound: connect.CodeNotFound,
	engine.ErrNoSpace: connect.CodeResourceExhausted, engine.ErrQuota: connect.CodeResourceExhausted,
	context.Canceled: connect.CodeCanceled,
}

// withCode keeps the whole of an error's text, where Connect would send only the part that has a code.
func withCode(err error) error {
	if err == nil {
		return nil
	}
	code, text := connect.CodeInternal, err.Error()
	for kind, its := range attachCodes {
		if errors.Is(err, kind) {
			code = its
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
