package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
)

const (
	minSpace, comfortableSpace = 128 << 20, 2 << 30
	moveData                   = "give --data a directory on a local disk, such as ext4 or XFS"
)

// unsafeFileSystems describes the file systems that are unsafe for a data directory.
var unsafeFileSystems = map[int64]string{
	unix.TMPFS_MAGIC:           "tmpfs, which a reboot empties",
	unix.RAMFS_MAGIC:           "ramfs, which a reboot empties",
	unix.OVERLAYFS_SUPER_MAGIC: "an overlay, which goes with its container",
	unix.FUSE_SUPER_MAGIC:      "FUSE, whose fsync may do nothing",
	unix.NFS_SUPER_MAGIC:       "NFS, whose locks may not keep a second server out",
	unix.SMB2_SUPER_MAGIC:      "SMB, whose locks may not keep a second server out",
}

// checkData tests the data directory, or the nearest parent that exists. StoreErr, if set, is why the store there
// cannot be read.
func checkData(dataDir string, storeErr error) Finding {
	dir := dataDir
	var space unix.Statfs_t
	for errors.Is(unix.Statfs(dir, &space), fs.ErrNotExist) {
		dir = filepath.Dir(dir)
	}
	free := space.Bavail * uint64(space.Bsize)
	took, err := trySync(dir)
	switch left := fmt.Sprintf("%s has %s free", dataDir, humanize.IBytes(free)); {
	case errors.Is(err, fs.ErrPermission):
		return Finding{
			State:  Failed,
			Detail: "this user cannot write in " + dir,
			Fix:    "run as its owner, or choose another --data",
		}
	case space.Blocks > 0 && free < minSpace && !errors.Is(err, unix.EROFS) && !errors.Is(err, unix.ENOTDIR):
		return Finding{
			State:  Failed,
			Detail: left + ", so writes will soon be refused",
			Fix:    "free some space, or choose another --data",
		}
	case err != nil:
		return Finding{State: Failed, Detail: fmt.Sprintf("%s cannot hold data: %v", dataDir, err), Fix: moveData}
	case errors.Is(storeErr, engine.ErrNewerFormat):
		return Finding{
			State: Failed, Detail: storeErr.Error(), Fix: "run the release that last used it, or a later one",
		}
	case storeErr != nil:
		return Finding{
			State:  Failed,
			Detail: storeErr.Error(),
			Fix:    "restore that file, or keep this directory and take the bucket over from an empty one",
		}
	case unsafeFileSystems[space.Type] != "":
		return Finding{State: Warning, Detail: dataDir + " is on " + unsafeFileSystems[space.Type], Fix: moveData}
	case free < comfortableSpace:
		return Finding{State: Warning, Detail: left, Fix: "free some space, or choose another --data"}
	default:
		return passed("%s, and a write and sync took %v", left, took.Round(10*time.Microsecond))
	}
}

// trySync times a write and an fdatasync, like the journal's.
func trySync(dir string) (took time.Duration, err error) {
	f, err := os.CreateTemp(dir, ".coppice-doctor")
	if err != nil {
		return 0, err
	}
	defer f.Close()
	if err := os.Remove(f.Name()); err != nil {
		return 0, err
	}
	for range 2 { // The first write also allocates, so only the second is timed.
		began := time.Now()
		if _, err := f.WriteAt(make([]byte, 4<<10), 0); err != nil {
			return 0, err
		}
		if err := unix.Fdatasync(int(f.Fd())); err != nil {
			return 0, err
		}
		took = time.Since(began)
	}
	return took, nil
}
