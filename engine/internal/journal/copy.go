package journal

import (
	"math"

	"github.com/coppicefs/coppice/internal/errs"
)

// Copy is one replica's journal files, which outlive its terms as leader. It stores batches, and unlike a
// Journal it can take some back.
//
// Write, Erase and Sync are for one goroutine. It must not use the first two while a Journal
// leads. The rest are safe for concurrent use.
type Copy struct {
	opts  Options
	files *segments
	space space
	reach int64 // nothing that verifies lies past this
}

// OpenCopy opens the files in opts.Dir, which hold nothing before opts.Start. Scan and Resume come next.
func OpenCopy(opts Options) (*Copy, error) {
	c := &Copy{opts: opts, files: newSegments(opts.FS, opts.Dir, opts.SegmentSize)}
	first, _, err := c.files.extent(opts.Start)
	if err != nil {
		return nil, errs.New(errs.ErrFailed, "list the journal: %w", err)
	}
	c.files.first = first - first%opts.SegmentSize
	c.files.floor.Store(max(first, opts.Start))
	return c, nil
}

// Scan visits every batch from a file offset on whose seal verifies, and says whether the rest of it does too.
func (c *Copy) Scan(from int64, visit func(b Batch, sound bool) error) error {
	_, end, err := c.files.extent(from)
	if err != nil {
		return errs.New(errs.ErrFailed, "list the journal: %w", err)
	}
	g := batcher{next: Batch{Start: from}, emit: visit}
	s := scanner{files: c.files, id: c.opts.ID, emit: g.take}
	err = s.run(from, end)
	c.reach = max(c.reach, s.reach)
	return err
}

// Resume makes the bytes up to tail durable, of which those before synced are known to be, and erases
// what a crash left after them.
func (c *Copy) Resume(synced, writeOffset int64) error {
	if err := c.files.rewrite(synced, writeOffset); err != nil {
		return err
	}
	return c.Erase(writeOffset)
}

// Erase durably takes back everything from a file offset on. Otherwise a crash could join new batches to old ones.
func (c *Copy) Erase(from int64) error {
	c.space = space{allocated: from}
	for fileOffset := from; fileOffset < c.reach; fileOffset += int64(len(zeros)) {
		if err := c.files.writeAt(zeros[:min(int64(len(zeros)), c.reach-fileOffset)], fileOffset,
			keepCached); err != nil {
			return errs.New(errs.ErrFailed, "erase the journal's tail: %w", err)
		}
	}
	err := c.files.syncer(math.MaxInt64)()
	c.reach = from
	if err != nil {
		return errs.New(errs.ErrFailed, "sync the journal: %w", err)
	}
	return nil
}

// Write stores verified batches at the tail. After ErrNoSpace it may be tried again.
func (c *Copy) Write(bytes []byte, fileOffset int64) error {
	end := fileOffset + int64(len(bytes))
	if err := c.space.grow(c.files, end); err != nil {
		return err
	}
	c.reach = max(c.reach, end)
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
	return c.space.prewrite(c.files, end)
}

// writeBulk passes the host's cache by, since a follower serves no reads. The last block stays, for the next batch to
// finish.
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
	c.files.retire(end)
	return nil
}

// Read fills p with the bytes at a file offset, unverified.
func (c *Copy) Read(p []byte, fileOffset int64) error {
	if err := c.files.readAt(p, fileOffset, keepCached); err != nil {
		return errs.New(errs.ErrFailed, "read the journal: %w", err)
	}
	return nil
}

// Mend durably puts verified batches in the file offset of damaged ones.
func (c *Copy) Mend(bytes []byte, fileOffset int64) error {
	if err := c.files.patch(bytes, fileOffset); err != nil {
		return errs.New(errs.ErrFailed, "repair the journal: %w", err)
	}
	return nil
}

// Floor is the first file offset that the files hold.
func (c *Copy) Floor() int64 { return c.files.floor.Load() }

// Trim gives the host back the segments that lie wholly before a file offset.
func (c *Copy) Trim(before int64) error { return c.files.trim(before) }

// Skip lets go of everything before a file offset, from which the journal goes on.
func (c *Copy) Skip(to int64) error {
	c.files.retire(to)
	c.files.floor.Store(to)
	return c.files.trim(to)
}

// Reader returns a Journal that only reads, until it is told to Lead.
func (c *Copy) Reader(replicas Replicas) *Journal {
	j := &Journal{opts: c.opts, files: c.files, replicas: replicas}
	j.syncDone.L, j.failure = &j.mu, errs.New(errs.ErrUnavailable, "this node does not lead the cluster")
	j.written.Store(math.MaxInt64)
	return j
}

// Depose stops a Journal that leads, and returns once it can write no more. Erase comes next.
func (c *Copy) Depose(j *Journal, reason error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure, c.reach = reason, max(c.reach, j.writeOffset())
}

// Close closes the files.
func (c *Copy) Close() { c.files.close() }
