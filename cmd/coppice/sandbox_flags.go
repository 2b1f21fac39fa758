package main

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/coppicefs/coppice/internal/server/sandbox"
)

// sandboxFlags are the flags of serve that describe its sandboxes' host.
type sandboxFlags struct {
	opts   sandbox.Options
	memory size
	off    bool
}

func (s *sandboxFlags) addTo(flags *pflag.FlagSet) {
	flags.BoolVar(&s.off, "no-sandboxes", false, "run no sandboxes")
	flags.Var(&s.memory, "sandbox-memory",
		"the limit on the total memory of running sandboxes (default 3/4 of the machine's)")
	flags.StringVar(&s.opts.Runtime, "sandbox-runtime", "",
		"the default --runtime of sandboxes and templates, by its `name`")
	flags.StringVar(&s.opts.Kernel, "sandbox-kernel", "", "the `file` of their default --kernel")
	flags.StringVar(&s.opts.Initrd, "sandbox-initrd", "", "the `file` of the initrd that goes with that kernel")
	flags.StringVar(&s.opts.QEMU, "qemu", "", "the `program` for sandboxes on QEMU (default qemu-system-x86_64)")
	flags.StringVar(&s.opts.Firecracker,
		"firecracker", "", "the `program` for sandboxes on Firecracker (default firecracker)")
	flags.StringVar(&s.opts.Jailer, "jailer", "",
		"run Firecracker through this jailer `program`, or none (default the one beside it or on PATH)")
	flags.BoolVar(&s.opts.VMMAsRoot, "vmm-as-root", false,
		"run Firecracker as root if it has no jailer, and QEMU if it is given a --device")
}

// options returns the sandbox host's options, or nil if sandboxes are turned off.
func (s *sandboxFlags) options() (_ *sandbox.Options, err error) {
	s.opts.Memory = int64(s.memory)
	if s.off {
		return nil, nil
	}
	if !slices.Contains([]string{"", "firecracker", "qemu"}, s.opts.Runtime) {
		return nil, usagef("--sandbox-runtime must be firecracker or qemu, not %.40q", s.opts.Runtime)
	}
	for _, path := range []*string{&s.opts.Kernel, &s.opts.Initrd} {
		if *path == "" {
			continue
		}
		if _, err := os.Stat(*path); err != nil {
			return nil, fmt.Errorf("the sandboxes' default kernel or initrd: %w", err)
		}
		if *path, err = absolute(*path); err != nil {
			return nil, err
		}
	}
	for _, program := range []*string{&s.opts.QEMU, &s.opts.Firecracker, &s.opts.Jailer} {
		if strings.Contains(*program, "/") && err == nil {
			*program, err = absolute(*program)
		}
	}
	return &s.opts, err
}
