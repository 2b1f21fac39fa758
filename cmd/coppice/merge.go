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
	var oursAt, theirsAt []string
	cmd := &cobra.Command{
		Use:   "merge REF DISK",
		Short: "Apply one disk's changes to another",
		Long: `Applies to DISK the changes that REF has made since their base, in one step. DISK is checkpointed
first, so this can be undone. The base is the checkpoint that the branch began from, or was last merged
at. Changed files get the merge's time, so that build tools see them as new.

Text files merge line by line, as in git. If both sides have committed to a git repository, all of their
commits are kept. Binary files, databases and two different sets of installed packages are never mixed.

If there are conflicts, nothing is merged, they are listed, and the exit status is 1. The flags decide
them. With --markers the merge is made, and the exit status is 1 if any file has markers.

A block disk can only fast-forward. Merging into a linked disk publishes to its bucket.`,
		Example: "  coppice merge attempt-3 work\n  coppice merge attempt-3 work --dry-run\n" +
			"  coppice merge attempt-3 work --theirs-at .venv --markers",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Source, request.Disk = args[0], args[1]
			onDisk := func(path string) []byte { return []byte(pathOnDisk(path)) }
			request.OursAt, request.TheirsAt = result.List(oursAt, onDisk), result.List(theirsAt, onDisk)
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
			return unfinishedMerge(request, response)
		},
	}
	cmd.Flags().StringVar(&request.Base, "base", "", "take REF's changes since this `ref`")
	cmd.Flags().StringArrayVar(&oursAt, "ours-at", nil, "in the conflicts at or under this `path`, keep DISK's version")
	cmd.Flags().StringArrayVar(&theirsAt, "theirs-at", nil, "in those at or under this `path`, take REF's version")
	cmd.Flags().BoolVar(&request.Markers, "markers", false, "in other text files, write both sides between markers")
	cmd.Flags().BoolVar(&ours, "ours", false, "in every other conflict, keep DISK's version")
	cmd.Flags().BoolVar(&theirs, "theirs", false, "in every other conflict, take REF's version")
	cmd.Flags().BoolVar(&request.WholeFiles, "whole-files", false, "never merge a file line by line")
	cmd.Flags().BoolVarP(&request.DryRun, "dry-run", "n", false, "show what would change, and change nothing")
	return a.takes(cmd, refArg, diskArg)
}

func printMerge(p page, request *coppicev1.MergeRequest, r *coppicev1.MergeResponse) {
	source, disk := request.GetSource(), request.GetDisk()
	outcomes := map[string]string{
		string(engine.Ours): "; kept " + disk + "'s", string(engine.Theirs): "; took " + source + "'s",
		markedResolution: "; both are in it, between markers",
	}
	for _, c := range r.GetConflicts() {
		path := quotePath(string(result.WholePath(r, c.GetFolder(), c.GetPath())))
		p.linef("conflict  %s (%s in %s, %s in %s%s)%s", path, c.GetOurs(), disk, c.GetTheirs(), source,
			outcomes[c.GetResolution()], either(c.GetWhy() == "", "", ": "+c.GetWhy()))
	}
	var tally result.Tally
	for _, c := range r.GetChanges() {
		countChange(&tally, c.GetChange())
		if request.GetDryRun() {
			p.row(changeText(result.WithWholePaths(r, c)))
		} else if c.GetCombined() && r.GetMerged() {
			p.linef("combined  %s", quotePath(string(result.WholePath(r, c.GetFolder(), c.GetPath()))))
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
	case request.GetDryRun() && countConflicts(r, "") == 0:
		p.linef("Would merge %s into %s: %s.", source, disk, what)
	}
	for _, note := range r.GetNotes() {
		if r.GetMerged() {
			p.row(note)
		}
	}
}

const markedResolution = "markers"

func countConflicts(r *coppicev1.MergeResponse, resolution string) (n int) {
	for _, c := range r.GetConflicts() {
		if c.GetResolution() == resolution {
			n++
		}
	}
	return n
}

// unfinishedMerge returns an error if a merge has left something for a person to do.
func unfinishedMerge(request *coppicev1.MergeRequest, r *coppicev1.MergeResponse) error {
	if n := countConflicts(r, ""); n > 0 {
		return fmt.Errorf("%s, so nothing was merged; make both sides agree, or pass --ours or --theirs, "+
			"--ours-at or --theirs-at for one path, or --markers for text files", count(n, "conflict"))
	}
	if n := countConflicts(r, markedResolution); n > 0 && !request.GetDryRun() {
		return fmt.Errorf("the merge is made, but has left conflict markers in %s; edit them out", count(n, "file"))
	}
	return nil
}

// lacksBase reports whether the server refused a merge because it could not find the base.
func lacksBase(err error) bool {
	coded, ok := errors.AsType[*connect.Error](err)
	return ok && coded.Meta().Get(coppicev1.NoBaseHeader) != ""
}
