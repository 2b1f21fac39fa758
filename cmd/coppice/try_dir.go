package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/vfs"
)

// warnOfOtherDisk warns if the working directory is on a different disk from the one that a try will roll back.
func (a *app) warnOfOtherDisk(ctx context.Context, disk string) {
	dir, err := unix.Getwd() // Unlike $PWD, this has no symbolic links in it.
	if err != nil {
		return
	}
	mount, _ := mountpoint.Holding(dir)
	if mount == nil {
		return
	}
	ref := mountedRef(ctx, mount)
	if ref != "" && ref != disk {
		fmt.Fprintf(os.Stderr, "coppice: warning: the working directory is on %s, and not on %s; "+
			"if the command fails, only %s is rolled back\n", ref, disk, disk)
	}
	if ref == disk && a.isOtherDiskOfSameName(ctx, mount, disk) {
		fmt.Fprintf(os.Stderr, "coppice: warning: the working directory is on another tenant's or server's %s; "+
			"if the command fails, that disk is not rolled back\n", disk)
	}
}

// isOtherDiskOfSameName reports whether a mount is known to be of a different disk that has the same name. A mount does
// not name its tenant, but it shows when its disk was created.
func (a *app) isOtherDiskOfSameName(ctx context.Context, mount *mountinfo.Info, disk string) bool {
	var stat unix.Stat_t
	err := unix.Lstat(filepath.Join(mount.Mountpoint, engine.DotDir, "checkpoints"), &stat)
	if err != nil || stat.Ino < uint64(vfs.FirstVirtual) {
		return false
	}
	response, err := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: disk})
	return err == nil && !response.GetDisk().GetCreated().AsTime().Equal(time.Unix(stat.Atim.Unix()))
}

// mountedRef returns the disk or the checkpoint that a mount shows, or "" if it shows neither or that is unknown.
func mountedRef(ctx context.Context, mount *mountinfo.Info) string {
	switch {
	case mount.FSType == "fuse."+mountpoint.Subtype:
		return mount.Source
	case !strings.HasPrefix(mount.Source, "/dev/nbd") && !strings.HasPrefix(mount.Source, "/dev/loop"):
		return ""
	}
	attachments, _ := attach.List(ctx)
	for _, attachment := range attachments {
		if attachment.Device == mount.Source {
			return attachment.Ref
		}
	}
	return ""
}
