package mountpoint

import (
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// InUse reports whether anything would notice if the mount at dir were replaced by another: a process that has a file
// open or mapped or is working there, a mount inside it, or a bind mount of it such as a container's. It searches
// /proc, and asks nothing of the mount.
func InUse(dir string) bool {
	own, err := Top(dir)
	if own == nil {
		return err != nil
	}
	if _, above, _ := Locate(own); above != nil {
		return true
	}
	searched := map[string]bool{}                 // mount namespaces
	processes, _ := filepath.Glob("/proc/[0-9]*") // The pattern is well formed.
	for _, process := range processes {
		if uses(process, own) {
			return true
		}
		namespace, _ := os.Readlink(process + "/ns/mnt") // The process may have ended, or be another user's.
		if !searched[namespace] && hasBindMount(process, own) {
			return true
		}
		searched[namespace] = true
	}
	return false
}

func uses(process string, m *mountinfo.Info) bool {
	links := []string{"cwd", "root", "exe"}
	for _, folder := range []string{"fd", "map_files"} {
		entries, _ := os.ReadDir(filepath.Join(process, folder)) // The process may have ended, or be another user's.
		for _, entry := range entries {
			links = append(links, filepath.Join(folder, entry.Name()))
		}
	}
	for _, link := range links {
		var file unix.Statx_t
		err := unix.Statx(unix.AT_FDCWD, filepath.Join(process, link), unix.AT_STATX_DONT_SYNC, 0, &file)
		if err == nil && int(file.Dev_major) == m.Major && int(file.Dev_minor) == m.Minor {
			return true
		}
	}
	return false
}

// hasBindMount reports whether a process sees the mount's file system at another path.
func hasBindMount(process string, m *mountinfo.Info) bool {
	table, err := os.Open(process + "/mountinfo")
	if err != nil {
		return false
	}
	defer table.Close()
	found, _ := mountinfo.GetMountsFromReader(table, func(other *mountinfo.Info) (skip, stop bool) {
		return other.Major != m.Major || other.Minor != m.Minor || other.Mountpoint == m.Mountpoint, false
	})
	return len(found) > 0
}
