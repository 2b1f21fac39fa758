package push

import (
	"cmp"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// This file decides which trees to send, and from which bases.

// candidate is a tree that never changes, and that the receiver may have or be sent.
type candidate struct {
	entry    *catalog.Entry
	identity catalog.Identity
	// subject is the record of the checkpoint, the disk or the link whose tree it is, or was.
	subject *record.Entry
	// unixNano is when the subject had that tree.
	unixNano int64
	// wanted is false for one that is only of use if the receiver has it already.
	wanted bool

	// A plan sets these, unless the entry has been removed.
	present bool
	root    tree.Ref
	totals  *record.Totals
	tenant  *auth.Tenant
}

// checkpointCandidate needs the catalog locked. Tree is the checkpoint, or the entry with its files as an image.
func (s *Service) checkpointCandidate(checkpoint, tree *catalog.Entry) *candidate {
	return &candidate{
		entry: tree, identity: s.Catalog.IdentityOf(tree.Info()),
		subject: checkpoint.Info(), unixNano: checkpoint.Info().GetCreatedUnixNano(),
	}
}

// step is the sending of one tree.
type step struct {
	target *candidate
	base   *candidate // nil for the empty tree
	// after is the last key that the receiver has from an earlier attempt, or nil.
	after []byte
}

// plan is a list of steps, whose trees are pinned.
type plan struct {
	steps []step
	held  *heldData
	pins  []*volume.Volume
}

// makePlan is given candidates in the order in which they are to be sent. It leaves out any that has been removed. The
// plan must be released.
func (s *Service) makePlan(candidates []*candidate, holdings *Holdings) (p *plan, err error) {
	c := s.Catalog
	err = c.Volumes.RetryCold(func(bool) error {
		c.Lock()
		defer c.Unlock()
		var present []*candidate
		for _, t := range candidates {
			t.present = !t.entry.Removed()
			if !t.present {
				continue
			}
			if err := t.entry.Ready(); err != nil {
				return err
			}
			present = append(present, t)
			t.root, t.totals, t.tenant = t.entry.FreezeTree(), volume.EncodeTotals(t.entry.Totals()), t.entry.Tenant()
		}
		p = &plan{held: newHeldData(s.Store.Trees(), s.IndexBytes)}
		p.chooseSteps(c, present, holdings)
		return p.pin(c)
	})
	if err != nil && p != nil {
		p.release(c)
	}
	return p, err
}

func (p *plan) chooseSteps(c *catalog.Catalog, candidates []*candidate, holdings *Holdings) {
	isHeld, partials := identitySet(holdings.GetIdentities()), map[catalog.Identity]*Partial{}
	for _, partial := range holdings.GetPartials() {
		partials[catalog.ParseIdentity(partial.GetIdentity())] = partial
	}
	bases := newBases(c, candidates)
	for _, t := range candidates {
		if isHeld[t.identity] {
			bases.add(t)
			p.held.addTree(&t.identity, t.root)
		}
	}
	for _, t := range candidates {
		if !t.wanted || bases.byIdentity[t.identity] != nil {
			continue
		}
		next, partial := step{target: t, base: bases.nearest(t)}, partials[t.identity]
		begunFrom := bases.byIdentity[catalog.ParseIdentity(partial.GetBase())]
		if partial != nil && (begunFrom != nil || len(partial.GetBase()) == 0) {
			next.base, next.after = begunFrom, partial.GetLastKey()
		}
		p.steps = append(p.steps, next)
		bases.add(t)
	}
}

func identitySet(identities [][]byte) map[catalog.Identity]bool {
	set := make(map[catalog.Identity]bool, len(identities))
	for _, identity := range identities {
		set[catalog.ParseIdentity(identity)] = true
	}
	return set
}

func (p *plan) pin(c *catalog.Catalog) error {
	pinned := map[*candidate]bool{nil: true}
	for _, step := range p.steps {
		for _, t := range []*candidate{step.target, step.base} {
			if pinned[t] || t.entry.Info().GetStaging() != nil { // Only the sender removes a staged entry.
				continue
			}
			pin, err := c.Pin(t.entry.Volume, false)
			if err != nil {
				return err
			}
			pinned[t], p.pins = true, append(p.pins, pin)
		}
	}
	return nil
}

func (p *plan) release(c *catalog.Catalog) {
	for _, pin := range p.pins {
		c.Unpin(pin)
	}
}

// bases holds the trees that the receiver has, or will have by some step.
type bases struct {
	catalog    *catalog.Catalog
	subjects   map[uint64]*record.Entry
	byIdentity map[catalog.Identity]*candidate
	bySubject  map[uint64]*candidate
	// byDisk has a tree of each disk, or else a tree that grew from it.
	byDisk map[uint64]*candidate
}

func newBases(c *catalog.Catalog, candidates []*candidate) *bases {
	b := &bases{
		catalog: c, subjects: map[uint64]*record.Entry{}, byIdentity: map[catalog.Identity]*candidate{},
		bySubject: map[uint64]*candidate{}, byDisk: map[uint64]*candidate{},
	}
	for _, t := range candidates {
		b.subjects[t.subject.GetId()] = t.subject
	}
	return b
}

func (b *bases) add(t *candidate) {
	b.byIdentity[t.identity], b.bySubject[t.subject.GetId()], b.byDisk[diskOf(t.subject)] = t, t, t
	for _, ancestor := range t.subject.GetAncestors() {
		b.byDisk[ancestor.GetDisk()] = cmp.Or(b.byDisk[ancestor.GetDisk()], t)
	}
}

func diskOf(info *record.Entry) uint64 { return cmp.Or(info.GetDisk(), info.GetId()) }

// nearest returns the tree that is likely to differ least from a target, or nil if none is related to it.
func (b *bases) nearest(target *candidate) (base *candidate) {
	subject := target.subject
	for _, t := range []*candidate{b.bySubject[subject.GetId()], b.bySubject[subject.GetDisk()], b.forebear(subject)} {
		if t != nil && (base == nil || t.unixNano > base.unixNano) {
			base = t
		}
	}
	base = cmp.Or(base, b.byDisk[diskOf(subject)])
	for _, ancestor := range slices.Backward(subject.GetAncestors()) {
		base = cmp.Or(base, b.byDisk[ancestor.GetDisk()])
	}
	return base
}

// forebear follows a record's parents to the first that the receiver has.
func (b *bases) forebear(info *record.Entry) *candidate {
	for info.GetParent() != 0 {
		id := info.GetParent()
		if t := b.bySubject[id]; t != nil {
			return t
		}
		info = b.subjects[id]
		if e := b.catalog.Entry(id); info == nil && e != nil {
			info = e.Info()
		}
	}
	return nil
}
