package main

import (
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) sandboxLimits() *cobra.Command {
	var sandboxes, cpus int64
	var memory optionalSize
	cmd := &cobra.Command{
		Use:   "limits",
		Short: "Show or change the limits on a tenant's running sandboxes",
		Long: `Shows what a tenant's running sandboxes use, and its limits, after making any change. Only an
administrator may change them. A limit of 0 means none, which is the default.`,
		Example: "  coppice sandbox limits --tenant acme --sandboxes 20 --cpus 40 --memory 64GiB",
		RunE: func(cmd *cobra.Command, _ []string) error {
			ifGiven := func(flag string, value int64) *int64 {
				if cmd.Flags().Changed(flag) {
					return &value
				}
				return nil
			}
			change := &coppicev1.SetSandboxLimitsRequest{
				Sandboxes: ifGiven("sandboxes", sandboxes), Cpus: ifGiven("cpus", cpus),
				Memory: ifGiven("memory", int64(memory.size)),
			}
			if proto.Size(change) > 0 {
				if _, err := a.client.SetSandboxLimits(cmd.Context(), change); err != nil {
					return err
				}
			}
			now, err := a.client.GetSandboxLimits(cmd.Context(), &coppicev1.GetSandboxLimitsRequest{})
			if err != nil {
				return err
			}
			limits, used := result.SandboxResourcesOf(now.GetLimits()), result.SandboxResourcesOf(now.GetUsed())
			return a.print(map[string]any{"limits": limits, "used": used}, func(p page) {
				p.row("", "USED", "LIMIT")
				p.row("Sandboxes", used.Sandboxes, either(limits.Sandboxes > 0, fmt.Sprint(limits.Sandboxes), "none"))
				p.row("CPUs", used.CPUs, either(limits.CPUs > 0, fmt.Sprint(limits.CPUs), "none"))
				p.row("Memory", bytesText(used.Memory), either(limits.Memory > 0, bytesText(limits.Memory), "none"))
			})
		},
	}
	cmd.Flags().Int64Var(&sandboxes, "sandboxes", 0, "let at most `N` run at once")
	cmd.Flags().Int64Var(&cpus, "cpus", 0, "let them have at most `N` CPUs in all")
	cmd.Flags().Var(&memory, "memory", "the most memory that they may have in all")
	return a.takes(cmd)
}
