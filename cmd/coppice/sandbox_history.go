package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
	"github.com/coppicefs/coppice/internal/server/sandbox"
)

// sandboxRefArg is a sandbox, or one of its checkpoints.
var sandboxRefArg = arg{check: refArg.check, complete: completeSandbox}

func (a *app) sandboxCheckpoint() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "checkpoint NAME [CHECKPOINT]",
		Short: "Keep a sandbox's disks and memory, to roll back to",
		Long: `Keeps a running or paused sandbox as it is, with its processes. 'coppice sandbox status' lists its
checkpoints, and 'coppice sandbox rm NAME@CHECKPOINT' removes one for good.`,
		Example: "  coppice sandbox checkpoint box installed",
		RunE: func(cmd *cobra.Command, args []string) error {
			request := &coppicev1.CheckpointSandboxRequest{Name: args[0]}
			if len(args) > 1 {
				request.Checkpoint = args[1]
			}
			made, err := a.client.CheckpointSandbox(cmd.Context(), request)
			if err != nil {
				return err
			}
			ref := args[0] + "@" + made.GetCheckpoint()
			return a.print(map[string]any{"ref": ref}, func(p page) { p.row(ref) })
		},
	}, sandboxArg, newNameArg)
}

func (a *app) sandboxRollback() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "rollback NAME[@CHECKPOINT]",
		Short: "Return a sandbox's disks and memory to a checkpoint",
		Long: `Returns a sandbox to one of its checkpoints, by default the latest. Its present files are checkpointed
first, and its present processes are lost.`,
		Example: "  coppice sandbox rollback box@installed",
		RunE: func(cmd *cobra.Command, args []string) error {
			ref, _ := engine.ParseRef(args[0])
			response, err := a.client.RollbackSandbox(cmd.Context(),
				&coppicev1.RollbackSandboxRequest{Name: ref.Disk, Checkpoint: ref.Checkpoint})
			if err != nil {
				return err
			}
			done := struct {
				result.Sandbox
				Saved []string `json:"saved"`
			}{result.SandboxOf(response.GetSandbox()), response.GetSaved()}
			return a.print(done, func(p page) {
				p.linef("Rolled %s back. Its files from before are in %s.", ref.Disk, strings.Join(done.Saved, " and "))
			})
		},
	}, sandboxRefArg)
}

func (a *app) removeSandboxOrCheckpoint(ctx context.Context, text string) (err error) {
	ref, _ := engine.ParseRef(text)
	if ref.Checkpoint == "" {
		_, err = a.client.RemoveSandbox(ctx, &coppicev1.RemoveSandboxRequest{Name: ref.Disk})
	} else {
		_, err = a.client.RemoveSandboxCheckpoint(ctx,
			&coppicev1.RemoveSandboxCheckpointRequest{Name: ref.Disk, Checkpoint: ref.Checkpoint})
	}
	return err
}

// sandboxOn returns the sandbox whose root disk a ref is of, or nil.
func (a *app) sandboxOn(ctx context.Context, ref engine.Ref) *coppicev1.Sandbox {
	found, _ := a.client.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: ref.Disk}) // The server may run none.
	return found.GetSandbox()
}

// refuseSandboxsOwn keeps 'coppice rm' from taking, without a word, what a sandbox or a template depends on.
func (a *app) refuseSandboxsOwn(ctx context.Context, text string) error {
	ref, _ := engine.ParseRef(text)
	refusal := func(kind, name, toRemove string) error {
		return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf(
			"%s belongs to the %s %s, which would lose its memory; use 'coppice %[2]s rm %[4]s', or pass --force",
			text, kind, name, toRemove))
	}
	root := ref.Disk
	if ref.Checkpoint == "" && strings.Contains(ref.Disk, "-vm-") {
		disk, _ := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: ref.Disk}) // The removal reports any error.
		root = cmp.Or(disk.GetDisk().GetLabels()[sandbox.OwnLabel], root)
	}
	s := a.sandboxOn(ctx, engine.Ref{Disk: root})
	hasMemory := s.GetState() == "running" || s.GetState() == "paused" || len(s.GetCheckpoints()) > 0
	switch {
	case slices.Contains(s.GetCheckpoints(), ref.Checkpoint):
		return refusal("sandbox", root, text)
	case ref.Checkpoint != "":
		return nil
	case hasMemory || s.GetMachineDisk() == ref.Disk:
		return refusal("sandbox", root, root)
	case !strings.HasPrefix(root, sandbox.TemplatePrefix):
		return nil
	}
	templates, _ := a.client.ListTemplates(ctx, &coppicev1.ListTemplatesRequest{})
	for _, t := range templates.GetTemplates() {
		if t.GetDisk() == root {
			return refusal("template", t.GetName(), t.GetName())
		}
	}
	return nil
}

// explainBusyRoot replaces the refusal to roll back a disk, if that is because a sandbox is running on it.
func (a *app) explainBusyRoot(ctx context.Context, text string, err error) error {
	ref, _ := engine.ParseRef(text)
	if connect.CodeOf(err) != connect.CodeFailedPrecondition || a.sandboxOn(ctx, ref).GetState() != "running" {
		return advise(err, connect.CodeFailedPrecondition, "disconnect it first, or pass --force to cut it off")
	}
	return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf(
		"the sandbox %s is running on that disk; use 'coppice sandbox rollback' for a checkpoint of the whole "+
			"sandbox, or first run 'coppice sandbox stop %[1]s'", ref.Disk))
}
