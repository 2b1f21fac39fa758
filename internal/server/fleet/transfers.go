package fleet

import (
	"context"
	"maps"
	"sync"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// transfer is this cluster's part in a move, as its source or its destination.
type transfer struct {
	move *message.Move
	ctx  context.Context // ends when the move leaves the view
	stop context.CancelFunc

	ended chan struct{} // closed once the source's bucket has the outcome

	mu        sync.Mutex
	interrupt context.CancelFunc // ends the current stream
	progress  engine.PushProgress
	fault     error  // of the last attempt
	abandoned error  // the reason, once the engine has abandoned the move
	outcome   string // stageDone or stageAbandoned, once it has ended
}

// updateTransfers makes the transfers those of a membership's view, and returns the new ones that start here.
func (f *Fleet) updateTransfers(m *message.Membership) (departures []*transfer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	maps.DeleteFunc(f.transfers, func(generation uint64, t *transfer) bool {
		isOver := m.GetView().MoveOf(t.move.GetTenant()).GetGeneration() != generation
		if isOver {
			t.stop()
		}
		return isOver
	})
	for _, move := range m.GetView().GetMoves() {
		if f.transfers[move.GetGeneration()] != nil || move.GetFrom() != m.GetSelf() && move.GetTo() != m.GetSelf() {
			continue
		}
		t := &transfer{move: move, ended: make(chan struct{}), interrupt: func() {}}
		t.ctx, t.stop = context.WithCancel(f.ctx)
		f.transfers[move.GetGeneration()] = t
		if move.GetFrom() == m.GetSelf() {
			departures = append(departures, t)
		}
	}
	return departures
}

func (f *Fleet) transfer(generation uint64) (*transfer, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.transfers[generation] == nil {
		return nil, errs.New(engine.ErrUnavailable, "cluster %s has no record of the move",
			f.membership.Load().Me().GetName())
	}
	return f.transfers[generation], nil
}

func (t *transfer) locked(work func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	work()
}

// newStream ends the transfer's current stream, and returns the context of the next.
func (t *transfer) newStream() (context.Context, context.CancelFunc) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.interrupt()
	ctx, cancel := context.WithCancel(t.ctx)
	t.interrupt = cancel
	return ctx, cancel
}

func (t *transfer) isAbandoned() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.abandoned != nil
}

// describeTransfer describes a move that starts here.
func (f *Fleet) describeTransfer(t *transfer) *coppicev1.TenantMove {
	status := statusOf(f.membership.Load().GetView(), t.move, stageCopying)
	if !f.engine.WhereIsTenant(t.move.GetTenant()).Here {
		status.Stage = stageSealed
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	status.SentBytes, status.Sent, status.Total = t.progress.SentBytes, int32(t.progress.Sent), int32(t.progress.Total)
	status.Fault = errorText(t.fault)
	if t.outcome != "" {
		status.Stage, status.Fault = t.outcome, errorText(t.abandoned)
	}
	return status
}
