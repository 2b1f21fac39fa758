package engine

import (
	"crypto/md5"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// These tests are about how many round trips and bytes it takes to read a bucket for the first time.

const roundTrip = 30 * time.Millisecond

// roundTripsOf needs a test whose clock is simulated.
func (o *memoryOrigin) roundTripsOf(work func()) int {
	o.intercept(func(_, _ string, do func() error) error {
		time.Sleep(roundTrip)
		return do()
	})
	defer o.mend()
	began := time.Now()
	work()
	return int(time.Since(began) / roundTrip)
}

func readEveryFile(s *Files, dir string, found map[string]string) {
	for _, e := range must(s.ReadDir(must(s.Resolve(dir)).Ino, 0, 500)) {
		if name := path.Join(dir, e.Name); e.IsDir() {
			readEveryFile(s, name, found)
		} else {
			found[name] = get(s, name)
		}
	}
}

func TestAWalkWaitsForFewOfItsDirectoriesAndAsksForMostFilesOnce(t *testing.T) {
	SkipBulkWork(t)
	synctest.Test(t, func(t *testing.T) {
		contents, found := map[string]string{}, map[string]string{}
		for i := range 500 {
			contents[fmt.Sprintf("src/%02d/%03d", i/10, i)] = fmt.Sprint("file ", i)
		}
		f := newLinked(t, newMemoryOrigin(contents))
		roundTrips := f.origin.roundTripsOf(func() { readEveryFile(f.s, ".", found) })
		require.Less(t, roundTrips, 50, "that is one for each directory")
		require.Equal(t, contents, found)
		requests, _, _ := f.origin.cost()
		// Until its first read, a walk is taken to want only attributes. How many of those it gets by then varies.
		require.Less(t, requests["get"]+requests["head"], 750, "without prefetching, each file takes two requests")
	})
}

func TestALargeListingIsWholeHoweverItsKeysAreSpread(t *testing.T) {
	SkipBulkWork(t)
	rng := rand.New(rand.NewPCG(1, 2))
	for name, keyOf := range map[string]func(int) string{
		"numbered": func(i int) string { return fmt.Sprintf("part-%06d.parquet", i) },
		"unpadded": func(i int) string { return fmt.Sprint(i * i) },
		"hashed":   func(i int) string { return fmt.Sprintf("%x", md5.Sum(fmt.Append(nil, i))) },
		"folders":  func(i int) string { return fmt.Sprintf("%04d%s", i/3, []string{"/x", ".a", "0"}[i%3]) },
		"mixed": func(i int) string {
			return fmt.Sprint([]string{"é", "a b", "日本", "~"}[rng.IntN(4)], strings.Repeat("z", rng.IntN(3)), i)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const pages, pageSize = 100, 20
				o, want := newMemoryOrigin(nil), map[string]bool{}
				o.pageSize = pageSize
				for i := range pages * pageSize {
					key := keyOf(i)
					o.set(key, "", backends.Properties{})
					want[strings.TrimSuffix(key, "/x")] = true
				}
				f := newLinked(t, o)
				var names []string
				roundTrips := o.roundTripsOf(func() { names = namesIn(f.s, ".") })
				require.Equal(t, slices.Sorted(maps.Keys(want)), names)
				requests, _, _ := o.cost()
				t.Log(roundTrips, requests)
				require.Less(t, requests["list"], 2*pages)
				if name == "numbered" || name == "hashed" {
					require.Less(t, roundTrips, pages/2)
				}
			})
		})
	}
}

func TestADirectorysFirstEntriesComeBeforeItsLastHaveArrived(t *testing.T) {
	o := newMemoryOrigin(manyObjects("%03d", 100))
	o.pageSize = 40
	f, rest := newLinked(t, o), make(chan struct{})
	var pages atomic.Int32
	o.intercept(func(verb, prefix string, do func() error) error {
		if verb == "list" && prefix == "" && pages.Add(1) > 1 {
			<-rest
		}
		return do()
	})
	entries := must(f.s.ReadDir(Root, 0, 30))
	require.Len(t, entries, 30)
	close(rest)

	seen := map[string]int{}
	for len(entries) > 0 { // The listing ends, although its reader adds a file for each one that it sees.
		for _, e := range entries {
			seen[e.Name]++
			save(f.s, e.Name+"+", "")
		}
		entries = must(f.s.ReadDir(Root, entries[len(entries)-1].Cookie, 30))
	}
	for name := range manyObjects("%03d", 100) {
		require.Equal(t, 1, seen[name], name)
	}
}

func TestAReaderThatStartsAtTheFooterGetsLittleMoreThanItsRanges(t *testing.T) {
	SkipBulkWork(t)
	const size, column, piece = 64 << 20, 6 << 20, 128 << 10
	f := newLinked(t, newMemoryOrigin(map[string]string{"table": strings.Repeat("x", size)}))
	ino, p := must(f.s.Resolve("table")).Ino, make([]byte, piece)
	must(must(f.s.Open(ino, false)).ReadAt(p, size-piece))
	for _, start := range []int64{3 << 20, 35 << 20} {
		file := must(f.s.Open(ino, false))
		for offset := start; offset < start+column; offset += piece {
			must(file.ReadAt(p, offset))
		}
	}
	_, _, fetched := f.origin.cost()
	require.LessOrEqual(t, fetched, 2*column*5/4)
}
