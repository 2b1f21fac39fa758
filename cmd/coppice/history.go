package main

import (
	"fmt"
	"os"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// optionalArg returns the i-th argument, or "" if there is none.
func optionalArg(args []string, i int) string {
	if i < len(args) {
		return args[i]
	}
	return ""
}

func (a *app) checkpoint() *cobra.Command {
	request := &coppicev1.CreateCheckpointRequest{}
	var m *marks
	cmd := &cobra.Command{
		Use:   "checkpoint DISK [NAME]",
		Short: "Save a disk's present state",
		Long: `Saves a disk's present state, durably, and prints the checkpoint's REF. It holds every write that
has returned, and does not pause writers. With no NAME, a name is generated.`,
		Example: "  coppice checkpoint work\n  coppice checkpoint work tests-pass --good -m 'before the upgrade'",
		RunE: func(cmd *cobra.Command, args []string) error {
			if wait := request.GetWait(); wait != "local" && wait != "bucket" {
				return usagef("--wait must be local or bucket")
			}
			request.Disk, request.Name = args[0], optionalArg(args, 1)
			request.Message = strings.ToValidUTF8(request.GetMessage(), "\uFFFD")
			request.Labels, request.Ttl = m.encode()
			response, err := a.client.CreateCheckpoint(cmd.Context(), request)
			if err != nil {
				return err
			}
			if request.GetWait() == "bucket" && a.hostOnly(cmd.Context()) {
				fmt.Fprintln(os.Stderr, "coppice:", noBucket)
			}
			c := result.SavedOf(response)
			a.printExpiry(c.Ref, c.Expires)
			return a.print(c, func(p page) { p.row(c.Ref) })
		},
	}
	cmd.Flags().BoolVar(&request.Good, "good", false, "mark it known good, so that a plain rollback returns to it")
	cmd.Flags().StringVarP(&request.Message, "message", "m", "", "a note to keep with it")
	cmd.Flags().BoolVar(&request.Materialize, "materialize", false,
		"copy all of a linked disk's objects into the checkpoint, however long that takes")
	cmd.Flags().StringVar(&request.Wait, "wait", "local", "return once it is durable in this `place`: local or bucket")
	cmd.Flags().BoolVar(&request.IfChanged, "if-changed", false,
		"if nothing has changed since the previous checkpoint, print its REF and make no new one")
	m = addLabelFlags(cmd, "it")
	return a.takes(cmd, diskArg, newNameArg)
}

func (a *app) branch() *cobra.Command {
	request := &coppicev1.CreateBranchRequest{}
	var m *marks
	cmd := &cobra.Command{
		Use:   "branch REF NEW",
		Short: "Make a disk that starts as a checkpoint",
		Long: `Makes a disk that starts as a checkpoint, and prints its name. If REF is a disk, it is
checkpointed first. A branch is a full disk, and outlives whatever it came from.`,
		Example: "  coppice branch work@tests-pass retry\n" +
			"  coppice branch work attempt --count 8 --label task=42 --ttl 1h",
		RunE: func(cmd *cobra.Command, args []string) error {
			if n := request.GetCount(); cmd.Flags().Changed("count") && (n < 1 || n > engine.MaxBranches) {
				return usagef("--count must be from 1 to %d", engine.MaxBranches)
			}
			request.Source, request.Name = args[0], args[1]
			request.Labels, request.Ttl = m.encode()
			response, err := a.client.CreateBranch(cmd.Context(), request)
			if err != nil {
				return err
			}
			list := result.DisksOf(response.GetDisks())
			if len(list.Disks) == 1 {
				a.printExpiry(list.Disks[0].Name, list.Disks[0].Expires)
			} else if len(list.Disks) > 1 {
				a.printExpiry("each branch", list.Disks[0].Expires)
			}
			return a.print(list, func(p page) {
				for _, d := range list.Disks {
					p.row(d.Name)
				}
			})
		},
	}
	cmd.Flags().Int32Var(&request.Count, "count", 0, "make NEW-1 to NEW-`N`, all or none")
	cmd.Flags().BoolVar(&request.Image, "image", false,
		"REF names a shared image, rather than one of the tenant's own checkpoints")
	m = addLabelFlags(cmd, "each")
	return a.takes(cmd, refArg, newNameArg)
}

func (a *app) rollback() *cobra.Command {
	request := &coppicev1.RollbackRequest{}
	cmd := &cobra.Command{
		Use:   "rollback DISK[@CHECKPOINT]",
		Short: "Return a disk to a checkpoint",
		Long: `Returns a disk to a checkpoint, by default its last good one. The present state is saved as a
checkpoint first, so this can be undone. Mounts stay up, and open files that changed get ESTALE.
Files get their old times back too, so keep build output on the disk, where it is rolled back too.`,
		Example: "  coppice rollback work\n  coppice rollback work@c7",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Ref = args[0]
			response, err := a.client.Rollback(cmd.Context(), request)
			if err != nil {
				return advise(err, connect.CodeFailedPrecondition, "disconnect it first, or pass --force to cut it off")
			}
			done := result.RollbackOf(response)
			return a.print(done, func(p page) {
				p.linef("Rolled back to %s. To undo: coppice rollback %s", done.To.Ref, done.Saved.Ref)
			})
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false,
		"roll back a block disk even while it is being written; the writer gets errors from then on")
	return a.takes(cmd, refArg)
}
