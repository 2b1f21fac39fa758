package engine

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	homeFetches = 8
	// A failed bucket is tried again after a pause that doubles between these.
	firstHomePause, longestHomePause = time.Second, time.Minute
)

// home is a tenant's own bucket. That holds a whole store of the tenant's disks, which another server
// can open by itself. This one reaches it only when it has to, and no failure of it goes further than
// the tenant. The methods that writers call allow for a nil home.
type home struct {
	*account
	turn       *semaphore.Weighted // one flush at a time
	connecting *semaphore.Weighted
	connection atomic.Pointer[connection]
	flushed    atomic.Int64 // what the last flush covered of account.written
	outdated   atomic.Bool  // its catalog must be stored again, though nothing has changed
	takenOver  atomic.Pointer[error]

	mu                  sync.Mutex
	flushing, cleaning  setback
	lastConnectionError atomic.Pointer[error]
}

// setback is a failure, and when to try again.
type setback struct {
	cause error
	pause time.Duration
	retry time.Time
}

func (s setback) after(err error) setback {
	if err == nil {
		return setback{}
	}
	pause := min(max(2*s.pause, firstHomePause), longestHomePause)
	return setback{err, pause, time.Now().Add(pause)}
}

func (s setback) due() bool { return !time.Now().Before(s.retry) }

func newHome(a *account) *home {
	return &home{account: a, turn: semaphore.NewWeighted(1), connecting: semaphore.NewWeighted(1)}
}

// homeOf returns nil for the server's own bucket, which also has the bytes of any tenant that it lacks.
func (e *Engine) homeOf(id journal.Home) *home {
	if id == 0 {
		return nil
	}
	found, _ := e.homes.Load(id)
	h, _ := found.(*home)
	return h
}

func (e *Engine) allHomes() (homes []*home) {
	for _, h := range e.homes.Range {
		homes = append(homes, h.(*home))
	}
	return homes
}

func (e *Engine) homeIsDown(id journal.Home) bool { return e.homeOf(id).trouble() != nil }

func (h *home) setbacks() (flushing, cleaning setback) {
	if h == nil {
		return flushing, cleaning
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.flushing, h.cleaning
}

// trouble is why the bucket is being left alone, until it has caught up.
func (h *home) trouble() error {
	flushing, _ := h.setbacks()
	return flushing.cause
}

// lost fails once another server has taken the tenant's bucket over.
func (h *home) lost() error {
	if h == nil {
		return nil
	} else if reason := h.takenOver.Load(); reason != nil {
		return *reason
	}
	return nil
}

// note records how a use of the bucket ended. It returns a failure as one of a bucket and nothing
// else, since no other cause would mean to the caller what it means here.
func (h *home) note(cause error) (err error) {
	if cause != nil {
		err = errs.New(ErrBucket, "the bucket of tenant %q: %s", h.name(), cause.Error())
	}
	h.mu.Lock()
	was := h.flushing.cause
	h.flushing = h.flushing.after(err)
	h.mu.Unlock()

	if c := h.connection.Load(); c != nil && (errors.Is(cause, ErrFenced) || backends.Permanent(cause)) {
		c.spoilt.Store(true)
	}
	switch {
	case err != nil && was == nil && h.e.closing.Err() == nil:
		h.e.opts.Log.Error("a tenant's writes wait in the server's bucket until its own works", "error", err)
		wake(h.e.homesAiling)
	case err == nil && was != nil:
		h.e.opts.Log.Info("a tenant's bucket works again", "tenant", h.name())
	}
	return err
}

func (h *home) name() string { return h.tenant.info.Load().GetName() }

// connection is a tenant's bucket, opened and loaded.
type connection struct {
	*packs.Store
	bucket   backends.Bucket
	settings *record.Bucket
	claimed  bool
	// found is the commit that the bucket held then. It may be one that a take-over has since dropped.
	found  journal.Position
	spoilt atomic.Bool // the next use must connect again, with the files as they are by then
}

func bucketName(settings *record.Bucket) string {
	name, _, _ := strings.Cut(settings.GetUrl(), "?")
	return name
}

// dial opens a tenant's bucket, and reads its HEAD if it has one.
func (e *Engine) dial(ctx context.Context, id journal.Home, settings *record.Bucket) (*connection, error) {
	if e.opts.OpenBucket == nil {
		return nil, errs.New(ErrInvalid, "this server cannot give tenants buckets of their own")
	}
	opened, err := e.opts.OpenBucket(tenantBucketOf(settings))
	if err != nil {
		return nil, errs.New(ErrInvalid, "%w", err)
	}
	c := &connection{bucket: opened.Bucket, settings: settings}
	c.Store = packs.New(e.closing, e.packMemory, packs.Options{
		Bucket: opened.Bucket, Name: bucketName(settings), Cache: e.cache, Keys: keyList(opened.Key, opened.OldKey),
		PackBytes: e.opts.homePackBytes(), Fetches: homeFetches, Tenant: id, Local: e.readUnhomed, Fenced: func(error) {}, Now: e.opts.now,
		Sightings: e.sightings, Format: e.storeFormat,
	})
	if err := e.loadTenantHead(ctx, c, id); err != nil {
		return nil, errors.Join(err, c.bucket.Close())
	}
	c.found = c.Contents().Position
	return c, nil
}

// loadTenantHead falls back on a spare HEAD under Options.Salvage.
func (e *Engine) loadTenantHead(ctx context.Context, c *connection, id journal.Home) error {
	if err := c.Load(ctx); err != nil {
		return err
	}
	if _, found := c.Head(); found || !e.opts.Salvage || e.flushed().Homes[id].Flushed.Byte == 0 {
		return nil
	}
	return c.LoadSpare(ctx, func(packs.Head, packs.Contents) bool { return true })
}

// current reports whether a connection knows of the last flush, which may have gone through the one before it.
func (h *home) current(c *connection) bool {
	return c != nil && c.Contents().Position.Byte >= h.e.flushed().Homes[h.id.Home()].Flushed.Byte
}

// connect returns a connection to read from, or if it is claimed to change.
func (h *home) connect(ctx context.Context, claimed bool) (*connection, error) {
	usable := func(c *connection) bool {
		return h.current(c) && (c.claimed || !claimed) && !c.spoilt.Load() && proto.Equal(c.settings, h.settings().GetBucket())
	}
	if c := h.connection.Load(); usable(c) {
		return c, nil
	}
	before := h.lastConnectionError.Load()
	if err := h.connecting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer h.connecting.Release(1)
	if c := h.connection.Load(); usable(c) {
		return c, nil
	} else if failure := h.lastConnectionError.Load(); failure != before && !claimed {
		return nil, *failure // of the try that this call waited for
	}

	c, err := h.reconnect(ctx, claimed)
	for try := 1; errors.Is(err, ErrFenced) && h.lost() == nil && try < claimTries; try++ { // an earlier owner's request got in first
		c, err = h.reconnect(ctx, claimed)
	}
	if err != nil {
		h.lastConnectionError.Store(&err)
		return nil, err
	}
	h.replaceConnection(c)
	return c, nil
}

func (h *home) replaceConnection(c *connection) {
	if old := h.connection.Swap(c); old != nil {
		_ = old.bucket.Close() // a read that this cuts off is tried again
	}
}

func (h *home) reconnect(ctx context.Context, claimed bool) (*connection, error) {
	c, err := h.e.dial(ctx, h.id.Home(), h.settings().GetBucket())
	if err != nil {
		return nil, err
	}
	if err = h.recognize(c); err == nil && claimed {
		err = h.claim(ctx, c)
	}
	if err != nil {
		return nil, errors.Join(err, c.bucket.Close())
	}
	return c, nil
}

// recognize refuses a bucket that lacks what the server's own says was stored there.
func (h *home) recognize(c *connection) error {
	head, found := c.Head()
	known, name := h.e.flushed().Homes[h.id.Home()], bucketName(c.settings)
	switch {
	case found && (head.Journal != h.e.dir.id.Journal || head.Tenant != 0 && head.Tenant != h.id.Home()):
		return errs.New(ErrExists, "%s holds another store than the tenant's", name)
	case h.settings().GetLeaving():
	case !found && known.Flushed.Byte > 0:
		return errs.New(ErrNotFound, "%s holds no store; check its URL, or copy all of the tenant's objects there first. If "+
			"it has only lost its HEAD, restart the server with --salvage", name)
	case c.found.Byte < known.Flushed.Byte:
		return errs.New(ErrInvalid, "%s holds an old copy of the tenant's store", name)
	case known.Encrypted && !c.HasKey():
		return errs.New(ErrWrongKey, "%s was encrypted, and no longer is", name)
	}
	return nil
}

// claim asks whether the server's bucket is still ours between reading the tenant's HEAD and swapping
// it. So a server that has been replaced cannot take a tenant back from its successor.
func (h *home) claim(ctx context.Context, c *connection) error {
	head, found := c.Head()
	if found && head.Tenant == 0 {
		err := errs.New(ErrFenced, "a server on %q has taken over %s, so this one takes no more of the tenant's writes",
			head.Host, bucketName(c.settings))
		h.takenOver.Store(&err)
		return err
	} else if !found {
		if err := c.RequireUnused(ctx, h.e.dir.id.Journal); err != nil {
			return err
		}
	}
	if err := h.e.packs.Verify(ctx); err != nil {
		return errs.New(ErrBucket, "it cannot be claimed while the server's own bucket fails")
	} else if err := h.requireNoNewerHistory(c); err != nil {
		return err
	} else if err := c.Claim(ctx, packs.Claim{Journal: h.e.dir.id.Journal, Owner: newOwnerToken()}); err != nil {
		return err
	}
	c.claimed = true
	h.takenOver.Store(nil)
	return nil
}

// basis says what the server's bucket knows of the tenant's.
func (h *home) basis() packs.Basis {
	name := sha256.Sum256([]byte(h.e.opts.BucketName))
	basis := packs.Basis{Bucket: binary.BigEndian.Uint64(name[:]), Place: h.e.flushed().Homes[h.id.Home()].Flushed.Byte}
	if h.e.inFolder() { // Its name does not tell it from a copy on another machine.
		basis.Bucket = h.e.dir.owner.state().GetDirectory()
	}
	return basis
}

// requireNoNewerHistory keeps a server that runs on a copy of its bucket from overwriting what the original has flushed
// to the tenant's. That bucket is written first, so it may also be ahead by a flush that its server never finished.
func (h *home) requireNoNewerHistory(c *connection) error {
	e, held := h.e, c.Contents()
	ours, known := h.basis(), e.flushed().Homes[h.id.Home()].Flushed
	switch {
	case held.Position == known, held.Basis == packs.Basis{}, e.opts.Salvage:
		return nil
	case held.Basis.Bucket == ours.Bucket && held.Basis.Place <= ours.Place:
		return nil
	}
	inJournal, _, err := compareNonce(e.journal, held)
	if err != nil || inJournal {
		return err
	}
	return errs.New(ErrInvalid, "%s has later changes than %s knows of, so the server's bucket must be an old copy. To "+
		"read those changes, serve the tenant's bucket with --read-only; to drop them, restart this server with --salvage",
		bucketName(c.settings), e.opts.BucketName)
}

// readAt reads from the tenant's bucket.
func (h *home) readAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	err := ErrCold
	if c := h.connection.Load(); h.current(c) {
		err = c.ReadAt(lane, p, addr, false)
	}
	for again := wait && errors.Is(err, ErrCold); again; {
		c, failure := h.connect(h.e.closing, false)
		if failure != nil {
			return h.note(failure)
		}
		err = c.ReadAt(lane, p, addr, true)
		again = err != nil && c != h.connection.Load()
	}
	if errors.Is(err, ErrBucket) {
		return h.note(err)
	}
	return err
}
