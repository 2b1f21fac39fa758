package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) tenant() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "tenant",
		Short: "Manage tenants, which each have their own disks and tokens",
		Long: `A tenant has its own disk names and tokens, and cannot reach another tenant's. The tenant
"default" always exists. An administrator runs any other command in a tenant with --tenant.`,
		Example: "  coppice tenant create acme --quota 100GiB\n  coppice --tenant acme token create",
	}, a.tenantCreate(), a.tenantList(), a.tenantSet(), a.tenantMove(), a.tenantRemove())
}

// settingsFlags adds the flags for a tenant's settings to a command. The function that it returns collects those that
// were given.
func (a *app) settingsFlags(cmd *cobra.Command) func() (*coppicev1.TenantSettings, error) {
	var quota size
	flags, s := cmd.Flags(), &coppicev1.TenantSettings{}
	flags.SortFlags = false
	flags.Var(&quota, "quota", "the most that it may store; 0 is no limit")
	maxDisks := flags.Uint32("max-disks", 0, "the most disks that it may have; 0 is no limit")
	bucket := flags.String("bucket", "", "the `URL` of a bucket of its own")
	flags.String("credentials-file", "", "the `file` on the server with that bucket's credentials, as NAME=value lines")
	flags.String("key-file", "", "encrypt what goes to that bucket with the secret in this `file` on the server")
	flags.String("old-key-file", "",
		"the `file` with the previous key, if it is no longer at the previous --key-file path")
	fallback := flags.Bool("server-bucket-fallback", false,
		"while that bucket is down, let its data wait in the server's bucket, and not on the server's disk")
	flags.String("link-credentials-file", "",
		"the `file` on the server with the credentials for its linked disks, if not its bucket's")
	regions := flags.StringSlice("region", nil,
		"keep it only on a fleet's clusters in this `region`; repeat it for several, or pass \"\" for any")
	return func() (*coppicev1.TenantSettings, error) {
		if flags.Changed("region") {
			s.Regions = &coppicev1.Regions{Names: *regions}
		}
		if flags.Changed("quota") {
			s.Quota = new(int64(quota))
		}
		if flags.Changed("max-disks") {
			s.MaxDisks = maxDisks
		}
		if flags.Changed("bucket") {
			s.Bucket = new(strings.TrimSpace(*bucket))
		}
		if flags.Changed("server-bucket-fallback") {
			s.ServerBucketFallback = fallback
		}
		for name, field := range map[string]**string{
			"credentials-file":      &s.CredentialsFile,
			"key-file":              &s.KeyFile,
			"old-key-file":          &s.OldKeyFile,
			"link-credentials-file": &s.LinkCredentialsFile,
		} {
			path, err := flags.GetString(name)
			if path != "" && a.target.Server == "" {
				path, err = absolute(path)
			}
			if err != nil {
				return nil, err
			}
			if flags.Changed(name) {
				*field = &path
			}
		}
		return s, nil
	}
}

func (a *app) tenantCreate() *cobra.Command {
	cmd := &cobra.Command{Use: "create NAME",
		Short: "Make a tenant",
		Example: `  coppice tenant create acme --quota 100GiB
  coppice tenant create eu --bucket 's3://eu-data/coppice?region=eu-west-1' \
    --credentials-file eu.env --key-file eu.key
  coppice tenant create paris --region eu-west`}
	given := a.settingsFlags(cmd)
	cluster := cmd.Flags().String("cluster", "",
		"make it on the fleet's cluster of this `name`, and not on the least loaded")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		settings, err := given()
		if err != nil {
			return err
		}
		response, err := a.client.CreateTenant(cmd.Context(),
			&coppicev1.CreateTenantRequest{Name: args[0], Settings: settings, Cluster: *cluster})
		if err != nil {
			return err
		}
		return a.printTenant(response.GetTenant(), "Created")
	}
	return a.takes(cmd, newNameArg)
}

func (a *app) tenantSet() *cobra.Command {
	cmd := &cobra.Command{
		Use: "set NAME", Short: "Change a tenant's limits, regions, credentials or key",
		Example: "  coppice tenant set acme --quota 1TiB --max-disks 0\n  coppice tenant set eu --key-file new.key",
	}
	given := a.settingsFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		settings, err := given()
		if err != nil {
			return err
		}
		if proto.Size(settings) == 0 {
			return usagef("there is nothing to set; pass a flag such as --quota")
		}
		response, err := a.client.SetTenant(cmd.Context(),
			&coppicev1.SetTenantRequest{Name: args[0], Settings: settings})
		if err != nil {
			return err
		}
		return a.printTenant(response.GetTenant(), "Changed")
	}
	return a.takes(cmd, newNameArg)
}

func (a *app) printTenant(t *coppicev1.Tenant, verb string) error {
	return a.print(tenantOf(t), func(p page) {
		p.linef("%s tenant %s%s.", verb, t.GetName(), either(t.GetCluster() == "", "", " on cluster "+t.GetCluster()))
		printFault(p, t.GetFault())
	})
}

func (a *app) tenantList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List tenants", Example: "  coppice tenant ls",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListTenants(cmd.Context(), &coppicev1.ListTenantsRequest{})
			if err != nil {
				return err
			}
			list := result.List(response.GetTenants(), tenantOf)
			for _, cluster := range response.GetUnreachableClusters() {
				warn(fmt.Errorf("the tenants of cluster %s, which did not answer", cluster))
			}
			return a.print(map[string]any{"tenants": list}, func(p page) { printTenants(p, list) })
		},
	})
}

func printTenants(p page, tenants []tenant) {
	columns := []any{
		"NAME", "DISKS", "MAX DISKS", "USED", "QUOTA", "BUCKET", "FALLBACK", "WAITING", "CLUSTER", "REGIONS",
	}
	if !slices.ContainsFunc(tenants, func(t tenant) bool { return t.Cluster != "" || len(t.Regions) > 0 }) {
		columns = columns[:len(columns)-2]
	}
	p.row(columns...)
	for _, t := range tenants {
		cells := []any{
			t.Name, t.Disks, either(t.MaxDisks > 0, strconv.Itoa(int(t.MaxDisks)), "-"), bytesText(t.Used),
			either(t.Quota > 0, bytesText(t.Quota), "-"), orDash(t.Bucket), fallbackText(t),
			either(t.Waiting > 0, bytesText(t.Waiting), "-"), orDash(t.Cluster), orDash(strings.Join(t.Regions, ",")),
		}
		p.row(cells[:len(columns)]...)
	}
	for _, t := range tenants {
		printFault(p, t.Fault)
	}
}

// fallbackText says whether a tenant's data may wait in the server's bucket for its own.
func fallbackText(t tenant) string {
	switch {
	case t.Bucket == "":
		return "-"
	case t.ServerBucketFallback:
		return "yes"
	}
	return "no"
}

func (a *app) tenantRemove() *cobra.Command {
	request := &coppicev1.RemoveTenantRequest{}
	cmd := &cobra.Command{
		Use: "rm NAME", Aliases: []string{"remove"}, Short: "Delete a tenant with its tokens and its data",
		Long: "Deletes a tenant with its tokens, and with --force its disks. Its data then leaves every bucket.\n" +
			"This cannot be undone.",
		Example: "  coppice tenant rm acme --force",
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = args[0]
			if _, err := a.client.RemoveTenant(cmd.Context(), request); err != nil {
				return advise(err, connect.CodeOutOfRange, "pass --force to delete them too")
			}
			return a.print(map[string]any{"removed": args}, func(p page) { p.linef("Deleted tenant %s.", args[0]) })
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false,
		"delete its disks too, even if they are mounted or connected")
	return a.takes(cmd, newNameArg)
}
