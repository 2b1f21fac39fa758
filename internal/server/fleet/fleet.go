// Package fleet joins clusters into a fleet: it places tenants, finds them, and moves them. docs/fleet.md is the
// manual.
//
// One member holds the directory, which has two parts. The view lists the members and the unfinished moves, and every
// member stores a copy of it. The placements give each tenant's name to one member, and only the directory has those.
//
// The package keeps these invariants.
//
//   - The directory shows a change to nobody, its own cluster included, until its bucket has the change.
//   - A member makes a tenant only after the directory has given it the name. The directory takes a name back only
//     once that member has said, durably, that it has no such tenant and is not making one.
//   - A move's source and destination each store a view that lists the move before they act on it. While its view
//     lists a move, a member neither makes nor removes that tenant.
//   - The source alone decides how a move ends, and needs no directory for that. The directory drops the move from the
//     view once the source's bucket has the outcome. So what has arrived for an unlisted move is garbage.
//
// None of this is on the path of data. A cluster's own log decides who may write.
package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// Cluster is a member of a fleet, or a cluster that is asked to become one.
type Cluster struct {
	Name, Region string
	// URLs are its nodes' control addresses.
	URLs []string
}

// Options connect a Fleet to its server. Only Dial is required.
type Options struct {
	// Dial connects to the ServeConn of a cluster's leader, once each end has proved that it has the fleet's key. It
	// fails with engine.ErrWrongKey if their keys differ. The context covers only the dialing, and a connection whose
	// other end has gone must fail by itself in time.
	Dial func(context.Context, Cluster) (net.Conn, error)
	// Region is this cluster's.
	Region string
	// URLs returns this cluster's own URLs, if it knows how others reach it. They are used if it starts a fleet
	// without being told them.
	URLs func() []string
	// Removing runs remove, which removes a tenant from this cluster. If that succeeds, it unmounts the server's mounts
	// of the tenant.
	Removing func(tenant string, remove func() error) error
	// Sandboxes is nil if this node runs none.
	Sandboxes Sandboxes
	Log       *slog.Logger
}

// Fleet is one cluster's part in a fleet, for as long as one engine runs. It is safe for concurrent use.
type Fleet struct {
	engine   *engine.Engine
	opts     Options
	instance string // tells this server from any other
	records  *records
	names    nameLocks // a tenant's is held while it is made, changed, removed, sent or received here
	routes   *routeCache

	imageDisks nameLocks // a disk's is held while an image of it is copied to here

	sandboxRecords  *records
	sandboxWrites   nameLocks // a tenant's is held while its sandboxes' records change
	frozenSandboxes sync.Map  // has the tenants whose records a move has copied, until their seals

	loaded     chan struct{}                      // closed once the records have been read
	membership atomic.Pointer[message.Membership] // as it is stored, or nil
	former     atomic.Pointer[message.View]       // that of the fleet from which it was drained, if it is in no other
	directory  atomic.Pointer[directory]          // nil unless this cluster holds it
	adopting   lock                               // held while the membership changes
	adding     lock                               // held while a cluster joins this one's directory
	changed    signal                             // of the membership

	ctx  context.Context
	stop context.CancelFunc

	mu        sync.Mutex
	transfers map[uint64]*transfer // the view's moves from or to this cluster, by generation
	running   sync.WaitGroup
}

// loadTimeout is how long a start, or a request, waits for records that may be only in the bucket.
const loadTimeout = 2 * time.Second

// Start takes up an engine's part in its fleet, if it has one, and goes on with any unfinished work. The Fleet ends
// with the engine.
func Start(e *engine.Engine, opts Options) (*Fleet, error) {
	if opts.Dial == nil {
		return nil, errors.New("a fleet needs a way to dial its members")
	}
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	if opts.Removing == nil {
		opts.Removing = func(_ string, remove func() error) error { return remove() }
	}
	f := &Fleet{
		engine: e, opts: opts, instance: rand.Text(), routes: newRouteCache(), loaded: make(chan struct{}),
		adopting: newLock(), adding: newLock(), changed: newSignal(), transfers: map[uint64]*transfer{},
	}
	f.ctx, f.stop = context.WithCancel(context.Background())
	f.records, f.sandboxRecords = newRecords(f.ctx, e, recordsTenant), newRecords(f.ctx, e, control.SandboxesTenant)
	e.OnEnd(f.stop)
	if e.ReadOnly() { // A read-only copy of a member must not act as that member.
		close(f.loaded)
		return f, nil
	}
	f.spawn(func() {
		if f.retry(f.ctx, "read the fleet's records", f.load) == nil {
			close(f.loaded)
			f.followView()
		}
	})
	_ = f.awaitLoaded(f.ctx) // The cluster serves its own tenants meanwhile.
	return f, nil
}

// Close stops the Fleet's work and waits for it. Close the engine first, since that ends any wait for its bucket.
func (f *Fleet) Close() {
	f.mu.Lock()
	f.stop()
	f.mu.Unlock()
	f.running.Wait()
}

func (f *Fleet) load() error {
	stored, written := &message.Membership{}, &message.Membership{}
	isMember, err := f.records.readMembership(membershipFile, stored)
	if err != nil {
		return err
	}
	holdsDirectory, err := f.records.readMembership(directoryFile, written)
	if err != nil {
		return err
	}
	if isMember {
		f.setMembership(stored)
	}
	if holdsDirectory {
		f.startDirectory(written.GetView())
	}
	return nil
}

func (f *Fleet) awaitLoaded(ctx context.Context) error {
	select {
	case <-f.loaded:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(loadTimeout):
		return errs.New(engine.ErrUnavailable, "this cluster cannot read its fleet's records, and its log says why")
	}
}

// begin counts work that Close waits for, and that must end with running.Done. It reports false after the Fleet's end.
func (f *Fleet) begin() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return false
	}
	f.running.Add(1)
	return true
}

// spawn runs work in the background, unless the Fleet has ended.
func (f *Fleet) spawn(work func()) {
	if f.begin() {
		go func() {
			defer f.running.Done()
			work()
		}()
	}
}

// retry repeats an attempt until it succeeds or ctx ends. It logs each failure that differs from the one before.
func (f *Fleet) retry(ctx context.Context, activity string, attempt func() error) error {
	delays := backoff.Backoff{First: 20 * time.Millisecond, Max: 2 * time.Second}
	for logged := ""; ; {
		err := attempt()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			f.opts.Log.Warn("could not "+activity+", and will try again", "error", err)
		}
		if err := delays.Wait(ctx); err != nil {
			return err
		}
	}
}

// isTransient reports whether a failure may pass with nobody's help.
func isTransient(err error) bool {
	return slices.ContainsFunc([]error{
		engine.ErrUnavailable, engine.ErrClosed, engine.ErrFenced, engine.ErrBucket, engine.ErrFailed, engine.ErrBusy,
		engine.ErrTryRunning, engine.ErrNotDrained, context.Canceled, context.DeadlineExceeded,
	}, func(kind error) bool { return errors.Is(err, kind) })
}

// StaysWithCluster reports whether each cluster has its own tenant of a name.
func StaysWithCluster(tenant string) bool {
	return tenant == engine.DefaultTenant || tenant == recordsTenant || tenant == control.SandboxesTenant
}

// Allows reports whether a tenant with the given regions may be in a region. No regions allow any.
func Allows(regions []string, region string) bool {
	return len(regions) == 0 || slices.Contains(regions, region)
}
