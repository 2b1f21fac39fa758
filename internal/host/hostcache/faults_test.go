package hostcache

import (
	"bufio"
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestADamagedPieceIsReplacedByTheNextPut(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, f *fixture) {
		f.put(0, 0, MaxPiece)
		f.restart()
		data := must(os.ReadFile(f.files()[0]))
		data[len(data)-1]++
		require.NoError(t, os.WriteFile(f.files()[0], data, 0o600))

		require.True(t, f.read(0, 0, MaxPiece-blockSize), "a read verifies only the blocks that it needs")
		require.False(t, f.read(0, 0, MaxPiece))
		require.False(t, f.space(0).Has(0, 1))
		f.put(0, 0, MaxPiece)
		f.restart()
		require.True(t, f.read(0, 0, MaxPiece))
	})
}

func TestWritingGoesOnAfterAFailure(t *testing.T) {
	var log bytes.Buffer
	withCache(t, Options{Log: slog.New(slog.NewTextHandler(&log, nil))}, func(t *testing.T, f *fixture) {
		f.fill(0, 0, 5, 1000)
		full := must(os.OpenFile("/dev/full", os.O_RDWR, 0))
		defer full.Close()
		require.NoError(t, unix.Dup3(int(full.Fd()), int(f.writer.disk.current.data.Fd()), unix.O_CLOEXEC))

		f.fill(1, 0, 5, 1000)
		require.Equal(t, 5, f.hits(1, 0, 5, 1000), "memory still has what could not be written")
		f.fill(2, 0, 5, 1000)
		f.restart()
		require.Equal(t, []int{5, 0, 5}, []int{f.hits(0, 0, 5, 1000), f.hits(1, 0, 5, 1000), f.hits(2, 0, 5, 1000)})
	})
	require.Equal(t, 1, strings.Count(log.String(), "no space left on device"))
}

func TestNoCallWaitsForAStalledWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		resume := make(chan struct{})
		defer close(resume)
		f := newFixture(t, Options{Dir: t.TempDir(), Memory: 1 << 20})
		f.measure = func(*folder) (int64, int64) {
			<-resume
			return 0, 0
		}
		f.open()
		f.fill(0, 0, 100, MaxPiece)
		require.Equal(t, 15, f.hits(0, 0, 100, MaxPiece))
	})
}

func TestTheCacheGivesWayWhenTheHostFills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = 100 << 20
		var usedByOthers atomic.Int64
		f := newFixture(t, Options{Dir: t.TempDir(), Memory: 1 << 20})
		f.measure = func(*folder) (int64, int64) { return total, total - usedByOthers.Load() - f.sizeOnDisk() }
		f.open()
		f.fill(0, 0, 200, MaxPiece)
		require.InDelta(t, 9.5*(1<<20), f.sizeOnDisk(), 1<<19, "the default size is a tenth of the host's")

		usedByOthers.Store(86 << 20)
		tick()
		require.InDelta(t, 3.5*(1<<20), f.sizeOnDisk(), 1<<19)
		usedByOthers.Store(95 << 20)
		f.fill(1, 0, 10, MaxPiece)
		require.Empty(t, f.files())
		require.Equal(t, 10, f.hits(1, 0, 10, MaxPiece))

		usedByOthers.Store(0)
		f.fill(2, 0, 100, MaxPiece)
		require.Equal(t, 100, f.hits(2, 0, 100, MaxPiece))
	})
}

func TestADeletedFolderIsMadeAgain(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, f *fixture) {
		f.fill(0, 0, 5, 1000)
		require.NoError(t, os.RemoveAll(f.opts.Dir))
		tick()
		f.fill(1, 0, 5, 1000)
		f.restart()
		require.Equal(t, 5, f.hits(1, 0, 5, 1000))
	})
}

func TestOnlyItsOwnStrayFilesAreDeleted(t *testing.T) {
	withCache(t, Options{}, func(t *testing.T, f *fixture) {
		require.NoError(t, f.Close())
		pieces := filepath.Join(f.opts.Dir, folderName)
		for _, name := range []string{segmentName(3, dataKind), segmentName(4, tableKind), "5.data"} {
			require.NoError(t, os.WriteFile(filepath.Join(pieces, name), []byte("stray"), 0o600))
		}
		f.open()
		require.Equal(t, []string{filepath.Join(pieces, "5.data")}, f.files())
	})
}

func TestAKilledProcessLeavesAUsableCache(t *testing.T) {
	const dirVariable, size = "HOSTCACHE_TEST_DIR", 10_000
	opts := Options{Dir: os.Getenv(dirVariable), Size: 8 << 20, Memory: 1 << 20}
	if opts.Dir != "" { // This is the child. It reports each piece that reaches the disk, until it is killed.
		f := newFixture(t, opts).open()
		s := f.space(1)
		for i := int64(0); ; i++ {
			s.Put(i*size, content(1, i*size, size))
			earlier, _ := s.spanOf((i-50)*size, size)
			f.mu.Lock()
			stored := f.onDisk.has(earlier)
			f.mu.Unlock()
			if stored {
				fmt.Println(i - 50)
			}
		}
	}

	opts.Dir = t.TempDir()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", "^"+t.Name()+"$")
	child.Env = append(os.Environ(), dirVariable+"="+opts.Dir)
	lines := bufio.NewScanner(must(child.StdoutPipe()))
	require.NoError(t, child.Start())
	var last int
	for n := 0; lines.Scan(); n++ {
		must(fmt.Sscan(lines.Text(), &last))
		if n == 1000 {
			require.NoError(t, child.Process.Kill())
		}
	}
	require.ErrorContains(t, child.Wait(), "killed")

	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, opts).open()
		require.Positive(t, f.hits(1, 0, last+100, size))
		f.fill(0, 0, 100, size)
		f.restart()
		require.Equal(t, 100, f.hits(0, 0, 100, size))
	})
}
