package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/cli/doctor"
)

func (a *app) doctor() *cobra.Command {
	var server doctor.Server
	var keys keyFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, the data directory and the bucket",
		Long: `Tries FUSE, NBD, KVM, the data directory and the bucket, asks the server for any fault, and
says how to fix what it finds. It needs no server, so run it first, as the user and with the --data,
--bucket and --key-file that the server will have.

It exits 1 if a check fails. A warning means that a feature or a safeguard is missing, and is not a failure.`,
		Example: "  coppice doctor\n  coppice doctor --data /var/lib/coppice --bucket s3://my-bucket/host-1",
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if server.Key, server.OldKey, err = keys.read(); err != nil {
				return err
			}
			if a.target.Server == "" {
				server.DataDir = a.target.DataDir
			}
			server.Status, server.Failure = a.statusIfRunning(cmd.Context())
			findings := doctor.Examine(cmd.Context(), server)
			for i := range findings {
				findings[i].Detail = engine.Redact(findings[i].Detail)
			}
			failed := slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.State == doctor.Failed })
			err = a.print(map[string]any{"ok": !failed, "checks": findings}, func(p page) {
				for _, f := range findings {
					p.row(f.Name, f.State, f.Detail)
					if f.Fix != "" {
						p.row("", "", "Fix: "+f.Fix)
					}
				}
			})
			if err == nil && failed {
				return exitError{errAlreadyReported, exitFailure}
			}
			return err
		},
	}
	cmd.Flags().StringVar(&server.BucketURL, "bucket", "",
		"test the bucket at this `URL`, by writing one small object and deleting it")
	cmd.Flags().StringVar(&keys.file, "key-file", "", "check that the key in this `file` opens the store in the bucket")
	cmd.Flags().StringVar(&keys.oldFile, "old-key-file", "",
		"the `file` with the previous key, if --key-file is a new one")
	fromEnvironment(cmd.Flags())
	return a.takes(cmd)
}

func (a *app) statusIfRunning(ctx context.Context) (*coppicev1.GetStatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second) // This is longer than a node waits for a leader.
	defer cancel()
	status, err := a.client.GetStatus(ctx, &coppicev1.GetStatusRequest{})
	if err != nil && !a.noServer(err) {
		return nil, errors.New(a.explain(err))
	}
	return status, nil
}
