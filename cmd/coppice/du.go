package main

import (
	"cmp"
	"slices"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) du() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "du [DISK]",
		Short: "Show what removing each disk or checkpoint would free",
		Long: `Shows the space that each disk or checkpoint shares with no other, largest first. A disk counts together
with its checkpoints, since they go with it. Data that two of them share counts for neither, until one
is gone. A removal frees the space once it is purged: after a day, with --purge, or when room is needed.`,
		Example: "  coppice du\n  coppice du work --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			stop := spin("Measuring")
			response, err := a.client.MeasureSpace(cmd.Context(),
				&coppicev1.MeasureSpaceRequest{Disk: optionalArg(args, 0)})
			stop()
			if err != nil {
				return err
			}
			slices.SortStableFunc(response.GetEntries(), func(a, b *coppicev1.MeasureSpaceResponse_Entry) int {
				return cmp.Compare(b.GetExclusiveBytes(), a.GetExclusiveBytes())
			})
			return a.print(result.SpaceOf(response), func(p page) {
				p.row("REF", "FREES")
				for _, e := range response.GetEntries() {
					p.row(e.GetRef()+either(e.GetDeleted(), " (deleted)", ""), bytesText(e.GetExclusiveBytes()))
				}
			})
		},
	}, diskArg)
}
