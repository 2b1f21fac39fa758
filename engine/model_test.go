package engine

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
)

var (
	seeds     = flag.Uint64("seeds", 40, "how many histories the model test runs")
	firstSeed = flag.Uint64("first-seed", 0, "the model test's first seed")
	noBucket  = flag.Bool("no-bucket", false, "give no history a bucket; otherwise a fifth have none")
	ownBucket = flag.Bool("own-bucket", false, "give every history a tenant with its own bucket, and not a third")
)

// A history is random work on an engine and on a plain model, with power cuts, host errors,
// bucket errors, restarts, take-overs, restored backups, running copies and the loss of HEAD at any point. After each,
// the store must be a state that the model passed through, no older than the last acknowledged sync, or after a
// take-over flush. Check must find nothing.
// A seed fixes the work; which unsynced pages survive, and when Pebble compacts, vary from run to run.
func TestRandomHistoriesMatchTheModel(t *testing.T) {
	const shards = 4
	for shard := range uint64(shards) {
		t.Run(fmt.Sprint("shard ", shard), func(t *testing.T) {
			t.Parallel()
			for seed := *firstSeed + shard; seed < *firstSeed+*seeds; seed += shards {
				require.NoError(t, runHistory(seed, false), "seed %d", seed)
			}
		})
	}
}

func TestTheModelNoticesAMissingFdatasync(t *testing.T) {
	for seed := range uint64(100) { // One history notices only if the unsynced pages that it needs happen to be lost.
		if runHistory(seed, true) != nil {
			return
		}
	}
	t.Fatal("every history passed on a disk that ignores the journal's syncs")
}

// holesPunched counts the holes of all histories.
var holesPunched atomic.Int64

func TestTheModelPunchesHoles(t *testing.T) {
	before := holesPunched.Load()
	for seed := uint64(4); holesPunched.Load() == before; seed += 5 {
		require.Less(t, seed, uint64(100))
		require.NoError(t, runHistory(seed, false), "seed %d", seed)
	}
}

type modelStore map[Ref]*modelFS

func (m modelStore) describe() (lines []string) {
	for ref, fs := range m {
		lines = append(lines, fs.describe(ref.String())...)
	}
	slices.Sort(lines)
	return lines
}

type modelRun struct {
	rng         *rand.Rand
	host        *faultyHost
	e           *Engine
	net         *network
	folder      bool          // the bucket is in the data directory
	holes       *atomic.Int64 // counts the holes punched; nil if the host cannot punch
	key, oldKey []byte
	home        *network // the work is a tenant's, whose own bucket this is
	fallback    bool     // that tenant's data may wait in the server's bucket
	moved       bool     // the data directory is new
	salvage     bool     // the bucket may have lost its HEAD
	ancestry    ancestry
	backups     []backup

	model      modelStore
	states     []modelStore   // every state since the last start
	floor      int            // the oldest of them that a crash may leave
	flushable  []modelStore   // those that the bucket may hold, from earlier starts
	flushFloor int            // the oldest of states that it may hold
	lastWrite  map[string]int // by disk, an index of states
	names      int
	cursor     int
	trail      []string
	defrags    defragCounts
}

func runHistory(seed uint64, ignoreSyncs bool) error { return new(modelRun).run(seed, ignoreSyncs) }

func (h *modelRun) run(seed uint64, ignoreSyncs bool) error {
	*h = modelRun{rng: rand.New(rand.NewPCG(seed, 0)), states: []modelStore{{}}, folder: *noBucket || seed%5 == 4}
	if seed%7 != 6 {
		h.holes = &holesPunched
	}
	h.ancestry.add(h.states[0], nil)
	h.net = &network{bucket: newMemoryBucket(), slow: !h.folder}
	h.host = newFaultyHost(vfs.NewCrashableMem(), seed, ignoreSyncs)
	if seed%3 == 2 || *ownBucket {
		h.fallback = seed%4 == 1
		if err := h.createTenant(); err != nil {
			return err
		}
	}
	for range 5 {
		err := h.start()
		if err == nil {
			err = h.work()
		}
		if err == nil {
			err = h.stop()
		}
		if err == nil {
			err = h.requireNoLeak()
		}
		if err != nil {
			return fmt.Errorf("%w\nafter: %s", err, strings.Join(h.trail[max(0, len(h.trail)-30):], ", "))
		}
	}
	if err := h.start(); err != nil {
		return err
	}
	return errors.Join(h.requireNoLeftovers(), h.e.Close(), h.requireNoLeak(), h.requireTenantsBucketSuffices())
}

// start opens the engine, sometimes through a failed or interrupted recovery first, and finds which
// state survived.
func (h *modelRun) start() (err error) {
	if h.e != nil && h.e.store.Lifetime().Err() == nil { // it has just taken over
		return h.findState()
	} else if h.rng.IntN(6) == 0 && !h.moved && h.oldKey == nil {
		h.key, h.oldKey = []byte(h.text(MinKey+9)), h.key
	}
	if h.rng.IntN(3) == 0 {
		h.trail = append(h.trail, "troubled start")
		h.host.planTrouble(h.rng.IntN(40), h.rng.IntN(2) == 0)
		h.host.planBucketTrouble(h.rng.IntN(20), h.rng.IntN(2) == 0, nil)
		if h.e, err = h.open(h.host); err == nil {
			_ = h.e.Close()
		}
		h.host = h.host.reboot(h.rng.IntN(2) == 0)
	}
	if err := h.openPerhapsInOutage(); err != nil {
		return fmt.Errorf("open: %w", err)
	}
	return h.findState()
}

// openPerhapsInOutage sometimes has the bucket down until the start is over, so that a flush makes the claim.
func (h *modelRun) openPerhapsInOutage() (err error) {
	if !h.folder && h.rng.IntN(3) == 0 {
		h.trail = append(h.trail, "start in an outage")
		h.host.toggleOutage(h.net)
		h.e, err = h.open(h.host, func(o *Options) { o.MustWrite = true })
		h.host.locked(func() { h.host.outage, h.host.failed = nil, false })
		if !errors.Is(err, ErrBucket) {
			return err
		}
		h.trail = append(h.trail, "refused")
	}
	h.e, err = h.open(h.host)
	return err
}

func (h *modelRun) open(host *faultyHost, adjust ...func(*Options)) (*Engine, error) {
	opts := simulated(host.fs(), host.link(h.net))
	if !h.folder {
		remote(&opts)
	}
	opts.segmentSize, opts.packBytes, opts.CacheSize, opts.Grace = 32<<10, 96<<10, MinCacheSize, -1
	opts.Key, opts.OldKey, opts.TakeOver = h.key, h.oldKey, h.moved
	opts.Salvage = h.salvage
	if h.holes != nil {
		opts.fs = punchingFS{opts.fs, func() { h.holes.Add(1) }}
	}
	host.place.locate(&opts)
	for _, adjust := range adjust {
		adjust(&opts)
	}
	opts.OpenBucket = func(TenantBucket) (OpenedBucket, error) {
		return OpenedBucket{Bucket: host.link(h.home), Key: tenantsKey}, nil
	}
	e, err := Open("data", opts)
	if err == nil && h.home != nil {
		e.Access, err = e.In("tenant")
	}
	return e, err
}

func (h *modelRun) findState() error {
	h.flushable, h.flushFloor = append(h.flushable, h.states[h.flushFloor:]...), 0
	if h.moved {
		h.states, h.floor = h.flushable, 0
	}
	h.moved, h.salvage, h.oldKey = false, false, nil
	got, err := h.describeEngine()
	if err != nil {
		return err
	}
	for _, state := range slices.Backward(h.states[h.floor:]) {
		if slices.Equal(state.describe(), got) {
			h.model, h.states, h.floor, h.lastWrite = state, []modelStore{state}, 0, map[string]int{}
			if h.rng.IntN(2) == 0 {
				return nil
			}
			return h.check()
		}
	}
	return fmt.Errorf("the store is in no state since the last sync: %q", difference(got, h.states[h.floor].describe()))
}

func (h *modelRun) stop() error {
	switch choice := h.rng.IntN(9); {
	case choice == 8 && !h.folder:
		return h.handOver()
	case choice == 7 && len(h.backups) > 0:
		return h.restore()
	case choice == 6:
		return h.loseHead()
	case choice == 5 && !h.folder:
		return h.takeOver()
	case choice == 4 && !h.folder:
		h.trail = append(h.trail, "lose the data directory")
		h.host.cutPower()
		_ = h.e.Close()
		h.host, h.moved = h.emptyHost(), true
	case choice == 0:
		h.trail = append(h.trail, "shut down")
		if h.e.Close() == nil && !h.host.lostPower() {
			h.floor = len(h.states) - 1
		}
		if h.rng.IntN(3) == 0 {
			h.host = h.host.reboot(false)
			_ = h.host.mem.RemoveAll("data/index")
		}
	default:
		h.trail = append(h.trail, "crash")
		h.host.cutPower()
		_ = h.e.Close()
	}
	h.host = h.host.reboot(true)
	return nil
}

// work takes steps until the power fails or the journal does.
func (h *modelRun) work() error {
	for range 10 + h.rng.IntN(50) {
		if h.rng.IntN(30) == 0 {
			h.host.planTrouble(h.rng.IntN(25), h.rng.IntN(2) == 0)
		}
		if err := h.act(); err != nil || h.host.lostPower() {
			return err
		}
		if h.e.store.Halted() != nil {
			return h.requireLoud()
		}
	}
	if err := h.endInOutage(); err != nil {
		return err
	}
	if h.e.store.Halted() != nil && !h.host.lostPower() {
		return h.requireLoud()
	}
	if h.host.cancelTrouble(); h.host.lostPower() {
		return nil
	}
	got, err := h.describeEngine()
	if diff := difference(got, h.model.describe()); err == nil && len(diff) > 0 {
		err = fmt.Errorf("the running store differs from the model: %q", diff)
	}
	return err
}

func (h *modelRun) act() (err error) {
	disks := h.refs(isDisk)
	choice := h.rng.IntN(52)
	if len(disks) == 0 || choice < 5 {
		return h.take(h.catalogStep)
	}
	disk := pick(h, disks)
	switch {
	case choice < 8:
		h.trail = append(h.trail, "sync")
		err = h.onPaths(disk, func(s *Files, _ []Ino) error { return s.Sync() })()
		if err == nil && !h.host.lostPower() {
			h.floor = max(h.floor, h.lastWrite[disk.Disk])
		}
	case choice < 12:
		h.trail = append(h.trail, "commit")
		h.e.store.Trees().Trim(0)
		err = h.e.store.Maintain()
	case choice == 12: // enough extents to split leaves and to be coalesced
		for i := 0; i < 250 && err == nil && h.e.store.Halted() == nil; i++ {
			err = h.take(func() step { return h.contentStep(disk, true) })
		}
		return err
	case choice == 51:
		return h.scatter(disk)
	case choice >= 49:
		return h.defragment()
	case choice == 48 && !h.folder:
		return h.startCopy()
	case choice == 47 && !h.folder:
		h.backUp()
	case choice >= 36 && choice < 40 && !h.folder:
		err = h.evictionStep(disk)
	case choice >= 40:
		err = h.bucketStep()
	case choice < 26 && !h.model[disk].block:
		return h.take(func() step { return h.nameStep(disk) })
	default:
		return h.take(func() step { return h.contentStep(disk, false) })
	}
	if h.host.injected() && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrFenced) || h.host.lostPower() {
		return nil
	}
	return err
}

func (h *modelRun) take(next func() step) error {
	before := h.model
	h.model = maps.Clone(before)
	h.ancestry.add(h.model, before)
	s := next()
	h.trail = append(h.trail, s.name)
	err := s.run()
	if errors.Is(err, ErrBucket) && h.host.lostPower() {
		return nil
	}
	ioError := errors.Is(err, ErrFailed) || errors.Is(err, ErrNoSpace) || errors.Is(err, ErrBucket)
	switch hostFault := h.host.injected() && ioError; {
	case hostFault && h.e.store.Halted() != nil: // it may or may not have reached the journal
		h.states = append(h.states, h.model)
	case hostFault || s.want != nil && errors.Is(err, s.want):
		h.model = before
	case err != nil || s.want != nil:
		return fmt.Errorf("%s returned %q, and the model says %q", s.name, fmt.Sprint(err), fmt.Sprint(s.want))
	default:
		h.states = append(h.states, h.model)
		if disk := (Ref{Disk: s.disk}); s.disk == "" && !h.host.lostPower() {
			h.floor = len(h.states) - 1
		} else if s.disk != "" && !before[disk].equal(h.model[disk]) { // a sync owes nothing to a no-op
			h.lastWrite[s.disk] = len(h.states) - 1
		}
	}
	return nil
}

func (h *modelRun) requireLoud() error {
	for _, disk := range h.refs(isDisk) {
		if h.onPaths(disk, func(s *Files, _ []Ino) error { return s.Sync() })() == nil {
			return errors.New("a sync succeeded after the journal had failed")
		}
	}
	return nil
}

func (h *modelRun) check() error {
	report, err := h.e.Check(context.Background(), CheckOptions{Deep: h.rng.IntN(2) == 0})
	if err == nil && len(report.Damage) > 0 {
		err = fmt.Errorf("check found %v", report.Damage)
	}
	return err
}

func (h *modelRun) describeEngine() (lines []string, err error) {
	for _, entry := range h.e.entries((*record.Entry).HoldsFiles) {
		if h.e.catalog.IsHidden(entry) {
			continue
		}
		ref := h.e.catalog.RefOf(entry.ID())
		s, err := h.e.OpenFiles(context.Background(), ref, OpenOptions{ReadOnly: true})
		if err != nil {
			return nil, err
		}
		more, err := describeFiles(s, ref.String(), Root)
		if err = errors.Join(err, s.Close()); err != nil {
			return nil, fmt.Errorf("read %s: %w", ref, err)
		}
		lines = append(lines, more...)
	}
	slices.Sort(lines)
	return lines, nil
}

func difference(got, want []string) (lines []string) {
	for sign, pair := range map[string][2][]string{"+": {got, want}, "-": {want, got}} {
		for _, line := range pair[0] {
			if !slices.Contains(pair[1], line) {
				lines = append(lines, sign+line)
			}
		}
	}
	return lines
}
