package main

import (
	"context"
	"fmt"
	"math"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) listStandingCopies(ctx context.Context, disk string) error {
	response, err := a.client.ListStandingCopies(ctx, &coppicev1.ListStandingCopiesRequest{Disk: disk})
	if err != nil {
		return err
	}
	copies := result.List(response.GetCopies(), result.StandingCopyOf)
	return a.print(map[string]any{"standing_copies": copies}, func(p page) {
		p.row("DISK", "TO", "AS", "EVERY", "LAG", "FAULT")
		for _, c := range copies {
			p.row(c.Disk, c.URL, inTenant(c.Tenant, c.Name), secondsText(c.EverySeconds), lagText(c.LagSeconds),
				orDash(c.Fault))
		}
	})
}

func (a *app) stopStandingCopies(ctx context.Context, disk string, f pushFlags) error {
	_, err := a.client.StopStandingCopies(ctx,
		&coppicev1.StopStandingCopiesRequest{Disk: disk, Url: f.to, Tenant: f.tenant, Name: f.as})
	if err != nil {
		return err
	}
	return a.print(map[string]any{"disk": disk, "stopped": true}, func(p page) {
		p.linef("Stopped pushing %s%s. What was pushed stays there.", disk, either(f.to == "", "", " to "+f.to))
	})
}

func printStandingCopy(p page, c result.StandingCopy) {
	text := fmt.Sprintf("%s as %s, every %s, lag %s", c.URL, inTenant(c.Tenant, c.Name),
		secondsText(c.EverySeconds), lagText(c.LagSeconds))
	if c.Fault != "" {
		text += "; FAILING: " + c.Fault
	}
	p.row("Pushed to", text)
}

func printStandingCopyTotals(p page, t result.StandingCopyTotals) {
	if t.Count == 0 {
		return
	}
	text := fmt.Sprintf("%d standing, longest lag %s", t.Count, lagText(t.LongestLagSeconds))
	if t.Failing > 0 {
		text += fmt.Sprintf("; %d FAILING, and 'coppice push --list' in each tenant says why", t.Failing)
	}
	p.row("Copies", text)
}

func lagText(seconds float64) string {
	if seconds == 0 {
		return "none"
	}
	return secondsText(math.Ceil(seconds))
}
