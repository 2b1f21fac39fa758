package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"io"
	"os"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// A machine disk is a block disk, with holes wherever its content is zeros:
//
//	0        256 MiB   512 MiB       1 GiB
//	| kernel | initrd  | VMM's state | memory, byte for byte
const (
	maxBootFile                           = 256 << 20
	kernelAt, initrdAt, stateAt, memoryAt = 0, maxBootFile, 2 * maxBootFile, 1 << 30

	pageSize, chunkSize = 4 << 10, 1 << 20
	// parallelChunks is how many chunks are copied at once.
	parallelChunks = 4
)

// blockDisk is the part of attach.Image that this file uses.
type blockDisk interface {
	io.ReaderAt
	io.WriterAt
	Punch(offset, n int64) error
	SeekData(offset int64) (int64, error)
}

func bootFile(disk blockDisk, offset, size int64) vmm.Fill {
	if size == 0 {
		return nil
	}
	return func(f *os.File) error {
		_, err := io.CopyBuffer(io.NewOffsetWriter(f, 0), io.NewSectionReader(disk, offset, size),
			make([]byte, chunkSize))
		return err
	}
}

// pageSums holds a hash of each page of stored memory, or 0 for a page of zeros. The next capture then writes only the
// pages that have changed, and the rest stay shared with forks. The seed is this process's secret, so a change is
// missed once in 2^64.
type pageSums []uint64

var (
	pageSeed = maphash.MakeSeed()
	zeroPage = make([]byte, pageSize)
)

func sumOf(page []byte) uint64 {
	if bytes.Equal(page, zeroPage) {
		return 0
	}
	return max(1, maphash.Bytes(pageSeed, page))
}

func newPageSums(memoryBytes int64) pageSums { return make(pageSums, memoryBytes/pageSize) }

// update brings the sums of one chunk up to date, and calls apply for each run of pages that has changed.
func (sums pageSums) update(chunk []byte, offset int64, apply func(run []byte, offset int64, zeros bool) error) error {
	const same, nowZeros, nowData = 0, 1, 2
	start, running := 0, same
	for at := 0; at <= len(chunk); at += pageSize {
		change := same
		if at < len(chunk) {
			old, sum := &sums[(offset+int64(at))/pageSize], sumOf(chunk[at:at+pageSize])
			if sum != *old && sum == 0 {
				change = nowZeros
			} else if sum != *old {
				change = nowData
			}
			*old = sum
		}
		if change == running {
			continue
		}
		if running != same {
			if err := apply(chunk[start:at], offset+int64(start), running == nowZeros); err != nil {
				return err
			}
		}
		start, running = at, change
	}
	return nil
}

// eachChunk runs move on several chunks at once. Next returns the first offset from a given one on that needs moving.
func (sums pageSums) eachChunk(next func(int64) (int64, error), move func(buffer []byte, offset int64) error) error {
	size, offsets := int64(len(sums))*pageSize, make(chan int64, parallelChunks)
	moving, ctx := errgroup.WithContext(context.Background())
	for range parallelChunks {
		moving.Go(func() error {
			buffer := make([]byte, chunkSize)
			for offset := range offsets {
				if err := move(buffer, offset); err != nil {
					return err
				}
			}
			return nil
		})
	}
	offset, err := next(0)
	for err == nil && offset < size && ctx.Err() == nil {
		offset -= offset % chunkSize
		select {
		case offsets <- offset:
			offset, err = next(offset + chunkSize)
		case <-ctx.Done():
		}
	}
	close(offsets)
	return cmp.Or(moving.Wait(), err)
}

const noMore = 1 << 62

// load copies stored memory into a sparse, empty file, and records its sums. The sums must start as zeros.
func (sums pageSums) load(disk blockDisk, memory *os.File) error {
	return sums.eachChunk(func(offset int64) (int64, error) {
		found, err := disk.SeekData(memoryAt + offset)
		if errors.Is(err, engine.ErrNoData) {
			return noMore, nil
		}
		return found - memoryAt, err
	}, func(chunk []byte, offset int64) error {
		if _, err := disk.ReadAt(chunk, memoryAt+offset); err != nil {
			return err
		}
		return sums.update(chunk, offset, func(run []byte, offset int64, _ bool) error {
			_, err := memory.WriteAt(run, offset)
			return err
		})
	})
}

// store makes the disk, which the sums describe, match a memory file. After a failure the sums are no longer valid.
func (sums pageSums) store(disk blockDisk, memory *os.File) error {
	var data int64 = -1
	return sums.eachChunk(func(offset int64) (_ int64, err error) {
		if data < offset {
			data, err = memory.Seek(offset, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				data, err = noMore, nil
			}
		}
		// A hole in the file needs punching if it held data before.
		for offset < data && offset/pageSize < int64(len(sums)) && sums[offset/pageSize] == 0 {
			offset += pageSize
		}
		return offset, err
	}, func(chunk []byte, offset int64) error {
		if _, err := memory.ReadAt(chunk, offset); err != nil {
			return err
		}
		return sums.update(chunk, offset, func(run []byte, offset int64, zeros bool) error {
			if zeros {
				return disk.Punch(memoryAt+offset, int64(len(run)))
			}
			_, err := disk.WriteAt(run, memoryAt+offset)
			return err
		})
	})
}
