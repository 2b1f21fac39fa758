package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/objects"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

type (
	// CORSRule has an ID, and says which Methods and Headers the pages of some Origins may use, and which
	// ExposedHeaders they may read. Allows tests a request.
	CORSRule = objects.CORSRule
	// LifecycleRule says which objects, older versions and uploads expire, and when.
	LifecycleRule = objects.LifecycleRule
)

// rulesFormat is the first format whose servers act on CORS and lifecycle rules.
const rulesFormat = 2

// Encrypted reports whether the server's key encrypts the objects that are stored here.
func (o *Objects) Encrypted() bool {
	return o.access.engine.opts.Key != nil && !o.entry.IsLinkedDisk()
}

// CORS returns the disk's rules for browsers.
func (o *Objects) CORS() []CORSRule { return objects.CORSOf(o.entry.Info()) }

// SetCORS replaces those rules.
func (o *Objects) SetCORS(ctx context.Context, rules []CORSRule) (err error) {
	defer o.access.audit(&err, "set CORS", o.ref, "rules", len(rules))
	return o.changeRules(ctx, auth.MayWrite, func(info *record.Entry) error { return objects.SetCORS(info, rules) })
}

// Lifecycle returns the rules by which the disk's objects expire. Its checkpoints and branches have none.
func (o *Objects) Lifecycle() []LifecycleRule { return objects.LifecycleOf(o.entry.Info()) }

// SetLifecycle replaces those rules. They go on deleting after a token has ended, so it needs one for the whole tenant.
func (o *Objects) SetLifecycle(ctx context.Context, rules []LifecycleRule) (err error) {
	defer o.access.audit(&err, "set lifecycle", o.ref, "rules", len(rules))
	return o.changeRules(ctx, auth.MayManage, func(info *record.Entry) error {
		return objects.SetLifecycle(info, rules)
	})
}

func (o *Objects) changeRules(ctx context.Context, want auth.Right, change func(*record.Entry) error) error {
	if o.access.engine.store.Format() < rulesFormat {
		return errs.New(ErrNotPermitted, "CORS and lifecycle rules need every node of the cluster to be upgraded")
	}
	return o.changeSettings(ctx, want, change)
}

// Expiry returns when an object with the given tags expires, and the id of its rule. The time is zero for never.
func (o *Objects) Expiry(object Object, tags []Pair) (at time.Time, rule string) {
	return objects.Expiry(o.Lifecycle(), object, tags)
}

// expireObjects carries out each disk's lifecycle rules once a day, and again if its catalog entry has new rules.
func (e *Engine) expireObjects() {
	type sweep struct {
		day   time.Time
		rules string
	}
	const interval = time.Minute
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for swept := map[uint64]sweep{}; e.store.Lifetime().Await(tick.C, nil); {
		now, last := e.opts.now(), swept
		swept = map[uint64]sweep{}
		for _, disk := range e.disksWithLifecycle() {
			this := sweep{now.Truncate(objects.Day).UTC(), fmt.Sprint(objects.LifecycleOf(disk.Info()))}
			var err error
			if last[disk.ID()] != this {
				err = e.expireObjectsOf(disk, now)
			}
			if err == nil {
				swept[disk.ID()] = this
			} else if !store.IsEnding(err) && !errors.Is(err, ErrTryRunning) && !errors.Is(err, ErrBusy) {
				e.opts.Log.Warn("objects did not expire, and will be tried again", "disk", disk.Name(), "error", err)
			}
		}
	}
}

func (e *Engine) disksWithLifecycle() []*catalog.Entry {
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	return e.catalog.Select(func(disk *catalog.Entry) bool {
		return len(disk.Info().GetLifecycle()) > 0 && !disk.Info().IsDeleted()
	})
}

func (e *Engine) expireObjectsOf(disk *catalog.Entry, now time.Time) error {
	a, err := e.In(disk.Tenant().Name())
	if err != nil {
		return err
	}
	o, err := a.OpenObjects(e.store.Lifetime(), Ref{Disk: disk.Name()})
	if err != nil {
		return err
	}
	if err := o.require(auth.MayWrite); err != nil {
		return err
	}
	deleted, err := o.bucket.Expire(now)
	if deleted > 0 {
		err = errors.Join(err, o.session.Sync())
		a.audit(&err, "expire objects", o.ref, "count", deleted)
	}
	return err
}
