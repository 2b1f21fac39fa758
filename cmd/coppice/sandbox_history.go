package main

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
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
