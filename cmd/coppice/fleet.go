package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) fleet() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "fleet",
		Short: "Join clusters into a fleet that shares its tenants out",
		Long: `In a fleet, each tenant is on one cluster, and any node takes its requests. A single server counts as a
cluster. Every node needs --listen and the same --fleet-key-file.`,
		Example: "  coppice fleet add east=https://east:7070 west=https://west:7070\n  coppice fleet ls\n" +
			"  coppice tenant move acme west",
	}, a.fleetAdd(), a.fleetList(), a.fleetRemove())
}

type fleetStatus struct {
	Clusters       []fleetCluster  `json:"clusters"`
	Moves          []tenantMove    `json:"moves"`
	SuggestedMoves []suggestedMove `json:"suggested_moves"`
}

type fleetCluster struct {
	Name         string   `json:"name"`
	URLs         []string `json:"urls"`
	Region       string   `json:"region"`
	Directory    bool     `json:"directory"`
	State        string   `json:"state"`
	DrainFailure string   `json:"drain_failure"`
	Up           bool     `json:"up"`
	Fault        string   `json:"fault"`
	Tenants      int32    `json:"tenants"`
	Disks        int32    `json:"disks"`
	Sessions     int32    `json:"sessions"`
	Load         float64  `json:"load"`
	UsedBytes    int64    `json:"used_bytes"`
	FreeBytes    int64    `json:"free_bytes"`
}

type suggestedMove struct {
	Tenant string `json:"tenant"`
	From   string `json:"from"`
	To     string `json:"to"`
}

func (a *app) printFleet(ctx context.Context) error {
	response, err := a.client.GetFleet(ctx, &coppicev1.GetFleetRequest{})
	if err != nil {
		return err
	}
	status := fleetStatus{
		Clusters: result.List(response.GetClusters(), func(c *coppicev1.FleetCluster) fleetCluster {
			return fleetCluster{
				Name: c.GetName(), URLs: c.GetUrls(), Region: c.GetRegion(), Directory: c.GetDirectory(),
				State: c.GetState(), DrainFailure: c.GetDrainFailure(), Up: c.GetUp(), Fault: c.GetFault(),
				Tenants: c.GetTenants(), Disks: c.GetDisks(), Sessions: c.GetSessions(), Load: c.GetLoad(),
				UsedBytes: c.GetUsedBytes(), FreeBytes: c.GetFreeBytes(),
			}
		}),
		Moves: result.List(response.GetMoves(), tenantMoveOf),
		SuggestedMoves: result.List(response.GetSuggestedMoves(), func(m *coppicev1.SuggestedMove) suggestedMove {
			return suggestedMove{Tenant: m.GetTenant(), From: m.GetFrom(), To: m.GetTo()}
		}),
	}
	return a.print(status, status.print)
}

func (s fleetStatus) print(p page) {
	if len(s.Clusters) == 0 {
		p.linef("This cluster is in no fleet. 'coppice fleet add' starts one.")
		return
	}
	p.row("CLUSTER", "REGION", "STATE", "TENANTS", "DISKS", "SESSIONS", "LOAD", "USED", "FREE", "URLS")
	for _, c := range s.Clusters {
		urls := strings.Join(c.URLs, ",")
		if !c.Up {
			p.row(c.Name, orDash(c.Region), c.stateText(), "-", "-", "-", "-", "-", "-", urls)
			continue
		}
		p.row(c.Name, orDash(c.Region), c.stateText(), c.Tenants, c.Disks, c.Sessions, fmt.Sprintf("%.1f", c.Load),
			bytesText(c.UsedBytes), bytesText(c.FreeBytes), urls)
	}
	for _, c := range s.Clusters {
		if c.Fault != "" {
			p.linef("%s: %s", c.Name, c.Fault)
		}
		if c.DrainFailure != "" {
			p.linef("%s: its drain stopped: %s", c.Name, c.DrainFailure)
		}
	}
	for _, m := range s.Moves {
		p.linef("Moving %s from %s to %s: %s, %s sent%s", m.Tenant, m.From, m.To, m.Stage, bytesText(m.SentBytes),
			either(m.Fault == "", ".", "; "+m.Fault))
	}
	for _, m := range s.SuggestedMoves {
		p.linef("To lighten %s: coppice tenant move %s %s", m.From, m.Tenant, m.To)
	}
}

func (c fleetCluster) stateText() string {
	words := []string{either(c.Up, either(c.Fault == "", "up", "fault"), "down")}
	if c.State != "active" {
		words = append(words, c.State)
	}
	if c.Directory {
		words = append(words, "directory")
	}
	return strings.Join(words, ", ")
}

func (a *app) fleetList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"},
		Short: "List the clusters with their load, space and health, and the moves",
		Long: `A cluster's load counts one for each tenant, each open session and each GiB that it stores. Free space is
that of its leader's host. Moves that would even out the load are suggested, and are never made by themselves.`,
		Example: "  coppice fleet ls",
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.printFleet(cmd.Context()) },
	})
}

func parseMember(text string) (*coppicev1.AddClusterRequest, error) {
	name, urls, ok := strings.Cut(text, "=")
	if !ok {
		return nil, errors.New("a cluster is NAME=URL[,URL], such as west=https://10.0.1.1:7070")
	}
	request := &coppicev1.AddClusterRequest{Name: name}
	for _, url := range strings.Fields(strings.ReplaceAll(urls, ",", " ")) {
		request.Urls = append(request.Urls, strings.TrimRight(url, "/"))
	}
	return request, engine.CheckName(name)
}

func (a *app) fleetAdd() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "add NAME=URL[,URL]...", Short: "Add running clusters, with the tenants that they have",
		Long: `The cluster that first gets this command holds the fleet's directory. List that cluster first to
give it a name and URLs. Otherwise it is called "main", and is reached at its --listen address.

For a cluster that is already a member, this changes its URLs, and stops any drain.`,
		Example: "  coppice fleet add east=https://east:7070 west=https://west-1:7070,https://west-2:7070",
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, member := range args {
				request, _ := parseMember(member) // It has been checked.
				if _, err := a.client.AddCluster(cmd.Context(), request); err != nil {
					return err
				}
			}
			return a.printFleet(cmd.Context())
		},
	}, arg{check: func(text string) error { _, err := parseMember(text); return err }})
}

func (a *app) fleetRemove() *cobra.Command {
	request := &coppicev1.RemoveClusterRequest{}
	cmd := &cobra.Command{
		Use: "remove NAME", Aliases: []string{"rm"}, Short: "Move a cluster's tenants to the others, and remove it",
		Long: `The drain goes on if this command is interrupted, and 'coppice fleet add' stops it. The cluster keeps its
tenant "default". The directory's cluster is the last to leave, which ends the fleet and moves nothing.`,
		Example: "  coppice fleet remove west",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = args[0]
			if _, err := a.client.RemoveCluster(cmd.Context(), request); err != nil {
				return err
			}
			stop, report := spin("draining"), reportFaults()
			err := a.client.AwaitDrain(cmd.Context(), args[0], func(fleet *coppicev1.GetFleetResponse) {
				for _, move := range fleet.GetMoves() {
					report(move)
				}
			})
			stop()
			if err != nil {
				return err
			}
			return a.print(map[string]any{"removed": args}, func(p page) { p.linef("Removed cluster %s.", args[0]) })
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false,
		"remove it at once, with its tenants still on it; this is for when it, or the directory, is lost")
	return a.takes(cmd, newNameArg)
}
