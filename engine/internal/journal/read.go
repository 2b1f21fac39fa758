package journal

import (
	"errors"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/uncached"
)

// maxReadBuffer is small enough to stay in the CPU's cache between the checksum and the copy. It holds the
// blocks of 512 KiB, since a block that two calls share may come from the disk twice.
const maxReadBuffer = 130 * blockSize

// BulkRead is the size from which a read bypasses the host's page cache.
const BulkRead = 128 << 10

// ReadAt fills p with the verified bytes at addr. A large read bypasses the host's page cache, since its caller either
// caches the bytes itself or will not read them again.
func (j *Journal) ReadAt(p []byte, addr Addr) error {
	if len(p) >= BulkRead {
		return j.ReadOnce(p, addr)
	}
	return j.read(p, addr, keepCached)
}

// TryReadAt is like ReadAt, but a small read fails with ErrCold if it would wait for the host's disk. The caller can
// then repeat it on another goroutine, so that many reads wait at once.
func (j *Journal) TryReadAt(p []byte, addr Addr) error {
	if len(p) >= BulkRead {
		return j.ReadOnce(p, addr)
	}
	return j.read(p, addr, onlyIfCached)
}

// ReadOnce is like ReadAt, but adds nothing to the host's page cache.
func (j *Journal) ReadOnce(p []byte, addr Addr) error { return j.read(p, addr, bypassCache) }

// Stream is like ReadOnce, for a large read of bytes that the page cache is unlikely to have. It takes far less CPU.
func (j *Journal) Stream(p []byte, addr Addr) error {
	if address.ToFileOffset(addr.Offset+int64(len(p)))+blockSize > j.synced.Load() { // Its blocks may be changing.
		return j.ReadOnce(p, addr)
	}
	return j.read(p, addr, direct)
}

func (j *Journal) read(p []byte, addr Addr, policy cachePolicy) error {
	if len(p) == 0 {
		return nil
	}
	if addr.Offset < 0 || addr.Epoch.ID() != j.opts.ID {
		return errs.New(errs.ErrDamaged, "address %v is not in this journal", addr)
	}
	if !j.Holds(addr) {
		return ErrTrimmed
	}
	end := address.ToFileOffset(addr.Offset+int64(len(p))-1) + 1
	if err := j.awaitWritten(end); err != nil {
		return err
	}

	buf := bufpool.Get(min(maxReadBuffer, (len(p)/blockCapacity+2)*blockSize))
	defer bufpool.Put(buf)
	repaired := int64(-1)
	for len(p) > 0 {
		start := address.ToFileOffset(addr.Offset) / blockSize * blockSize
		blocks := buf[:min(int64(len(buf)), (end-start+blockSize-1)/blockSize*blockSize)]
		if err := j.files.readAt(blocks, start, policy); errors.Is(err, uncached.ErrWouldWait) {
			return errs.ErrCold
		} else if err != nil {
			return errs.New(errs.ErrFailed, "read the journal: %w", err)
		}
		for ; len(blocks) > 0; blocks, start = blocks[blockSize:], start+blockSize {
			payload, ok := j.payloadAt(blocks[:blockSize], start, addr)
			n := copy(p, payload)
			if !ok || n < len(p) && (addr.Offset+int64(n))%blockCapacity != 0 {
				if addr.Offset == repaired || !j.repair(addr) {
					return j.unreadable(addr)
				}
				repaired = addr.Offset
				break
			}
			p, addr.Offset = p[n:], addr.Offset+int64(n)
		}
	}
	return nil
}

func (j *Journal) repair(addr Addr) bool {
	return j.replicas != nil && j.Holds(addr) && j.replicas.Repair(address.ToFileOffset(addr.Offset)) == nil
}

func (j *Journal) unreadable(addr Addr) error {
	if !j.Holds(addr) || address.ToFileOffset(addr.Offset) < j.files.sparseBefore.Load() {
		return ErrTrimmed
	}
	return j.files.damageAt(address.ToFileOffset(addr.Offset))
}

// payloadAt returns the bytes from addr to the end of its fragment, if that fragment verifies.
func (j *Journal) payloadAt(block []byte, start int64, addr Addr) ([]byte, bool) {
	want := int(address.ToFileOffset(addr.Offset) - start)
	// The first pass trusts the lengths of the earlier fragments in the block. The second does not, so that a damaged
	// neighbour cannot make this fragment unreadable.
	for _, resync := range [...]bool{false, true} {
		for at := 0; at+headerSize <= want; {
			f, skipped := cutFragment(block[at:]), 0
			if resync {
				f, skipped = nextIntact(j.opts.ID, block[at:], start+int64(at))
			}
			at += skipped
			if f == nil || at+headerSize > want {
				break
			}
			if want < at+len(f) && f.epoch(j.opts.ID) == addr.Epoch && f.intact(j.opts.ID, start+int64(at)) {
				return f[want-at:], true
			}
			at += len(f)
		}
	}
	return nil, false
}

// awaitWritten makes sure that the files hold everything appended before end.
func (j *Journal) awaitWritten(end int64) error {
	if end <= j.written.Load() {
		return nil
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.flushBuffer()
	if end <= j.written.Load() {
		return nil
	}
	return j.failure
}
