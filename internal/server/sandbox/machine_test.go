package sandbox

import (
	"bytes"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// pagedDisk keeps the pages that are not holes.
type pagedDisk struct {
	sync.Mutex
	pages   map[int64][]byte
	changed int
}

func (d *pagedDisk) each(offset int64, n int, visit func(at int64, from int)) {
	d.Lock()
	defer d.Unlock()
	for from := 0; from < n; from += pageSize {
		visit(offset+int64(from), from)
	}
}

func (d *pagedDisk) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	d.each(offset, len(p), func(at int64, from int) { copy(p[from:], d.pages[at]) })
	return len(p), nil
}

func (d *pagedDisk) WriteAt(p []byte, offset int64) (int, error) {
	d.each(offset, len(p), func(at int64, from int) {
		d.pages[at], d.changed = bytes.Clone(p[from:from+pageSize]), d.changed+1
	})
	return len(p), nil
}

func (d *pagedDisk) Punch(offset, n int64) error {
	d.each(offset, int(n), func(at int64, _ int) { delete(d.pages, at); d.changed++ })
	return nil
}

func (d *pagedDisk) SeekData(offset int64) (found int64, err error) {
	d.Lock()
	defer d.Unlock()
	found, err = math.MaxInt64, engine.ErrNoData
	for at := range d.pages {
		if at >= offset {
			found, err = min(found, at), nil
		}
	}
	return found, err
}

// testMemory is the memory of a VM. It counts the pages that are read.
type testMemory struct {
	content []byte
	written []bool
	read    atomic.Int64
}

func (m *testMemory) ReadAt(p []byte, offset int64) (int, error) {
	m.read.Add(int64(len(p) / pageSize))
	return copy(p, m.content[offset:]), nil
}

// change writes random bytes or zeros. Unless the memory is mapped, it may also give pages back, as a balloon does.
func (m *testMemory) change(random *rand.Rand, source io.Reader, isMapped bool) {
	first := random.IntN(len(m.written))
	end := first + 1 + random.IntN(min(len(m.written)-first, 1<<random.IntN(11)))
	pages, kind := m.content[first*pageSize:end*pageSize], random.IntN(3)
	clear(pages)
	if kind == 0 {
		_, _ = source.Read(pages[:1+random.IntN(len(pages))])
	}
	for page := first; page < end; page++ {
		m.written[page] = kind != 2 || isMapped
	}
}

func TestRandomMemoriesAreStoredWholeWithOnlyTheirChangesAndZerosAsHoles(t *testing.T) {
	const size = 5 * chunkSize
	source := rand.NewChaCha8([32]byte{9})
	random := rand.New(source)
	disk := &pagedDisk{pages: map[int64][]byte{}}
	memory := &testMemory{content: make([]byte, size), written: make([]bool, size/pageSize)}
	sums, isMapped := newPageSums(size, false), false
	for range 60 {
		before, wasWritten := bytes.Clone(memory.content), slices.Clone(memory.written)
		for range random.IntN(4) {
			memory.change(random, source, isMapped)
		}
		changed, written, held := 0, 0, 0
		for page, isWritten := range memory.written {
			now := memory.content[page*pageSize:][:pageSize]
			// What a mapped page held is not known until it has been stored once.
			if !bytes.Equal(before[page*pageSize:][:pageSize], now) || isMapped && isWritten && !wasWritten[page] {
				changed++
			}
			if isWritten {
				written++
			}
			if !bytes.Equal(zeroPage, now) {
				held++
			}
		}
		disk.changed = 0
		memory.read.Store(0)
		require.NoError(t, sums.store(disk, vmm.Memory{ReaderAt: memory, Written: memory.written}))
		require.Equal(t, []int{changed, held}, []int{disk.changed, len(disk.pages)})
		if isMapped {
			require.EqualValues(t, written, memory.read.Load())
		}

		loaded, loadedSums := load(t, disk, size)
		require.True(t, bytes.Equal(memory.content, loaded))
		switch random.IntN(4) {
		case 0: // It is resumed from a memory file.
			sums, isMapped = newPageSums(size, true), true
			clear(memory.written)
		case 1: // It is resumed from a copy.
			sums, isMapped = loadedSums, false
			for page, sum := range sums.sums {
				memory.written[page] = sum != 0
			}
		}
	}
}

func load(t *testing.T, disk blockDisk, size int64) ([]byte, *pageSums) {
	f, err := os.Create(filepath.Join(t.TempDir(), "memory"))
	require.NoError(t, err)
	defer f.Close()
	require.NoError(t, f.Truncate(size))
	sums := newPageSums(size, false)
	require.NoError(t, sums.load(disk, f))
	content, err := os.ReadFile(f.Name())
	require.NoError(t, err)
	return content, sums
}
