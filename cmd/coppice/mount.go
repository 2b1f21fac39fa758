package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
)

func (a *app) mount() *cobra.Command {
	spec, remoteOpts := &coppicev1.Mount{}, remoteFlags{patience: duration{Duration: remote.DefaultPatience}}
	var refresh *duration
	var owner ownerFlag
	var fs string
	cmd := &cobra.Command{
		Use:   "mount REF DIR",
		Short: "Mount a disk or a checkpoint",
		Long: `Mounts a disk at DIR, which is made if need be, and returns when the mount is usable. A checkpoint
is read-only, and a block disk shows as DIR/disk.img. The host's daemon serves the mount, so it pauses
while the server restarts or a cluster changes its leader, and open files stay valid. The server
mounts it again after a reboot, until it is unmounted.

REF can also be the URL of an existing bucket. That mounts a linked disk which is named after the
bucket, and is made if need be.

With --fs ext4, a block disk is attached, and the ext4 on it is mounted. That needs root, and is
as fast as the host's own. A disk is formatted only if it has never been written.

With --server, the mount is on this machine. To have it back after a reboot, list it in /etc/fstab.`,
		Example: "  coppice mount work ./work\n  coppice mount work@c7 /tmp/before\n" +
			"  coppice mount s3://datasets/corpus ./corpus\n" +
			"  coppice mount build ./build --fs ext4\n" +
			"  coppice --server https://a:7070,https://b:7070 mount work ./work --exclusive",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			spec.Ref = args[0]
			spec.Dir, err = absolute(args[1])
			switch {
			case err != nil:
				return err
			case remoteOpts.patience.Duration <= 0:
				return usagef("--patience must be more than zero")
			case owner.owner != nil && !isURL(args[0]):
				return usagef("--owner needs a bucket's URL; a disk keeps the --owner that it was created with")
			case cmd.Flags().Changed("fs"):
				return a.mountFS(cmd, fs, spec, remoteOpts)
			case spec.GetForce() && !spec.GetExclusive():
				return usagef("--force takes exclusive use from another mount, so it needs --exclusive")
			case a.target.Server == "" && (cmd.Flags().Changed("foreground") || cmd.Flags().Changed("patience")):
				return usagef("--foreground and --patience need --server or --fs; " +
					"the server's own mounts take its --mount-patience")
			case isURL(args[0]):
				if err := a.useLinkedDisk(cmd.Context(), spec, refresh, owner.owner); err != nil {
					return err
				}
			case refresh.given:
				return usagef("--refresh needs a bucket's URL; " +
					"an existing linked disk keeps the --refresh that it was created with")
			}
			if a.target.Server != "" {
				return a.mountRemotely(cmd.Context(), spec, remoteOpts)
			}
			response, err := a.client.Mount(cmd.Context(), &coppicev1.MountRequest{Mount: spec})
			if err != nil {
				return err
			}
			return a.printMounted(cmd.Context(), response.GetMount())
		},
	}
	cmd.Flags().BoolVar(&spec.ReadOnly, "read-only", false, "refuse writes")
	cmd.Flags().BoolVar(&spec.Exclusive, "exclusive", false, "be the disk's only writer")
	cmd.Flags().BoolVar(&spec.Force, "force", false,
		"with --exclusive or --fs, disconnect any other writer of the disk")
	cmd.Flags().BoolVar(&remoteOpts.foreground, "foreground", false,
		"with --server or --fs, serve the mount from this process until it is unmounted")
	cmd.Flags().Var(&remoteOpts.patience, "patience",
		"with --server or --fs, how long calls wait for a server before they fail; with --fs the default is 5m")
	cmd.Flags().StringVar(&fs, "fs", "", "mount the file system on a block disk; the only `type` is ext4")
	cmd.Flags().BoolVar(&spec.Privileged, "privileged", false,
		"honour setuid bits and device nodes (needs root to serve the mount)")
	cmd.Flags().BoolVar(&spec.NoExec, "noexec", false, "refuse to run programs from the mount")
	remoteOpts.cache.addTo(cmd)
	cmd.Flags().Var(&owner, "owner", "with a URL, the user and group of objects that name no owner")
	refresh = refreshFlag(cmd, "a URL")
	return a.takes(cmd, refOrURLArg, pathArg)
}

func (a *app) printMounted(ctx context.Context, made *coppicev1.Mount) error {
	defer a.tellOfRun(ctx, made)
	m := mountOf(made)
	return a.print(m, func(p page) { p.linef("Mounted %s.", m.summary()) })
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
		Long: `Removes a mount, and returns once everything written to it is durable. It also removes a mount of a
server that is down, which mounts it again when it starts.`,
		Example: "  coppice unmount ./work",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if request.Dir, err = absolute(args[0]); err != nil {
				return err
			}
			err = a.detachAt(cmd.Context(), request.GetDir(), request.GetForce())
			if !errors.Is(err, attach.ErrNotAttached) {
				return err
			}
			response, err := a.unmountFUSE(cmd.Context(), request)
			if err != nil {
				return advise(err, connect.CodeFailedPrecondition, "stop whatever is using it, or pass --force")
			}
			m := mountOf(response.GetMount())
			return a.print(m, func(p page) { p.linef("Unmounted %s from %s.", m.Ref, m.Dir) })
		},
	}
	cmd.Flags().BoolVarP(&request.Force, "force", "f", false, "unmount even while processes use it; they get errors")
	return a.takes(cmd, pathArg)
}

// unmountFUSE asks the server that made a mount, so that it forgets the mount. If there is none to ask, it asks the
// process that serves the mount.
func (a *app) unmountFUSE(ctx context.Context, r *coppicev1.UnmountRequest) (*coppicev1.UnmountResponse, error) {
	dir, err := mountpoint.Canonical(r.GetDir())
	if err != nil {
		return nil, err
	}
	record, _ := mountd.Find(dir)
	if record.DataDir == "" {
		response, err := mountd.Unmount(ctx, r)
		if errors.Is(err, mountd.ErrNotKept) && a.target.Server == "" {
			return a.client.Unmount(ctx, r)
		}
		return response, err
	}
	target := client.Options{DataDir: record.DataDir}
	if a.target.Server == "" && a.target.DataDir == record.DataDir {
		target = a.target
	}
	server, err := client.New(target)
	if err != nil {
		return nil, err
	}
	response, err := server.Unmount(ctx, r)
	_, isDown := errors.AsType[client.DialError](err)
	if !isDown && connect.CodeOf(err) != connect.CodeNotFound {
		return response, err
	}
	response, err = mountd.Unmount(ctx, r)
	if err == nil && isDown && !a.json {
		fmt.Fprintln(os.Stderr, "coppice: its server is down, and will mount it again when it starts")
	}
	return response, err
}
