package engine_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/session"
	"github.com/coppicefs/coppice/vfs"
)

// Each writer has a disk with one file, and never writes one slot of it twice.
const simFile, slotBytes = "file", 700

func slotContent(disk string, slot int) []byte {
	return bytes.Repeat(fmt.Appendf(nil, "%s %d;", disk, slot), slotBytes)[:slotBytes]
}

// ack is a write, or a checkpoint, that a cluster has said is durable.
type ack struct {
	disk       string
	slot       int
	checkpoint bool // It is named for the slot, and was made after the slot's write.
	by         *simLife
	// safe is set once no restore from a bucket may lose it. That is so once the tenant has been served elsewhere.
	safe, excused bool
}

// ledger has a tenant's acknowledgements.
type ledger struct {
	mu   sync.Mutex
	acks []*ack
}

// record must follow the acknowledgement at once. It ignores one from a server that had lost its power.
func (l *ledger) record(a ack, began int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !a.by.isAlive() {
		return
	}
	for _, earlier := range l.acks[:began] {
		earlier.safe = earlier.safe || earlier.by.cluster != a.by.cluster
	}
	l.acks = append(l.acks, &a)
}

func (l *ledger) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acks)
}

// excuse allows the loss of what a cluster, which is about to be restored, may not have flushed.
func (l *ledger) excuse(c *simCluster) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range l.acks {
		a.excused = a.excused || a.by.cluster == c && !a.safe
	}
}

// verify reads every acknowledged write back.
func (l *ledger) verify(ctx context.Context, a *engine.Access) error {
	contents := map[engine.Ref][]byte{}
	for _, ack := range l.acks {
		ref := engine.Ref{Disk: ack.disk}
		if ack.checkpoint {
			ref.Checkpoint = fmt.Sprint("slot-", ack.slot)
		}
		if ack.excused {
			continue
		}
		if contents[ref] == nil {
			content, err := readSimFile(ctx, a, ref)
			if err != nil {
				return fmt.Errorf("%s, which %s acknowledged, is lost: %w", ref, ack.by.cluster.name, err)
			}
			contents[ref] = content
		}
		rest := contents[ref][min(ack.slot*slotBytes, len(contents[ref])):]
		if !bytes.HasPrefix(rest, slotContent(ack.disk, ack.slot)) {
			return fmt.Errorf("write %d to %s, which %s acknowledged, is lost", ack.slot, ref, ack.by.cluster.name)
		}
	}
	return nil
}

func readSimFile(ctx context.Context, a *engine.Access, ref engine.Ref) ([]byte, error) {
	fs, err := a.Opener(ctx, ref, engine.OpenOptions{ReadOnly: true})(nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = fs.Close() }()
	file, err := openSimFile(fs, false)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(file, 0, 1<<30))
}

func openSimFile(fs vfs.FileSystem, writable bool) (vfs.File, error) {
	attr, err := fs.Lookup(engine.Root, simFile)
	if err != nil {
		return nil, err
	}
	return fs.Open(attr.Ino, writable)
}

func writeSlot(file vfs.File, disk string, slot int) error {
	if err := file.Write(slotContent(disk, slot), int64(slot)*slotBytes, engine.WriteOptions{}); err != nil {
		return err
	}
	return file.Sync()
}

// simWriter writes a slot now and then: often while a move is taking steps, and seldom while it waits.
type simWriter struct {
	*fleetSim
	rng  *rand.Rand
	disk string
	slot int

	pause     time.Duration
	lastSteps int64
}

func (w *simWriter) next() bool {
	w.pause = min(2*w.pause, 2*time.Second)
	if steps := w.steps.Load(); w.pause == 0 || steps-w.lastSteps > 2 && w.moving.Load() {
		w.pause = 4 * time.Millisecond
	}
	w.lastSteps = w.steps.Load()
	w.slot++
	select {
	case <-w.writing.Done():
		return false
	case <-time.After(w.pause + time.Duration(w.rng.Int64N(int64(w.pause)))):
		return true
	}
}

// writeDirectly offers each write to every cluster, whatever the routes say, and keeps its files open. So a cluster
// that takes a write when it should not has acknowledged one that is then lost.
func (w *simWriter) writeDirectly() {
	type handle struct {
		access *engine.Access
		file   vfs.File
	}
	open := map[*simLife]handle{}
	write := func(l *simLife) (err error) {
		h, began := open[l], w.ledger.count()
		if h.file == nil {
			if h.access, err = l.engine.Authenticate(w.token, ""); err != nil {
				return err
			}
			fs, err := h.access.Opener(w.ctx, engine.Ref{Disk: w.disk}, engine.OpenOptions{})(nil)
			if err != nil {
				return err
			}
			if h.file, err = openSimFile(fs, true); err != nil {
				return errors.Join(err, fs.Close())
			}
			open[l] = h
		}
		if err := writeSlot(h.file, w.disk, w.slot); err != nil {
			return err
		}
		w.ledger.record(ack{disk: w.disk, slot: w.slot, by: l}, began)
		if w.rng.IntN(16) > 0 {
			return nil
		}
		opts := engine.CheckpointOptions{Name: fmt.Sprint("slot-", w.slot)}
		if _, err := h.access.Checkpoint(w.ctx, w.disk, opts); err != nil {
			return err
		}
		w.ledger.record(ack{disk: w.disk, slot: w.slot, checkpoint: true, by: l}, began)
		return nil
	}
	for w.next() {
		for _, c := range w.clusters {
			if l := c.up(); l != nil && write(l) != nil {
				delete(open, l)
			}
		}
	}
}

// writeThroughMount uses a real remote session, which finds the tenant as a node would route it.
func (w *simWriter) writeThroughMount() {
	var server atomic.Pointer[simLife]
	var dials atomic.Int64
	dial := func(ctx context.Context) (net.Conn, error) {
		entry := w.clusters[dials.Add(1)%int64(len(w.clusters))].up()
		l, access, err := w.authenticateThrough(ctx, entry)
		if err != nil {
			return nil, err
		}
		server.Store(l)
		return w.network.connect(w.ctx, "", l, func(conn net.Conn) { _ = session.Serve(w.ctx, access, conn) })
	}
	opts := remote.Options{Ref: engine.Ref{Disk: w.disk}, Server: "the fleet", Patience: 10 * time.Minute}
	for w.next() {
		fs, err := remote.Opener(w.writing, dial, opts)(noKernel{})
		if err != nil {
			continue
		}
		file, err := openSimFile(fs, true)
		for err == nil && w.next() {
			began := w.ledger.count()
			if err = writeSlot(file, w.disk, w.slot); err == nil {
				w.ledger.record(ack{disk: w.disk, slot: w.slot, by: server.Load()}, began)
				w.mountAcks.Add(1)
			}
		}
		if err != nil && !w.mountMayFail.Load() {
			w.fail(fmt.Errorf("the mount failed at write %d: %w", w.slot, err))
		}
		_ = fs.Close() // It may have failed.
	}
}

// authenticateThrough asks a node for the token's route, and authenticates there.
func (s *fleetSim) authenticateThrough(ctx context.Context, entry *simLife) (*simLife, *engine.Access, error) {
	errDown := errors.New("the server is down")
	if entry == nil {
		return nil, nil, errDown
	}
	var stale string
	for range 2 {
		route, err := entry.fleet.RouteToken(ctx, s.token, stale)
		if errors.Is(err, engine.ErrBadToken) && !entry.isAlive() {
			err = errDown
		}
		if errors.Is(err, engine.ErrBadToken) && !s.mayHaveLeft(entry.cluster) {
			s.fail(fmt.Errorf("%s refused a good token", entry.cluster.name))
		}
		if err != nil {
			return nil, nil, err
		}
		if l := s.clusterNamed(route.Cluster.Name).up(); l != nil {
			if access, err := l.engine.Authenticate(s.token, ""); err == nil {
				return l, access, nil
			}
		}
		stale = route.Cluster.Name
	}
	return nil, nil, errDown
}

type noKernel struct{}

func (noKernel) InvalidateInode(engine.Ino)        {}
func (noKernel) InvalidateName(engine.Ino, string) {}

// mayHaveLeft reports whether a cluster that has been drained has been restarted since, and so may know of no fleet.
func (s *fleetSim) mayHaveLeft(c *simCluster) bool {
	drained := s.draining.Load()
	if drained == nil || drained.cluster != c || drained.isAlive() {
		return false
	}
	s.mountMayFail.Store(true)
	return true
}
