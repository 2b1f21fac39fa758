package main

import (
	"connectrpc.com/connect"
	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/cli/oci"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) create() *cobra.Command {
	var blockSize size
	var from, url string
	var readOnly bool
	var refresh *duration
	var m *marks
	var owner ownerFlag
	var platform oci.Platform
	cmd := &cobra.Command{
		Use:   "create DISK",
		Short: "Make a files disk or a block disk",
		Long: `Makes a files disk, or with --block a thin block disk.

--from fills it first. A folder or a tar archive (plain, gzip, zstd, xz or bzip2; '-' reads stdin)
makes a files disk. A raw image makes a block disk, of the image's size unless --block gives a
larger one. If the import fails, or its input is cut short, no disk is made. POSIX ACLs are kept. A
path with any other ACL is named, and its mode is narrowed so that nobody gains access.

--from also takes a container image, and unpacks its root: oci://REGISTRY/IMAGE:TAG, an archive
from docker save, or an OCI layout. With --block, an image, a folder or a tar archive becomes an
ext4 file system of that size, such as a virtual machine's root.

--link makes it a view of an existing bucket, and copies nothing. Objects are read when they are
needed, and changes are written back as plain objects.`,
		Example: `  coppice create work
  coppice create repo --from ./project
  coppice create vm --block 20GiB --from rootfs.img
  coppice create root --block 20GiB --from oci://registry.example.com/python:3.13
  coppice create data --link s3://datasets/corpus`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			request := &coppicev1.CreateDiskRequest{Name: args[0], Owner: owner.owner}
			request.Labels, request.Ttl = m.encode()
			if cmd.Flags().Changed("block") {
				request.Kind, request.Size = string(engine.KindBlock), int64(blockSize)
				if blockSize == 0 {
					return usagef("a block disk's size must be more than zero")
				}
			}
			flags := cmd.Flags()
			if !flags.Changed("link") && (flags.Changed("refresh") || readOnly) {
				return usagef("--refresh and --read-only need --link")
			}
			if flags.Changed("link") && (flags.Changed("block") || flags.Changed("from")) {
				return usagef(
					"a linked disk gets its files from its bucket, so --link cannot be used with --block or --from")
			}
			if flags.Changed("owner") && flags.Changed("from") {
				return usagef("imported files keep their own owners, so --owner cannot be used with --from")
			}
			if flags.Changed("platform") && !flags.Changed("from") {
				return usagef("--platform needs --from")
			}
			if flags.Changed("link") {
				if request.Link, err = linkOptions(url, refresh, readOnly); err != nil {
					return err
				}
			}
			if cmd.Flags().Changed("from") {
				return a.createFrom(cmd.Context(), request, from, platform)
			}
			made, err := a.client.CreateDisk(cmd.Context(), request)
			if err != nil {
				return err
			}
			noteEmptyLink(made.GetDisk())
			d := result.DiskOf(made.GetDisk())
			return a.print(d, func(p page) { printCreated(p, d) })
		},
	}
	cmd.Flags().Var(&blockSize, "block", "make a block disk of this size, such as 20GiB")
	cmd.Flags().StringVar(&from, "from", "",
		"import this `source`: a folder, a tar archive, a raw image or a container image")
	cmd.Flags().Var(&platform, "platform", "with --from, choose this platform's container image")
	cmd.Flags().StringVar(&url, "link", "", "show the existing bucket at this `URL`")
	cmd.Flags().BoolVar(&readOnly, "read-only", false,
		"with --link, never write the bucket; branches can still be written")
	cmd.Flags().Var(&owner, "owner",
		"give the root directory, and linked objects that name no owner, to this user and group")
	refresh, m = refreshFlag(cmd, "--link"), addLabelFlags(cmd, "it")
	return a.takes(cmd, newNameArg)
}

func printCreated(p page, d result.Disk) {
	p.linef("Created %s, a %s.%s", d.Name, diskSummary(d), expiryNote(d.Expires))
}

func diskSummary(d result.Disk) string {
	switch {
	case d.Link != nil:
		return linkSummary(d.Link)
	case d.Kind == string(engine.KindBlock):
		return "block disk of " + bytesText(d.Size)
	case d.Size > 0:
		return "files disk of at most " + bytesText(d.Size)
	}
	return "files disk"
}

func (a *app) ls() *cobra.Command {
	request := &coppicev1.ListDisksRequest{}
	var deleted bool
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List disks",
		Example: "  coppice ls\n  coppice ls --label task=42 --json\n  coppice ls --deleted",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if deleted {
				return a.listDeleted(cmd.Context(), request.GetLabels())
			}
			response, err := a.client.ListDisks(cmd.Context(), request)
			if err != nil {
				return err
			}
			list := result.DisksOf(response.GetDisks())
			return a.print(list, func(p page) {
				p.row("NAME", "KIND", "SIZE", "USED", "CHECKPOINTS", "ORIGIN", "CREATED", "EXPIRES", "LABELS")
				for _, d := range list.Disks {
					limit := "-"
					if d.Size > 0 {
						limit = bytesText(d.Size)
					}
					p.row(d.Name, d.Kind, limit, bytesText(d.Used), d.Checkpoints, orDash(d.Origin),
						humanize.Time(d.Created),
						expiryText(d.Expires), orDash(labelsText(d.Labels)))
				}
			})
		},
	}
	cmd.Flags().StringArrayVarP(&request.Labels, "label", "l", nil,
		"only disks with the label `KEY[=VALUE]`; repeat it to need several")
	cmd.Flags().BoolVar(&deleted, "deleted", false, "list the deleted disks and checkpoints that can still be restored")
	return a.takes(cmd)
}

func (a *app) resize() *cobra.Command {
	var shrink bool
	cmd := &cobra.Command{
		Use:   "resize DISK SIZE",
		Short: "Change a disk's size",
		Long: `Sets a block disk's size. NBD clients see it when they next connect.
For a files disk, it sets the most data that the disk may hold; 0 removes the limit.`,
		Example: "  coppice resize vm 40GiB\n  coppice resize work 5G",
		RunE: func(cmd *cobra.Command, args []string) error {
			var to size
			if err := to.Set(args[1]); err != nil {
				return err
			}
			request := &coppicev1.ResizeDiskRequest{Name: args[0], Size: int64(to), Shrink: shrink}
			response, err := a.client.ResizeDisk(cmd.Context(), request)
			if err != nil {
				return advise(err, connect.CodeOutOfRange, "pass --shrink if that is what you want")
			}
			d := result.DiskOf(response.GetDisk())
			return a.print(d, func(p page) { p.linef("%s is now a %s.", d.Name, diskSummary(d)) })
		},
	}
	cmd.Flags().BoolVar(&shrink, "shrink", false,
		"allow a block disk to get smaller, discarding what lies past its new end")
	return a.takes(cmd, diskArg, sizeArg)
}
