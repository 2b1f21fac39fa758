package engine

import (
	"cmp"
	"context"
	"io"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/push"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file moves a tenant from one store to another. It relies on its caller for one thing: until a move has ended,
// the tenant is not moved again or removed at the destination, and its name is not given out.

// MoveOptions describe a move.
//
// To is the destination's name. Generation is the move's number, which rises with each move of the tenant that is
// begun. BucketURL is for a tenant with a bucket of its own, and names an empty one for the destination to use, with
// the same files of secrets. BeforeSeal runs when little is left to send, and an error from it leaves the tenant
// unsealed. It and Progress may be nil.
type MoveOptions = push.MoveOptions

// SendTenant moves a tenant to the ReceiveTenant at the other end of a connection, which it closes. It copies the
// tenant's trees while the tenant works, and any images that they grew from. Then it seals the tenant, whose callers
// end with ErrMoved, and sends the rest. It returns once the destination has flushed, and the tenant is gone from this
// store's bucket.
//
// After a failure or a restart, call it again with the same options. It fails with ErrNotFound if the tenant has gone,
// with ErrStale if the move has been abandoned, and with ErrTryRunning if the tenant's tries keep it from being sealed.
func (e *Engine) SendTenant(ctx context.Context, name string, conn io.ReadWriteCloser, opts MoveOptions) (err error) {
	defer e.audit(&err, "move tenant", name, "to", opts.To)
	return e.push.SendTenant(ctx, name, conn, opts)
}

// ReceiveTenant is the other end of a SendTenant, and closes the connection too. It trusts the sender as it would an
// administrator.
func (e *Engine) ReceiveTenant(ctx context.Context, conn io.ReadWriteCloser) error {
	return e.push.ReceiveTenant(ctx, conn)
}

// AbandonMove ends a move at its source, so that it can never be sealed. It fails with ErrSealed if it is too late.
func (e *Engine) AbandonMove(ctx context.Context, name string, generation uint64) (err error) {
	defer e.audit(&err, "abandon move", name)
	return e.push.AbandonMove(ctx, name, generation)
}

// DiscardArrival drops what a move has sent to this store. It must follow an AbandonMove that succeeded.
func (e *Engine) DiscardArrival(ctx context.Context, name string, generation uint64) error {
	return e.push.DiscardArrival(ctx, name, generation)
}

// MoveStage is how far a move has come, as one of its two stores sees it.
type MoveStage string

// The stages. The last is the destination's.
const (
	MoveSending  MoveStage = "sending"
	MoveSealed   MoveStage = "sealed"
	MoveArriving MoveStage = "arriving"
)

var moveStages = map[record.Move_Stage]MoveStage{
	record.Move_STAGE_SENDING: MoveSending, record.Move_STAGE_SEALED: MoveSealed,
	record.Move_STAGE_ARRIVING: MoveArriving,
}

// Move is a move that has not ended. To is empty at the destination.
type Move struct {
	Tenant, To string
	Generation uint64
	Stage      MoveStage
}

// Moves lists those from and to this store, in order of tenant.
func (e *Engine) Moves() (moves []Move) {
	for _, t := range e.catalog.Registry.Moving() {
		move := t.Move()
		if stage, unfinished := moveStages[move.GetStage()]; unfinished {
			moves = append(moves, Move{t.Name(), move.GetTo(), move.GetGeneration(), stage})
		}
	}
	slices.SortFunc(moves, func(a, b Move) int { return cmp.Compare(a.Tenant, b.Tenant) })
	return moves
}

// Whereabouts is what a store knows of where a tenant is served.
type Whereabouts struct {
	// Tenant is empty if the store has no such tenant or token.
	Tenant string
	Here   bool
	// MovedTo is set while the tenant is sealed here.
	MovedTo string
	Regions []string
	// Generation is that of its latest move, or zero.
	Generation uint64
}

// WhereIsTenant looks a tenant up by its name.
func (e *Engine) WhereIsTenant(name string) Whereabouts {
	return whereabouts(e.catalog.Registry.TenantNamed(name))
}

// WhereIsToken looks up the tenant of a token's secret, S3 access key or id. It does not check the secret.
func (e *Engine) WhereIsToken(token string) Whereabouts {
	registry := e.catalog.Registry
	return whereabouts(registry.Tenant(registry.TokenNamed(auth.TokenID(strings.TrimSpace(token))).GetTenant()))
}

func whereabouts(t *auth.Tenant) Whereabouts {
	if t == nil {
		return Whereabouts{}
	}
	info := t.Info() // One record answers everything, since a move may replace it meanwhile.
	move := info.GetSettings().GetMove()
	w := Whereabouts{Tenant: info.GetName(), Regions: info.GetSettings().GetRegions(), Generation: move.GetGeneration()}
	if move.GetStage() == record.Move_STAGE_SEALED {
		w.MovedTo = move.GetTo()
	} else {
		w.Here = move.GetStage() != record.Move_STAGE_ARRIVING
	}
	return w
}
