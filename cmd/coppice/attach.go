package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

func (a *app) attach() *cobra.Command {
	var opts attach.Options
	flags := remoteFlags{patience: duration{Duration: attach.DefaultPatience}}
	cmd := &cobra.Command{
		Use:   "attach REF",
		Short: "Attach a block disk as a device on this machine",
		Long: `Makes a block disk a device, and prints its path: /dev/nbdN, or /dev/loopN where the kernel has no
NBD. A checkpoint is read-only, and a disk has one writer at a time. It needs root.

The host's daemon serves the device. While the server restarts or a cluster changes its leader,
I/O pauses and then continues. A checkpoint includes writes that were still in this machine's cache.`,
		Example: "  device=$(coppice attach vm-1)\n  coppice attach vm-1@before-upgrade",
		RunE: func(cmd *cobra.Command, args []string) error {
			opts.Patience = flags.patience.Duration
			if opts.Patience <= 0 {
				return usagef("--patience must be more than zero")
			}
			return a.attachWith(cmd.Context(), args[0], opts, flags)
		},
	}
	cmd.Flags().BoolVar(&opts.ReadOnly, "read-only", false, "attach read-only, which leaves the disk free for a writer")
	cmd.Flags().BoolVar(&opts.Force, "force", false, "disconnect any other writer of the disk")
	cmd.Flags().BoolVar(&flags.foreground, "foreground", false,
		"serve the device from this process until it is detached")
	cmd.Flags().Var(&flags.patience, "patience",
		"how long a request may wait for a server or its bucket before the device fails")
	flags.cache.addTo(cmd)
	return a.takes(cmd, refArg)
}

// mountFS runs 'coppice mount --fs'.
func (a *app) mountFS(cmd *cobra.Command, fs string, spec *coppicev1.Mount, flags remoteFlags) error {
	if !strings.EqualFold(strings.TrimSpace(fs), "ext4") {
		return usagef("--fs supports only ext4; for another file system, use 'coppice attach' and mount the device")
	}
	if isURL(spec.GetRef()) || cmd.Flags().Changed("refresh") {
		return usagef("--fs is only for block disks; mount a bucket without it")
	}
	opts := attach.Options{
		Dir: spec.GetDir(), ReadOnly: spec.GetReadOnly(), Force: spec.GetForce(), Privileged: spec.GetPrivileged(),
		NoExec: spec.GetNoExec(),
	}
	if cmd.Flags().Changed("patience") {
		opts.Patience = flags.patience.Duration
	}
	return a.attachWith(cmd.Context(), spec.GetRef(), opts, flags)
}

func (a *app) attachWith(ctx context.Context, ref string, opts attach.Options, flags remoteFlags) (err error) {
	opts.CacheSize = int64(flags.cache.size)
	if opts.CacheDir, err = a.hostCacheDir(flags.cache, opts.Dir); err != nil {
		return err
	}
	var info attach.Info
	var held *attach.Attachment
	if !flags.foreground {
		info, err = mountd.AttachDevice(ctx, mountd.DeviceRequest{Target: a.target, Ref: ref, Options: opts})
	} else {
		debug.SetGCPercent(100)
		kernel.MarkAsFlusher()
		ctx, opts.Log = untilSignal(ctx), a.logger(slog.LevelInfo)
		held, err = attach.Attach(ctx, a.client, ref, opts)
		if err == nil {
			info = held.Info()
		}
	}
	if errors.Is(err, errs.ErrExclusive) {
		return fmt.Errorf("%w; unmount or detach that first, or pass --force", err)
	}
	if err != nil {
		return err
	}
	err = a.print(info, func(p page) {
		if info.Dir == "" {
			p.linef("%s", info.Device)
		} else {
			p.linef("Mounted %s at %s, through %s.", info.Ref, info.Dir, info.Device)
		}
	})
	if held == nil {
		return err
	}
	if err == nil {
		select {
		case <-ctx.Done():
		case <-held.Done():
		}
	}
	return errors.Join(err, held.Detach(true))
}

func (a *app) detach() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "detach DEVICE",
		Short: "Remove a device",
		Long: `Removes a device that attach made, and returns once everything written to it is durable. It refuses
while the device is in use, or no server answers. It needs neither a token nor --server.`,
		Example: "  coppice detach /dev/nbd0",
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := kernel.CheckAttach(); err != nil {
				return err
			}
			path, err := absolute(args[0])
			if err == nil {
				err = a.detachAt(cmd.Context(), path, force)
			}
			if errors.Is(err, attach.ErrNotAttached) {
				return fmt.Errorf("%w; 'coppice attachments' lists the devices", err)
			}
			return err
		},
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false,
		"detach even if it is in use (its users get errors) or no server answers (unsynced writes are lost)")
	return a.takes(cmd, pathArg)
}

func (a *app) detachAt(ctx context.Context, path string, force bool) error {
	info, err := attach.Detach(ctx, a.client, path, force)
	if errors.Is(err, engine.ErrBusy) && !force {
		return fmt.Errorf("%w; try again later, or pass --force", err)
	}
	if err != nil {
		return err
	}
	return a.print(info, func(p page) {
		if info.Dir == "" {
			p.linef("Detached %s from %s.", info.Ref, info.Device)
		} else {
			p.linef("Unmounted %s from %s.", info.Ref, info.Dir)
		}
	})
}

func (a *app) attachments() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "attachments",
		Short: "List this machine's devices",
		Long: "Lists the devices that attach and 'mount --fs' have made on this machine, " +
			"and says why any has failed.",
		Example: "  coppice attachments --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			all, err := attach.List(cmd.Context())
			if err != nil {
				return err
			}
			return a.print(map[string]any{"attachments": append([]attach.Info{}, all...)}, func(p page) {
				p.row("DEVICE", "REF", "MOUNT", "PID", "STATE")
				for _, info := range all {
					state := either(info.ReadOnly, "read-only", "writable")
					if info.Error != "" {
						state = "failed: " + info.Error
					}
					p.row(info.Device, info.Ref, orDash(info.Dir), strconv.Itoa(info.PID), state)
				}
			})
		},
	})
}
