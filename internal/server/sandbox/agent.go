package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// This file calls the agent in a guest.

const (
	// answerTime is how long a running guest has for a request, which may include a sync.
	answerTime = 30 * time.Second
	// dialTime is shorter than the kernel's wait before it sends a lost SYN again.
	dialTime = 250 * time.Millisecond
)

// dial tries until the agent listens.
func (s *session) dial(ctx context.Context) (*guest.Conn, error) {
	for patience := dialTime; ; patience += patience / 16 { // for a guest that takes longer than that to answer at all
		try, cancel := context.WithTimeout(ctx, patience)
		conn, err := s.network.DialAgent(try)
		cancel()
		if err == nil {
			return &guest.Conn{Conn: conn}, nil
		}
		select {
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-s.vm.Process().Ended():
			return nil, errors.New(s.vm.Process().Outcome())
		}
	}
}

func (s *session) withinAnswerTime() (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(s.alive, answerTime, fmt.Errorf("the guest has not answered in %v", answerTime))
}

// ask makes a request that has only a result.
func (s *session) ask(request guest.Request) error {
	ctx, cancel := s.withinAnswerTime()
	defer cancel()
	conn, err := s.dial(ctx)
	if err != nil {
		return err
	}
	return converse(ctx, conn, request)
}

func converse(ctx context.Context, conn *guest.Conn, request guest.Request) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if request.Wake != nil {
		request.Wake.Time = time.Now()
	}
	_ = conn.SendJSON(guest.KindRequest, request) // if that fails, so does the answer
	outcome, err := conn.Await(func(guest.Kind, []byte) error { return nil })
	return agentError(ctx, outcome, err)
}

func agentError(ctx context.Context, outcome guest.Result, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("lost the connection to the guest's agent: %w", err)
	}
	if outcome.Error != "" {
		return fmt.Errorf("in the guest: %.500s", outcome.Error)
	}
	return nil
}
