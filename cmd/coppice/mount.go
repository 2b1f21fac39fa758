package main

import (
	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

var errMountIsLocal = usagef("a mount is on the server's own machine; run this there, without --server")

func (a *app) mount() *cobra.Command {
	spec := &coppicev1.Mount{}
	cmd := &cobra.Command{
		Use:   "mount REF DIR",
		Short: "Mount a disk or a checkpoint",
		Long: `Mounts a disk at DIR, which is made if need be, and returns when the mount is usable. A checkpoint
is read-only, and a block disk shows as DIR/disk.img. The mount comes back whenever the server
restarts, until it is unmounted.`,
		Example: "  coppice mount work ./work\n  coppice mount work@c7 /tmp/before",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if a.target.Server != "" {
				return errMountIsLocal
			}
			spec.Ref = args[0]
			if spec.Dir, err = absolute(args[1]); err != nil {
				return err
			}
			response, err := a.client.Mount(cmd.Context(), &coppicev1.MountRequest{Mount: spec})
			if err != nil {
				return err
			}
			m := mountOf(response.GetMount())
			return a.print(m, func(p page) { p.linef("Mounted %s.", m.summary()) })
		},
	}
	cmd.Flags().BoolVar(&spec.ReadOnly, "read-only", false, "refuse writes")
	cmd.Flags().BoolVar(&spec.Exclusive, "exclusive", false, "let nothing else write the disk meanwhile")
	cmd.Flags().BoolVar(&spec.Privileged, "privileged", false, "honour setuid bits and device nodes (needs a server run by root)")
	return a.takes(cmd, refArg, pathArg)
}

func (m mount) summary() string {
	text := inTenant(m.Tenant, m.Ref) + " at " + m.Dir
	switch {
	case m.Error != "":
		text += " (not mounted: " + m.Error + ")"
	case m.ReadOnly:
		text += " (read-only)"
	case m.Exclusive:
		text += " (exclusive)"
	}
	return text
}

func (a *app) unmount() *cobra.Command {
	request := &coppicev1.UnmountRequest{}
	cmd := &cobra.Command{
		Use:     "unmount DIR",
		Aliases: []string{"umount"},
		Short:   "Remove a mount",
		Long:    "Removes a mount, and returns once everything written to it is durable.",
		Example: "  coppice unmount ./work",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if a.target.Server != "" {
				return errMountIsLocal
			} else if request.Dir, err = absolute(args[0]); err != nil {
				return err
			}
			response, err := a.client.Unmount(cmd.Context(), request)
			if err != nil {
				return advise(err, connect.CodeFailedPrecondition, "end that first, or pass --force")
			}
			m := mountOf(response.GetMount())
			return a.print(m, func(p page) { p.linef("Unmounted %s from %s.", m.Ref, m.Dir) })
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false, "unmount even while processes use it; they get errors")
	return a.takes(cmd, pathArg)
}
