package main

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

type tenantMove struct {
	Tenant     string `json:"tenant"`
	From       string `json:"from"`
	To         string `json:"to"`
	Generation uint64 `json:"generation"`
	Stage      string `json:"stage"`
	Fault      string `json:"fault"`
	SentBytes  int64  `json:"sent_bytes"`
}

func tenantMoveOf(m *coppicev1.TenantMove) tenantMove {
	return tenantMove{
		Tenant: m.GetTenant(), From: m.GetFrom(), To: m.GetTo(), Generation: m.GetGeneration(), Stage: m.GetStage(),
		Fault: m.GetFault(), SentBytes: m.GetSentBytes(),
	}
}

func (a *app) tenantMove() *cobra.Command {
	request := &coppicev1.MoveTenantRequest{}
	cmd := &cobra.Command{
		Use: "move NAME [CLUSTER]", Short: "Move a tenant to another cluster of the fleet, while it works",
		Long: `Copies the tenant while it works, seals it when little is left, and sends the rest. Its mounts and
devices pause for that moment, and go on. Its running sandboxes are paused.

The move goes on through crashes, and if this command is interrupted. Run the command again to follow it.
Until the seal, it can be abandoned.`,
		Example: "  coppice tenant move acme west\n  coppice tenant move acme --abandon",
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Bucket, "bucket", "",
		"for a tenant with a bucket of its own, the `URL` of an empty place to which its data moves")
	abandon := flags.Bool("abandon", false, "end its unfinished move, and leave it where it was")
	noWait := flags.Bool("no-wait", false, "return once the move has begun")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *abandon {
			return a.abandonMove(cmd.Context(), args[0])
		}
		if len(args) < 2 {
			return usagef("CLUSTER is missing: the command is 'coppice tenant move NAME CLUSTER'")
		}
		request.Tenant, request.Cluster = args[0], args[1]
		response, err := a.client.MoveTenant(cmd.Context(), request)
		if err != nil {
			return err
		}
		move := response.GetMove()
		if !*noWait {
			if move, err = a.followMove(cmd.Context(), move); err != nil {
				return err
			}
		}
		if move.GetStage() == "abandoned" {
			return fmt.Errorf("the move was abandoned, and tenant %s stays on cluster %s: %s",
				move.GetTenant(), move.GetFrom(), move.GetFault())
		}
		return a.printMove(move)
	}
	return a.takes(cmd, newNameArg, newNameArg)
}

func (a *app) abandonMove(ctx context.Context, tenant string) error {
	response, err := a.client.AbandonMove(ctx, &coppicev1.AbandonMoveRequest{Tenant: tenant})
	if err != nil {
		return err
	}
	move, err := a.followMove(ctx, response.GetMove())
	if err != nil {
		return err
	}
	if move.GetStage() != "abandoned" { // Its source was restored from a bucket that lacked the abandonment.
		return fmt.Errorf("tenant %s has moved to cluster %s all the same", tenant, move.GetTo())
	}
	return a.printMove(move)
}

func (a *app) followMove(ctx context.Context, move *coppicev1.TenantMove) (*coppicev1.TenantMove, error) {
	bar, report := progress("moving", -1), reportFaults()
	defer bar.Close()
	move, err := a.client.AwaitMove(ctx, move, func(m *coppicev1.TenantMove) {
		bar.Describe(fmt.Sprintf("%s, %d of %d", m.GetStage(), m.GetSent(), m.GetTotal()))
		_ = bar.Set64(m.GetSentBytes())
		report(m)
	})
	if err != nil {
		return nil, fmt.Errorf("the move cannot be followed, and 'coppice fleet ls' shows whether it goes on: %w", err)
	}
	return move, nil
}

// reportFaults returns a function that prints why a move is held up, once for each reason.
func reportFaults() func(*coppicev1.TenantMove) {
	reported := map[string]bool{}
	return func(m *coppicev1.TenantMove) {
		text := fmt.Sprintf("the move of tenant %s is held up: %s", m.GetTenant(), m.GetFault())
		if m.GetFault() != "" && m.GetStage() != "abandoned" && !reported[text] {
			reported[text] = true
			fmt.Fprintln(os.Stderr, "coppice:", printable(text))
		}
	}
}

func (a *app) printMove(move *coppicev1.TenantMove) error {
	m := tenantMoveOf(move)
	return a.print(m, func(p page) {
		switch {
		case m.From == m.To:
			p.linef("Tenant %s is already on cluster %s.", m.Tenant, m.To)
		case m.Stage == "done":
			p.linef("Moved tenant %s from %s to %s, sending %s.", m.Tenant, m.From, m.To, bytesText(m.SentBytes))
		case m.Stage == "abandoned":
			p.linef("Abandoned the move. Tenant %s stays on cluster %s.", m.Tenant, m.From)
		default:
			p.linef("Tenant %s is moving from %s to %s.", m.Tenant, m.From, m.To)
		}
	})
}
