package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file ends the sessions that have died, are idle, or have reached their limits.

const (
	watchInterval = 250 * time.Millisecond
	// endRetry is how long to wait after failing to end a session for idleness or its limit, before trying again.
	endRetry = time.Minute
	// roomTimeout is how long calls wait while the root disk has no room. The guest itself waits longer.
	roomTimeout = 5 * time.Second
)

// These are the ways in which a session can be ended.
const actionPause, actionStop, actionRemove = "pause", "stop", "remove"

// watch ends the session when its VM or its disk dies, or its time is up.
func (s *session) watch() {
	var failedAt time.Time
	hadRoomAt := time.Now()
	for tick := time.Tick(watchInterval); s.alive.Err() == nil; {
		select {
		case <-tick:
		case <-s.vm.Process().Ended():
		}
		if refusal := s.root.WaitingForRoom(); refusal == nil {
			hadRoomAt = time.Now()
		} else if time.Since(hadRoomAt) > roomTimeout {
			s.failCallsForRoom(refusal)
			hadRoomAt = time.Now()
		}
		if _, why := s.reasonToEnd(); s.causeOfDeath() == "" && (why == "" || time.Since(failedAt) < endRetry) {
			continue
		}
		unlock, err := s.h.lock(s.alive, s.key)
		if err != nil {
			return
		}
		if action, why := s.reasonToEnd(); !s.endIfDead() && why != "" {
			s.logFailure(s.endBy(action, why))
			failedAt = time.Now()
		}
		unlock()
	}
}

var errNoRoom = errors.New("its root disk is waiting for room")

// failCallsForRoom tells the callers that are waiting for a guest why it is stuck. Their commands go on.
func (s *session) failCallsForRoom(refusal error) {
	s.log.Warn("the root disk is waiting for room", "cause", refusal)
	cause := failure(connect.CodeResourceExhausted,
		"%s is stuck, since %w: %w. Its commands go on if room is made within a minute, and otherwise its VM dies",
		s.name, errNoRoom, refusal)
	s.mu.Lock()
	defer s.mu.Unlock()
	for call := range s.calls {
		if !call.passive {
			call.cancel(cause)
		}
	}
}

func (s *session) endBy(action, why string) error {
	switch action {
	case actionStop:
		return s.stop(why)
	case actionRemove:
		s.log.Info("removing the sandbox", "detail", why)
		return s.remove(context.Background(), s.store)
	default:
		return s.pause(why)
	}
}

// reasonToEnd says how and why the session should end, if it should.
func (s *session) reasonToEnd() (action, why string) {
	sandbox := s.currentRecord.Load().GetSandbox()
	settings := sandbox.GetSettings()
	if sandbox.GetDeadline() != nil && time.Now().After(sandbox.GetDeadline().AsTime()) {
		return settings.GetAtLimit(),
			fmt.Sprintf("it reached its session limit of %v", settings.GetSessionLimit().AsDuration())
	}
	if idle := settings.GetIdle().AsDuration(); idle > 0 && s.idleTime() > idle {
		return actionPause, fmt.Sprintf("it was idle for %v", idle)
	}
	return "", ""
}

func (s *session) idleTime() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	for call := range s.calls {
		if !call.passive {
			return 0
		}
	}
	return min(time.Since(s.began), time.Since(s.lastCall), time.Since(s.proxy.LastUsed()))
}

// deadlineFor returns when a session limit that counts from now is reached, or nil for no limit.
func deadlineFor(limit *durationpb.Duration) *timestamppb.Timestamp {
	if limit.AsDuration() == 0 {
		return nil
	}
	return timestamppb.New(time.Now().Add(limit.AsDuration()))
}

// startClock records when a session that has just begun will reach its limit.
func (s *session) startClock() error {
	deadline := deadlineFor(s.settings().GetSessionLimit())
	if deadline == nil {
		return nil
	}
	return s.update(func(rec *record.Record) { rec.Sandbox.Deadline = deadline })
}

func (h service) SetSessionLimit(
	ctx context.Context, r *coppicev1.SetSessionLimitRequest,
) (*coppicev1.SetSessionLimitResponse, error) {
	if err := checkTimeLimit(r.GetLimit()); err != nil {
		return nil, err
	}
	now, err := h.change(ctx, r.GetName(), func(b *box, s *session) error {
		deadline := deadlineFor(r.GetLimit())
		if s == nil {
			deadline = nil
		} else if r.GetOnlyExtend() && isSooner(deadline, b.rec.GetSandbox().GetDeadline()) {
			return nil
		}
		return b.update(func(rec *record.Record) {
			rec.Sandbox.Settings.SessionLimit, rec.Sandbox.Deadline = proto.CloneOf(r.GetLimit()), deadline
		})
	})
	return &coppicev1.SetSessionLimitResponse{Sandbox: now}, err
}

// isSooner compares two deadlines, of which nil means never.
func isSooner(a, b *timestamppb.Timestamp) bool {
	return a != nil && (b == nil || a.AsTime().Before(b.AsTime()))
}
