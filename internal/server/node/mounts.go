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

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// mountTable is the node's mounts. The host's daemon serves them, through the node's socket, so they outlast the node.
// Each stays in the table, across restarts, until someone unmounts it.
type mountTable struct {
	disks  disks
	config Config
	log    *slog.Logger
	down   atomic.Int64 // the number of mounts that nothing serves

	open      context.Context // ends when the node stops
	markClose context.CancelFunc

	mu     sync.Mutex
	mounts map[string]*mount // by canonical directory
}

type mount struct {
	spec *coppicev1.Mount
	// lease is that of its last session, or zero once that is known to have ended.
	lease uint64
	live  *mountd.Record // nil if nothing serves it
}

func newMountTable(d disks, config Config) *mountTable {
	t := &mountTable{disks: d, config: config, log: config.Log, mounts: map[string]*mount{}}
	t.open, t.markClose = context.WithCancel(context.Background())
	return t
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
	if err := t.checkFree(ctx, dir); err != nil {
		return err
	}
	complete(spec)
	if err := t.disks.checkMount(ctx, spec, ref); err != nil {
		return err
	}
	wanted := mountd.Spec{
		Ref: ref.String(), Dir: dir, Tenant: spec.GetTenant(), ReadOnly: spec.GetReadOnly(),
		Exclusive: spec.GetExclusive(), Force: spec.GetForce(), Privileged: spec.GetPrivileged(),
		NoExec:    spec.GetNoExec(),
		OverFiles: t.mounts[dir] != nil, // Something may have written there since the machine started.
		Patience:  t.config.MountPatience, TryKeys: engine.TriesOf(ctx), DataDir: t.config.DataDir,
	}
	if t.config.Cluster != nil {
		wanted.Node = t.config.Cluster.Node
	}
	live, err := mountd.MakeMount(ctx, mountd.MountRequest{Target: t.config.target(spec), Spec: wanted})
	if err != nil {
		return err
	}
	t.log.Info("mounted", "ref", ref, "dir", dir)
	t.adopt(spec, live)
	t.save()
	return nil
}

// complete fills in what a request for a mount leaves to be understood.
func complete(spec *coppicev1.Mount) {
	spec.Tenant = cmp.Or(spec.GetTenant(), engine.DefaultTenant)
	spec.ReadOnly = spec.GetReadOnly() || strings.Contains(spec.GetRef(), "@")
}

// target says how a mount reaches this node.
func (c Config) target(spec *coppicev1.Mount) client.Options {
	return client.Options{DataDir: c.DataDir, Tenant: spec.GetTenant()}
}

// adopt puts a mount that is being served in the table, and watches for its end.
func (t *mountTable) adopt(spec *coppicev1.Mount, live mountd.Record) {
	m := &mount{spec: spec, lease: live.Lease, live: &live}
	t.mounts[spec.GetDir()] = m
	go func() {
		live.AwaitEnd(t.open)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.noteEnd(m)
	}()
}

// noteEnd is for a mount that nothing serves any more. If it is still in the tree, nobody has unmounted it.
func (t *mountTable) noteEnd(m *mount) {
	if t.mounts[m.spec.GetDir()] != m || m.live == nil || t.open.Err() != nil {
		return
	}
	if whereIs(*m.live) == "" {
		t.forget(m)
		return
	}
	m.spec, m.live = proto.CloneOf(m.spec), nil // A status may be reading the spec.
	m.spec.Error = "the daemon that served it has ended"
	t.log.Error("a mount has failed; mount it again", "dir", m.spec.GetDir(), "cause", m.spec.GetError())
	t.endLease(t.open, m)
	t.save()
}

// whereIs returns the directory at which a mount is now, or "" if it has left the tree.
func whereIs(live mountd.Record) string {
	records, _ := mountd.List() // A mount table that cannot be read has no mount to keep.
	for dir, r := range records {
		if r.Lease == live.Lease {
			return dir
		}
	}
	return ""
}

func (t *mountTable) checkFree(ctx context.Context, dir string) error {
	if m := t.mounts[dir]; m != nil && m.live != nil && !m.live.IsServed(ctx) {
		t.noteEnd(m) // Its watcher may be waiting for the table.
	}
	dataDir, err := mountpoint.Canonical(t.config.DataDir)
	switch m := t.mounts[dir]; {
	case err != nil:
		return err
	case t.open.Err() != nil:
		return engine.ErrClosed
	case m != nil && m.live != nil && whereIs(*m.live) != "" && m.live.Err(ctx) == nil:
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
		if m == nil && moved.live != nil && whereIs(*moved.live) == dir {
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

// unmount forgets the mount if it has left the tree, even if its last writes may be lost.
func (t *mountTable) unmount(m *mount, force bool) error {
	ctx, dir := context.Background(), m.spec.GetDir()
	err := mountd.ErrNotServed
	if m.live != nil {
		err = m.live.Unmount(ctx, force)
	}
	if errors.Is(err, mountd.ErrNotServed) {
		err = nil
		if dead, found := mountd.Find(dir); found && dead.DataDir == t.config.DataDir {
			_, err = mountd.Unmount(ctx, &coppicev1.UnmountRequest{Dir: dir, Force: force})
		}
		t.endLease(ctx, m)
	}
	if err == nil || connect.CodeOf(err) == connect.CodeDataLoss {
		t.forget(m)
	}
	return err
}

func (t *mountTable) forget(m *mount) {
	if dir := m.spec.GetDir(); t.mounts[dir] == m && t.open.Err() == nil {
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
			// The writes that it may have lost were to what has been removed.
			if failure := t.unmount(m, true); connect.CodeOf(failure) != connect.CodeDataLoss {
				err = errors.Join(err, failure)
			}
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
	if err := saveMounts(t.config.DataDir, t.sorted()); err != nil {
		t.log.Warn("cannot record the mounts, so a restart may not restore them as they are", "error", err)
	}
}
