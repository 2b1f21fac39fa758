package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) cluster() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "cluster",
		Short: "Describe and change the nodes of a cluster",
		Long: `Three or five nodes vote, and no zone has a majority of them. Any other node is a spare, which keeps a
copy and votes when it is needed. 'coppice serve --help' says how to start a node.`,
		Example: "  coppice cluster status\n  coppice cluster add d=10.0.0.4:7070\n  coppice cluster remove a",
	}, a.clusterStatus(), a.clusterAdd(), a.clusterRemove(), a.clusterTransfer())
}

type clusterStatus struct {
	Leader string        `json:"leader"`
	Term   uint64        `json:"term"`
	Nodes  []clusterNode `json:"nodes"`
}

type clusterNode struct {
	Name        string `json:"name"`
	Zone        string `json:"zone"`
	Address     string `json:"address"`
	Votes       bool   `json:"votes"`
	Leaving     bool   `json:"leaving"`
	Up          bool   `json:"up"`
	BehindBytes int64  `json:"behind_bytes"`
}

func (a *app) getCluster(ctx context.Context) (clusterStatus, error) {
	response, err := a.client.GetCluster(ctx, &coppicev1.GetClusterRequest{})
	return clusterStatus{Leader: response.GetLeader(),
		Term: response.GetTerm(),
		Nodes: result.List(response.GetNodes(), func(n *coppicev1.ClusterNode) clusterNode {
			return clusterNode{
				Name:        n.GetName(),
				Zone:        n.GetZone(),
				Address:     n.GetAddress(),
				Votes:       n.GetVotes(),
				Leaving:     n.GetLeaving(),
				Up:          n.GetUp(),
				BehindBytes: n.GetBehindBytes(),
			}
		})}, err
}

func (c clusterStatus) print(p page) {
	if len(c.Nodes) == 0 {
		p.linef("This node has not found its cluster yet, and its log says why.")
		return
	}
	p.row("NODE", "ZONE", "ADDRESS", "ROLE", "STATE")
	for _, n := range c.Nodes {
		role, state := "spare", "up"
		switch {
		case n.Name == c.Leader && n.Up:
			role = "leader"
		case n.Leaving:
			role = "leaving"
		case n.Votes:
			role = "follower"
		}
		switch {
		case c.Leader == "":
			state = "-"
		case !n.Up:
			state = "down"
		case n.BehindBytes >= 1<<20:
			state = bytesText(n.BehindBytes) + " behind"
		}
		p.row(n.Name, n.Zone, n.Address, role, state)
	}
	if c.Leader == "" {
		p.linef("This node knows of no leader. Most of the voters must be up and connected, " +
			"and a node leads only once it has reached the bucket.")
	}
}

// printCluster waits until wanted accepts the cluster's status, and then prints it. It gives up after 20 seconds in
// which progressing, which may be nil, reports no progress.
func (a *app) printCluster(
	ctx context.Context, activity string, wanted func(clusterStatus) bool, progressing func(clusterStatus) bool,
) error {
	stop := spin(activity)
	defer stop()
	for last := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		c, err := a.getCluster(ctx)
		if err != nil {
			return fmt.Errorf("the change has begun, but checking whether it has finished failed: %w", err)
		}
		if c.Leader != "" && wanted(c) {
			stop()
			return a.print(c, c.print)
		}
		if progressing != nil && progressing(c) {
			last = time.Now()
		} else if time.Since(last) > 20*time.Second {
			return fmt.Errorf("%s is taking too long; 'coppice cluster status' shows what is down or behind",
				strings.ToLower(activity))
		}
	}
}

func (c clusterStatus) any(match func(clusterNode) bool) bool {
	return slices.ContainsFunc(c.Nodes, match)
}

func (a *app) clusterStatus() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "status", Aliases: []string{"ls"},
		Short:   "List the nodes, and show which is the leader",
		Example: "  coppice cluster status --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := a.getCluster(cmd.Context())
			if err != nil {
				return err
			}
			return a.print(c, c.print)
		},
	})
}

func (a *app) clusterAdd() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "add NAME=ADDR",
		Short: "Add a node, or replace one with the same name",
		Long: `Adds a node that has been started with an empty data directory, and returns once it has caught up.
If a node with the same name is down, the new node replaces it. A fourth node is a spare until a fifth
is added or a voter is removed.`,
		Example: "  coppice cluster add d=10.0.0.4:7070",
		RunE: func(cmd *cobra.Command, args []string) error {
			peer, _ := parsePeer(args[0]) // The argument has already been checked.
			_, err := a.client.AddNode(cmd.Context(), &coppicev1.AddNodeRequest{Name: peer.Name, Address: peer.Address})
			if err != nil {
				return err
			}
			named := func(n clusterNode) bool { return n.Name == peer.Name }
			behind := func(n clusterNode) bool { return named(n) && n.Up && n.BehindBytes >= 64<<20 }
			settled := time.Now().Add(time.Second) // By then the node votes, if it is going to.
			return a.printCluster(cmd.Context(), "Catching up", func(c clusterStatus) bool {
				if c.any(func(n clusterNode) bool { return named(n) && (n.Leaving || !n.Up) || behind(n) }) {
					settled = time.Now().Add(time.Second)
					return false
				}
				return time.Now().After(settled) || c.any(func(n clusterNode) bool { return named(n) && n.Votes })
			}, func(c clusterStatus) bool { return c.any(behind) })
		},
	}, arg{check: func(text string) error { _, err := parsePeer(text); return err }})
}

func (a *app) clusterRemove() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "remove NAME", Aliases: []string{"rm"},
		Short:   "Remove a node, if the others are enough for a cluster",
		Example: "  coppice cluster remove a",
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := a.client.RemoveNode(cmd.Context(), &coppicev1.RemoveNodeRequest{Name: args[0]}); err != nil {
				return err
			}
			return a.printCluster(cmd.Context(), "Removing", func(c clusterStatus) bool {
				return !c.any(func(n clusterNode) bool { return n.Name == args[0] })
			}, catchingUp())
		},
	}, newNameArg)
}

// catchingUp returns a function that reports whether the nodes that are up are less behind than it has yet seen them.
// A node leaves only once the rest have all that it has.
func catchingUp() func(clusterStatus) bool {
	least := int64(math.MaxInt64)
	return func(c clusterStatus) bool {
		var behind int64
		for _, n := range c.Nodes {
			if n.Up {
				behind += n.BehindBytes
			}
		}
		nearer := behind < least
		least = min(least, behind)
		return nearer
	}
}

func (a *app) clusterTransfer() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "transfer [NAME]", Short: "Make another node the leader", Example: "  coppice cluster transfer b",
		RunE: func(cmd *cobra.Command, args []string) error {
			next, err := a.client.TransferLead(cmd.Context(),
				&coppicev1.TransferLeadRequest{Name: strings.Join(args, "")})
			if err != nil {
				return err
			}
			var leader string
			err = a.printCluster(cmd.Context(), "Handing over", func(c clusterStatus) bool {
				leader = c.Leader
				return leader == next.GetName() || c.Term > next.GetTerm()
			}, nil)
			if err == nil && leader != next.GetName() {
				return fmt.Errorf("node %s did not become the leader, and its log may say why; "+
					"the leader is %s", next.GetName(), leader)
			}
			return err
		},
	}, newNameArg)
}
