package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/machine"
)

// ErrTryLost means that the server ended a try by itself, or could not be told of its end. Its changes are rolled back.
var ErrTryLost = errors.New("the try was interrupted")

// tryVariable is the environment variable that lists the keys of the tries which a process is part of.
const tryVariable = "COPPICE_TRY"

type tryKeysKey struct{}

// tryKeys lists the keys of the tries that a call is part of: those of its process, and those of its context.
func tryKeys(ctx context.Context) string {
	if keys, ok := ctx.Value(tryKeysKey{}).(string); ok {
		return keys
	}
	return strings.TrimSpace(os.Getenv(tryVariable))
}

// WithinTries returns a context whose calls and mounts are part of some tries. Keys lists the tries' keys, as
// $COPPICE_TRY does.
func WithinTries(ctx context.Context, keys string) context.Context {
	return context.WithValue(ctx, tryKeysKey{}, keys)
}

// Try makes work all-or-nothing on a disk: it checkpoints, runs work, and rolls back if that fails or panics, or if
// this process or the server dies. Work must stop writing once its context ends. The command names it in the disk's
// report. Only calls that are made with work's context may change the disk's files meanwhile. Others fail as
// unavailable.
func (c *Client) Try(
	ctx context.Context, disk, command string, work func(context.Context) error,
) (ended *coppicev1.Try, err error) {
	attempt, err := c.Attempt(ctx, disk, command)
	if err != nil {
		return nil, err
	}
	defer attempt.Close()
	result, failure := &coppicev1.EndTryRequest{Outcome: "succeeded"}, work(attempt.Context())
	if failure != nil {
		result.Outcome, result.Detail = "failed", strings.ToValidUTF8(failure.Error(), "?")
	}
	ended, err = attempt.End(context.WithoutCancel(ctx), result)
	return ended, errors.Join(failure, err)
}

// Attempt is a try that is running.
type Attempt struct {
	// Begun is the try as it began.
	Begun *coppicev1.Try

	c      *Client
	disk   string
	alive  context.Context
	hangUp context.CancelFunc
}

// Attempt begins a try, for a caller that needs more control than Try offers. The caller must close the result.
func (c *Client) Attempt(ctx context.Context, disk, command string) (*Attempt, error) {
	held, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, hangUp)()
	request := &coppicev1.BeginTryRequest{
		Disk: disk, Command: strings.ToValidUTF8(command, "?"), Machine: machine.Kernel(),
	}
	stream, err := c.BeginTry(held, request)
	if err == nil && !stream.Receive() {
		err = cmp.Or(stream.Err(), ErrTryLost)
	}
	if err != nil {
		hangUp()
		return nil, err
	}
	keys := strings.Trim(tryKeys(ctx)+","+stream.Msg().GetKey(), ",")
	alive, markLost := context.WithCancelCause(WithinTries(ctx, keys))
	a := &Attempt{Begun: stream.Msg().GetTry(), c: c, disk: disk, alive: alive, hangUp: hangUp}
	go func() {
		stream.Receive()
		markLost(ErrTryLost)
		_ = stream.Close() // The server sends nothing more.
	}()
	return a, nil
}

// Context returns a context whose calls are part of the try. It ends when the caller's context does, or with the cause
// ErrTryLost once the try is over.
func (a *Attempt) Context() context.Context { return a.alive }

// Variable returns the NAME=VALUE to add to a child process's environment, so that its calls are part of the try.
func (a *Attempt) Variable() string { return tryVariable + "=" + tryKeys(a.alive) }

// End ends the try with a result, whose Disk and Id it fills in. It fails with ErrTryLost if the result was a success
// but the server had already rolled the try back.
func (a *Attempt) End(ctx context.Context, result *coppicev1.EndTryRequest) (*coppicev1.Try, error) {
	result.Disk, result.Id = a.disk, a.Begun.GetId()
	response, err := a.c.EndTry(ctx, result)
	if ended := response.GetTry(); err == nil && ended.GetRolledBack() && result.GetOutcome() == "succeeded" {
		return ended, fmt.Errorf("%w, and has been rolled back: %s", ErrTryLost, ended.GetDetail())
	}
	return response.GetTry(), err
}

// Close makes the server roll the try back, unless it has ended.
func (a *Attempt) Close() { a.hangUp() }
