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

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// A machine disk is a block disk, with holes wherever its content is zeros:
//
//	0        256 MiB   512 MiB       640 MiB              1 GiB
//	| kernel | initrd  | VMM's state | workspaces' states | memory, byte for byte
const (
	maxBootFile                           = 256 << 20
	kernelAt, initrdAt, stateAt, memoryAt = 0, maxBootFile, 2 * maxBootFile, 1 << 30

	pageSize, chunkSize = vmm.PageSize, 1 << 20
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

// pageSums holds a hash of each page that a session has stored. The next capture then writes only the pages that have
// changed, and the rest stay shared with forks. The seed is this process's secret, so a change is missed once in 2^64.
type pageSums struct {
	// sums has 0 for a page that is as it was when the VM started.
	sums []uint64
	// isMapped is set if the VM started from a memory file. Otherwise it started from zeros.
	isMapped bool
}

var (
	pageSeed = maphash.MakeSeed()
	zeroPage = make([]byte, pageSize)
)

// newPageSums returns the sums for a disk that holds the memory that a VM mapped, or else holds no memory.
func newPageSums(memoryBytes int64, isMapped bool) *pageSums {
	return &pageSums{make([]uint64, memoryBytes/pageSize), isMapped}
}

// sumOfZeros returns the sum of a page of zeros.
func (p *pageSums) sumOfZeros() uint64 {
	if p.isMapped {
		return 1
	}
	return 0
}

func (p *pageSums) sumOf(page []byte) uint64 {
	if bytes.Equal(page, zeroPage) {
		return p.sumOfZeros()
	}
	return max(2, maphash.Bytes(pageSeed, page))
}

// update brings the sums of one chunk up to date, and calls apply for each run of pages that has changed.
func (p *pageSums) update(chunk []byte, offset int64, apply func(run []byte, offset int64, zeros bool) error) error {
	const same, nowZeros, nowData = 0, 1, 2
	start, running := 0, same
	for at := 0; at <= len(chunk); at += pageSize {
		change := same
		if at < len(chunk) {
			old, sum := &p.sums[(offset+int64(at))/pageSize], p.sumOf(chunk[at:at+pageSize])
			if sum != *old && sum == p.sumOfZeros() {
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

// span is a run of pages, of at most chunkSize bytes.
type span struct{ offset, size int64 }

// eachSpan runs move on several spans at once. Next returns the first span from an offset on that needs moving, or an
// empty one if there is none.
func eachSpan(next func(offset int64) (span, error), move func(buffer []byte, offset int64) error) error {
	spans := make(chan span, parallelChunks)
	moving, ctx := errgroup.WithContext(context.Background())
	for range parallelChunks {
		moving.Go(func() error {
			buffer := make([]byte, chunkSize)
			for s := range spans {
				if err := move(buffer[:s.size], s.offset); err != nil {
					return err
				}
			}
			return nil
		})
	}
	s, err := next(0)
	for err == nil && s.size > 0 && ctx.Err() == nil {
		select {
		case spans <- s:
			s, err = next(s.offset + s.size)
		case <-ctx.Done():
		}
	}
	close(spans)
	return cmp.Or(moving.Wait(), err)
}

// load copies stored memory into a sparse, empty file, and records its sums. The sums must be new, and not mapped.
func (p *pageSums) load(disk blockDisk, memory *os.File) error {
	size := int64(len(p.sums)) * pageSize
	return eachSpan(func(offset int64) (span, error) {
		found, err := disk.SeekData(memoryAt + offset)
		if errors.Is(err, engine.ErrNoData) {
			return span{}, nil
		}
		offset = (found - memoryAt) / pageSize * pageSize
		return span{offset, min(chunkSize, size-offset)}, err
	}, func(chunk []byte, offset int64) error {
		if _, err := disk.ReadAt(chunk, memoryAt+offset); err != nil {
			return err
		}
		return p.update(chunk, offset, func(run []byte, offset int64, _ bool) error {
			_, err := memory.WriteAt(run, offset)
			return err
		})
	})
}

// store makes the disk, which the sums describe, match a VM's memory. After a failure the sums are no longer valid.
func (p *pageSums) store(disk blockDisk, memory vmm.Memory) error {
	// A page that was stored and is no longer written has been given back to the host by a device, such as a balloon.
	mayDiffer := func(page int) bool { return memory.Written[page] || !p.isMapped && p.sums[page] != 0 }
	return eachSpan(func(offset int64) (span, error) {
		first := int(offset / pageSize)
		for first < len(p.sums) && !mayDiffer(first) {
			first++
		}
		end := first
		for end < min(len(p.sums), first+chunkSize/pageSize) && mayDiffer(end) {
			end++
		}
		return span{int64(first) * pageSize, int64(end-first) * pageSize}, nil
	}, func(chunk []byte, offset int64) error {
		if _, err := memory.ReadAt(chunk, offset); err != nil {
			return err
		}
		return p.update(chunk, offset, func(run []byte, offset int64, zeros bool) error {
			if zeros {
				return disk.Punch(memoryAt+offset, int64(len(run)))
			}
			_, err := disk.WriteAt(run, memoryAt+offset)
			return err
		})
	})
}
