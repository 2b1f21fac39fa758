package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppicefs/coppice/internal/cli/speed"
)

func (a *app) bench() *cobra.Command {
	amount := size(256 << 20)
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure a server's syncs, throughput and checkpoints",
		Long: `Measures a running server from this machine: a 4 KiB write with its sync; a sequential write
with its sync, and a read of it, in 1 MiB requests at depth 8; and checkpoints of an empty disk, a
full one and a huge one.

It makes three scratch disks and then removes them, so a token must cover the whole tenant. Their data is
replicated and flushed like any other, so the server's other users may notice the load.`,
		Example: "  coppice bench\n  coppice --server https://host:7070 bench --size 4GiB --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if amount < speed.Chunk || amount > 1<<40 {
				return usagef("--size must be from 1 MiB to 1 TiB")
			}
			stop := func() {}
			r, err := speed.Measure(untilSignal(cmd.Context()), a.client, int64(amount)/speed.Chunk*speed.Chunk,
				func(step string) {
					stop()
					stop = spin(step)
				})
			stop()
			if err != nil {
				return err
			}
			return a.print(r, func(p page) {
				latency := func(what string, l speed.Latency) {
					p.row(what, fmt.Sprintf("%.2f ms, and 99%% within %.2f ms", l.Median*1e3, l.P99*1e3))
				}
				latency("4 KiB write and sync", r.Sync)
				p.row("Sequential write", bytesText(int64(r.Write))+"/s")
				p.row("Sequential read", bytesText(int64(r.Read))+"/s")
				for _, c := range r.Checkpoints {
					latency(fmt.Sprintf("Checkpoint of %s that holds %s", bytesText(c.Size), bytesText(c.Data)),
						c.Latency)
				}
			})
		},
	}
	cmd.Flags().Var(&amount, "size", "how much to write and read")
	return a.takes(cmd)
}
