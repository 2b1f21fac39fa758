package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/attach"
)

// This file makes the program a helper of mount(8), which is how fstab and systemd's mount units reach it.

// isMountHelper reports whether the program was run through a link such as /sbin/mount.coppice.
func isMountHelper(program string) bool { return strings.HasPrefix(filepath.Base(program), "mount.") }

var (
	// valueOptions are flags of 'coppice mount' that have the same name as an option.
	valueOptions = []string{"data", "tenant", "ca", "patience", "fs", "host-cache", "host-cache-size"}
	// switchOptions holds the flag for each option that has no value.
	switchOptions = map[string]string{
		"ro": "--read-only", "exclusive": "--exclusive", "privileged": "--privileged", "insecure": "--insecure",
		"noexec": "--noexec",
	}
	// ignoredOptions are for mount(8) itself, or say what every mount does by default.
	ignoredOptions = []string{
		"", "rw", "defaults", "auto", "noauto", "nofail", "_netdev", "comment", "nouser",
		"noatime", "relatime", "nosuid", "nodev", "exec", "async",
	}
)

// mountHelperArgs turns a helper's arguments into those of the mount command, and puts any token in the environment.
// It returns no arguments if there is nothing to do.
func mountHelperArgs(helperArgs []string) ([]string, error) {
	flags := pflag.NewFlagSet("mount.coppice", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	options := flags.StringArrayP("options", "o", nil, "")
	fake, sloppy := flags.BoolP("fake", "f", false, ""), flags.BoolP("sloppy", "s", false, "")
	flags.BoolP("no-mtab", "n", false, "")
	flags.BoolP("verbose", "v", false, "")
	flags.StringP("types", "t", "", "")
	if err := flags.Parse(helperArgs); err != nil || flags.NArg() != 2 {
		return nil, errors.Join(err, errors.New("the command is 'mount -t coppice REF DIR -o OPTIONS'"))
	}
	args, servers := []string{"mount"}, []string(nil)
	for option := range strings.SplitSeq(strings.Join(*options, ","), ",") {
		switch name, value, _ := strings.Cut(option, "="); {
		case name == "server":
			servers = append(servers, value)
		case name == "token-file":
			if err := useTokenFile(value); err != nil {
				return nil, err
			}
		case slices.Contains(valueOptions, name):
			args = append(args, "--"+name+"="+value)
		case switchOptions[option] != "":
			args = append(args, switchOptions[option])
		case !*sloppy && !slices.Contains(ignoredOptions, name) && !strings.HasPrefix(strings.ToLower(name), "x-"):
			return nil, fmt.Errorf("%q is not a mount option of Coppice; its options are server=, token-file=, ca=, "+
				"tenant=, data=, patience=, fs=, host-cache=, host-cache-size=, "+
				"ro, noexec, exclusive, privileged and insecure", name)
		}
	}
	if len(servers) > 0 {
		args = append(args, "--server="+strings.Join(servers, ","))
	}
	if *fake || isAttachedAt(flags.Arg(0), flags.Arg(1)) {
		return nil, nil
	}
	return append(append(args, "--"), flags.Args()...), nil
}

// isAttachedAt reports whether a disk's ext4 is mounted at dir already. 'mount -a' cannot tell, since the mount table
// names the device.
func isAttachedAt(ref, dir string) bool {
	all, _ := attach.List(context.Background()) // The mount command reports any error.
	return slices.ContainsFunc(all, func(info attach.Info) bool {
		return info.Ref == ref && info.Dir == dir && info.Error == "" && info.IsMounted()
	})
}

func useTokenFile(path string) error {
	token, err := readFile(path)
	if err != nil {
		return fmt.Errorf("read the token: %w", err)
	}
	if strings.TrimSpace(string(token)) == "" {
		return fmt.Errorf("the token file %s is empty", path)
	}
	return os.Setenv("COPPICE_TOKEN", string(token))
}
