package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// mountTable is the node's mounts. Each stays, across restarts, until someone unmounts it.
type mountTable struct {
	disks   disks
	dataDir string
	log     *slog.Logger
	down    atomic.Int64 // the number of mounts that could not be restored after a restart

	mu     sync.Mutex
	mounts map[string]*mount // by canonical directory
	closed bool
}

type mount struct {
	spec *coppicev1.Mount
	live *fuse.Mount // nil if it could not be made again after a restart
}

func newMountTable(d disks, dataDir string, log *slog.Logger) *mountTable {
	return &mountTable{disks: d, dataDir: dataDir, log: log, mounts: map[string]*mount{}}
}

// restore clears the dead mounts of an earlier run and mounts them again. It then makes the wanted mounts, each of
// which replaces any earlier one at the same directory.
func (t *mountTable) restore(ctx context.Context, wanted []*coppicev1.Mount) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.updateDownCount()
	remembered, err := loadMounts(t.dataDir, t.log)
	if err != nil {
		return err
	}
	for _, spec := range slices.Backward(remembered) {
		if _, err := mountpoint.ClearDead(spec.GetDir()); err != nil {
			t.log.Warn("cannot clear a dead mount", "dir", spec.GetDir(), "error", err)
		}
		t.mounts[spec.GetDir()] = &mount{spec: spec}
	}
	for _, spec := range wanted {
		if spec.Dir, err = mountpoint.Canonical(spec.GetDir()); err != nil {
			return err
		}
	}
	for _, spec := range remembered {
		if slices.ContainsFunc(wanted, func(w *coppicev1.Mount) bool { return w.GetDir() == spec.GetDir() }) {
			continue
		}
		if err := t.add(ctx, spec); err != nil {
			spec.Error = err.Error()
			t.log.Error("cannot restore a mount", "ref", spec.GetRef(), "dir", spec.GetDir(), "error", err)
		}
	}
	for _, spec := range wanted {
		if err := t.disks.createIfMissing(ctx, spec); err != nil {
			return err
		}
		if err := t.add(ctx, spec); err != nil {
			return err
		}
	}
	return nil
}

// Mount is part of control.Node.
func (t *mountTable) Mount(ctx context.Context, request *coppicev1.Mount) (*coppicev1.Mount, error) {
	dir, err := canonical(request.GetDir())
	if err != nil {
		return nil, err
	}
	spec := proto.CloneOf(request)
	spec.Dir, spec.Error = dir, ""
	t.mu.Lock()
	defer t.mu.Unlock()
	return spec, t.add(ctx, spec)
}

func canonical(dir string) (string, error) {
	if !filepath.IsAbs(dir) {
		return "", fmt.Errorf("%w: the mount point %q is not an absolute path", engine.ErrInvalid, dir)
	}
	return mountpoint.Canonical(dir)
}

func (t *mountTable) add(ctx context.Context, spec *coppicev1.Mount) error {
	dir := spec.GetDir()
	ref, err := engine.ParseRef(spec.GetRef())
	if err != nil {
		return err
	}
	if err := t.checkFree(dir); err != nil {
		return err
	}
	spec.Tenant = cmp.Or(spec.GetTenant(), engine.DefaultTenant)
	spec.ReadOnly = spec.GetReadOnly() || ref.Checkpoint != ""
	open, err := t.disks.opener(ctx, spec, ref)
	if err != nil {
		return err
	}
	live, err := fuse.New(dir, open, fuse.Options{
		Source: ref.String(), Privileged: spec.GetPrivileged(), Log: t.log.With("dir", dir),
		OverFiles: t.mounts[dir] != nil, // Something may have written there while the server was down.
	})
	if err != nil {
		return err
	}
	if err := mountd.Disown(dir); err != nil {
		t.log.Warn("cannot clear an earlier mount's folder, whose process may answer this one's unmount",
			"dir", dir, "error", err)
	}
	m := &mount{spec, live}
	t.mounts[dir] = m
	t.save()
	t.log.Info("mounted", "ref", ref, "dir", dir)
	go func() {
		<-live.Done()
		t.mu.Lock()
		defer t.mu.Unlock()
		t.forget(m)
	}()
	return nil
}

func (t *mountTable) checkFree(dir string) error {
	dataDir, err := mountpoint.Canonical(t.dataDir)
	switch m := t.mounts[dir]; {
	case err != nil:
		return err
	case t.closed:
		return engine.ErrClosed
	case m != nil && m.live != nil:
		return fmt.Errorf("%s is %w: %s is mounted there", dir, engine.ErrBusy, m.spec.GetRef())
	case within(dataDir, dir) ||
		slices.ContainsFunc(engineFolders, func(name string) bool { return within(dir, filepath.Join(dataDir, name)) }):
		return fmt.Errorf("%w: a mount at %s would hide the server's own data", engine.ErrInvalid, dir)
	}
	return nil
}

var engineFolders = []string{"journal", "index", "ballast", "bucket", "cache", "scratch"}

func within(path, dir string) bool {
	rel, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(rel)
}

// Unmount is part of control.Node.
func (t *mountTable) Unmount(dir string, force bool) (*coppicev1.Mount, error) {
	dir, err := canonical(dir)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	m := t.mounts[dir]
	for _, moved := range t.mounts {
		if m == nil && moved.live != nil && moved.live.Dir() == dir {
			m = moved
		}
	}
	if m != nil {
		return m.spec, t.unmount(m, force)
	}
	dead, err := mountpoint.ClearDead(dir)
	if err != nil {
		return nil, err
	}
	if dead { // 'umount -f' leaves a busy mount in this state.
		return nil, fmt.Errorf(
			"%s is unmounted, but it had been cut off, so writes that were not synced may not be durable", dir)
	}
	return nil, fmt.Errorf("a mount of this server at %s was %w", dir, engine.ErrNotFound)
}

func (t *mountTable) unmount(m *mount, force bool) error {
	if m.live != nil {
		if err := m.live.Unmount(force); err != nil {
			return err
		}
	}
	t.forget(m)
	return nil
}

func (t *mountTable) forget(m *mount) {
	if dir := m.spec.GetDir(); t.mounts[dir] == m && !t.closed {
		delete(t.mounts, dir)
		t.save()
		t.log.Info("unmounted", "ref", m.spec.GetRef(), "dir", dir)
	}
}

// Removing is part of control.Node.
func (t *mountTable) Removing(tenant string, ref engine.Ref, remove func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := remove()
	if err != nil {
		return err
	}
	for _, m := range slices.Backward(t.sorted()) {
		name := m.spec.GetRef()
		if m.spec.GetTenant() == tenant &&
			(ref == engine.Ref{} || name == ref.String() || strings.HasPrefix(name, ref.String()+"@")) {
			err = errors.Join(err, t.unmount(m, true))
		}
	}
	return err
}

// sorted returns the mounts, with each one before those inside it.
func (t *mountTable) sorted() []*mount {
	return slices.SortedFunc(maps.Values(t.mounts), func(a, b *mount) int {
		return strings.Compare(a.spec.GetDir(), b.spec.GetDir())
	})
}

func (t *mountTable) specs() (specs []*coppicev1.Mount) {
	for _, m := range t.sorted() {
		specs = append(specs, m.spec)
	}
	return specs
}

func (t *mountTable) list() []*coppicev1.Mount {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.specs()
}

func (t *mountTable) updateDownCount() {
	t.down.Store(int64(len(slices.DeleteFunc(t.specs(), func(m *coppicev1.Mount) bool { return m.GetError() == "" }))))
}

// MountsDown is part of monitor.Node. It does not wait for a mount that is being made.
func (t *mountTable) MountsDown() int64 { return t.down.Load() }

// save records the mounts for the next start. It only logs a failure, because mounting must work on a full host disk so
// that files can be deleted.
func (t *mountTable) save() {
	t.updateDownCount()
	if err := saveMounts(t.dataDir, t.specs()); err != nil {
		t.log.Warn("cannot record the mounts, so a restart may not restore them as they are", "error", err)
	}
}

// close unmounts everything, and leaves it recorded for the next start.
func (t *mountTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	for _, m := range slices.Backward(t.sorted()) {
		if err := t.unmount(m, true); err != nil {
			t.log.Error("cannot unmount cleanly", "dir", m.spec.GetDir(), "error", err)
		}
	}
}
