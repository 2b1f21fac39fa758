package packs

import (
	"context"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is for a store that begins in a bucket, moves to one, or leaves it.

// RequireUnused refuses a bucket that holds anything but what this store's own starts have left. A
// HEAD has arrived since Load, so it is left for Claim to judge.
func (s *Store) RequireUnused(ctx context.Context, id journal.ID) error {
	var foreign error
	err := backends.Each(ctx, s.opts.Bucket, "", func(o backends.Object) error {
		if !o.MarksFolder() && o.Key != headName && !isMessage(o.Key) && !bucketspec.IsProbeKey(o.Key) &&
			!isReserve(o.Key) && !belongsTo(id, o.Key) {
			foreign = errs.New(errs.ErrExists, "%s already holds other data, such as %q; Coppice needs an empty "+
				"prefix of its own", s.opts.Name, o.Key)
		}
		return foreign
	})
	if foreign != nil {
		return foreign
	}
	return s.failed(err)
}

// RequireWhole refuses a copy of a store that lacks any of its objects.
func (s *Store) RequireWhole(ctx context.Context) error { return s.requireWhole(ctx, s.current.Load()) }

func (s *Store) requireWhole(ctx context.Context, e *bucketState) error {
	wanted := map[string]int64{}
	for object := range e.objects() {
		wanted[object.GetName()] = object.GetSize()
	}
	if err := backends.Each(ctx, s.opts.Bucket, "", func(o backends.Object) error {
		if wanted[o.Key] == o.Size {
			delete(wanted, o.Key)
		}
		return nil
	}); err != nil {
		return s.failed(err)
	}
	for name := range wanted {
		return errs.New(errs.ErrDamaged, "%s is not a whole copy of the store: %d objects, such as %s, are missing "+
			"or cut short",
			s.opts.Name, len(wanted), name)
	}
	return nil
}

// CopyFrom fills an unused bucket with another's store. It has no HEAD until Claim, so until then the
// copy can be made again.
func (s *Store) CopyFrom(ctx context.Context, from *Store) error {
	e := from.current.Load()
	for object := range e.objects() {
		content := make([]byte, object.GetSize())
		if err := from.get(ctx, object, 0, content); err != nil {
			return err
		}
		if err := s.put(ctx, &record.Object{Name: object.GetName()}, content); err != nil {
			return err
		}
	}
	s.current.Store(e.withVersion(""))
	return nil
}

// Erase deletes a store, and nothing else in its bucket. HEAD is emptied first and deleted last, so
// until the end the bucket is neither taken for a store with data, nor given to another.
func (s *Store) Erase(ctx context.Context) error {
	head, _ := s.Head()
	err := s.withHeadLocked(ctx, func(e *bucketState) error {
		next := &bucketState{head: s.nextHead(e), keys: e.keys}
		next.head.Manifests = nil
		return s.swap(ctx, next)
	})
	if err != nil {
		return err
	}
	err = backends.Each(ctx, s.opts.Bucket, "", func(o backends.Object) error {
		if belongsTo(head.Journal, o.Key) || isMessage(o.Key) || isReserve(o.Key) {
			return s.opts.Bucket.Delete(ctx, o.Key)
		}
		return nil
	})
	if err == nil {
		err = s.opts.Bucket.Delete(ctx, headName)
	}
	return s.failed(err)
}
