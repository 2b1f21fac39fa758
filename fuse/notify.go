package fuse

import (
	"encoding/binary"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

// kernelCache is the vfs.Cache of a mount. It passes the session's invalidations on to the kernel.
type kernelCache Mount

// InvalidateInode has the kernel drop an inode's attributes and all of its pages.
func (k *kernelCache) InvalidateInode(ino vfs.Ino) {
	if dev := k.device.Load(); dev != nil {
		k.loop.handler.fs.forget(ino)
		dev.notify(inodeNotification(ino))
	}
}

// InvalidateName has the kernel look a name up again at its next use. Without EXPIRE_ONLY the kernel would drop the
// name even if it has not changed: getcwd would then fail below it, and whatever is mounted there would be unmounted.
// Kernels before Linux 6.2 ignore the flag, and do drop the name.
func (k *kernelCache) InvalidateName(dir vfs.Ino, name string) {
	if dev := k.device.Load(); dev != nil {
		dev.notify(nameNotification(dir, name))
	}
}

// Changed is part of vfs.Listener.
func (k *kernelCache) Changed(notices []vfs.Notice) { k.echo.add(notices) }

// expireAttrs has the kernel drop an inode's attributes, and keep its pages. That waits for no request, so a handler
// may call it.
func (d *device) expireAttrs(ino vfs.Ino) { d.notify(attrsNotification(ino)) }

func inodeNotification(ino vfs.Ino) []byte {
	return notification(gofuse.NOTIFY_INVAL_INODE, gofuse.NotifyInvalInodeOut{Ino: uint64(ino)}, "")
}

func attrsNotification(ino vfs.Ino) []byte {
	return notification(gofuse.NOTIFY_INVAL_INODE, gofuse.NotifyInvalInodeOut{Ino: uint64(ino), Off: -1}, "")
}

func nameNotification(dir vfs.Ino, name string) []byte {
	entry := gofuse.NotifyInvalEntryOut{Parent: uint64(dir), NameLen: uint32(len(name)), Flags: gofuse.EXPIRE_ONLY}
	return notification(gofuse.NOTIFY_INVAL_ENTRY, entry, name+"\x00")
}

// notification returns a header, a struct of fixed size, and then the suffix. The code is one of go-fuse's NOTIFY
// constants.
func notification(code int32, body any, suffix string) []byte {
	header := gofuse.OutHeader{Status: -code}
	header.Length = uint32(binary.Size(header) + binary.Size(body) + len(suffix))
	message := make([]byte, 0, header.Length)
	message, _ = binary.Append(message, binary.NativeEndian, header) // A struct of fixed size always encodes.
	message, _ = binary.Append(message, binary.NativeEndian, body)
	return append(message, suffix...)
}
