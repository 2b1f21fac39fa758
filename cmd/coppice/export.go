package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

func (a *app) export() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "export REF PATH",
		Short: "Copy a disk or a checkpoint out",
		Long: `Copies out one consistent state, without stopping writers. A block disk becomes a sparse raw image.
A files disk becomes a tar archive if PATH ends in .tar, .tar.gz, .tgz or .tar.zst, or is '-' for
stdout; otherwise a folder. Nothing is overwritten: PATH must be new, or an empty folder.`,
		Example: "  coppice export work@c7 ./copy\n  coppice export work work.tar.gz\n  coppice export vm disk.img",
		RunE: func(cmd *cobra.Command, args []string) error {
			ref, path := args[0], args[1]
			if path == "-" && (a.json || term.IsTerminal(int(os.Stdout.Fd()))) {
				return usagef("'-' writes an archive to stdout; send it to a file or a pipe, without --json")
			}
			ctx := cmd.Context()
			// Stdout leaves nothing to clean up, and a write to it may block, so a signal should just kill the process.
			if path != "-" {
				ctx = untilSignal(ctx)
			}
			stream, err := a.client.Export(ctx, &coppicev1.ExportRequest{Ref: ref})
			if err != nil {
				return err
			}
			defer func() { _ = stream.Close() }()
			if !stream.Receive() {
				return cmp.Or(stream.Err(), io.ErrUnexpectedEOF)
			}
			start := stream.Msg().GetStart()
			bar := progress("exporting", start.GetUsed())
			err = save(path, engine.Kind(start.GetKind()), func(put transfer.Sink) error {
				defer bar.Close()
				for stream.Receive() {
					_ = bar.Add(len(stream.Msg().GetPiece().GetData()))
					if err := put(stream.Msg().GetPiece()); err != nil {
						return err
					}
				}
				return stream.Err()
			})
			if err != nil {
				return fmt.Errorf("cannot export %s: %w", ref, err)
			}
			if path == "-" {
				return nil
			}
			return a.print(map[string]any{"ref": ref, "path": path}, func(p page) {
				p.linef("Exported %s to %s.", ref, path)
			})
		},
	}, refArg, pathArg)
}

func save(path string, kind engine.Kind, source transfer.Source) error {
	switch {
	case path != "-":
		return transfer.Save(path, kind, source, warn)
	case kind == engine.KindBlock:
		return errors.New("a block disk can only be exported to a file; to stream one, use nbdcopy")
	}
	return transfer.ToTar(os.Stdout, source, warn)
}
