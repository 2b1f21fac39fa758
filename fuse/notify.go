package fuse

import (
	"encoding/binary"
	"os"
	"reflect"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

// kernelCache passes the engine's invalidations on. They fail only for what the kernel does not hold.
type kernelCache Mount

func (k *kernelCache) InvalidateInode(ino vfs.Ino) {
	if server := k.server.Load(); server != nil {
		server.InodeNotify(uint64(ino), 0, 0)
	}
}

// InvalidateName has the kernel ask again at the name's next use. The library's EntryNotify would drop the name, even if it has
// not changed: getcwd would then fail below it, and whatever is mounted there would be unmounted. Before Linux 6.2 this does too.
func (k *kernelCache) InvalidateName(dir vfs.Ino, name string) {
	server := k.server.Load()
	if server == nil {
		return
	}
	notice := struct {
		gofuse.OutHeader
		gofuse.NotifyInvalEntryOut
	}{NotifyInvalEntryOut: gofuse.NotifyInvalEntryOut{Parent: uint64(dir), NameLen: uint32(len(name)), Flags: gofuse.EXPIRE_ONLY}}
	notice.Length, notice.Status = uint32(binary.Size(notice)+len(name)+1), -gofuse.NOTIFY_INVAL_ENTRY
	message, _ := binary.Append(nil, binary.NativeEndian, notice) // its size is fixed
	withDevice(server, func(fd int) { _, _ = syscall.Write(fd, append(append(message, name...), 0)) })
}

// withDevice reaches into the library for its descriptor of /dev/fuse, unless that has been closed.
func withDevice(server *gofuse.Server, use func(fd int)) {
	file := (*os.File)(reflect.ValueOf(server).Elem().FieldByName("fuseFD").Elem().FieldByName("file").UnsafePointer())
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
