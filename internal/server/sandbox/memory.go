package sandbox

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/memoryfile"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
	"github.com/coppicefs/coppice/vfs"
)

// This file gives the VMs that start from one snapshot the same memory file, so that they share its pages.
//
// Each fork has its own checkpoint of the snapshot's machine disk, and keeps that open while it runs. The file reads
// from any of them, so it outlasts the sandbox that was forked, and any one fork.

// memoryID is the same for a snapshot and for the copies that its forks inherit. Tenants never share a file.
type memoryID struct{ tenant, checkpoint, stateSHA256 string }

func memoryIDOf(tenant string, snapshot *record.Snapshot) memoryID {
	return memoryID{tenant, snapshot.GetCheckpoint(), string(snapshot.GetStateSha256())}
}

// memoryFiles holds the files that a host's VMs have mapped. Its zero value is ready for use.
type memoryFiles struct {
	mu    sync.Mutex
	files map[memoryID]*sharedMemory
}

// sharedMemory is one memory file, and the checkpoints that it can be read from.
type sharedMemory struct {
	file    *memoryfile.File
	log     *slog.Logger
	waitLog rate.Sometimes

	mu      sync.Mutex
	sources []io.ReaderAt
}

// open returns the file of a snapshot, given a machine disk that holds it. The disk must stay open until release is
// called. It fails only if this machine cannot map stored memory.
func (all *memoryFiles) open(
	id memoryID, disk io.ReaderAt, size int64, log *slog.Logger,
) (_ *memoryfile.File, release func(), _ error) {
	if err := vmm.CheckMapping(); err != nil {
		return nil, nil, err
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	m := all.files[id]
	if m == nil || m.file.Err() != nil {
		m = &sharedMemory{log: log, waitLog: rate.Sometimes{Interval: 10 * time.Second}}
		file, err := memoryfile.New(m, size)
		if err != nil {
			return nil, nil, err
		}
		if all.files == nil {
			all.files = map[memoryID]*sharedMemory{}
		}
		m.file, all.files[id] = file, m
	}
	source := io.NewSectionReader(disk, memoryAt, size)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sources = append(m.sources, source)
	return m.file, func() { all.release(id, m, source) }, nil
}

func (all *memoryFiles) release(id memoryID, m *sharedMemory, source io.ReaderAt) {
	all.mu.Lock()
	defer all.mu.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sources = slices.DeleteFunc(m.sources, func(other io.ReaderAt) bool { return other == source })
	if len(m.sources) > 0 {
		return
	}
	m.file.Close()
	if all.files[id] == m {
		delete(all.files, id)
	}
}

// ReadAt waits for a bucket that is down, as long as a device waits for its server, since a failure ends every VM.
func (m *sharedMemory) ReadAt(p []byte, offset int64) (int, error) {
	deadline := time.Now().Add(attach.DefaultPatience)
	delays := backoff.Backoff{First: 100 * time.Millisecond, Max: time.Second}
	for {
		n, err := m.readFromAny(p, offset)
		if !errors.Is(err, vfs.ErrBucket) || time.Now().After(deadline) {
			return n, err
		}
		m.waitLog.Do(func() { m.log.Warn("a read of stored memory is waiting for its bucket", "error", err) })
		time.Sleep(delays.Next())
	}
}

// readFromAny tries each source until one has the bytes, or says that the bucket has failed.
func (m *sharedMemory) readFromAny(p []byte, offset int64) (int, error) {
	var tried []io.ReaderAt
	err := errors.New("no sandbox has it open")
	for source := m.sourceOtherThan(tried); source != nil; source = m.sourceOtherThan(tried) {
		var n int
		if n, err = source.ReadAt(p, offset); n == len(p) {
			return n, nil
		}
		if errors.Is(err, vfs.ErrBucket) {
			break
		}
		tried = append(tried, source)
	}
	return 0, fmt.Errorf("at offset %d: %w", offset, err)
}

func (m *sharedMemory) sourceOtherThan(tried []io.ReaderAt) io.ReaderAt {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, source := range m.sources {
		if !slices.Contains(tried, source) {
			return source
		}
	}
	return nil
}
