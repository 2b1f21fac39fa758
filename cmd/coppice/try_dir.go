package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// warnOfOtherDisk warns if the working directory is on another disk than the one that a try will roll back.
func warnOfOtherDisk(ctx context.Context, disk string) {
	dir, err := unix.Getwd() // Unlike $PWD, this has no symbolic links in it.
	if err != nil {
		return
	}
	if ref := refAt(ctx, dir); ref != "" && ref != disk {
		fmt.Fprintf(os.Stderr, "coppice: warning: the working directory is on %s, and not on %s; "+
			"if the command fails, only %s is rolled back\n", ref, disk, disk)
	}
}

// refAt returns the disk or the checkpoint that holds a directory, or nothing if it is on neither or that is unknown.
func refAt(ctx context.Context, dir string) string {
	mount, _ := mountpoint.Holding(dir)
	switch {
	case mount == nil:
		return ""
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
