package journal

import (
	"math"

	"github.com/coppicefs/coppice/internal/errs"
)

// Copy is one replica's journal files, which outlive its terms as leader. It stores batches, and unlike a Journal it
// can erase the latest ones.
//
// Only one goroutine may call Write, Erase and Sync, and it must not call Write or Erase while a Journal leads. The
// other methods are safe for concurrent use.
type Copy struct {
	opts     Options
	files    *segments
	space    space
	validEnd int64 // no fragment that verifies lies past this file offset
}

// OpenCopy opens the files in opts.Dir, which hold nothing before opts.Start. The caller must then call Scan and
// Resume.
func OpenCopy(opts Options) (*Copy, error) {
	c := &Copy{opts: opts, files: newSegments(opts)}
	if _, err := c.files.findFloor(opts); err != nil {
		return nil, err
	}
	return c, nil
}

// Scan visits every batch from a file offset on whose seal verifies, and says whether the rest of it does too.
func (c *Copy) Scan(from int64, visit func(b Batch, sound bool) error) error {
	_, end, err := c.files.list(from)
	if err != nil {
		return err
	}
	g := batcher{next: Batch{Start: from}, emit: visit}
	s := scanner{files: c.files, id: c.opts.ID, emit: g.add}
	err = s.scanFiles(from, end)
	c.validEnd = max(c.validEnd, s.validEnd)
	return err
}

// Resume makes the bytes before writeOffset durable, and erases whatever a crash left after them. The bytes before
// synced are known to be durable already.
func (c *Copy) Resume(synced, writeOffset int64) error {
	if err := c.files.rewrite(synced, writeOffset); err != nil {
		return err
	}
	return c.Erase(writeOffset)
}

// Erase durably overwrites everything from a file offset on with zeros. Otherwise a crash could join new batches to old
// ones.
func (c *Copy) Erase(from int64) error {
	c.space = space{allocated: from}
	for fileOffset := from; fileOffset < c.validEnd; fileOffset += int64(len(zeros)) {
		err := c.files.writeZeros(fileOffset, min(int64(len(zeros)), c.validEnd-fileOffset))
		if err != nil {
			return errs.New(errs.ErrFailed, "erase the journal's tail: %w", err)
		}
	}
	err := c.files.syncer(math.MaxInt64)()
	c.validEnd = from
	if err != nil {
		return errs.New(errs.ErrFailed, "sync the journal: %w", err)
	}
	return c.files.renewKey(from, c.opts)
}

// Write stores verified batches at the tail. After ErrNoSpace it may be tried again.
func (c *Copy) Write(bytes []byte, fileOffset int64) error {
	end := fileOffset + int64(len(bytes))
	if err := c.space.grow(c.files, end); err != nil {
		return err
	}
	c.validEnd = max(c.validEnd, end)
	store := c.writeSmall
	if len(bytes) >= smallSync {
		store = c.writeBulk
	}
	if err := store(bytes, fileOffset, end); err != nil {
		return errs.New(errs.ErrFailed, "write the journal: %w", err)
	}
	return nil
}

func (c *Copy) writeSmall(bytes []byte, fileOffset, end int64) error {
	if err := c.files.writeAt(bytes, fileOffset, keepCached); err != nil {
		return err
	}
	return c.space.zeroFill(c.files, end)
}

// writeBulk bypasses the host's page cache, since a follower serves no reads. The last partial block stays cached,
// because the next batch will complete it.
func (c *Copy) writeBulk(bytes []byte, fileOffset, end int64) error {
	whole := end - end%blockSize
	if err := c.files.writeAt(bytes[:whole-fileOffset], fileOffset, bypassCache); err != nil {
		return err
	}
	return c.files.writeAt(bytes[whole-fileOffset:], whole, keepCached)
}

// Sync makes everything before end durable. A failure is final.
func (c *Copy) Sync(end int64) error {
	if err := c.files.syncer(end)(); err != nil {
		return errs.New(errs.ErrFailed, "sync the journal: %w", err)
	}
	c.files.closeBefore(end)
	return nil
}

// Read fills p with the bytes at a file offset, unverified.
func (c *Copy) Read(p []byte, fileOffset int64) error {
	if err := c.files.readAt(p, fileOffset, keepCached); err != nil {
		return errs.New(errs.ErrFailed, "read the journal: %w", err)
	}
	return nil
}

// Mend durably overwrites damaged batches with verified ones.
func (c *Copy) Mend(bytes []byte, fileOffset int64) error {
	if err := c.files.patch(bytes, fileOffset); err != nil {
		return errs.New(errs.ErrFailed, "repair the journal: %w", err)
	}
	return nil
}

// Floor is the file offset from which the files hold everything.
func (c *Copy) Floor() int64 { return c.files.floor.Load() }

// Trim deletes the segments that lie wholly before a file offset, except for those whose starts are in keep.
func (c *Copy) Trim(before int64, keep map[int64]bool) error { return c.files.trim(before, keep) }

// Skip discards everything before a file offset, from which the journal then continues.
func (c *Copy) Skip(to int64) error {
	c.files.closeBefore(to)
	c.files.floor.Store(to)
	return c.files.trim(to, nil)
}

// Reader returns a Journal that can only read until its Lead method is called.
func (c *Copy) Reader(replicas Replicas) *Journal {
	j := &Journal{opts: c.opts, files: c.files, replicas: replicas}
	j.syncDone.L, j.failure = &j.mu, errs.New(errs.ErrUnavailable, "this node does not lead the cluster")
	j.written.Store(math.MaxInt64)
	return j
}

// Depose stops a Journal that leads, and returns once it can write no more. The caller must then call Erase.
func (c *Copy) Depose(j *Journal, reason error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure, c.validEnd = reason, max(c.validEnd, j.writeOffset())
}

// Close closes the files.
func (c *Copy) Close() { c.files.close() }
