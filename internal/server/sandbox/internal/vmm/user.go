package vmm

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// firstUser starts a range of ids that distributions leave unused.
const firstUser = 1_900_000_000

// userFor returns a user id for the VMM of a disk. No other VMM on the machine has that id, since none has its disk.
func userFor(disk string) (id int, device uint64, err error) {
	var node unix.Stat_t
	err = unix.Stat(disk, &node)
	return firstUser + int(unix.Minor(node.Rdev)), node.Rdev, err
}

// credential returns what a VMM runs as: its own user and group, and only those other groups that it needs in order to
// open some devices.
func credential(user int, devices ...string) (*syscall.Credential, error) {
	const groupMayUse, anyoneMayUse = 0o060, 0o006
	c := &syscall.Credential{Uid: uint32(user), Gid: uint32(user)}
	for _, device := range devices {
		var node unix.Stat_t
		if err := unix.Stat(device, &node); err != nil {
			return nil, &os.PathError{Op: "stat", Path: device, Err: err}
		}
		switch {
		case node.Mode&anyoneMayUse == anyoneMayUse:
		case node.Mode&groupMayUse == groupMayUse:
			c.Groups = append(c.Groups, node.Gid)
		default:
			return nil, fmt.Errorf("a VMM does not run as root, and only root may use %[1]s; "+
				"give that a group, as distributions do: chgrp kvm %[1]s && chmod g+rw %[1]s", device)
		}
	}
	return c, nil
}
