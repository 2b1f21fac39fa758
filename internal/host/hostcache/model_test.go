package hostcache

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

var seeds = flag.Uint64("seeds", 6, "how many random histories each property test runs")

func forEachSeed(t *testing.T, test func(*testing.T, *rand.Rand)) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

type testRange struct {
	scope  byte
	offset int64
	n      int
}

// randomRange is of any size, and often overlaps another.
func randomRange(rng *rand.Rand) testRange {
	n := 1 + rng.IntN(1<<rng.IntN(17))
	if rng.IntN(8) == 0 {
		n = blockSize * (1 + rng.IntN(MaxPiece/blockSize))
	}
	return testRange{byte(rng.IntN(3)), rng.Int64N(1<<12) << rng.IntN(12), n}
}

func (r testRange) contains(other testRange) bool {
	return r.scope == other.scope && r.offset <= other.offset && other.offset+int64(other.n) <= r.offset+int64(r.n)
}

func (r testRange) randomPart(rng *rand.Rand) testRange {
	if rng.IntN(2) == 0 {
		return r
	}
	skip := rng.IntN(r.n)
	return testRange{r.scope, r.offset + int64(skip), 1 + rng.IntN(r.n-skip)}
}

func TestACacheWithRoomHasExactlyWhatWasPut(t *testing.T) {
	forEachSeed(t, func(t *testing.T, rng *rand.Rand) {
		withCache(t, Options{Size: 64 << 20, Memory: 1 << 20}, func(t *testing.T, f *fixture) {
			var pieces []testRange
			for range 600 {
				added := randomRange(rng)
				pieces = append(pieces, added)
				f.put(added.scope, added.offset, added.n)
				for _, r := range []testRange{added, pieces[rng.IntN(len(pieces))].randomPart(rng), randomRange(rng)} {
					want := slices.ContainsFunc(pieces, func(p testRange) bool { return p.contains(r) })
					require.Equal(t, want, f.space(r.scope).Has(r.offset, int64(r.n)), "%v", r)
					require.Equal(t, want, f.read(r.scope, r.offset, r.n), "%v", r)
				}
				synctest.Wait()
				if rng.IntN(100) == 0 {
					f.restart()
				}
			}
		})
	})
}

// damage does to one file what a crash, a bad disk or a careless user might.
func damage(rng *rand.Rand, files []string) {
	if len(files) == 0 {
		return
	}
	path := files[rng.IntN(len(files))]
	b := must(os.ReadFile(path))
	if len(b) == 0 {
		return
	}
	at := rng.IntN(len(b))
	switch rng.IntN(6) {
	case 0:
		b[at] ^= 1 << rng.IntN(8)
	case 1:
		b = b[:at]
	case 2:
		clear(b[at:min(len(b), at+hostBlockSize)])
	case 3: // Sound blocks or records, in the wrong place.
		copy(b, b[min(len(b), []int{sealedBlockSize, recordSize}[rng.IntN(2)]):])
	case 4: // A sound file, under the wrong name.
		b = must(os.ReadFile(files[rng.IntN(len(files))]))
		b = b[:min(len(b), at)]
	case 5:
		must(0, os.Remove(path))
		return
	}
	must(0, os.WriteFile(path, b, 0o600))
}

func TestDamageAndEvictionOnlyCauseMisses(t *testing.T) {
	forEachSeed(t, func(t *testing.T, rng *rand.Rand) {
		opts := Options{Size: 1 << (19 + rng.IntN(4)), Memory: 1 << (17 + rng.IntN(4))}
		withCache(t, opts, func(t *testing.T, f *fixture) {
			var pieces []testRange
			outcomes := map[bool]int{}
			for step := range 600 {
				added := randomRange(rng)
				pieces = append(pieces, added)
				f.put(added.scope, added.offset, added.n)
				require.True(t, f.read(added.scope, added.offset, added.n), "a piece is readable at once")
				for range 3 {
					r := pieces[rng.IntN(1+rng.IntN(len(pieces)))].randomPart(rng)
					outcomes[f.read(r.scope, r.offset, r.n)]++
				}
				synctest.Wait()
				switch rng.IntN(40) {
				case 0:
					f.restart()
				case 1, 2, 3:
					damage(rng, f.files())
				}
				if step%10 == 0 {
					require.LessOrEqual(t, f.sizeOnDisk(), opts.Size)
				}
			}
			require.Len(t, outcomes, 2, "there must be both hits and misses")
		})
	})
}

func TestManyUsersShareACacheThatEvictsAndCloses(t *testing.T) {
	withCache(t, Options{Size: 4 << 20, Memory: 1 << 20}, func(t *testing.T, f *fixture) {
		var users sync.WaitGroup
		for user := range uint64(8) {
			users.Go(func() {
				rng := rand.New(rand.NewPCG(user%4, 0)) // Pairs of users want the same ranges.
				for step := range 2000 {
					if r := randomRange(rng); !f.read(r.scope, r.offset, r.n) {
						f.put(r.scope, r.offset, r.n)
					}
					if user == 0 && step == 1800 {
						_ = f.Close() // The fixture closes it again, and checks the error.
					}
				}
			})
		}
		users.Wait()
		require.LessOrEqual(t, f.sizeOnDisk(), f.opts.Size)
	})
}
