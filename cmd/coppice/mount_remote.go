package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

type remoteFlags struct {
	foreground bool
	patience   duration
	cache      hostCacheFlags
}

func (a *app) mountRemotely(ctx context.Context, wanted *coppicev1.Mount, flags remoteFlags) (err error) {
	spec := mountd.Spec{
		Ref: wanted.GetRef(), Dir: wanted.GetDir(), Tenant: a.target.Tenant, ReadOnly: wanted.GetReadOnly(),
		Exclusive: wanted.GetExclusive(), Force: wanted.GetForce(), Privileged: wanted.GetPrivileged(),
		NoExec:   wanted.GetNoExec(),
		Patience: flags.patience.Duration, CacheSize: int64(flags.cache.size),
	}
	if spec.CacheDir, err = a.hostCacheDir(flags.cache, spec.Dir); err != nil {
		return err
	}
	if flags.foreground {
		err = a.serveMount(untilSignal(ctx), spec)
	} else {
		err = a.mountInDaemon(ctx, spec)
	}
	if errors.Is(err, errs.ErrExclusive) && spec.Exclusive {
		return fmt.Errorf("%w; unmount or detach that first, or pass --force", err)
	}
	return err
}

func (a *app) mountInDaemon(ctx context.Context, spec mountd.Spec) error {
	made, err := mountd.MakeMount(ctx, mountd.MountRequest{Target: a.target, Spec: spec})
	if err != nil {
		return err
	}
	return a.printMounted(ctx, made.Message())
}

// serveMount serves a mount until it is unmounted, or ctx ends. It fails unless every write to it is durable.
func (a *app) serveMount(ctx context.Context, spec mountd.Spec) error {
	debug.SetGCPercent(100)
	m, err := mountd.Serve(ctx, a.client, spec, a.logger(slog.LevelInfo))
	if err != nil {
		return err
	}
	if err = a.printMounted(ctx, m.Record().Message()); err == nil {
		select {
		case <-ctx.Done():
		case <-m.Done():
		}
	}
	return errors.Join(err, m.Unmount(true))
}
