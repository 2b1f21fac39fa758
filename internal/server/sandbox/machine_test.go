package sandbox

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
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
	found, err = noMore, engine.ErrNoData
	for at := range d.pages {
		if at >= offset {
			found, err = min(found, at), nil
		}
	}
	return found, err
}

func TestRandomMemoriesAreStoredWholeWithOnlyTheirChangesAndZerosAsHoles(t *testing.T) {
	const size = 5 * chunkSize
	newMemory := func() *os.File {
		f, err := os.Create(filepath.Join(t.TempDir(), "memory"))
		require.NoError(t, err)
		t.Cleanup(func() { _ = f.Close() })
		require.NoError(t, f.Truncate(size))
		return f
	}
	content := func(f *os.File) []byte {
		all := make([]byte, size)
		_, err := io.ReadFull(io.NewSectionReader(f, 0, size), all)
		require.NoError(t, err)
		return all
	}
	source := rand.NewChaCha8([32]byte{9})
	random := rand.New(source)
	disk := &pagedDisk{pages: map[int64][]byte{}}
	memory := newMemory()
	sums := newPageSums(size)
	for range 25 {
		before := content(memory)
		for range random.IntN(4) {
			offset := random.Int64N(size)
			data := make([]byte, 1+random.Int64N(min(size-offset, 1<<random.IntN(23))))
			switch random.IntN(3) {
			case 0:
				require.NoError(t, unix.Fallocate(int(memory.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE,
					offset, int64(len(data))))
				continue
			case 1:
				_, _ = source.Read(data)
			}
			_, err := memory.WriteAt(data, offset)
			require.NoError(t, err)
		}
		after, differ, held := content(memory), 0, 0
		for at := 0; at < size; at += pageSize {
			if !bytes.Equal(before[at:at+pageSize], after[at:at+pageSize]) {
				differ++
			}
			if !bytes.Equal(zeroPage, after[at:at+pageSize]) {
				held++
			}
		}
		disk.changed = 0
		require.NoError(t, sums.store(disk, memory))
		require.Equal(t, []int{differ, held}, []int{disk.changed, len(disk.pages)})

		loaded, its := newMemory(), newPageSums(size)
		require.NoError(t, its.load(disk, loaded))
		require.True(t, bytes.Equal(after, content(loaded)))
		if random.IntN(2) == 0 { // This is a resume, and not a fork.
			memory, sums = loaded, its
		}
	}
}
