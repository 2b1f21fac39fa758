package mountpoint

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// moveMountBeneath is MOVE_MOUNT_BENEATH in linux/mount.h.
const moveMountBeneath = 0x200

// Replace mounts a FUSE file system beneath the mount at dir, and then removes that mount. So there is no moment at
// which dir leads to the folder beneath. It needs root and Linux 6.5.
func Replace(dir, source string, options []string, privileged bool) error {
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(config) }()
	for _, option := range append([]string{"source=" + source, "subtype=" + Subtype}, options...) {
		if name, value, hasValue := strings.Cut(option, "="); hasValue {
			err = unix.FsconfigSetString(config, name, value)
		} else {
			err = unix.FsconfigSetFlag(config, name)
		}
		if err != nil {
			return fmt.Errorf("set the option %s: %w", option, err)
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return err
	}
	attributes := unix.MOUNT_ATTR_NOATIME
	if !privileged {
		attributes |= unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	}
	mount, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attributes)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(mount) }()
	err = unix.MoveMount(mount, "", unix.AT_FDCWD, dir, unix.MOVE_MOUNT_F_EMPTY_PATH|moveMountBeneath)
	if err != nil {
		return err
	}
	return Unmount(dir, true)
}
