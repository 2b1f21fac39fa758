package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) watch() *cobra.Command {
	request := &coppicev1.WatchRequest{}
	cmd := &cobra.Command{
		Use:   "watch DISK",
		Short: "Print each change to a disk's files",
		Long: `Prints each path that is added, removed, modified or renamed, whoever changes it: a mount, S3, the API,
a merge or a rollback. Changes to one path in quick succession may come as one. With --json, each line is
one JSON object, with a cursor.

A cursor goes on where an earlier watch stopped, within five minutes and while the same server runs.
After that, start with --since and a checkpoint.`,
		Example: "  coppice watch work\n  coppice watch work --json --since work@tests-pass",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Disk = args[0]
			ctx := untilSignal(cmd.Context())
			cursor, err := a.printEvents(ctx, request)
			if cursor != "" {
				fmt.Fprintln(os.Stderr, "coppice: to go on from here, pass --cursor", cursor)
			}
			if errors.Is(ctx.Err(), context.Canceled) { // A signal is the usual way to end a watch.
				err = nil
			}
			return err
		},
	}
	cmd.Flags().StringVar(&request.Cursor, "cursor", "", "go on after the event that had this `cursor`")
	cmd.Flags().StringVar(&request.Since, "since", "", "start with the changes since this `ref`")
	return a.takes(cmd, diskArg)
}

// printEvents returns the cursor that follows all that it has printed.
func (a *app) printEvents(ctx context.Context, request *coppicev1.WatchRequest) (cursor string, _ error) {
	stream, err := a.client.Watch(ctx, request)
	if err != nil {
		return "", err
	}
	out := bufio.NewWriter(os.Stdout) // Its Flush returns the first error of any write.
	lines := json.NewEncoder(out)
	lines.SetEscapeHTML(false)
	for stream.Receive() {
		if cursor == "" {
			fmt.Fprintln(os.Stderr, "coppice: watching", request.GetDisk())
		}
		for _, e := range stream.Msg().GetEvents() {
			if a.json {
				_ = lines.Encode(result.EventOf(e))
				continue
			}
			change := &coppicev1.Change{Path: e.GetPath(), Change: e.GetChange(), From: e.GetFrom(), Type: e.GetType()}
			_, _ = fmt.Fprintln(out, changeText(change))
		}
		if err := out.Flush(); err != nil {
			return cursor, err
		}
		cursor = stream.Msg().GetCursor()
	}
	return cursor, stream.Err()
}
