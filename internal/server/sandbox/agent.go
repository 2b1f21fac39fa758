package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// This file calls the agent in a guest.

const (
	// agentTimeout is how long a running guest may take over a request, which may include a sync.
	agentTimeout = 30 * time.Second
	// dialTimeout is shorter than the kernel's wait before it sends a lost SYN again.
	dialTimeout = 250 * time.Millisecond
)

// dial connects to the guest's agent, and retries until the agent listens.
func (s *session) dial(ctx context.Context) (*guest.Conn, error) {
	return s.dialPort(ctx, guest.AgentAddress)
}

func (s *session) dialPort(ctx context.Context, address netip.AddrPort) (*guest.Conn, error) {
	// The timeout grows, in case a slow guest needs longer to answer at all.
	for timeout := dialTimeout; ; timeout += timeout / 16 {
		try, cancel := context.WithTimeout(ctx, timeout)
		conn, err := s.network.DialGuest(try, address)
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

func (s *session) withAgentTimeout() (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(s.alive, agentTimeout, fmt.Errorf("the guest has not answered in %v", agentTimeout))
}

// callAgent sends the agent a request that has no output, and waits for its result.
func (s *session) callAgent(request guest.Request) error {
	ctx, cancel := s.withAgentTimeout()
	defer cancel()
	conn, err := s.dial(ctx)
	if err != nil {
		return err
	}
	_, err = exchange(ctx, conn, request)
	return err
}

func exchange(ctx context.Context, conn *guest.Conn, request guest.Request) (guest.Result, error) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if request.Wake != nil {
		request.Wake.Time = time.Now()
	}
	_ = conn.SendJSON(guest.KindRequest, request) // If this fails, so does the wait for the result.
	outcome, err := conn.Await(func(guest.Kind, []byte) error { return nil })
	return outcome, agentError(ctx, outcome, err)
}

// errnoCodes are the codes of the agent's errors.
var errnoCodes = map[syscall.Errno]connect.Code{
	syscall.ENOENT: connect.CodeNotFound, syscall.ESRCH: connect.CodeNotFound,
	syscall.EEXIST: connect.CodeAlreadyExists, syscall.ENOTEMPTY: connect.CodeAlreadyExists,
	syscall.EINVAL: connect.CodeInvalidArgument, syscall.ENAMETOOLONG: connect.CodeInvalidArgument,
	syscall.ENOTDIR: connect.CodeInvalidArgument, syscall.EISDIR: connect.CodeInvalidArgument,
	syscall.ENOSPC: connect.CodeResourceExhausted, syscall.EDQUOT: connect.CodeResourceExhausted,
	syscall.EAGAIN: connect.CodeResourceExhausted,
}

func agentError(ctx context.Context, outcome guest.Result, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("lost the connection to the guest's agent: %w", err)
	}
	if outcome.Error != "" {
		code := cmp.Or(errnoCodes[outcome.Errno], connect.CodeFailedPrecondition)
		return failure(code, "in the guest: %.500s", outcome.Error)
	}
	return nil
}
