package hostcache

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// tickInterval is how often the writer stores less than a full batch, looks at the host's free space, and tries
	// again after a failure or for the lock.
	tickInterval = 500 * time.Millisecond
	// loadTimeout is how long Open waits for the index.
	loadTimeout = 500 * time.Millisecond
)

// writer is the goroutine that does all of a cache's I/O except for reads.
type writer struct {
	cache      *Cache
	opts       Options
	measure    measureFunc
	batchBytes int64 // so many bytes of pieces are worth waking it for

	wakes    chan struct{}
	stopping chan struct{}
	stop     func() error // returns once the goroutine has ended

	// Only the goroutine uses these.
	disk     *disk // nil while it does not have the folder
	paused   bool  // a write has failed since the last tick
	warnings rate.Sometimes
}

func newWriter(c *Cache, opts Options, measure measureFunc) *writer {
	return &writer{
		cache: c, opts: opts, measure: measure, batchBytes: batchBytesFor(opts.Memory),
		wakes: make(chan struct{}, 1), stopping: make(chan struct{}), warnings: rate.Sometimes{Interval: time.Hour},
	}
}

func (w *writer) start() error {
	f, err := openFolder(w.opts.Dir)
	if err != nil && !mayPass(err) {
		return err
	}
	loaded, ended := make(chan struct{}), make(chan error, 1)
	w.stop = sync.OnceValue(func() error {
		close(w.stopping)
		return <-ended
	})
	go func() {
		if f != nil {
			w.load(f)
		}
		close(loaded)
		ended <- w.run()
	}()
	select {
	case <-loaded:
	case <-time.After(loadTimeout):
	}
	return nil
}

// wake never waits.
func (w *writer) wake() {
	select {
	case w.wakes <- struct{}{}:
	default:
	}
}

func (w *writer) run() error {
	tick := time.NewTicker(tickInterval)
	defer tick.Stop()
	for {
		select {
		case <-w.wakes:
			w.write(w.batchBytes)
		case <-tick.C:
			w.maintain()
			w.write(0)
		case <-w.stopping:
			w.paused = false
			w.write(0)
			if w.disk == nil {
				return nil
			}
			return w.disk.close()
		}
	}
}

// maintain takes the folder if the writer lacks it, and gives way if the host's disk has filled.
func (w *writer) maintain() {
	w.paused = false
	if w.disk != nil && w.disk.folder.isDeleted() {
		w.warn(w.disk.close())
		w.disk = nil
	}
	if w.disk != nil {
		w.disk.makeRoom(0, 0)
		return
	}
	f, err := openFolder(w.opts.Dir)
	if err == nil {
		w.load(f)
	} else if !errors.Is(err, unix.EWOULDBLOCK) {
		w.warn(err)
	}
}

func (w *writer) load(f *folder) {
	d := newDisk(w.cache, f, w.opts, w.measure)
	if err := d.load(); err != nil {
		w.warn(errors.Join(err, d.close()))
		return
	}
	w.disk = d
	d.makeRoom(0, 0)
	w.shareMemory()
}

// shareMemory gives the pieces in memory what the disk leaves.
func (w *writer) shareMemory() {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	w.cache.inMemory.setLimit(w.opts.Memory - w.disk.memoryUsed())
}

// write stores batches for as long as more than so many bytes are waiting.
func (w *writer) write(backlog int64) {
	for w.disk != nil && !w.paused {
		pieces, ok := w.takeBatch(backlog)
		if !ok {
			return
		}
		err := w.disk.store(pieces)
		w.warn(err)
		w.paused = err != nil
		w.shareMemory()
	}
}

// takeBatch returns waiting pieces that the disk lacks. It reports false unless more than so many bytes are waiting.
func (w *writer) takeBatch(backlog int64) (pieces []*piece, ok bool) {
	c := w.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inMemory.unwritten.bytes <= backlog {
		return nil, false
	}
	for bytes := int64(0); !w.disk.isFullBatch(len(pieces), bytes); {
		p := c.inMemory.takeUnwritten()
		if p == nil {
			break
		}
		if !c.onDisk.has(p.span) {
			pieces = append(pieces, p)
			bytes += sealedSize(int64(p.length))
		}
	}
	return pieces, true
}

// warn logs an error, if there is one.
func (w *writer) warn(err error) {
	if err == nil {
		return
	}
	w.warnings.Do(func() {
		w.opts.Log.Warn("the host cache cannot write to its folder, so more may be fetched from servers",
			"dir", w.opts.Dir, "error", err)
	})
}
