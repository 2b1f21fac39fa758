package client

import (
	"context"
	"fmt"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/backoff"
)

// fleetOutage is how long a wait goes on while the fleet does not answer.
const fleetOutage = time.Minute

// pollFleet repeats a check until it reports that it is done, through short outages.
func pollFleet(ctx context.Context, check func() (done bool, err error)) error {
	delays := backoff.Backoff{First: 10 * time.Millisecond, Max: 200 * time.Millisecond}
	for answered := time.Now(); ; {
		done, err := check()
		if err == nil {
			answered = time.Now()
		}
		isOutage := connect.CodeOf(err) == connect.CodeUnavailable && time.Since(answered) < fleetOutage
		if done || err != nil && !isOutage {
			return err
		}
		if err := delays.Wait(ctx); err != nil {
			return err
		}
	}
}

// AwaitMove follows a move until its stage is "done" or "abandoned", and returns it as it is then. Progress may be nil.
// The move goes on even if this fails.
func (c *Client) AwaitMove(
	ctx context.Context, move *coppicev1.TenantMove, progress func(*coppicev1.TenantMove),
) (*coppicev1.TenantMove, error) {
	hasEnded := func() bool { return move.GetStage() == "done" || move.GetStage() == "abandoned" }
	if hasEnded() {
		return move, nil
	}
	err := pollFleet(ctx, func() (bool, error) {
		response, err := c.GetMove(ctx, &coppicev1.GetMoveRequest{Tenant: move.GetTenant()})
		if err != nil {
			return false, err
		}
		if response.GetMove().GetGeneration() != move.GetGeneration() {
			return true, fmt.Errorf("this move has ended, and tenant %q has been moved again since", move.GetTenant())
		}
		move = response.GetMove()
		if progress != nil {
			progress(move)
		}
		return hasEnded(), nil
	})
	return move, err
}

// AwaitDrain follows a RemoveCluster until the cluster has left the fleet. Progress may be nil. The drain goes on even
// if this fails, unless the error says that it has stopped.
func (c *Client) AwaitDrain(ctx context.Context, name string, progress func(*coppicev1.GetFleetResponse)) error {
	return pollFleet(ctx, func() (bool, error) {
		fleet, err := c.GetFleet(ctx, &coppicev1.GetFleetRequest{})
		if err != nil {
			return false, err
		}
		if progress != nil {
			progress(fleet)
		}
		for _, cluster := range fleet.GetClusters() {
			switch {
			case cluster.GetName() != name:
			case cluster.GetState() == "draining":
				return false, nil
			case cluster.GetDrainFailure() != "":
				return true, fmt.Errorf("cluster %s stays, since its drain has stopped: %s",
					name, cluster.GetDrainFailure())
			default:
				return true, fmt.Errorf("cluster %s stays, since it has been added again", name)
			}
		}
		return true, nil
	})
}
