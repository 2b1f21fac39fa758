package engine

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// gatedFile is a segment of the journal whose writes wait while a gate is shut.
type gatedFile struct {
	vfs.File
	gate *sync.RWMutex
}

func (s gatedFile) WriteAt(p []byte, offset int64) (int, error) {
	s.gate.RLock()
	defer s.gate.RUnlock()
	return s.File.WriteAt(p, offset)
}

func (e *Engine) lastID() uint64 {
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	return e.catalog.LastID()
}

func TestACheckpointThatWaitsForTheJournalHoldsUpNoOtherDisk(t *testing.T) {
	var gate sync.RWMutex
	f := newHost(t, newMemoryBucket())
	f.wrap = func(file vfs.File) vfs.File { return gatedFile{file, &gate} }
	f.start()
	save(f.create("slow"), "file", "saved")
	other := f.create("other")
	save(other, "file", "content")
	_, token := f.grant(f.Access, TokenOptions{})
	bulk := put(f.create("bulk"), "file", "")

	// The second megabyte of this write waits for the first to reach the host, and keeps the journal locked meanwhile.
	gate.Lock()
	var waiting sync.WaitGroup
	waiting.Go(func() { must(bulk.WriteAt(make([]byte, 2<<20), 0)) })
	require.Eventually(t, func() bool {
		answered := make(chan struct{})
		waiting.Go(func() {
			f.store.Position()
			close(answered)
		})
		select {
		case <-answered:
			return false
		case <-time.After(100 * time.Millisecond):
			return true
		}
	}, time.Minute, time.Millisecond)

	before := f.lastID()
	waiting.Go(func() { f.checkpoint("slow@c") })
	require.Eventually(t, func() bool { return f.lastID() > before }, time.Minute, time.Millisecond)
	caller := must(f.Authenticate(token, ""))
	require.EqualValues(t, len("content"), must(other.Resolve("file")).Size)
	require.Equal(t, "other", must(caller.Disk(t.Context(), "other")).Name)
	require.Equal(
		t,
		"file",
		must(must(caller.OpenObjects(t.Context(), Ref{Disk: "other"})).List(ListOptions{Limit: 1})).Objects[0].Key,
	)

	gate.Unlock()
	waiting.Wait()
	require.Equal(t, "saved", get(f.files("slow@c"), "file"))
}

func TestACheckpointDoesNotWaitBehindAnOperationThatWaitsForTheBucket(t *testing.T) {
	f := newFixture(t)
	save(f.create("a"), "file", "saved")
	disk := f.entries(func(info *record.Entry) bool { return info.GetName() == "a" })[0]
	locked, bucketAnswers := make(chan struct{}), make(chan struct{})
	var operation sync.WaitGroup
	operation.Go(func() {
		assert.NoError(t, f.catalog.Volumes.RetryCold(func(wait bool) error {
			if !wait {
				return tree.Cold{}
			}
			disk.Lock()
			defer disk.Unlock()
			close(locked)
			<-bucketAnswers
			return nil
		}))
	})
	<-locked
	f.checkpoint("a@c")
	close(bucketAnswers)
	operation.Wait()
	require.Equal(t, "saved", get(f.files("a@c"), "file"))
}

func TestCheckpointsOfManyDisksAtOnceAllSurviveACrash(t *testing.T) {
	const disks, rounds = 8, 25
	f := newFixture(t)
	var workers sync.WaitGroup
	for d := range disks {
		name := fmt.Sprint("d", d)
		file := put(f.create(name), "file", "")
		workers.Go(func() {
			for round := range rounds {
				must(file.WriteAt(fmt.Appendf(nil, "%s %02d", name, round), 0))
				must(f.Checkpoint(t.Context(), name, CheckpointOptions{}))
			}
		})
	}
	workers.Go(func() {
		for round := range rounds / 5 {
			assert.NoError(t, f.store.Commit())
			must(f.Create(t.Context(), fmt.Sprint("empty", round), CreateOptions{}))
		}
	})
	workers.Wait()

	f.crash()
	names := map[string]bool{}
	for d := range disks {
		checkpoints := must(f.Checkpoints(t.Context(), fmt.Sprint("d", d)))
		require.Len(t, checkpoints, rounds)
		for round, c := range checkpoints {
			require.Equal(t, fmt.Sprintf("d%d %02d", d, round), get(f.files(c.Ref.String()), "file"))
			names[c.Ref.Checkpoint] = true
		}
	}
	require.Len(t, names, disks*rounds, "each default name has its checkpoint's id, so no two may be alike")
	require.Empty(t, f.damage())
}

func TestCheckpointsOfManyDisksAtOnceStopAtTheCatalogsLimit(t *testing.T) {
	const disks, limit = 8, 50
	f := newFixture(t)
	f.catalog.MaxEntries = limit
	for d := range disks {
		f.create(fmt.Sprint("d", d))
	}
	var made atomic.Int64
	var workers sync.WaitGroup
	for d := range disks {
		workers.Go(func() {
			for {
				if _, err := f.Checkpoint(t.Context(), fmt.Sprint("d", d), CheckpointOptions{}); err != nil {
					assert.ErrorIs(t, err, ErrTooLarge)
					return
				}
				made.Add(1)
			}
		})
	}
	workers.Wait()
	require.EqualValues(t, limit-disks, made.Load())
}
