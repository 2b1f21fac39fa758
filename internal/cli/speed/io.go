package speed

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/attach"
)

// queueDepth is how many requests are in flight.
const queueDepth = 8

// randomBytes returns n bytes that do not compress.
func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data) // rand.Read never fails.
	return data
}

func timeSyncs(ctx context.Context, disk *attach.Image) (Latency, error) {
	data := randomBytes(block)
	took, err := timeInterleaved(ctx, maxSamples, func() error {
		if _, err := disk.WriteAt(data, 0); err != nil {
			return err
		}
		return disk.Sync()
	})
	if err != nil {
		return Latency{}, err
	}
	return took[0], nil
}

// timeStreams fills a disk, and reads it back. Each chunk is its own number followed by the same random bytes, so all
// of it can be verified.
func timeStreams(ctx context.Context, disk *attach.Image, size int64) (write, read float64, err error) {
	const stamp = 8
	data, began := randomBytes(Chunk), time.Now()
	err = runParallel(ctx, size/Chunk, data, func(chunk []byte, i int64) error {
		binary.BigEndian.PutUint64(chunk, uint64(i))
		_, err := disk.WriteAt(chunk, i*Chunk)
		return err
	})
	if err != nil {
		return 0, 0, err
	}
	if err := disk.Sync(); err != nil {
		return 0, 0, err
	}
	write, began = float64(size)/time.Since(began).Seconds(), time.Now()
	err = runParallel(ctx, size/Chunk, data, func(chunk []byte, i int64) error {
		_, err := disk.ReadAt(chunk, i*Chunk)
		if err == nil && (binary.BigEndian.Uint64(chunk) != uint64(i) || !bytes.Equal(chunk[stamp:], data[stamp:])) {
			return fmt.Errorf("what was read at offset %d is not what was written; run 'coppice check --deep'", i*Chunk)
		}
		return err
	})
	return write, float64(size) / time.Since(began).Seconds(), err
}

// scatter spreads a disk's data over all of it, a block at a time, which makes its map as large as can be.
func scatter(ctx context.Context, disk *attach.Image, shape Checkpoint) error {
	n := shape.Data / block
	return runParallel(ctx, n, randomBytes(block), func(data []byte, i int64) error {
		_, err := disk.WriteAt(data, shape.Size/block/n*i*block)
		return err
	})
}

// runParallel makes n requests, roughly in order. Each worker has its own copy of a buffer.
func runParallel(ctx context.Context, n int64, buffer []byte, request func(buffer []byte, i int64) error) error {
	var taken atomic.Int64
	workers, ctx := errgroup.WithContext(ctx)
	for range queueDepth {
		own := slices.Clone(buffer)
		workers.Go(func() (err error) {
			for i := taken.Add(1) - 1; i < n && err == nil; i = taken.Add(1) - 1 {
				err = cmp.Or(request(own, i), ctx.Err())
			}
			return err
		})
	}
	return workers.Wait()
}
