package store

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/machine"
)

// LocateOnHost says where a file is. For one that does not exist yet, it gives only the boot.
func LocateOnHost(path string) *record.Location {
	location := &record.Location{Boot: machine.Kernel()}
	var info unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &info) != nil {
		return location
	}
	location.Device, location.Inode = unix.Mkdev(info.Dev_major, info.Dev_minor), info.Ino
	if info.Mask&unix.STATX_BTIME != 0 { // A copy may be given the inode number of the file that it replaces.
		location.BornUnixNano = time.Unix(info.Btime.Sec, int64(info.Btime.Nsec)).UnixNano()
	}
	return location
}
