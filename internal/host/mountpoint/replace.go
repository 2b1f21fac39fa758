package mountpoint

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// moveMountBeneath is MOVE_MOUNT_BENEATH in linux/mount.h.
const moveMountBeneath = 0x200

// mountAttributes has fsmount(2)'s form of each flag that Replace takes.
var mountAttributes = map[uintptr]int{
	unix.MS_NOATIME: unix.MOUNT_ATTR_NOATIME, unix.MS_NOSUID: unix.MOUNT_ATTR_NOSUID,
	unix.MS_NODEV: unix.MOUNT_ATTR_NODEV, unix.MS_NOEXEC: unix.MOUNT_ATTR_NOEXEC,
	unix.MS_RDONLY: unix.MOUNT_ATTR_RDONLY,
}

// Replace mounts a FUSE file system beneath the mount at dir, and then removes that mount. So there is no moment at
// which dir leads to the folder beneath. The flags are those of mount(2). It needs root and Linux 6.5.
func Replace(dir, source string, options []string, flags uintptr) error {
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
	attributes := 0
	for flag, attribute := range mountAttributes {
		if flags&flag != 0 {
			attributes |= attribute
		}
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
