package push

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// stock is the trees that one stream may build on, in one tenant.
type stock struct {
	*receiver
	tenant *auth.Tenant
	// trusted is set for a move, whose sender has the fleet's key. Its trees are not audited, since refusing one after
	// the seal would leave the tenant nowhere. They do not expire either.
	trusted bool

	trees    map[catalog.Identity]*heldTree
	partials map[catalog.Identity]*heldTree
	// named has the checkpoint or the image that shows each of the trees, if one does.
	named map[catalog.Identity]*catalog.Entry
	// borrowed has the identities that the stream may build on, but will not add. Their staged entries belong to other
	// pushes, which may be under way or yet to resume.
	borrowed    map[catalog.Identity]bool
	usesImages  bool
	releaseHeld []func()
}

// heldTree is an entry, and its tree once that has been asked for.
type heldTree struct {
	*catalog.Entry
	root   tree.Ref
	frozen bool
}

func (t *heldTree) freeze() (_ tree.Ref, err error) {
	if !t.frozen {
		t.root, err = t.Root()
		t.frozen = err == nil
	}
	return t.root, err
}

// takeStock finds the trees with some identities, among a tenant's checkpoints and staged entries, and the images. None
// is purged for room until the stock is released.
func (r *receiver) takeStock(tenant *auth.Tenant, identities map[catalog.Identity]bool) *stock {
	s := &stock{
		receiver: r, tenant: tenant, trees: map[catalog.Identity]*heldTree{},
		partials: map[catalog.Identity]*heldTree{}, named: map[catalog.Identity]*catalog.Entry{},
	}
	c := r.Catalog
	c.RLock()
	defer c.RUnlock()
	note := func(into map[catalog.Identity]*heldTree, e, shownBy *catalog.Entry) {
		identity := c.IdentityOf(e.Info())
		if !identities[identity] || s.named[identity] != nil {
			return
		}
		into[identity], s.named[identity] = s.hold(e), shownBy
		s.usesImages = s.usesImages || e.Tenant() != tenant
	}
	for e := range c.All() {
		if files := c.ImageFiles(e); e.Info().GetImage() && files != nil {
			note(s.trees, files, e)
		}
		switch staging := e.Info().GetStaging(); {
		case e.Tenant() != tenant || staging.GetSnapshotOf() != 0:
		case staging.GetPartial():
			note(s.partials, e, nil)
		case staging != nil:
			note(s.trees, e, nil)
		case isFixed(e) && !c.IsHidden(e):
			note(s.trees, e, e)
		}
	}
	return s
}

// isFixed reports whether an entry is a checkpoint whose tree never changes. One of a linked disk fills in as it is
// read.
func isFixed(e *catalog.Entry) bool { return e.IsCheckpoint() && e.Info().GetLinkedTo() == 0 }

func (s *stock) hold(e *catalog.Entry) *heldTree {
	s.releaseHeld = append(s.releaseHeld, e.Hold())
	return &heldTree{Entry: e}
}

func (s *stock) release() {
	for _, release := range s.releaseHeld {
		release()
	}
}

// holdings tells the sender what the stock has.
func (s *stock) holdings() (*Holdings, error) {
	holdings := &Holdings{}
	for identity := range s.trees {
		holdings.Identities = append(holdings.Identities, identity.Bytes())
	}
	for identity, partial := range s.partials {
		base := partial.Info().GetStaging().GetBase()
		if len(base) > 0 && s.trees[catalog.ParseIdentity(base)] == nil {
			continue
		}
		lastKey, err := s.lastKeyOf(partial)
		if err != nil {
			return nil, err
		}
		holdings.Partials = append(holdings.Partials,
			&Partial{Identity: identity.Bytes(), Base: base, LastKey: lastKey})
	}
	return holdings, nil
}

// lastKeyOf returns the key of the last edit that a partial tree has had.
func (s *stock) lastKeyOf(partial *heldTree) (last []byte, err error) {
	baseRoot, err := s.rootOf(s.trees[catalog.ParseIdentity(partial.Info().GetStaging().GetBase())])
	if err != nil {
		return nil, err
	}
	root, err := partial.freeze()
	if err != nil {
		return nil, err
	}
	err = s.Store.Trees().Diff(baseRoot, root, func(key []byte) error {
		last = append(last[:0], key...)
		return nil
	})
	return last, err
}

// rootOf returns the empty tree for nil.
func (s *stock) rootOf(t *heldTree) (tree.Ref, error) {
	if t == nil {
		return tree.Ref{}, nil
	}
	return t.freeze()
}

// dropStaged has the op remove the stock's own staged entries. It needs the catalog locked.
func (s *stock) dropStaged(ch *catalog.Change) {
	for _, trees := range []map[catalog.Identity]*heldTree{s.trees, s.partials} {
		for identity, t := range trees {
			if t.Info().GetStaging() != nil && !t.Removed() && !s.borrowed[identity] {
				ch.Drop(t.ID())
			}
		}
	}
}

// discard gives back the room of what has arrived. If that fails, the entries expire instead.
func (s *stock) discard(ctx context.Context) {
	_ = s.change(ctx, journal.Freeing, func(ch *catalog.Change) error {
		s.dropStaged(ch)
		return nil
	})
}

// finished returns the entry with a tree that the stream has promised. It needs the catalog locked.
func (s *stock) finished(identity []byte) (*catalog.Entry, error) {
	t := s.trees[catalog.ParseIdentity(identity)]
	switch {
	case t == nil:
		return nil, malformed("it names a tree that it has not sent")
	case t.Removed():
		return nil, volume.ErrOvertaken
	}
	return t.Entry, t.Ready()
}
