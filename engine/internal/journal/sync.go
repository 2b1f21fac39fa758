package journal

import "encoding/binary"

// A sync into space that the host has allocated but never written must wait for the host file
// system's own journal. So while syncs are small, the space just ahead is written with zeros, and
// one sync in many pays for all. Bulk writes skip this, since it would double their cost.
const (
	smallSync = 128 << 10
	zeroAhead = 1 << 20
)

// zeros is short so that the host caches the space in small pages, which are cheap to write back.
var zeros [16 << 10]byte

// Sync returns once every record before upTo is durable. Callers that arrive during an fdatasync
// share the next one.
func (j *Journal) Sync(upTo Position) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	before := j.synced.Load()
	j.syncTo(upTo.Byte)
	if n := j.synced.Load() - before; 0 < n && n < smallSync {
		j.prewrite()
	}
	return j.failure
}

// SyncAll makes every record so far durable. It is for callers that nobody is waiting on.
func (j *Journal) SyncAll() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncTo(j.recorded)
	return j.failure
}

// Unsynced is about how many bytes the next sync must write.
func (j *Journal) Unsynced() int64 { return j.written.Load() - j.synced.Load() }

func (j *Journal) syncTo(place int64) {
	for j.failure == nil && j.synced.Load() < min(place, j.recorded) {
		if j.syncing {
			j.syncDone.Wait()
		} else {
			j.leadSync()
		}
	}
}

// leadSync runs one fdatasync on the caller's goroutine, which saves two wake-ups.
func (j *Journal) leadSync() {
	j.writeOut()
	if j.failure != nil {
		return
	}
	end := j.tail()
	syncFiles := j.files.syncer(end)

	j.syncing = true
	j.mu.Unlock()
	err := syncFiles()
	j.mu.Lock()
	j.syncing = false
	j.syncDone.Broadcast()

	if err != nil {
		j.fail(err)
		return
	}
	j.synced.Store(end)
	j.files.retire(end)
	j.appendMark()
}

// appendMark records how far the journal is durable, which lets recovery tell damage from a torn
// tail. It is written at once, so it outlives the process, but nothing waits for it to be synced.
func (j *Journal) appendMark() {
	j.scratch = binary.AppendUvarint(j.scratch[:0], j.ops)
	j.scratch = binary.AppendUvarint(j.scratch, uint64(j.synced.Load()))
	j.buf, _ = appendRecord(j.buf, j.tail(), j.epoch, mark, j.scratch)
	j.writeOut()
}

func (j *Journal) prewrite() {
	tail := j.tail()
	if j.zeroed >= tail+smallSync {
		return
	}
	j.zeroed = max(j.zeroed, tail)
	for end := min(tail+zeroAhead, j.allocated); j.zeroed < end && j.failure == nil; {
		n := min(int64(len(zeros))-j.zeroed%int64(len(zeros)), j.allocated-j.zeroed)
		if err := j.files.writeAt(zeros[:n], j.zeroed, kept); err != nil {
			j.fail(err)
		}
		j.zeroed += n
	}
}
