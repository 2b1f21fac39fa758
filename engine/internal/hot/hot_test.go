package hot

import (
	"bytes"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
)

const testLimit = 4 << 20

// fixture is a Set in front of a source whose bytes follow from their addresses.
type fixture struct {
	*Set
	t       testing.TB
	fs      vfs.FS
	dir     string
	key     *cache.Key
	memory  int64
	history string
}

func newFixture(t testing.TB, adjust ...func(*fixture)) *fixture {
	f := &fixture{t: t, fs: vfs.NewCrashableMem(), dir: "cache", memory: 8 << 20, history: "first"}
	for _, adjust := range adjust {
		adjust(f)
	}
	f.open()
	return f
}

func (f *fixture) open() {
	c := cache.Open(f.fs, f.dir, 2*testLimit, f.key)
	f.t.Cleanup(c.Close)
	f.Set = Open(Options{
		Cache: c, Limit: testLimit, Memory: f.memory, History: func() []byte { return []byte(f.history) },
		Continues: func(history []byte) bool { return string(history) == f.history },
	})
}

func rangeAt(offset, n int64) Range {
	return Range{address.Range{Addr: address.Addr{Epoch: 7, Offset: offset, Account: 2}, Len: n}, record.Data}
}

func contentOf(r Range) []byte {
	content := make([]byte, r.Len)
	for i := range content {
		content[i] = byte(uint64(r.Offset+int64(i)) * 0x9e3779b97f4a7c15 >> 56)
	}
	return content
}

// read reads ranges as a store does, and returns how many bytes came from the source.
func (f *fixture) read(ranges ...Range) (missed int64) {
	for _, r := range ranges {
		for r.Len > 0 {
			got := make([]byte, r.Len)
			n, err := f.ReadAt(got, r, true)
			part := r.Slice(0, n)
			if errors.Is(err, ErrNoCopy) {
				missed += n
				if f.NoteRead(part) {
					f.Copy(part, contentOf(part))
				}
			} else if err != nil || !bytes.Equal(contentOf(part), got[:n]) {
				f.t.Errorf("wrong bytes at %v: %v", part.Addr, err)
				return missed
			}
			r = r.Slice(n, r.Len-n)
		}
	}
	return missed
}

func (f *fixture) heat(ranges ...Range) {
	for range hotReads {
		f.read(ranges...)
	}
}

// spread returns ranges of one size that add up to a total, at unaligned addresses a stride apart.
func spread(from, size, stride, total int64) (ranges []Range) {
	for i := range total / size {
		ranges = append(ranges, rangeAt(from+77+i*stride, size))
	}
	return ranges
}

// requireConsistent compares the Set's running totals with its entries.
func (f *fixture) requireConsistent() {
	used, uncopied, cost := map[*slab]int64{}, 0, int64(0)
	for _, g := range f.regions {
		require.NotEmpty(f.t, g.entries)
		inRegion := 0
		for i, e := range g.entries {
			require.True(f.t, i == 0 || g.entries[i-1].to <= e.from)
			if e.slab == nil {
				inRegion++
			} else if f.inUse(e) {
				used[e.slab] += f.costOf(e.len())
			}
		}
		require.Equal(f.t, inRegion, g.uncopied)
		uncopied += inRegion
	}
	for _, b := range append([]*slab{f.filling}, f.slabs...) {
		if b != nil {
			require.Equal(f.t, used[b], b.usedCost())
			cost += b.cost
			delete(used, b)
		}
	}
	require.Empty(f.t, used)
	require.Equal(f.t, uncopied, f.uncopied)
	require.Equal(f.t, cost, f.cost)
	require.LessOrEqual(f.t, f.opts.Cache.Used(), int64(testLimit+8192))
}

func TestARangeOfAnySizeIsCopiedAtItsThirdRead(t *testing.T) {
	for _, size := range []int64{1, 100, 4096, 5000, 1 << 20} {
		f, ranges := newFixture(t), spread(regionBytes-3000, size, size, min(200*size, 2<<20))
		for range hotReads {
			require.Equal(t, size*int64(len(ranges)), f.read(ranges...), "reads of %d", size)
		}
		require.Zero(t, f.read(ranges...), "reads of %d", size)
	}
}

func TestScansCopyNothingHoweverOftenTheyAreRepeated(t *testing.T) {
	f := newFixture(t)
	for _, size := range []int64{1 << 20, 4096, 1000, 128 << 10, 1 << 20} {
		for _, r := range spread(0, size, size, 4*testLimit) {
			require.False(t, f.NoteRead(r))
		}
	}
}

func TestAWorkingSetThatFitsStaysWhileOthersComeAndGo(t *testing.T) {
	f, steady := newFixture(t), spread(0, 4096, 1<<20, testLimit/2)
	f.heat(steady...)
	for i := range int64(12) {
		f.heat(spread((i+1)<<32, 16<<10, 64<<10, testLimit/4)...)
		require.Zero(t, f.read(steady...))
		f.requireConsistent()
	}
}

func TestANewWorkingSetReplacesOneThatIsNoLongerRead(t *testing.T) {
	f := newFixture(t)
	for i := range int64(3) {
		ranges := spread(i<<32, 4096, 8192, testLimit*7/10)
		for range 4 {
			f.heat(ranges...)
		}
		require.Zero(t, f.read(ranges...))
	}
}

func TestPartOfAWorkingSetThatIsTooLargeStays(t *testing.T) {
	f, ranges := newFixture(t), spread(0, 16<<10, 16<<10, testLimit*5/4)
	f.heat(ranges...)
	for range 10 {
		require.Less(t, f.read(ranges...), int64(testLimit/2))
	}
}

func TestMemoryBoundsTheRanges(t *testing.T) {
	f := newFixture(t, func(f *fixture) { f.memory = 100 * 2 * memoryPerEntry })
	for _, r := range spread(0, 1, 10, 1000) {
		f.Mark(r)
		f.Copy(r, contentOf(r))
		f.Mark(rangeAt(1<<30+r.Offset, 1))
	}
	entries := 0
	for _, g := range f.regions {
		entries += len(g.entries)
	}
	require.LessOrEqual(t, entries, 200)
	f.requireConsistent()
}

func TestCopiesOutliveARestartOnlyWithTheSameHistoryAndKey(t *testing.T) {
	for name, change := range map[string]func(*fixture){
		"nothing": nil,
		"history": func(f *fixture) { f.history = "another" },
		"key":     func(f *fixture) { f.key = &cache.Key{2} },
	} {
		f, ranges := newFixture(t, func(f *fixture) { f.key = &cache.Key{1} }), spread(0, 5000, 1<<20, 1<<20)
		f.heat(ranges...)
		f.Close()
		if change != nil {
			change(f)
		}
		f.open()
		require.Equal(t, change == nil, f.opts.Cache.Used() > 0, name)
		require.Equal(t, change == nil, f.read(ranges...) == 0, name)
	}
}

func TestPruningLeavesNoDeadBytesOnTheHost(t *testing.T) {
	f, ranges := newFixture(t), spread(0, 1000, 5000, 600_000)
	f.heat(ranges...)
	dead := ranges[len(ranges)-1]
	f.Prune(func(r Range) bool { return r != dead })
	f.Close()
	f.open()
	require.Zero(t, f.read(ranges[:len(ranges)-1]...))
	require.False(t, f.HasCopy(dead))
}

// damageFile changes, zeroes, cuts short or deletes one of the slabs.
func (f *fixture) damageFile(rng *rand.Rand) {
	names, _ := f.fs.List(f.dir)
	if len(names) == 0 {
		return
	}
	path := f.fs.PathJoin(f.dir, names[rng.IntN(len(names))])
	file, err := f.fs.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	require.NoError(f.t, err)
	defer file.Close()
	content, err := io.ReadAll(file)
	require.NoError(f.t, err)
	if len(content) == 0 {
		return
	}
	switch at := len(content) - 1 - rng.IntN(len(content))>>rng.IntN(16); rng.IntN(4) {
	case 0:
		content[at] ^= 1
	case 1:
		clear(content[at:])
	case 2:
		copy(content, content[min(blockSize+sumSize, at):])
	default:
		require.NoError(f.t, f.fs.Remove(path))
	}
	_, err = file.WriteAt(content, 0)
	require.NoError(f.t, err)
}

func TestRandomUseWithDamageAndPowerLossNeverReturnsWrongBytes(t *testing.T) {
	for seed := range uint64(6) {
		rng := rand.New(rand.NewPCG(seed, 0))
		f := newFixture(t, func(f *fixture) { f.key = []*cache.Key{nil, {1}}[seed%2] })
		for range 600 {
			r := rangeAt(regionBytes/2+rng.Int64N(2*testLimit), 1+rng.Int64N(1<<rng.IntN(20)))
			switch rng.IntN(60) {
			case 0, 1, 2:
				f.damageFile(rng)
			case 3:
				f.fs = f.fs.(*vfs.MemFS).CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 95, RNG: rng})
				f.open()
			case 4:
				f.SetLimit(rng.Int64N(4 * testLimit))
			case 5:
				f.Prune(func(r Range) bool { return r.Offset%5 > 0 })
			case 6, 7:
				f.Mark(r)
			case 8:
				f.Store()
			default:
				f.heat(r)
			}
		}
		f.requireConsistent()
		f.Clear()
		require.Zero(t, f.opts.Cache.Used())
	}
}

func TestConcurrentReadersGetTheRightBytesWhileCopiesMove(t *testing.T) {
	f := newFixture(t)
	var readers sync.WaitGroup
	for seed := range uint64(4) {
		readers.Go(func() {
			rng := rand.New(rand.NewPCG(seed, 0))
			for i := range 500 {
				f.heat(rangeAt(rng.Int64N(2*testLimit), 1+rng.Int64N(30_000)))
				if i%200 == 199 {
					f.Prune(func(r Range) bool { return r.Offset%5 > 0 })
				}
			}
		})
	}
	readers.Wait()
	f.requireConsistent()
}

func TestAnotherSetLearnsEveryRangeInBoundedPages(t *testing.T) {
	large := func(f *fixture) { f.memory = 64 << 20 }
	leader, follower, ranges := newFixture(t, large), newFixture(t, large), spread(0, 4096, 1<<16, 300<<20)
	for _, r := range ranges {
		leader.Mark(r)
	}
	var cursor []byte
	learn := func(ready func(Range) bool) (size int) {
		page := leader.Page(cursor, ready)
		require.LessOrEqual(t, len(page), MaxPage)
		var err error
		cursor, err = follower.Learn(page)
		require.NoError(t, err)
		return len(page)
	}
	for range 4 {
		learn(func(r Range) bool { return r != ranges[0] })
	}
	require.Len(t, follower.Uncopied(math.MaxInt64), len(leader.Uncopied(math.MaxInt64))-1)
	for range 8 {
		learn(func(Range) bool { return true })
	}
	require.Equal(t, leader.Uncopied(math.MaxInt64), follower.Uncopied(math.MaxInt64))
	require.Less(t, learn(nil), 16, "nothing has changed")

	_, err := follower.Learn([]byte{0, 0xff})
	require.ErrorContains(t, err, "malformed")
}

func BenchmarkRandomRead(b *testing.B) {
	for name, key := range map[string]*cache.Key{"plain": nil, "encrypted": {1}} {
		f := newFixture(b, func(f *fixture) { f.fs, f.dir, f.key = vfs.Default, b.TempDir(), key })
		ranges, p := spread(0, 4096, 1<<16, testLimit/2), make([]byte, 4096)
		f.heat(ranges...)
		f.Store()
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, err := f.ReadAt(p, ranges[rand.IntN(len(ranges))], true); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
