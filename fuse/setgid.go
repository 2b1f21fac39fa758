package fuse

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/vfs"
)

// A session's DropSetID leaves the setgid bit of a file that its group cannot execute. Linux clears that bit too if the
// caller is outside the group, which only the caller's machine can know. A write that bypasses the page cache, such as
// an append, still leaves the bit: it grants nothing, and looking for it would cost each such write a request.

// setAttrAs makes a change through set, and then clears a setgid bit that the caller may not keep.
func (h *handler) setAttrAs(
	in *gofuse.InHeader, change vfs.AttrChange, set func(vfs.AttrChange) (vfs.Attr, error),
) (vfs.Attr, error) {
	if !change.DropSetID || in.Uid == 0 {
		return set(change)
	}
	var oldGID *uint32
	if change.GID != nil {
		old, err := h.fs.Stat(node(in))
		if err != nil {
			return old, err
		}
		oldGID = &old.GID
	}
	attr, err := set(change)
	if oldGID == nil {
		oldGID = &attr.GID
	}
	if err != nil || attr.IsDir() || attr.Mode&syscall.S_ISGID == 0 || isInGroup(in, *oldGID) {
		return attr, err
	}
	cleared, err := set(vfs.AttrChange{Mode: new(attr.Mode &^ (syscall.S_IFMT | syscall.S_ISGID))})
	if errors.Is(err, vfs.ErrProtected) { // The mode of an append-only file cannot be set.
		return attr, nil
	}
	return cleared, err
}

// isInGroup reports whether a request's caller is known to be in a group. The request names only the primary group.
func isInGroup(in *gofuse.InHeader, gid uint32) bool {
	if in.Gid == gid {
		return true
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", in.Pid)) // The caller may be in another PID namespace.
	_, groups, _ := strings.Cut(string(status), "\nGroups:")
	groups, _, _ = strings.Cut(groups, "\n")
	return slices.Contains(strings.Fields(groups), strconv.FormatUint(uint64(gid), 10))
}
