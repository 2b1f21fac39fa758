package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// hostCacheFlags say where a mount or a device keeps the data that it has read.
type hostCacheFlags struct {
	dir  string
	size size
}

func (f *hostCacheFlags) addTo(cmd *cobra.Command) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringVar(&f.dir, "host-cache", "", "with --server, keep data that has been read in this `directory`, "+
		"or only in memory if it is 'off' (default /var/cache/coppice for root, otherwise ~/.cache/coppice)")
	flags.Var(&f.size, "host-cache-size", "the most that the host cache holds (default a tenth of its disk, up to 10GiB)")
	fromEnvironment(flags)
	cmd.Flags().AddFlagSet(flags)
}

// hostCacheDir returns the folder that the flags choose, or an empty string for none. A server on this machine has the
// data on its disk already. The mount point is empty for a device.
func (a *app) hostCacheDir(f hostCacheFlags, mountPoint string) (string, error) {
	switch {
	case a.target.Server == "" || strings.EqualFold(strings.TrimSpace(f.dir), "off"):
		return "", nil
	case f.dir != "":
		return makeHostCacheDir(f.dir, mountPoint)
	case os.Geteuid() == 0:
		return "/var/cache/coppice", nil
	}
	if base, err := os.UserCacheDir(); err == nil {
		return filepath.Join(base, "coppice"), nil
	}
	return "", nil // The user has no home.
}

func makeHostCacheDir(given, mountPoint string) (string, error) {
	dir, err := absolute(given)
	if err != nil {
		return "", err
	}
	if within, err := filepath.Rel(mountPoint, dir); err == nil && filepath.IsLocal(within) {
		return "", usagef("--host-cache must not be inside the mount point")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", fmt.Errorf("--host-cache cannot be used: %w", err)
	}
	return dir, nil
}
