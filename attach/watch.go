package attach

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/vfs"
)

// Each attachment is polled every watchInterval, or less often if the process's polls would be closer than watchGap.
const watchInterval, watchGap = 250 * time.Millisecond, 2 * time.Millisecond

var watched atomic.Int64

// watch polls for changes from outside. It ends an attachment whose ext4 or device has been removed, and finishes a
// resize.
func (a *Attachment) watch() {
	(*sizeWatcher)(a).InvalidateInode(vfs.Ino(a.image.Load())) // The disk may have been resized meanwhile.
	watched.Add(1)
	defer watched.Add(-1)
	for ; !a.isDone(); time.Sleep(max(watchInterval, watchGap*time.Duration(watched.Load()))) {
		if a.folder.owns(a.device) && (a.ext4 == "" || a.ext4.hasExt4Mounted()) {
			a.resize()
		} else if err := a.Detach(false); err != nil && !errors.Is(err, vfs.ErrBusy) {
			a.opts.Log.Error("the attachment was removed from outside", "error", err)
		}
	}
}

// resize gives the device, and any ext4, the size that the disk was last seen to have.
func (a *Attachment) resize() {
	if a.size.Load() == a.resized.Load() {
		return
	}
	a.deviceMu.Lock()
	defer a.deviceMu.Unlock()
	size := a.size.Load()
	if a.isDone() || !a.folder.owns(a.device) || size == a.resized.Load() {
		return
	}
	err := a.driver.resize(size)
	if err == nil && a.device.number("size")*sectorSize != size {
		return
	}
	if err == nil && a.ext4 == a.device && !a.info.ReadOnly {
		_, err = run("resize2fs", a.device.path())
	}
	a.resized.Store(size)
	if err != nil {
		a.opts.Log.Error("cannot follow the disk's new size", "device", a.info.Device, "error", err)
	}
}

// sizeWatcher is the session's vfs.Cache. The server waits for it, so the device has grown by the time that a resize of
// the disk returns.
type sizeWatcher Attachment

func (w *sizeWatcher) InvalidateName(vfs.Ino, string) {} // The names on a block disk never change.

func (w *sizeWatcher) InvalidateInode(ino vfs.Ino) {
	if cache := w.fuseCache.Load(); cache != nil {
		(*cache).InvalidateInode(ino)
	}
	if uint64(ino) != w.image.Load() {
		return
	}
	w.sizeMu.Lock()
	defer w.sizeMu.Unlock()
	if image, err := w.session.Stat(ino); err == nil { // If Stat fails, so has the device.
		w.size.Store(image.Size / sectorSize * sectorSize)
		(*Attachment)(w).resize()
	}
}
