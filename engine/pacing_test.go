package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

// timedDisk gives the journal's syncs a cost on the fake clock.
type timedDisk struct {
	latency        time.Duration
	bytesPerSecond int64
}

type timedDiskFile struct {
	vfs.File
	disk  *timedDisk
	dirty atomic.Int64
}

func (f *timedDiskFile) WriteAt(p []byte, offset int64) (int, error) {
	f.dirty.Add(int64(len(p)))
	return f.File.WriteAt(p, offset)
}

func (f *timedDiskFile) SyncData() error {
	if bytes := f.dirty.Swap(0); bytes > 0 {
		time.Sleep(f.disk.latency + time.Duration(bytes)*time.Second/time.Duration(f.disk.bytesPerSecond))
	}
	return nil
}

// checkpointUnderWrites writes 64 MiB at up to the given speed, and takes a checkpoint every 20 ms. It returns the
// longest that one took, and the speed that the writes reached.
func checkpointUnderWrites(t *testing.T, disk *timedDisk, bytesPerSecond int64) (longest time.Duration, speed float64) {
	const total, piece = 64 << 20, 64 << 10
	f := newHost(t, newMemoryBucket(), inBackground, func(o *Options) { o.segmentSize = 16 << 20 })
	f.wrap = func(file vfs.File) vfs.File { return &timedDiskFile{File: file, disk: disk} }
	f.start()
	file, data := f.createBlock("busy", total), make([]byte, piece)

	writing, stop := context.WithCancel(t.Context())
	var checkpoints sync.WaitGroup
	checkpoints.Go(func() {
		for ; writing.Err() == nil; time.Sleep(20 * time.Millisecond) {
			began := time.Now()
			must(f.Checkpoint(t.Context(), "busy", CheckpointOptions{}))
			longest = max(longest, time.Since(began))
		}
	})
	began := time.Now()
	for offset := int64(0); offset < total; offset += piece {
		must(file.WriteAt(data, offset))
		time.Sleep(piece * time.Second / time.Duration(bytesPerSecond))
	}
	require.NoError(t, file.Sync())
	speed = total / time.Since(began).Seconds()
	stop()
	checkpoints.Wait()
	return longest, speed
}

func TestACheckpointFindsLittleToSyncUnderWritesThatTheDiskKeepsUpWith(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := &timedDisk{latency: 200 * time.Microsecond, bytesPerSecond: 600 << 20}
		longest, speed := checkpointUnderWrites(t, disk, 300<<20)
		require.Less(t, longest, 4*time.Millisecond)
		require.Greater(t, speed, 0.95*(300<<20))
	})
}

func TestWritersThatOutrunTheDiskLeaveACheckpointLittleToSync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := &timedDisk{latency: 200 * time.Microsecond, bytesPerSecond: 200 << 20}
		longest, speed := checkpointUnderWrites(t, disk, 2<<30)
		require.Less(t, longest, 60*time.Millisecond) // All of the writes would take 320 ms.
		require.Greater(t, speed, 0.85*(200<<20))
	})
}

func TestTheBoundOnUnsyncedDataLeavesADistantDiskItsSpeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := &timedDisk{latency: 5 * time.Millisecond, bytesPerSecond: 200 << 20}
		_, speed := checkpointUnderWrites(t, disk, 2<<30)
		require.Greater(t, speed, 0.8*(200<<20))
	})
}
