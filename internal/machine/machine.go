// Package machine names the place from which a disk is written, so that a try can tell its own mount from others.
// It guards against mistakes, and proves nothing.
//
// A name has two parts: the running kernel's id, which containers on it share, and a name for one process's mounts.
package machine

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// Kernel returns the running kernel's id, which starts every name on this machine.
var Kernel = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without this file, all machines look alike.
	return strings.TrimSpace(string(id))
})

// Server returns the name of a server's own mounts. The node is empty outside a cluster.
func Server(node string) string { return Kernel() + "/server " + strconv.Quote(node) }

// IsServer reports whether a name is one that Server has returned, on any machine.
func IsServer(name string) bool {
	_, mounts, _ := strings.Cut(name, "/")
	return strings.HasPrefix(mounts, "server ")
}

// Mount returns the name of a mount that was made over the network.
func Mount(dir string) string { return Kernel() + "/mount " + strconv.Quote(dir) }

const mountHolder = "the mount at "

// Holder describes a mount for people, as "the mount at HOST:DIR on node NODE". The host and the node may be empty.
func Holder(host, dir, node string) string {
	if host != "" {
		dir = host + ":" + dir
	}
	if node != "" {
		dir += " on node " + node
	}
	return mountHolder + dir
}

var holderPattern = regexp.MustCompile(`(?s)^` + mountHolder + `(?:([^/]*):)?(/.*?)(?: on node [a-z0-9-]+)?$`)

// ParseHolder is the inverse of Holder. The directory is empty for anything but a mount.
func ParseHolder(holder string) (host, dir string) {
	if match := holderPattern.FindStringSubmatch(holder); match != nil {
		return match[1], match[2]
	}
	return "", ""
}
