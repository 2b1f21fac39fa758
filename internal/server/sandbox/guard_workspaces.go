package sandbox

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file is the part of the guard that concerns files disks. Nothing on such a disk says who mounts it, so the guard
// looks through the tenant's records.

// workspaceUse is a request's ref, with a sandbox or a template whose stored memory needs it.
type workspaceUse struct {
	ref engine.Ref
	rec *record.Record
	// kept names the sandbox's checkpoint, if the ref is part of one.
	kept string
	// isVisible is set if the caller may know of the sandbox.
	isVisible bool
}

// vetWorkspace calls check for each use of a ref of a files disk, except that of the sandbox named ignored.
func (g *Guard) vetWorkspace(
	ctx context.Context, caller *engine.Access, ref engine.Ref, ignored string, check func(workspaceUse) error,
) error {
	names, err := g.mounters.of(ctx, g.records, caller.Tenant(), ref.Disk)
	if err != nil {
		return errUnknownUse(ref, err)
	}
	for _, name := range names {
		if name == ignored {
			continue
		}
		use, err := g.findUse(ctx, key{caller.Tenant(), name}, ref)
		if err := ignoreCode(connect.CodeNotFound, err); err != nil {
			return errUnknownUse(ref, err)
		}
		if use == nil {
			continue
		}
		_, err = caller.Disk(ctx, name)
		use.isVisible = err == nil
		if err := check(*use); err != nil {
			return err
		}
	}
	return nil
}

// findUse returns nil if a sandbox does not need a ref. It fails with CodeNotFound if the sandbox, or what it needed,
// has gone already.
func (g *Guard) findUse(ctx context.Context, k key, ref engine.Ref) (*workspaceUse, error) {
	rec, err := g.records.load(ctx, k)
	if err != nil {
		return nil, err
	}
	needs := workspaceNeeds(rec)
	at := slices.IndexFunc(needs, func(n workspaceNeed) bool {
		return n.ref == ref.String() || diskOfRef(n.ref) == ref.String()
	})
	if at < 0 {
		return nil, nil
	}
	store, err := g.operator(k.tenant)
	if err != nil {
		return nil, err
	}
	defer store.Close()
	if err := requireSame(ctx, store, k.name, rec.GetSandbox().GetCreated()); err != nil {
		return nil, err
	}
	if err := requireSame(ctx, store, needs[at].ref, needs[at].created); err != nil {
		return nil, err
	}
	return &workspaceUse{ref: ref, rec: rec, kept: needs[at].kept}, nil
}

func diskOfRef(ref string) string {
	disk, _, _ := strings.Cut(ref, "@")
	return disk
}

// workspaceNeed is a files disk or a checkpoint of one.
type workspaceNeed struct {
	ref     string
	created *timestamppb.Timestamp
	kept    string
}

// workspaceNeeds lists what a sandbox's stored memory needs: its workspaces, and then their checkpoints.
func workspaceNeeds(rec *record.Record) (needs []workspaceNeed) {
	if rec.GetSnapshot() == nil && len(rec.GetCheckpoints()) == 0 {
		return nil
	}
	refAt := map[string]string{}
	for _, w := range rec.GetSandbox().GetWorkspaces() {
		refAt[w.GetPath()] = w.GetRef()
		needs = append(needs, workspaceNeed{w.GetRef(), rec.GetWorkspaceDisks()[w.GetPath()].GetCreated(), ""})
	}
	add := func(snapshot *record.Snapshot, kept string) {
		for _, saved := range snapshot.GetWorkspaces() {
			// A fork's first snapshot names its parent's checkpoints, which are the parent's to remove.
			if diskOfRef(saved.GetCheckpoint()) == refAt[saved.GetPath()] {
				needs = append(needs, workspaceNeed{saved.GetCheckpoint(), saved.GetCheckpointCreated(), kept})
			}
		}
	}
	for name, snapshot := range rec.GetCheckpoints() {
		add(snapshot, name)
	}
	add(rec.GetSnapshot(), "")
	return needs
}

func (u workspaceUse) vetRemoval() error {
	if !u.isVisible {
		return advised("%s is needed by the stored memory of a sandbox; pass --force to remove it all the same", u.ref)
	}
	return advised("%s is needed by the stored memory of %s; first use '%s', or pass --force",
		u.ref, ownerOf(u.rec), u.release())
}

// vetExpiry lets a sandbox's workspace have a time to live, as it may have had before it was mounted.
func (u workspaceUse) vetExpiry() error {
	if u.ref.Checkpoint == "" && u.rec.GetTemplateName() == "" {
		return nil
	}
	if !u.isVisible {
		return advised("%s is needed by the stored memory of a sandbox, so it cannot expire", u.ref)
	}
	return advised("%s is needed by the stored memory of %s, so it cannot expire", u.ref, ownerOf(u.rec))
}

// release returns the command after which the ref is no longer needed.
func (u workspaceUse) release() string {
	name := u.rec.GetSandbox().GetName()
	switch {
	case u.rec.GetTemplateName() != "":
		return "coppice template rm " + u.rec.GetTemplateName()
	case u.kept != "":
		return "coppice sandbox rm " + name + "@" + u.kept
	case len(u.rec.GetCheckpoints()) == 0:
		return "coppice sandbox stop " + name
	}
	return "coppice sandbox rm " + name
}

// mounters remembers which disks each record mounts, so that a search reads only the records that have changed.
type mounters struct {
	mu       sync.Mutex
	byTenant map[string]map[string]mounter // by name; an inner map is replaced, and never modified
}

type mounter struct {
	modified time.Time // that of the record
	disks    []string
}

// of returns, in order, the names of the sandboxes and templates that mount a disk or one of its checkpoints.
func (m *mounters) of(ctx context.Context, r *records, tenant, disk string) ([]string, error) {
	files, err := r.listFiles(ctx, tenant)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	before := m.byTenant[tenant]
	m.mu.Unlock()
	now := map[string]mounter{}
	for _, file := range files {
		name, isRecord := strings.CutSuffix(string(file.GetName()), recordSuffix)
		if !isRecord {
			continue
		}
		known, modified := before[name], file.GetModified().AsTime()
		if !known.modified.Equal(modified) {
			if known.disks, err = mountedDisks(ctx, r, key{tenant, name}); err != nil {
				return nil, fmt.Errorf("read the record of a sandbox: %w", err)
			}
		}
		now[name] = mounter{modified, known.disks}
	}
	m.mu.Lock()
	m.byTenant[tenant] = now
	if len(now) == 0 {
		delete(m.byTenant, tenant)
	}
	m.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(now)), func(name string) bool {
		return !slices.Contains(now[name].disks, disk)
	}), nil
}

// mountedDisks returns none for a record that is damaged, which must not keep every other disk from being removed.
func mountedDisks(ctx context.Context, r *records, k key) (disks []string, err error) {
	rec, err := r.load(ctx, k)
	for _, w := range rec.GetSandbox().GetWorkspaces() {
		disks = append(disks, diskOfRef(w.GetRef()))
	}
	return disks, ignoreCode(connect.CodeDataLoss, err)
}
