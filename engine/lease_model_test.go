package engine_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/vfs"
)

var replaySeeds = flag.Int("replay-seeds", 30, "how many histories to replay")

// worker changes a directory of its own, and appends to a log that all share. It knows what each should hold.
type worker struct {
	*mount
	name   string
	rng    *rand.Rand
	dir    engine.Ino
	log    vfs.File
	lines  []string
	files  map[string]*modelFile // those whose names start with a dot have been unlinked
	serial int
}

type modelFile struct {
	vfs.File
	data []byte
	attr engine.Attr // as last seen, if it has not changed since
}

func (w *worker) pick() (string, *modelFile) {
	names := slices.Sorted(maps.Keys(w.files))
	name := names[w.rng.IntN(len(names))]
	return name, w.files[name]
}

func (f *modelFile) put(p []byte, offset int) {
	f.data = append(f.data, make([]byte, max(0, offset+len(p)-len(f.data)))...)
	copy(f.data[offset:], p)
}

func (w *worker) step() (err error) {
	w.serial++
	fresh := fmt.Sprint(w.name, "-", w.serial)
	if len(w.files) == 0 || w.rng.IntN(8) == 0 {
		f := &modelFile{}
		f.File, f.attr, err = w.Create(w.dir, fresh, engine.Spec{Mode: 0o644})
		w.files[fresh] = f
		return err
	}
	name, f := w.pick()
	before, named := f.attr, name[0] != '.'
	f.attr = engine.Attr{}
	switch choice := w.rng.IntN(13); {
	case choice < 3:
		w.lines = append(w.lines, fresh)
		return w.log.Write([]byte(fresh+"\n"), 0, engine.WriteOptions{Append: true})
	case choice < 5:
		p, offset := []byte(strings.Repeat(fresh, 1+w.rng.IntN(500))), w.rng.IntN(5000)
		f.put(p, offset)
		return f.Write(p, int64(offset), engine.WriteOptions{})
	case choice == 5:
		size := w.rng.IntN(5000)
		f.put(nil, size)
		f.data = f.data[:size]
		f.attr, err = f.SetAttr(engine.AttrChange{Size: new(int64(size))})
	case choice == 6 && named:
		delete(w.files, name)
		w.files[fresh] = f
		return w.Rename(w.dir, name, w.dir, fresh, engine.RenameNoReplace)
	case choice == 7 && named:
		delete(w.files, name)
		w.files["."+name] = f
		return w.Unlink(w.dir, name)
	case choice == 7:
		delete(w.files, name)
		return f.Close()
	case choice == 8:
		if _, source := w.pick(); source != f && len(source.data) > 0 {
			f.put(source.data, 100)
			n, err := w.Copy(f.File, 100, source.File, 0, 1<<20)
			assert.EqualValues(w.h.t, len(source.data), n)
			return err
		}
	case choice == 9 && named:
		_, err := w.Make(w.dir, name, engine.Spec{})
		assert.ErrorIs(w.h.t, err, engine.ErrExists)
	case choice == 10:
		return f.Sync()
	default:
		f.attr, err = f.Stat()
		f.attr.OtherWriter = false // It is set while any other client is reconnecting.
		if before.Ino != 0 {
			assert.Equal(w.h.t, before, f.attr, "a replay changes neither numbers nor times")
		}
		assert.Equal(w.h.t, string(f.data), content(f))
	}
	return err
}

func (w *worker) check(log []string) {
	t, named := w.h.t, 0
	for name, f := range w.files {
		require.Equal(t, string(f.data), content(f))
		if name[0] != '.' {
			named++
			require.Equal(t, string(f.data), w.h.read(w.name+"/"+name))
		}
	}
	require.Len(t, must(w.ReadDirPage(w.dir, 0, 500, false)).Entries, named)
	own := slices.DeleteFunc(slices.Clone(log), func(line string) bool { return !strings.HasPrefix(line, w.name+"-") })
	require.Equal(t, fmt.Sprint(w.lines), fmt.Sprint(own))
}

func TestEveryChangeIsMadeExactlyOnceThroughPowerLossAndLostReplies(t *testing.T) {
	for seed := range uint64(*replaySeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			simulate(t, func(t *testing.T, h *host) {
				replayHistory(t, h, seed)
			})
		})
	}
}

func replayHistory(t *testing.T, h *host, seed uint64) {
	rng := rand.New(rand.NewPCG(seed, 0))
	require.NoError(t, h.mount().create("log", "").Sync())
	var workers []*worker
	for i := range 1 + seed%3 {
		m := h.mount()
		for j := range 1 + seed%4 { // several changes of one session are on their way at once
			w := &worker{
				mount: m, name: fmt.Sprint("w", i, "x", j),
				rng: rand.New(rand.NewPCG(seed, 1+i*8+j)), files: map[string]*modelFile{},
			}
			w.dir, w.log = must(m.Make(engine.Root, w.name, engine.Spec{Mode: syscall.S_IFDIR})).Ino, m.open("log")
			workers = append(workers, w)
		}
	}
	var working sync.WaitGroup
	for _, w := range workers {
		working.Go(func() {
			for i := 0; i < 80 && assert.NoError(t, w.step()); i++ {
				time.Sleep(time.Duration(w.rng.IntN(3)) * 10 * time.Millisecond)
			}
		})
	}
	for range 12 {
		time.Sleep(time.Duration(rng.IntN(10)) * 10 * time.Millisecond)
		victim := workers[rng.IntN(len(workers))]
		victim.deaf.Store(rng.IntN(2) == 0)
		time.Sleep(time.Duration(rng.IntN(3)) * 10 * time.Millisecond)
		switch rng.IntN(4) {
		case 0:
			require.NoError(t, h.SyncJournal())
		case 1:
			require.NoError(t, h.Maintain())
		}
		if rng.IntN(5) > 0 {
			h.crash(rng.IntN(3) * 50)
		}
		victim.deaf.Store(false)
	}
	working.Wait()
	for _, w := range workers {
		require.NoError(t, w.Sync())
	}
	h.crash(0)
	require.NoError(t, h.Maintain())
	for _, w := range workers {
		w.check(strings.Fields(h.read("log")))
	}
	require.Empty(t, h.Damage())
}
