package node

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
)

// This file takes the node's mounts through a stop and the next start.

const (
	// reconnectTimeout is how long a start waits for a mount to come back. It may have to wait for others to replay.
	reconnectTimeout = engine.LeaseTime + 5*time.Second
	// settleTimeout is how long a stop waits for the mounts' writes. A mount keeps the rest for the next start.
	settleTimeout = 10 * time.Second
)

// restore takes back the mounts that have outlived the last run, and makes the others again. It then makes the wanted
// mounts, each of which replaces any different one at the same directory. The node's socket must be listening.
func (t *mountTable) restore(ctx context.Context, wanted []*coppicev1.Mount) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.updateDownCount()
	if err := t.load(ctx); err != nil {
		return err
	}
	for _, spec := range wanted {
		complete(spec)
		if spec.Dir, err = mountpoint.Canonical(spec.GetDir()); err != nil {
			return err
		}
	}
	if err := t.takeBack(ctx, wanted); err != nil {
		return err
	}
	for _, m := range t.sorted() {
		if m.live != nil || specAt(wanted, m.spec.GetDir()) != nil {
			continue
		}
		if err := t.add(ctx, m.spec); err != nil {
			m.spec.Error = err.Error()
			t.log.Error("cannot restore a mount", "ref", m.spec.GetRef(), "dir", m.spec.GetDir(), "error", err)
		}
	}
	return t.addWanted(ctx, wanted)
}

// load fills the table with the mounts of the last run, unless they belong to the original of a copied data directory.
func (t *mountTable) load(ctx context.Context) error {
	remembered, original, err := loadMounts(t.config.DataDir)
	if original != "" {
		t.log.Warn("this data directory is a copy, so the mounts of its original are not made", "original", original)
	}
	for _, m := range remembered {
		if original == "" {
			t.mounts[m.spec.GetDir()] = m
		} else if t.config.Cluster == nil { // In a cluster, the original may still be using the lease.
			t.endLease(ctx, m)
		}
	}
	return err
}

func specAt(specs []*coppicev1.Mount, dir string) *coppicev1.Mount {
	if i := slices.IndexFunc(specs, func(spec *coppicev1.Mount) bool { return spec.GetDir() == dir }); i >= 0 {
		return specs[i]
	}
	return nil
}

// addWanted makes the wanted mounts that are not there already. If one fails, it removes those that are new.
func (t *mountTable) addWanted(ctx context.Context, wanted []*coppicev1.Mount) error {
	var added []*mount
	for _, spec := range wanted {
		earlier := t.mounts[spec.GetDir()]
		if earlier != nil && earlier.live != nil && showsSame(earlier.spec, spec) {
			continue
		}
		err := t.disks.createIfMissing(ctx, spec)
		if err == nil {
			err = t.add(ctx, spec)
		}
		if err != nil {
			for _, m := range slices.Backward(added) {
				err = errors.Join(err, t.unmount(m, true))
			}
			return err
		}
		if earlier == nil {
			added = append(added, t.mounts[spec.GetDir()])
		}
	}
	return nil
}

func showsSame(a, b *coppicev1.Mount) bool {
	return a.GetTenant() == b.GetTenant() && a.GetRef() == b.GetRef() && a.GetReadOnly() == b.GetReadOnly() &&
		a.GetExclusive() == b.GetExclusive() && a.GetPrivileged() == b.GetPrivileged() &&
		a.GetNoExec() == b.GetNoExec()
}

// takeBack adopts this node's mounts that are still being served, unless they have failed or a wanted mount is to take
// their place. It ends the leases of all the others, which would keep their successors out.
func (t *mountTable) takeBack(ctx context.Context, wanted []*coppicev1.Mount) error {
	survivors, err := t.findSurvivors(ctx, wanted)
	if err != nil {
		return err
	}
	for _, m := range t.sorted() {
		if _, survives := survivors[m.spec.GetDir()]; !survives {
			t.endLease(ctx, m)
		}
	}
	waiting, cancel := context.WithTimeout(ctx, reconnectTimeout)
	defer cancel()
	for dir, live := range survivors {
		m := t.mounts[dir]
		err := live.AwaitServer(waiting)
		if err != nil && waiting.Err() == nil && !errors.Is(err, localrpc.ErrUnresponsive) {
			t.log.Warn("a mount has failed, so it is made again", "dir", dir, "error", err)
			t.closeMount(ctx, live)
			t.endLease(ctx, m)
			continue
		}
		t.adopt(m.spec, live)
		t.disks.awaitRollback(ctx, m.spec)
	}
	if len(t.mounts) > 0 {
		t.save()
		if err := mountd.UpgradeIfOlder(ctx); err != nil {
			t.log.Warn("the host's daemon still runs an earlier program; run 'coppice daemon upgrade'", "error", err)
		}
	}
	return ctx.Err()
}

// findSurvivors returns the mounts that may go on, by their directories in the table. It closes this node's others.
func (t *mountTable) findSurvivors(ctx context.Context, wanted []*coppicev1.Mount) (map[string]mountd.Record, error) {
	records, err := mountd.List()
	survivors := map[string]mountd.Record{}
	for _, live := range records {
		m, ours := t.mounts[live.Dir], live.DataDir == t.config.DataDir
		if !ours && (m == nil || m.lease != live.Lease) || !live.IsServed(ctx) {
			continue
		}
		if m == nil || m.lease != live.Lease { // The last run could not record it.
			m = &mount{spec: live.Message(), lease: live.Lease}
			m.spec.ReadOnly, m.spec.Force = live.ReadOnly, false
			t.mounts[live.Dir] = m
		}
		replacement := specAt(wanted, live.Dir)
		reachesUs := ours || isSameDir(live.DataDir, t.config.DataDir)
		if reachesUs && (replacement == nil || showsSame(replacement, m.spec)) {
			survivors[live.Dir] = live
		} else {
			t.closeMount(ctx, live)
		}
	}
	return survivors, err
}

func isSameDir(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func (t *mountTable) closeMount(ctx context.Context, live mountd.Record) {
	if err := live.Close(ctx); err != nil && !errors.Is(err, mountd.ErrNotServed) {
		t.log.Warn("a mount did not end cleanly", "dir", live.Dir, "error", err)
	}
}

// endLease frees the locks and the disk of a mount that nothing serves, and has the disk's report say how it ended.
func (t *mountTable) endLease(ctx context.Context, m *mount) {
	lease := m.lease
	m.lease = 0
	ref, refErr := engine.ParseRef(m.spec.GetRef())
	c, clientErr := client.New(t.config.target(m.spec))
	if lease == 0 || refErr != nil || clientErr != nil {
		return
	}
	end := remote.Abandon
	if os.Remove(mountd.CleanEndFile(t.config.DataDir, lease)) == nil {
		end = remote.SayGoodbye
	}
	end(ctx, c.DialMount, ref, lease) // If this fails, the lease expires by itself.
}

// close makes the mounts' writes durable, and leaves the mounts waiting for the next start.
func (t *mountTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.markClose()
	ctx, cancel := context.WithTimeout(context.Background(), settleTimeout)
	defer cancel()
	var settling sync.WaitGroup
	for _, m := range t.sorted() {
		if m.live == nil {
			continue
		}
		settling.Go(func() {
			if err := m.live.Settle(ctx); err != nil {
				t.log.Error("cannot make a mount's writes durable", "dir", m.spec.GetDir(), "error", err)
			}
			t.log.Info("the mount waits for the next start; 'coppice unmount' removes it", "dir", m.spec.GetDir())
		})
	}
	settling.Wait()
}
