package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func (a *app) check() *cobra.Command {
	request := &coppicev1.CheckRequest{}
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Verify everything stored",
		Long: `Flushes, verifies that every live byte is stored, recounts every reference, and audits each disk's
file system, while the server keeps running. If it finds damage, it lists what is affected and exits 1.

From a bucket it reads each disk's map and each pack's footer, and with --deep all of every pack. With
no --bucket, it always reads everything.`,
		Example: "  coppice check\n  coppice check --deep",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := a.runCheck(cmd.Context(), request)
			if err != nil {
				return err
			}
			err = a.print(r, func(p page) {
				for _, d := range r.Damage {
					p.row(d.summary())
				}
				if r.OK {
					p.linef("No damage in %s and %s (%s live).",
						count(r.Disks, "disk"), count(r.Checkpoints, "checkpoint"), bytesText(r.Bytes))
				}
			})
			if err == nil && !r.OK {
				return errors.New(
					"the store is damaged. Put back any missing object, and run gc to repair what has a good copy.\n" +
						"A file of the journal is put back with the server stopped.\n" +
						"Then replace or delete whatever check still lists, or roll back to an undamaged checkpoint")
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&request.Deep, "deep", false, "read and verify every pack in the bucket")
	return a.takes(cmd)
}

func (a *app) runCheck(ctx context.Context, request *coppicev1.CheckRequest) (report, error) {
	stream, err := a.client.Check(ctx, request)
	if err != nil {
		return report{}, err
	}
	defer func() { _ = stream.Close() }()
	bar := progress("checking", -1)
	defer bar.Close()
	for stream.Receive() {
		if found := stream.Msg().GetReport(); found != nil {
			return reportOf(found), nil
		}
		bar.ChangeMax64(stream.Msg().GetProgress().GetTotal())
		_ = bar.Set64(stream.Msg().GetProgress().GetDone())
	}
	return report{}, stream.Err()
}

func (d damage) summary() string {
	where := inTenant(d.Tenant, d.Ref)
	if where == "" {
		where = "the store"
	}
	if d.Path != "" {
		where += ", " + d.Path
	}
	if d.Length > 0 {
		where += fmt.Sprintf(", %d bytes at offset %d", d.Length, d.Offset)
	}
	return where + ": " + d.Problem
}
