package main

import (
	"context"
	"fmt"

	"connectrpc.com/connect"
	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// This file has the commands that delete disks and checkpoints, and restore them.

type removeFlags struct {
	force, purge bool
	id           uint64
}

func (a *app) rm() *cobra.Command {
	var flags removeFlags
	cmd := &cobra.Command{
		Use:     "rm REF...",
		Aliases: []string{"remove"},
		Short:   "Delete disks or checkpoints",
		Long: `Deletes a checkpoint, or a disk with all its checkpoints. The name is free at once, and
'coppice restore' undoes it for a day. Branches made from them are not affected, nor is a
linked disk's bucket. It stops at the first REF that it cannot delete. While any node of a
cluster still runs release 1, nothing can be restored.

--purge removes REF permanently. If nothing has that name now, it purges the last one deleted under it.
With --id it purges the deleted one that 'coppice ls --deleted' shows with that id, and no other.`,
		Example: `  coppice rm work@c7
  coppice rm attempt-1 attempt-2
  coppice rm --purge scratch
  coppice rm --purge work --id 12`,
		RunE: func(cmd *cobra.Command, refs []string) error {
			if cmd.Flags().Changed("id") && (!flags.purge || len(refs) > 1 || flags.id == 0) {
				return usagef("--id needs --purge, one REF, and an id from 'coppice ls --deleted'")
			}
			return a.removeAll(cmd.Context(), refs, flags)
		},
	}
	cmd.Flags().BoolVarP(&flags.force, "force", "f", false,
		"delete it even if it is mounted or connected, or has changes pending for a linked bucket")
	cmd.Flags().BoolVar(&flags.purge, "purge", false, "remove it permanently, so that it cannot be restored")
	cmd.Flags().Uint64Var(&flags.id, "id", 0, "with --purge, the `id` of one that was deleted earlier")
	return a.takes(cmd, refArg)
}

func (a *app) removeAll(ctx context.Context, refs []string, flags removeFlags) error {
	restorable := true
	for i, ref := range refs {
		kept, err := a.remove(ctx, ref, flags)
		if err != nil && i > 0 {
			return fmt.Errorf("%w (those before %s were deleted)", err, ref)
		}
		if err != nil {
			return err
		}
		restorable = restorable && kept
	}
	return a.print(map[string]any{"removed": refs, "restorable": restorable}, func(p page) {
		for _, ref := range refs {
			switch {
			case restorable:
				p.linef("Deleted %s. To undo, within a day: coppice restore %s", ref, ref)
			case flags.purge:
				p.linef("Deleted %s for good.", ref)
			default:
				p.linef("Deleted %s for good: a removal can be undone only once every node runs this release.", ref)
			}
		}
	})
}

func (a *app) remove(ctx context.Context, ref string, flags removeFlags) (restorable bool, err error) {
	if flags.id != 0 {
		_, err := a.client.Purge(ctx, &coppicev1.PurgeRequest{Ref: ref, Id: flags.id})
		return false, err
	}
	response, err := a.client.Remove(ctx, &coppicev1.RemoveRequest{Ref: ref, Force: flags.force, Purge: flags.purge})
	err = advise(err, connect.CodeFailedPrecondition, "unmount or disconnect it first, or pass --force")
	return response.GetRestorable(), advise(err, connect.CodeOutOfRange, "or pass --force to lose them")
}

func (a *app) listDeleted(ctx context.Context, labels []string) error {
	response, err := a.client.ListDeleted(ctx, &coppicev1.ListDeletedRequest{Labels: labels})
	if err != nil {
		return err
	}
	list := result.DeletedOf(response)
	return a.print(list, func(p page) {
		p.row("NAME", "ID", "KIND", "USED", "CHECKPOINTS", "DELETED", "PURGED", "LABELS")
		row := func(ref, kind string, used int64, checkpoints any, labels map[string]string, d result.Deletion) {
			p.row(ref, d.ID, kind, bytesText(used), checkpoints, humanize.Time(d.Deleted),
				expiryText(&d.RestorableUntil),
				orDash(labelsText(labels)))
		}
		for _, d := range list.Disks {
			row(d.Name, d.Kind, d.Used, d.Checkpoints, d.Labels, d.Deletion)
		}
		for _, c := range list.Checkpoints {
			row(c.Ref, "checkpoint", c.Used, "-", c.Labels, c.Deletion)
		}
	})
}

func (a *app) restore() *cobra.Command {
	request := &coppicev1.RestoreRequest{}
	cmd := &cobra.Command{
		Use:   "restore REF",
		Short: "Bring back a deleted disk or checkpoint",
		Long: `Brings back a disk with its checkpoints, or a checkpoint, that was removed or has expired within the
last day. 'coppice ls --deleted' lists them. If several had the same name, it takes the one that
was deleted last, unless --id chooses another.

Tokens that were made for it stay invalid, an image must be shared again, and a time to live that has
run out is cleared. Deleted disks are purged early, oldest first, when their space is needed.`,
		Example: `  coppice restore work
  coppice restore work@c7
  coppice restore work --id 12 --as old-work`,
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Ref = args[0]
			if cmd.Flags().Changed("as") && request.GetName() == "" {
				return usagef("--as is empty")
			}
			response, err := a.client.Restore(cmd.Context(), request)
			if err != nil {
				err = advise(err, connect.CodeNotFound, "'coppice ls --deleted' lists what can be restored")
				return advise(err, connect.CodeAlreadyExists, "pass --as NAME")
			}
			if c := response.GetCheckpoint(); c != nil {
				restored := result.CheckpointOf(c)
				return a.print(restored, func(p page) {
					p.linef("Restored %s.%s", restored.Ref, expiryNote(restored.Expires))
				})
			}
			d := result.DiskOf(response.GetDisk())
			return a.print(d, func(p page) {
				p.linef("Restored %s, a %s.%s", d.Name, diskSummary(d), expiryNote(d.Expires))
			})
		},
	}
	cmd.Flags().StringVar(&request.Name, "as", "", "give the disk or the checkpoint this new `name`")
	cmd.Flags().Uint64Var(&request.Id, "id", 0, "the `id` of the one to restore, from 'coppice ls --deleted'")
	return a.takes(cmd, arg{check: refArg.check, complete: completeDeleted})
}

func completeDeleted(a *app, cmd *cobra.Command, _ string) (refs []string, _ cobra.ShellCompDirective) {
	response, _ := a.client.ListDeleted(cmd.Context(), &coppicev1.ListDeletedRequest{})
	list := result.DeletedOf(response)
	for _, d := range list.Disks {
		refs = append(refs, d.Name)
	}
	for _, c := range list.Checkpoints {
		refs = append(refs, c.Ref)
	}
	return refs, cobra.ShellCompDirectiveNoFileComp
}
