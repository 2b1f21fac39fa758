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
	"sync"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/stretchr/testify/require"
)

var (
	seeds     = flag.Uint64("seeds", 40, "how many histories the model test runs")
	firstSeed = flag.Uint64("first-seed", 0, "the model test's first seed")
)

// A history is random work on an engine and on a plain model, with power cuts, host errors and
// restarts at any point. After each, the store must be a state that the model passed through, no
// older than the last acknowledged sync, and Check must find nothing. A seed fixes the work; which
// unsynced pages survive, and when Pebble compacts, vary from run to run.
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
	for seed := range uint64(5) {
		if runHistory(seed, true) != nil {
			return
		}
	}
	t.Fatal("every history passed on a disk that ignores the journal's syncs")
}

type modelStore map[Ref]*modelFS

func (m modelStore) describe() (lines []string) {
	for ref, fs := range m {
		lines = append(lines, fs.describe(ref.String())...)
	}
	slices.Sort(lines)
	return lines
}

type history struct {
	rng  *rand.Rand
	host *faultyHost
	e    *Engine

	model     modelStore
	states    []modelStore   // every state since the last start
	floor     int            // the oldest of them that a crash may leave
	lastWrite map[string]int // by disk, an index of states
	names     int
	cursor    int
	trail     []string
}

func runHistory(seed uint64, ignoreSyncs bool) error {
	h := &history{rng: rand.New(rand.NewPCG(seed, 0)), states: []modelStore{{}}}
	h.host = newFaultyHost(vfs.NewCrashableMem(), seed, ignoreSyncs)
	for range 5 {
		err := h.start()
		if err == nil {
			err = h.work()
		}
		if err != nil {
			return fmt.Errorf("%w\nafter: %s", err, strings.Join(h.trail[max(0, len(h.trail)-30):], ", "))
		}
		h.stop()
	}
	if err := h.start(); err != nil {
		return err
	}
	return h.e.Close()
}

// start opens the engine, sometimes through a failed or interrupted recovery first, and finds which
// state survived.
func (h *history) start() (err error) {
	open := func() (*Engine, error) { return Open("data", simulated(h.host.fs())) }
	if h.rng.IntN(3) == 0 {
		h.trail = append(h.trail, "troubled start")
		h.host.planTrouble(h.rng.IntN(40), h.rng.IntN(2) == 0)
		if h.e, err = open(); err == nil {
			_ = h.e.Close()
		}
		h.host = h.host.reboot(h.rng.IntN(2) == 0)
	}
	if h.e, err = open(); err != nil {
		return fmt.Errorf("open: %w", err)
	}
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

func (h *history) stop() {
	switch h.rng.IntN(4) {
	case 0:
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
}

// work takes steps until the power fails or the journal does.
func (h *history) work() error {
	for range 10 + h.rng.IntN(50) {
		if h.rng.IntN(30) == 0 {
			h.host.planTrouble(h.rng.IntN(25), h.rng.IntN(2) == 0)
		}
		if err := h.act(); err != nil || h.host.lostPower() {
			return err
		}
		if h.e.journal.Err() != nil {
			return h.requireLoud()
		}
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

func (h *history) act() (err error) {
	disks := h.refs(isDisk)
	choice := h.rng.IntN(40)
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
		h.e.trees.Trim(0)
		err = h.e.maintain()
	case choice == 12: // enough extents to split leaves and to be coalesced
		for i := 0; i < 250 && err == nil && h.e.journal.Err() == nil; i++ {
			err = h.take(func() step { return h.contentStep(disk, true) })
		}
		return err
	case choice < 26 && !h.model[disk].block:
		return h.take(func() step { return h.nameStep(disk) })
	default:
		return h.take(func() step { return h.contentStep(disk, false) })
	}
	if h.host.injected() {
		return nil
	}
	return err
}

func (h *history) take(next func() step) error {
	before := h.model
	h.model = maps.Clone(before)
	s := next()
	h.trail = append(h.trail, s.name)
	err := s.run()
	switch hostFault := h.host.injected() && (errors.Is(err, ErrFailed) || errors.Is(err, ErrNoSpace)); {
	case hostFault && h.e.journal.Err() != nil: // it may or may not have reached the journal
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

func (h *history) requireLoud() error {
	for _, disk := range h.refs(isDisk) {
		if h.onPaths(disk, func(s *Files, _ []Ino) error { return s.Sync() })() == nil {
			return errors.New("a sync succeeded after the journal had failed")
		}
	}
	return nil
}

func (h *history) check() error {
	report, err := h.e.Check(context.Background(), CheckOptions{})
	if err == nil && len(report.Damage) > 0 {
		err = fmt.Errorf("check found %v", report.Damage)
	}
	return err
}

func (h *history) describeEngine() (lines []string, err error) {
	for id := range maps.Clone(h.e.catalog.byID) {
		ref := h.e.catalog.refOf(id)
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

// faultyHost is a disk in memory that can fail one call, or lose power just before one.
type faultyHost struct {
	mem         *vfs.MemFS
	ignoreSyncs bool

	mu        sync.Mutex
	rng       *rand.Rand
	countdown int // calls until the trouble, plus one
	powerCut  bool
	failed    bool
	survivor  *vfs.MemFS // what the disk held when the power went
}

func newFaultyHost(mem *vfs.MemFS, seed uint64, ignoreSyncs bool) *faultyHost {
	return &faultyHost{mem: smallHost(mem), rng: rand.New(rand.NewPCG(seed, 1)), ignoreSyncs: ignoreSyncs}
}

func (f *faultyHost) fs() vfs.FS {
	var fs vfs.FS = f.mem
	if f.ignoreSyncs {
		fs = hookFS{fs, func(file vfs.File) vfs.File { return unsyncedFile{file} }}
	}
	return errorfs.Wrap(fs, errorfs.InjectorFunc(f.inject))
}

type unsyncedFile struct{ vfs.File }

func (unsyncedFile) SyncData() error { return nil }

func (f *faultyHost) inject(op errorfs.Op) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Pebble ends the process, by design, if it cannot sync its own directory.
	if op.Path == "data/index" || op.Kind == errorfs.OpFileClose || f.countdown == 0 {
		return nil
	}
	if f.countdown--; f.countdown > 0 {
		return nil
	} else if f.powerCut {
		f.cut()
		return nil
	}
	f.failed = true
	return []error{syscall.EIO, syscall.ENOSPC}[f.rng.IntN(2)]
}

func (f *faultyHost) cut() {
	if f.survivor == nil {
		f.survivor = f.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: []int{0, 50, 95, 100}[f.rng.IntN(4)], RNG: f.rng})
	}
}

func (f *faultyHost) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *faultyHost) planTrouble(afterCalls int, powerCut bool) {
	f.locked(func() { f.countdown, f.powerCut = afterCalls+1, powerCut })
}

func (f *faultyHost) cancelTrouble()        { f.planTrouble(-1, false) }
func (f *faultyHost) cutPower()             { f.locked(f.cut) }
func (f *faultyHost) lostPower() (yes bool) { f.locked(func() { yes = f.survivor != nil }); return yes }
func (f *faultyHost) injected() (yes bool)  { f.locked(func() { yes = f.failed }); return yes }

// reboot returns the host for the next run. Unless the power goes, it keeps everything written.
func (f *faultyHost) reboot(losePower bool) (next *faultyHost) {
	f.locked(func() {
		if f.countdown = 0; losePower {
			f.cut()
		} else if f.survivor == nil {
			f.survivor = f.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: f.rng})
		}
		next = newFaultyHost(f.survivor, f.rng.Uint64(), f.ignoreSyncs)
	})
	return next
}
