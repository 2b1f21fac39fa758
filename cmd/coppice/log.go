package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) log() *cobra.Command {
	var labels []string
	cmd := &cobra.Command{
		Use:   "log [DISK]",
		Short: "Draw the tree of checkpoints and branches",
		Long: `Draws how checkpoints and disks grew from one another, oldest first: all of them, or those of DISK and
its branches. The DURABLE column says "bucket" once a state is in the bucket, and "local" while only
the server or its cluster has it. FREES is as in 'coppice du'; a "+" means that there was no time to
measure all of it.`,
		Example: "  coppice log\n  coppice log work --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			h, err := a.history(cmd.Context(), optionalArg(args, 0), labels)
			if err != nil {
				return err
			}
			h.measure(cmd.Context(), a, optionalArg(args, 0))
			return a.print(h, func(p page) { h.draw(p, a.hostOnly(cmd.Context())) })
		},
	}
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil,
		"only what has the label `KEY[=VALUE]`; repeat it to need several")
	return a.takes(cmd, diskArg)
}

// history holds checkpoints, by disk and oldest first, and the disks that they lead to.
type history struct {
	Checkpoints []result.Checkpoint `json:"checkpoints"`
	Disks       []result.Disk       `json:"disks"`
	// Branches are the checkpoints of other disks that grew from the one that was asked about.
	Branches []result.Checkpoint `json:"branch_checkpoints"`
	// Space is what removing each would free, as far as that could be measured quickly.
	Space []result.SpaceEntry `json:"space,omitempty"`
}

// measure fills in Space. The history is worth showing without it, so a failure leaves it empty.
func (h *history) measure(ctx context.Context, a *app, disk string) {
	request := &coppicev1.MeasureSpaceRequest{Timeout: durationpb.New(time.Second)}
	if len(h.Disks) == 1 {
		request.Disk = disk
	}
	response, _ := a.client.MeasureSpace(ctx, request)
	shown := map[string]bool{}
	for _, s := range h.states(false) {
		shown[s.ref] = true
	}
	h.Space = slices.DeleteFunc(result.SpaceOf(response).Entries, func(e result.SpaceEntry) bool {
		return !shown[e.Ref]
	})
}

func (a *app) history(ctx context.Context, disk string, labels []string) (h history, err error) {
	own, err := a.client.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{Disk: disk})
	if err != nil {
		return h, err
	}
	disks, err := a.client.ListDisks(ctx, &coppicev1.ListDisksRequest{})
	if err != nil {
		return h, err
	}
	h = history{
		Checkpoints: result.List(own.GetCheckpoints(), result.CheckpointOf),
		Disks:       result.DisksOf(disks.GetDisks()).Disks,
		Branches:    []result.Checkpoint{},
	}
	if disk != "" {
		all, err := a.client.ListCheckpoints(ctx, &coppicev1.ListCheckpointsRequest{})
		if err != nil {
			return h, err
		}
		family := familyOf(disk, h.Disks)
		h.Disks = slices.DeleteFunc(h.Disks, func(d result.Disk) bool { return !family[d.Name] })
		h.Branches = slices.DeleteFunc(result.List(all.GetCheckpoints(), result.CheckpointOf),
			func(c result.Checkpoint) bool {
				return c.Disk == disk || !family[c.Disk]
			})
	}
	lacks := func(c result.Checkpoint) bool { return !engine.Labels(c.Labels).Match(labels...) }
	h.Checkpoints, h.Branches = slices.DeleteFunc(h.Checkpoints, lacks), slices.DeleteFunc(h.Branches, lacks)
	h.Disks = slices.DeleteFunc(h.Disks, func(d result.Disk) bool { return !engine.Labels(d.Labels).Match(labels...) })
	return h, nil
}

// familyOf returns the names of a disk and of all branches that descend from it.
func familyOf(disk string, disks []result.Disk) map[string]bool {
	family := map[string]bool{disk: true}
	for _, d := range slices.SortedStableFunc(slices.Values(disks), func(a, b result.Disk) int {
		return a.Created.Compare(b.Created)
	}) {
		if from, _, _ := strings.Cut(d.Origin, "@"); family[from] {
			family[d.Name] = true
		}
	}
	return family
}

// historyRow is one row of the drawing: a checkpoint, or a disk's present state.
type historyRow struct {
	ref, disk, parent string
	created           time.Time
	cells             []any
	children          []*historyRow
	leadsToDisk       bool // set if its disk's present state descends from it
}

func (h history) states(hostOnly bool) (all []*historyRow) {
	frees := map[string]string{}
	for _, e := range h.Space {
		frees[e.Ref] = bytesText(e.ExclusiveBytes) + either(e.Partial, "+", "")
	}
	for _, c := range slices.Concat(h.Checkpoints, h.Branches) {
		good := either(c.Good, "good", "-")
		all = append(all, &historyRow{ref: c.Ref, disk: c.Disk, parent: c.Parent, created: c.Created, cells: []any{
			humanize.Time(c.Created), good, durabilityText(c.InBucket && !hostOnly), expiryText(c.Expires),
			orDash(frees[c.Ref]), orDash(strings.TrimSpace(c.Message + " " + labelsText(c.Labels))),
		}})
	}
	for _, d := range h.Disks {
		note := either(d.Edited && d.Parent != "", "the disk, changed since", "the disk")
		all = append(all, &historyRow{ref: d.Name, disk: d.Name, parent: d.Parent, created: d.Created, cells: []any{
			"now", "-", durabilityText(d.InBucket && !hostOnly), expiryText(d.Expires), orDash(frees[d.Name]),
			strings.TrimSpace(note + " " + labelsText(d.Labels)),
		}})
	}
	return all
}

func (h history) draw(p page, hostOnly bool) {
	all, byRef := h.states(hostOnly), map[string]*historyRow{}
	for _, s := range all {
		byRef[s.ref] = s
	}
	for _, d := range h.Disks {
		for s := byRef[d.Name]; s != nil && s.disk == d.Name; s = byRef[s.parent] {
			s.leadsToDisk = true
		}
	}
	slices.SortStableFunc(all, func(a, b *historyRow) int { return a.created.Compare(b.created) })
	var roots []*historyRow
	for _, s := range all {
		if parent := byRef[s.parent]; parent != nil {
			parent.children = append(parent.children, s)
		} else {
			roots = append(roots, s)
		}
	}
	p.row("REF", "AGE", "GOOD", "DURABLE", "EXPIRES", "FREES", "MESSAGE")
	for _, s := range roots {
		s.draw(p, "", "")
	}
}

// draw prints a row and its descendants. A disk's own history stays in one column, and what branches off it is
// indented.
func (s *historyRow) draw(p page, first, rest string) {
	const deepest = 120 // bytes of indent, past which a long chain of branches stays in one column
	for s != nil {
		p.row(append([]any{first + "● " + s.ref}, s.cells...)...)
		next := s.next()
		sides := slices.DeleteFunc(s.children, func(c *historyRow) bool { return c == next })
		for i, side := range sides {
			switch {
			case len(rest) > deepest:
				side.draw(p, rest, rest)
			case next == nil && i == len(sides)-1:
				side.draw(p, rest+"└─", rest+"  ")
			default:
				side.draw(p, rest+"├─", rest+"│ ")
			}
		}
		s, first = next, rest
	}
}

// next returns the child that continues the same disk's history: toward its present state, or else the newest child.
func (s *historyRow) next() (next *historyRow) {
	for _, c := range s.children {
		if c.disk == s.disk && (next == nil || !next.leadsToDisk) {
			next = c
		}
	}
	return next
}
