package main

import (
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) flush() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "flush [DISK]",
		Short: "Wait until the bucket has everything written so far",
		Long: `Returns once the bucket has everything written so far, to every disk. That also happens by itself
within seconds. Pages dirtied through mmap, or cached in a guest, have not been written yet.

If DISK is a linked disk, it also waits until that disk's changes are in the linked bucket. With no
DISK, it waits for every linked disk.`,
		Example: "  coppice flush\n  coppice flush work",
		RunE: func(cmd *cobra.Command, args []string) error {
			stop := spin("flushing")
			response, err := a.client.Flush(cmd.Context(), &coppicev1.FlushRequest{Disk: optionalArg(args, 0)})
			stop()
			if err != nil {
				return err
			}
			hostOnly, flushed := a.hostOnly(cmd.Context()), result.OptionalTime(response.GetFlushed())
			if hostOnly {
				flushed = nil
			}
			return a.print(map[string]any{"flushed": flushed}, func(p page) {
				if hostOnly {
					p.linef("Flushed, but %s.", noBucket)
				} else {
					p.linef("The bucket has everything written so far.")
				}
			})
		},
	}, diskArg)
}

func (a *app) gc() *cobra.Command {
	var grace duration
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Give back the space of deleted and overwritten data",
		Long: `Flushes, rewrites sparse packs, and deletes what is no longer used, including what a crashed upload
left. Writers are not stopped. The server also does a lighter cleaning automatically.

An object is kept for a grace period after its last use, since a read-only server may still need it.
--grace 0s also purges every tenant's deleted disks and checkpoints, which then cannot be restored.`,
		Example: "  coppice gc\n  coppice gc --grace 0s",
		RunE: func(cmd *cobra.Command, _ []string) error {
			request := &coppicev1.CollectGarbageRequest{}
			if grace.given {
				request.Grace = durationpb.New(grace.Duration)
			}
			stop := spin("cleaning")
			response, err := a.client.CollectGarbage(cmd.Context(), request)
			stop()
			if err != nil {
				return err
			}
			c := gcResult{
				RewrittenBytes: response.GetRewrittenBytes(),
				DeletedBytes:   response.GetDeletedBytes(),
				WaitingBytes:   response.GetWaitingBytes(),
			}
			return a.print(c, func(p page) {
				p.linef("Deleted %s, and wrote %s of denser packs.",
					bytesText(c.DeletedBytes), bytesText(c.RewrittenBytes))
				if c.WaitingBytes > 0 {
					p.linef("%s more will be deleted after its grace period. --grace 0s deletes it now, "+
						"and purges deleted disks.",
						bytesText(c.WaitingBytes))
				}
			})
		},
	}
	cmd.Flags().Var(&grace, "grace",
		"how long to keep an object after its last use; the default is the server's --gc-grace")
	return a.takes(cmd)
}
