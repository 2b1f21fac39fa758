package vmm

import (
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
)

func TestTheCgroupForCPUTimeIsFoundInEachLayout(t *testing.T) {
	unified := procfs.Cgroup{Path: "/system.slice/coppice.service"}
	v2 := &mountinfo.Info{FSType: "cgroup2", Root: "/", Mountpoint: "/sys/fs/cgroup"}
	got, err := findCgroup([]procfs.Cgroup{unified}, []*mountinfo.Info{v2})
	require.NoError(t, err)
	require.Equal(t, cgroup{"/sys/fs/cgroup/system.slice/coppice.service", true}, got)

	// A container on a host of version 1 has only its own part mounted.
	cpu := procfs.Cgroup{HierarchyID: 3, Controllers: []string{"cpu", "cpuacct"}, Path: "/docker/id"}
	got, err = findCgroup([]procfs.Cgroup{cpu, unified}, []*mountinfo.Info{
		v2,
		{FSType: "cgroup", Root: "/docker/id", Mountpoint: "/cpuset", VFSOptions: "rw,cpuset"},
		{FSType: "cgroup", Root: "/docker/other", Mountpoint: "/other", VFSOptions: "rw,cpu,cpuacct"},
		{FSType: "cgroup", Root: "/docker/id", Mountpoint: "/cpu", VFSOptions: "rw,cpu,cpuacct"},
	})
	require.NoError(t, err)
	require.Equal(t, cgroup{"/cpu", false}, got)

	_, err = findCgroup([]procfs.Cgroup{cpu, unified}, []*mountinfo.Info{v2})
	require.ErrorContains(t, err, "not mounted")
}
