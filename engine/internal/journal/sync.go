package journal

import (
	"encoding/binary"
	"time"
)

// Sync returns once every record before upTo is durable. Callers that arrive during an fdatasync
// share the next one. In a cluster it also does what Confirm does.
func (j *Journal) Sync(upTo Position) error {
	if j.opts.OnSync != nil && upTo.Byte > j.synced.Load() {
		defer func(began time.Time) { j.opts.OnSync(time.Since(began)) }(time.Now())
	}
	proposed, err := j.sync(upTo.Byte)
	if err != nil || proposed { // A majority that stored a new batch has also confirmed the term.
		return err
	}
	return j.Confirm()
}

func (j *Journal) sync(fileOffset int64) (proposed bool, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	before, proposed := j.synced.Load(), min(fileOffset, j.lastRecordEnd) > j.sealed.End
	j.syncTo(fileOffset)
	if n := j.synced.Load() - before; 0 < n && n < smallSync && j.failure == nil {
		if err := j.space.zeroFill(j.files, j.writeOffset()); err != nil {
			j.fail(err)
		}
	}
	return proposed, j.failure
}

// SyncAll makes every record so far durable. Unlike Sync, it neither calls OnSync nor confirms the term.
func (j *Journal) SyncAll() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncTo(j.lastRecordEnd)
	return j.failure
}

// Unsynced returns roughly how many bytes the next sync must write.
func (j *Journal) Unsynced() int64 { return j.written.Load() - j.synced.Load() }

func (j *Journal) syncTo(fileOffset int64) {
	for j.failure == nil && j.synced.Load() < min(fileOffset, j.lastRecordEnd) {
		switch {
		case j.syncing:
			j.syncDone.Wait()
		case j.quorum != nil:
			j.awaitQuorum()
		default:
			j.syncLocally()
		}
	}
}

// syncLocally runs one fdatasync on the caller's goroutine, which saves two wake-ups.
func (j *Journal) syncLocally() {
	j.flushBuffer()
	if j.failure != nil {
		return
	}
	end := j.writeOffset()
	if err := j.waitUnlocked(j.files.syncer(end)); err != nil {
		j.fail(err)
		return
	}
	j.synced.Store(end)
	j.files.closeBefore(end)
	j.appendMark()
}

// waitUnlocked runs wait as the one sync in progress. It releases mu meanwhile, so that others can append or queue for
// the next sync.
func (j *Journal) waitUnlocked(wait func() error) error {
	j.syncing = true
	j.mu.Unlock()
	err := wait()
	j.mu.Lock()
	j.syncing = false
	j.syncDone.Broadcast()
	return err
}

// appendMark records how far the journal is durable, which lets recovery tell damage from a torn
// tail. It is written at once, so it outlives the process, but nothing waits for it to be synced.
func (j *Journal) appendMark() {
	j.scratch = binary.AppendUvarint(j.scratch[:0], j.ops)
	j.scratch = binary.AppendUvarint(j.scratch, uint64(j.synced.Load()))
	j.buf, _ = appendRecord(j.buf, j.writeOffset(), j.epoch, mark, j.scratch)
	j.flushBuffer()
}
