package main

import (
	"strconv"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func (a *app) tenant() *cobra.Command {
	return family(&cobra.Command{
		Use:   "tenant",
		Short: "Manage tenants, which each have their own disks and tokens",
		Long: `A tenant has its own disk names and tokens, and no path into another's. The tenant "default" always
exists. An administrator runs any other command in a tenant with --tenant.`,
		Example: "  coppice tenant create acme --max-disks 100\n  coppice --tenant acme token create",
	}, a.tenantCreate(), a.tenantList(), a.tenantSet(), a.tenantRemove())
}

// settingsFlags adds a tenant's settings to a command, and returns those that were given.
func settingsFlags(cmd *cobra.Command) func() *coppicev1.TenantSettings {
	maxDisks := cmd.Flags().Uint32("max-disks", 0, "the most disks that it may have; 0 is no limit")
	return func() *coppicev1.TenantSettings {
		if !cmd.Flags().Changed("max-disks") {
			return nil
		}
		return &coppicev1.TenantSettings{MaxDisks: maxDisks}
	}
}

func (a *app) tenantCreate() *cobra.Command {
	cmd := &cobra.Command{Use: "create NAME", Short: "Make a tenant", Example: "  coppice tenant create acme --max-disks 100"}
	settings := settingsFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		response, err := a.client.CreateTenant(cmd.Context(), &coppicev1.CreateTenantRequest{Name: args[0], Settings: settings()})
		if err != nil {
			return err
		}
		return a.print(tenantOf(response.GetTenant()), func(p page) { p.linef("Created tenant %s.", args[0]) })
	}
	return a.takes(cmd, newNameArg)
}

func (a *app) tenantSet() *cobra.Command {
	cmd := &cobra.Command{Use: "set NAME", Short: "Change a tenant's limits", Example: "  coppice tenant set acme --max-disks 0"}
	settings := settingsFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if settings() == nil {
			return usagef("there is nothing to set; pass --max-disks")
		}
		response, err := a.client.SetTenant(cmd.Context(), &coppicev1.SetTenantRequest{Name: args[0], Settings: settings()})
		if err != nil {
			return err
		}
		return a.print(tenantOf(response.GetTenant()), func(p page) { p.linef("Changed tenant %s.", args[0]) })
	}
	return a.takes(cmd, newNameArg)
}

func (a *app) tenantList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List tenants", Example: "  coppice tenant ls",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListTenants(cmd.Context(), &coppicev1.ListTenantsRequest{})
			if err != nil {
				return err
			}
			list := listOf(response.GetTenants(), tenantOf)
			return a.print(map[string]any{"tenants": list}, func(p page) {
				p.row("NAME", "DISKS", "MAX DISKS")
				for _, t := range list {
					limit := "-"
					if t.MaxDisks > 0 {
						limit = strconv.Itoa(int(t.MaxDisks))
					}
					p.row(t.Name, t.Disks, limit)
				}
			})
		},
	})
}

func (a *app) tenantRemove() *cobra.Command {
	request := &coppicev1.RemoveTenantRequest{}
	cmd := &cobra.Command{
		Use: "rm NAME", Aliases: []string{"remove"}, Short: "Delete a tenant with its tokens and its data",
		Long:    "Deletes a tenant with its tokens, and with --force its disks. This cannot be undone.",
		Example: "  coppice tenant rm acme --force",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = args[0]
			if _, err := a.client.RemoveTenant(cmd.Context(), request); err != nil {
				return advise(err, connect.CodeOutOfRange, "pass --force to delete them too")
			}
			return a.print(map[string]any{"removed": args}, func(p page) { p.linef("Deleted tenant %s.", args[0]) })
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false, "delete its disks too, even if they are mounted or connected")
	return a.takes(cmd, newNameArg)
}
