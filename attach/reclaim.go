package attach

import (
	"context"
	"path/filepath"
	"sync"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// This file clears up after attachments that have failed, or whose processes have died.

// reclaiming is held through reclaim, so that a new attachment waits for a disk that another goroutine is freeing.
var reclaiming sync.Mutex

// reclaim removes what dead attachments have left, unless it is in use. It leaves their mounts in place, except for one
// at dir. Writes to a dead mount fail, but with the mount gone they would land unnoticed in the directory below it.
func reclaim(ctx context.Context, c *client.Client, dir string) {
	reclaiming.Lock()
	defer reclaiming.Unlock()
	for _, f := range folders() {
		if f.lock() == nil {
			info, _ := f.read() // If it cannot be read, it is not known to be in the way.
			inTheWay := dir != "" && info.Dir == dir
			_, _ = f.clear(ctx, c, inTheWay, inTheWay) // A later attachment tries again.
		}
	}
}

// displace detaches a live process's attachment at dir, if that has failed or somebody has just unmounted it.
func displace(ctx context.Context, c *client.Client, dir string) {
	for _, f := range folders() {
		info, err := f.read()
		if err != nil || info.Dir != dir {
			continue
		}
		// If any of this fails, the attachment is still in the way, and the caller says so.
		info, err = describeMethod.Call(ctx, f.path, controlSocket, struct{}{})
		if err == nil && (info.Error != "" || !info.IsMounted()) {
			_, _ = Detach(ctx, c, info.Device, info.Error != "")
		}
	}
}

// clear removes a dead attachment's device and ends its lease. The caller has locked the folder, and clear unlocks it.
func (f *folder) clear(ctx context.Context, c *client.Client, unmount, force bool) (Info, error) {
	info, _ := f.read() // Without the info, the lease expires by itself.
	ref, _ := vfs.ParseRef(info.Ref)
	// The client may be for another server or token. The folder then stays for one that can end the lease.
	leased := f.sinceFoundDead() < vfs.LeaseTime && !remote.Abandon(ctx, c.DialMount, ref, f.lease)
	err := f.clearDevice(unmount && info.Dir != "", force)
	if err == nil {
		_, err = mountpoint.ClearDead(filepath.Dir(f.image()))
	}
	if err != nil || leased {
		f.unlock()
	} else {
		f.remove()
	}
	return info, err
}

func (f *folder) clearDevice(unmount, force bool) error {
	d := f.findDevice()
	if d == "" {
		return nil
	}
	if d.driver() == "nbd" {
		// The requests that the process died with would wait for the kernel's timeout, and unmounting would wait for
		// them.
		if err := disconnectNBD(d); err != nil {
			return err
		}
	}
	for _, part := range d.withPartitions() {
		if unmount {
			part.thaw()
			if err := part.unmount(force); err != nil {
				return err
			}
		}
	}
	if f.owns(d) && !force {
		if err := d.requireIdle(); err != nil {
			return err
		}
	}
	return f.disconnect(d)
}
