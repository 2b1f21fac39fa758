package engine

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// lockToOpen returns an entry whose tree is ready, with its mu and Engine.mu held for writing.
func (a *Access) lockToOpen(ctx context.Context, ref Ref) (_ *entry, unlock func(), err error) {
	for {
		d, err := a.lookUp(ctx, ref, mayRead)
		if err != nil {
			return nil, nil, err
		}
		d.mu.Lock()
		a.e.mu.Lock()
		unlock = func() {
			a.e.mu.Unlock()
			d.mu.Unlock()
		}
		if err = d.ready(); err == nil && !d.removed {
			return d, unlock, nil
		} else if unlock(); err != nil {
			return nil, nil, err
		}
	}
}

// admitSession completes a new session's options, and refuses it or clears its way. It needs the locks of lockToOpen.
func (a *Access) admitSession(d *entry, ref Ref, opts *OpenOptions) error {
	opts.ReadOnly = opts.ReadOnly || opts.Frozen || ref.Checkpoint != "" || a.ReadOnly() || d.linkIsReadOnly()
	if opts.Exclusive && opts.ReadOnly {
		return errs.New(ErrInvalid, "only a session that writes can be exclusive, and this one on %s is read-only", ref)
	} else if opts.Force && !opts.Exclusive {
		return errs.New(ErrInvalid, "only exclusive use can be taken by force")
	} else if err := a.admitDuringTry(d, opts); err != nil {
		return err
	}
	for _, other := range d.sessions {
		switch {
		case opts.ReadOnly || other.readOnly || !opts.Exclusive && !other.exclusive:
		case !opts.Force:
			return errs.New(ErrBusy, "%s is in use by %s, and %w", ref, other.holder, errs.ErrExclusive)
		case other.lease != nil:
			if err := other.lease.retire(record.Standing_STANDING_EVICTED, errEvicted); err != nil {
				return err
			}
		default:
			other.endWriting(record.How_HOW_FENCED)
			other.end(errEvicted)
			other.closeFiles()
			other.leave()
		}
	}
	return nil
}
