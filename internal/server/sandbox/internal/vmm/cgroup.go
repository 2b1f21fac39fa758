package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// This file limits the CPU time of each VMM, with a cgroup beneath the one that this process is in.

const (
	// cgroupPrefix is followed by the VMM's process id.
	cgroupPrefix = "coppice-vm-"
	// cpuPeriodMicros is the time over which a limit is enforced.
	cpuPeriodMicros = 100_000
)

// cgroup is a directory in the hierarchy that has the CPU controller.
type cgroup struct {
	dir  string
	isV2 bool
}

// ownCgroup finds this process's cgroup, and removes from it the cgroups that a killed host has left.
var ownCgroup = sync.OnceValues(func() (cgroup, error) {
	self, err := procfs.Self()
	if err != nil {
		return cgroup{}, err
	}
	memberships, err := self.Cgroups()
	if err != nil {
		return cgroup{}, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return cgroup{}, err
	}
	own, err := findCgroup(memberships, mounts)
	if err == nil {
		own.removeLeftovers()
	}
	return own, err
})

// findCgroup prefers version 1, since a controller that is mounted there is missing from version 2.
func findCgroup(memberships []procfs.Cgroup, mounts []*mountinfo.Info) (cgroup, error) {
	i := slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, "cpu") })
	isV2 := i < 0
	if isV2 {
		i = slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return c.HierarchyID == 0 })
	}
	if i < 0 {
		return cgroup{}, errors.New("the kernel has no cgroups for CPU time")
	}
	for _, mount := range mounts {
		hasCPU := slices.Contains(strings.Split(mount.VFSOptions, ","), "cpu")
		if isV2 {
			hasCPU = mount.FSType == "cgroup2"
		}
		if within, err := filepath.Rel(mount.Root, memberships[i].Path); hasCPU && err == nil &&
			filepath.IsLocal(within) {
			return cgroup{filepath.Join(mount.Mountpoint, within), isV2}, nil
		}
	}
	return cgroup{}, errors.New("the server's cgroup is not mounted")
}

func (c cgroup) removeLeftovers() {
	children, _ := os.ReadDir(c.dir) // If it cannot be read, making a cgroup in it will say why.
	for _, child := range children {
		number, isOfVMM := strings.CutPrefix(child.Name(), cgroupPrefix)
		if pid, err := strconv.Atoi(number); isOfVMM && err == nil && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			_ = os.Remove(filepath.Join(c.dir, child.Name())) // This fails for one that is in use.
		}
	}
}

func (c cgroup) set(file, value string) error {
	return os.WriteFile(filepath.Join(c.dir, file), []byte(value), 0)
}

// limitCPU gives all the threads of a process so many CPUs' worth of time. Even if it fails, remove must be called once
// the process has ended.
func limitCPU(pid, cpus int) (remove func(), err error) {
	parent, err := ownCgroup()
	if err != nil {
		return func() {}, err
	}
	child := cgroup{filepath.Join(parent.dir, fmt.Sprint(cgroupPrefix, pid)), parent.isV2}
	remove = func() { _ = os.Remove(child.dir) } // If this fails, a later host removes it.
	if err := os.Mkdir(child.dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return remove, err
	}
	if err := child.setQuota(parent, cpus*cpuPeriodMicros); err != nil {
		return remove, err
	}
	return remove, child.set("cgroup.procs", strconv.Itoa(pid))
}

func (c cgroup) setQuota(parent cgroup, micros int) error {
	if c.isV2 {
		// The parent has the server in it, so it can give a controller only to children that are threaded.
		if err := c.set("cgroup.type", "threaded"); err != nil {
			return err
		}
		if err := parent.set("cgroup.subtree_control", "+cpu"); err != nil {
			return fmt.Errorf("enable the CPU controller, which under systemd needs Delegate=cpu: %w", err)
		}
		return c.set("cpu.max", fmt.Sprint(micros, " ", cpuPeriodMicros))
	}
	if err := c.set("cpu.cfs_period_us", strconv.Itoa(cpuPeriodMicros)); err != nil {
		return err
	}
	err := c.set("cpu.cfs_quota_us", strconv.Itoa(micros))
	if errors.Is(err, unix.EINVAL) { // A cgroup above has a lower limit, which applies to this one too.
		return nil
	}
	return err
}
