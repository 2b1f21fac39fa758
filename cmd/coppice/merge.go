package main

import (
	"errors"
	"fmt"
	"os"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) merge() *cobra.Command {
	request := &coppicev1.MergeRequest{FolderTable: true}
	var ours, theirs bool
	cmd := &cobra.Command{
		Use:   "merge REF DISK",
		Short: "Apply one disk's changes to another",
		Long: `Applies to DISK the changes that REF has made since their base, in one step that copies no data. DISK
is checkpointed first, so this can be undone. The base is the checkpoint that the branch began from,
or was last merged at. Changed files get the merge's time, so that build tools see them as new.

If both have changed a path in different ways, nothing is merged, the conflicts are listed, and the exit
status is 1. A block disk can only fast-forward. Merging into a linked disk publishes to its bucket.`,
		Example: "  coppice merge attempt-3 work\n  coppice merge attempt-3 work --dry-run\n" +
			"  coppice merge attempt-3 work --theirs",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Source, request.Disk = args[0], args[1]
			switch {
			case ours && theirs:
				return usagef(
					"--ours keeps DISK's version of each conflict, and --theirs takes REF's; pass only one of them")
			case ours:
				request.Prefer = string(engine.Ours)
			case theirs:
				request.Prefer = string(engine.Theirs)
			}
			if err := refArg.check(request.GetBase()); err != nil && cmd.Flags().Changed("base") {
				return usagef("--base: %w", err)
			}
			response, err := a.client.Merge(cmd.Context(), request)
			if lacksBase(err) {
				return fmt.Errorf("%w; name one with --base", err)
			}
			if err != nil {
				return err
			}
			if a.json {
				err = result.WriteMerge(os.Stdout, response)
			} else {
				err = a.print(nil, func(p page) { printMerge(p, request, response) })
			}
			if err != nil {
				return err
			}
			if n := len(response.GetConflicts()); n > 0 && request.GetPrefer() == "" {
				return fmt.Errorf("%s, so nothing was merged; make both sides agree, "+
					"or pass --ours or --theirs", count(n, "conflict"))
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&request.Base, "base", "", "take REF's changes since this `ref`")
	cmd.Flags().BoolVar(&ours, "ours", false, "in each conflict, keep DISK's version")
	cmd.Flags().BoolVar(&theirs, "theirs", false, "in each conflict, take REF's version")
	cmd.Flags().BoolVarP(&request.DryRun, "dry-run", "n", false, "show what would change, and change nothing")
	return a.takes(cmd, refArg, diskArg)
}

func printMerge(p page, request *coppicev1.MergeRequest, r *coppicev1.MergeResponse) {
	source, disk := request.GetSource(), request.GetDisk()
	var winner string
	switch engine.Side(request.GetPrefer()) {
	case engine.Ours:
		winner = "; kept " + disk + "'s"
	case engine.Theirs:
		winner = "; took " + source + "'s"
	}
	for _, c := range r.GetConflicts() {
		path := quotePath(string(result.WholePath(r, c.GetFolder(), c.GetPath())))
		p.linef("conflict  %s (%s in %s, %s in %s%s)", path, c.GetOurs(), disk, c.GetTheirs(), source, winner)
	}
	var tally result.Tally
	for _, c := range r.GetChanges() {
		countChange(&tally, c.GetChange())
		if request.GetDryRun() {
			p.row(changeText(result.WithWholePaths(r, c)))
		}
	}
	what := tallyText(tally)
	if r.GetFastForward() {
		what = "a fast-forward"
	}
	switch {
	case r.GetSaved() != "":
		p.linef("Merged %s into %s: %s. It was saved first as %s.", source, disk, what, r.GetSaved())
	case r.GetMerged():
		p.linef("%s already has all that %s has changed.", disk, source)
	case request.GetDryRun() && (len(r.GetConflicts()) == 0 || winner != ""):
		p.linef("Would merge %s into %s: %s.", source, disk, what)
	}
}

// lacksBase reports whether the server refused a merge because it could not find the base.
func lacksBase(err error) bool {
	coded, ok := errors.AsType[*connect.Error](err)
	return ok && coded.Meta().Get(coppicev1.NoBaseHeader) != ""
}
