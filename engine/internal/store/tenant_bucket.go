package store

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	tenantFetches = 8
	// A failed bucket is tried again after a pause that doubles between these.
	firstBackoff, LongestBackoff = time.Second, time.Minute
)

// TenantBucket is a tenant's own bucket. That holds a whole store of the tenant's disks, which another server can open
// by itself. This server reaches it only when it has to, and no failure of it goes further than the tenant. The
// exported methods allow for a nil TenantBucket, which stands for a tenant that has none.
type TenantBucket struct {
	account    *Account
	store      *Store
	home       journal.Home
	flushLock  jobLock[lockorder.TenantFlush] // lets one flush run at a time
	connecting *semaphore.Weighted
	connection atomic.Pointer[connection]
	flushed    atomic.Int64 // the value of account.written that the last flush covered
	outdated   atomic.Bool  // its catalog must be stored again, though nothing has changed
	claimTried atomic.Bool  // a claim has succeeded or failed since the start
	full       atomic.Bool  // its last use was refused for lack of room
	takenOver  atomic.Pointer[error]

	measuredWindow atomic.Int64 // see window

	mu                  sync.Mutex
	flushing, cleaning  retryState
	lastConnectionError atomic.Pointer[error]
}

// retryState says why some work on the bucket last failed, and when to try it again. It is zero after a success.
type retryState struct {
	cause   error
	retryAt time.Time
	delays  backoff.Backoff
}

// record takes the outcome of an attempt.
func (r *retryState) record(err error) {
	if err == nil {
		*r = retryState{}
		return
	}
	if r.cause == nil {
		r.delays = backoff.Backoff{First: firstBackoff, Max: LongestBackoff}
	}
	r.cause, r.retryAt = err, time.Now().Add(r.delays.Next())
}

func (r *retryState) isDue() bool { return !time.Now().Before(r.retryAt) }

func newTenantBucket(a *Account) *TenantBucket {
	return &TenantBucket{
		account: a, store: a.store, home: a.ID.Home(),
		flushLock: newJobLock[lockorder.TenantFlush](), connecting: semaphore.NewWeighted(1),
	}
}

// tenantBucket returns nil for the server's own bucket, and for a tenant that the catalog does not have.
func (s *Store) tenantBucket(home journal.Home) *TenantBucket {
	found, ok := s.accounts.Load(journal.NewAccount(uint64(home), true))
	if !ok {
		return nil
	}
	return found.(*Account).Bucket
}

// HasTenantBucket reports whether bytes of the given home belong in the bucket of a tenant that the catalog has.
func (s *Store) HasTenantBucket(home journal.Home) bool { return s.tenantBucket(home) != nil }

func (s *Store) tenantBuckets() (buckets []*TenantBucket) {
	for a := range s.allAccounts {
		if a.Bucket != nil {
			buckets = append(buckets, a.Bucket)
		}
	}
	return buckets
}

func (s *Store) tenantBucketIsDown(id journal.Home) bool { return s.tenantBucket(id).Failure() != nil }

func (b *TenantBucket) retryStates() (flushing, cleaning retryState) {
	if b == nil {
		return flushing, cleaning
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.flushing, b.cleaning
}

// Failure returns why flushes skip the bucket, or nil. It lasts until the bucket has caught up.
func (b *TenantBucket) Failure() error {
	flushing, _ := b.retryStates()
	return flushing.cause
}

// RetentionWarning says what the bucket keeps of the tenant's garbage, if that is known.
func (b *TenantBucket) RetentionWarning() string {
	if b == nil || b.connection.Load() == nil {
		return ""
	}
	return b.connection.Load().RetentionWarning()
}

// TakenOver fails once another server has taken the tenant's bucket over.
func (b *TenantBucket) TakenOver() error {
	if b == nil {
		return nil
	}
	if reason := b.takenOver.Load(); reason != nil {
		return *reason
	}
	return nil
}

// noteOutcome records how a use of the bucket ended. It returns any failure as a plain ErrBucket, since the caller
// would take another kind, such as ErrFenced, to be about the whole store.
func (b *TenantBucket) noteOutcome(cause error) (err error) {
	if cause != nil {
		err = errs.New(errs.ErrBucket, "the bucket of tenant %q: %s", b.tenantName(), cause.Error())
	}
	b.mu.Lock()
	was := b.flushing.cause
	b.flushing.record(err)
	b.mu.Unlock()

	b.full.Store(packs.IsFull(cause))
	refused := backends.Permanent(cause) && !packs.IsFull(cause)
	if c := b.connection.Load(); c != nil && (errors.Is(cause, errs.ErrFenced) || refused) {
		c.stale.Store(true)
	}
	switch {
	case err != nil && was == nil && b.store.life.Err() == nil:
		b.store.opts.Log.Error("a tenant's writes wait "+b.whereWritesWait()+" until its bucket works", "error", err)
		lifetime.Wake(b.store.tenantBucketFailed)
	case err == nil && was != nil:
		b.store.opts.Log.Info("a tenant's bucket works again", "tenant", b.tenantName())
	}
	return err
}

func (b *TenantBucket) tenantName() string { return b.account.tenant().GetName() }

// connection is a tenant's bucket, opened and loaded.
type connection struct {
	*packs.Store
	bucket   backends.Bucket
	settings *record.Bucket
	claimed  bool
	// found is the commit that the bucket held when it was opened. A take-over may since have dropped that commit.
	found journal.Position
	stale atomic.Bool // the next use must connect again, which also rereads the credentials and keys
}

func nameOfBucket(settings *record.Bucket) string {
	name, _, _ := strings.Cut(settings.GetUrl(), "?")
	return name
}

// dial opens a tenant's bucket, and reads its HEAD if it has one.
func (s *Store) dial(ctx context.Context, id journal.Home, settings *record.Bucket) (*connection, error) {
	if s.opts.OpenBucket == nil {
		return nil, errs.New(errs.ErrInvalid, "this server cannot give tenants buckets of their own")
	}
	opened, err := s.opts.OpenBucket(settings)
	if err != nil {
		return nil, errs.New(errs.ErrInvalid, "%w", err)
	}
	c := &connection{bucket: opened.Bucket, settings: settings}
	c.Store = packs.New(s.life, s.packMemory, packs.Options{
		Bucket: opened.Bucket, Name: nameOfBucket(settings), Cache: s.cache, Keys: keyList(opened.Key, opened.OldKey),
		PackBytes: s.opts.tenantPackBytes(), Fetches: tenantFetches, Tenant: id, Local: s.readForTenantFlush,
		Fenced: func(error) {}, Now: s.opts.Now, Format: s.Format,
	})
	if err := s.loadTenantHead(ctx, c, id); err != nil {
		return nil, errors.Join(err, c.bucket.Close())
	}
	c.found = c.Contents().Position
	return c, nil
}

// loadTenantHead falls back on a spare HEAD under Options.Salvage.
func (s *Store) loadTenantHead(ctx context.Context, c *connection, id journal.Home) error {
	if err := c.Load(ctx); err != nil {
		return err
	}
	if _, found := c.Head(); found || !s.opts.Salvage || s.Flushed().Homes[id].Flushed.Byte == 0 {
		return nil
	}
	return c.LoadSpare(ctx, func(packs.Head, packs.Contents) bool { return true })
}

// isCurrent reports whether a connection knows of the last flush, which may have gone through the one before it.
func (b *TenantBucket) isCurrent(c *connection) bool {
	return c != nil && c.Contents().Position.Byte >= b.store.Flushed().Homes[b.home].Flushed.Byte
}

// connect returns a connection to the bucket. If claimed is set, it also claims the bucket, so that it can be written.
func (b *TenantBucket) connect(ctx context.Context, claimed bool) (*connection, error) {
	usable := func(c *connection) bool {
		return b.isCurrent(c) && (c.claimed || !claimed) && !c.stale.Load() &&
			proto.Equal(c.settings, b.account.Settings().GetBucket())
	}
	if c := b.connection.Load(); usable(c) {
		return c, nil
	}
	before := b.lastConnectionError.Load()
	if err := b.connecting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer b.connecting.Release(1)
	if c := b.connection.Load(); usable(c) {
		return c, nil
	}
	if failure := b.lastConnectionError.Load(); failure != before && !claimed {
		return nil, *failure // The attempt that this call waited for has failed.
	}

	c, err := b.reconnect(ctx, claimed)
	// A claim is fenced if a late request from an earlier owner gets in first.
	for try := 1; errors.Is(err, errs.ErrFenced) && b.TakenOver() == nil && try < claimTries; try++ {
		c, err = b.reconnect(ctx, claimed)
	}
	if err != nil {
		b.lastConnectionError.Store(&err)
		return nil, err
	}
	b.replaceConnection(c)
	return c, nil
}

func (b *TenantBucket) replaceConnection(c *connection) {
	if old := b.connection.Swap(c); old != nil {
		_ = old.bucket.Close() // A read that this cuts off is tried again.
	}
}

func (b *TenantBucket) reconnect(ctx context.Context, claimed bool) (*connection, error) {
	c, err := b.store.dial(ctx, b.home, b.account.Settings().GetBucket())
	if err != nil {
		return nil, err
	}
	if err = b.recognize(c); err == nil && claimed {
		err = b.claim(ctx, c)
	}
	if err != nil {
		return nil, errors.Join(err, c.bucket.Close())
	}
	return c, nil
}

// recognize refuses a bucket that lacks what the server's own says was stored there.
func (b *TenantBucket) recognize(c *connection) error {
	head, found := c.Head()
	known, name := b.store.Flushed().Homes[b.home], nameOfBucket(c.settings)
	switch {
	case found && (head.Journal != b.store.dir.id.Journal || head.Tenant != 0 && head.Tenant != b.home):
		return errs.New(errs.ErrExists, "%s holds another store than the tenant's", name)
	case b.account.Settings().GetLeaving():
	case !found && known.Flushed.Byte > 0:
		return errs.New(errs.ErrNotFound, "%s holds no store; check its URL, or copy all of the tenant's objects "+
			"there first. If it has only lost its HEAD, restart the server with --salvage", name)
	case c.found.Byte < known.Flushed.Byte:
		return errs.New(errs.ErrInvalid, "%s holds an old copy of the tenant's store", name)
	case known.Encrypted && !c.HasKey():
		return errs.New(errs.ErrWrongKey, "%s was encrypted, and no longer is", name)
	}
	return nil
}

// claim asks whether the server's bucket is still ours between reading the tenant's HEAD and swapping
// it. So a server that has been replaced cannot take a tenant back from its successor.
func (b *TenantBucket) claim(ctx context.Context, c *connection) error {
	head, found := c.Head()
	if found && head.Tenant == 0 {
		err := errs.New(errs.ErrFenced, "a server on %q has taken over %s, so this one takes no more of the tenant's "+
			"writes", head.Host, nameOfBucket(c.settings))
		b.takenOver.Store(&err)
		return err
	}
	if !found {
		if err := c.RequireUnused(ctx, b.store.dir.id.Journal); err != nil {
			return err
		}
	}
	if err := b.store.packs.Verify(ctx); err != nil {
		return errs.New(errs.ErrBucket, "it cannot be claimed while the server's own bucket fails")
	}
	if err := b.requireNoNewerHistory(c); err != nil {
		return err
	}
	if err := b.requireNoOtherServer(c); err != nil {
		return err
	}
	claim := packs.Claim{Journal: b.store.dir.id.Journal, Owner: newOwnerToken(), Directory: b.store.ownerID()}
	if err := c.Claim(ctx, claim); err != nil {
		return err
	}
	c.claimed = true
	b.takenOver.Store(nil)
	b.claimTried.Store(true)
	return nil
}

// readAt reads from the tenant's bucket.
func (b *TenantBucket) readAt(lane record.Lane, p []byte, addr journal.Addr, wait bool) error {
	err := errs.ErrCold
	if c := b.connection.Load(); b.isCurrent(c) {
		err = c.ReadAt(lane, p, addr, false)
	}
	for again := wait && errors.Is(err, errs.ErrCold); again; {
		c, failure := b.connect(b.store.life, false)
		if failure != nil {
			return b.noteOutcome(failure)
		}
		err = c.ReadAt(lane, p, addr, true)
		again = err != nil && c != b.connection.Load()
	}
	if errors.Is(err, errs.ErrBucket) {
		return b.noteOutcome(err)
	}
	return err
}
