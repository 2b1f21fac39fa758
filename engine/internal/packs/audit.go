package packs

import (
	"context"
	"errors"
	"slices"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Auditor is told what Audit finds.
type Auditor interface {
	// Sound is told how many more live bytes are in order.
	Sound(bytes int64)
	// Unreadable is given live bytes that the bucket cannot supply.
	Unreadable(r journal.Range, cause error)
	// Flawed is given damage that costs no live bytes as yet.
	Flawed(cause error)
}

// AuditScope is the addresses of one home that a bucket must hold: those after one commit, up to another.
type AuditScope struct {
	Home     journal.Home
	From, To Mark
}

// Audit proves that the bucket has what a commit needs of it. It reads the manifests and every
// pack's footer, and with deep every frame. No Clean may run meanwhile. The next one rewrites what
// it found damaged, if there is another copy.
func (s *Store) Audit(ctx context.Context, commit *index.Snapshot, scopes []AuditScope, deep bool, a Auditor) error {
	if err := s.auditManifests(ctx); errors.Is(err, errs.ErrDamaged) {
		a.Flawed(err)
		s.markDamaged(headName)
	} else if err != nil {
		return err
	}
	for _, scope := range scopes {
		for _, lane := range record.Lanes {
			key := record.Partition{Home: scope.Home, Lane: lane}
			from, to := scope.From.Limit(lane), scope.To.Limit(lane)
			if err := s.auditTable(ctx, commit, key, from, to, deep, a); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Store) auditManifests(ctx context.Context) error {
	e, err := s.load(ctx)
	if err != nil {
		return err
	}
	for _, manifest := range e.head.GetManifests() {
		if manifest.GetSpareHead() == 0 {
			continue
		}
		trailer := make([]byte, manifest.GetSpareHead())
		if err := s.get(ctx, manifest, manifest.GetSize()-manifest.GetSpareHead(), trailer); err != nil {
			return err
		}
		if _, err := decodeSpare(backends.Object{Key: manifest.GetName()}, string(trailer)); err != nil {
			return errs.New(errs.ErrDamaged, "the spare HEAD in %s is damaged", manifest.GetName())
		}
	}
	return nil
}

func (s *Store) auditTable(
	ctx context.Context, commit *index.Snapshot, key record.Partition, done, limit journal.Addr, deep bool, a Auditor,
) error {
	unpacked := func(to journal.Addr) error {
		return commit.Live(key, done, to, func(r journal.Range) error {
			a.Unreadable(r, absent(r.Addr))
			return nil
		})
	}
	t := s.current.Load().tables[key]
	packs := t.upTo(limit)
	if isResident(t.find(limit)) { // A later flush has extended the open pack.
		packs = t[:len(packs)+1]
	}
	for pack, fetched := range s.rawPacks(ctx, packs, deep) {
		if fetched.err != nil && !errors.Is(fetched.err, errs.ErrDamaged) {
			return fetched.err
		}
		if err := unpacked(pack.GetFrom().Journal()); err != nil {
			return err
		}
		done = slices.MinFunc([]journal.Addr{pack.GetTo().Journal(), limit}, journal.Addr.Compare)
		var err error
		if isResident(pack) {
			err = s.auditResident(commit, pack, done, a)
		} else {
			err = s.auditPack(commit, pack, fetched, deep, a)
		}
		if err != nil {
			return err
		}
	}
	return unpacked(limit)
}

func (s *Store) auditPack(commit *index.Snapshot, pack *record.Pack, m fetchedPack, deep bool, a Auditor) error {
	flaw, flaws := m.err, map[int]error{}
	for i := 0; m.err == nil && deep && i < len(m.footer.frameEnds); i++ {
		if _, err := m.frame(i); err != nil {
			flaw, flaws[i] = err, err
		}
	}
	var hit bool
	err := commit.Live(pack.Partition(), pack.GetFrom().Journal(), pack.GetTo().Journal(), func(r journal.Range) error {
		for r.Len > 0 {
			n, cause := r.Len, m.err
			if m.err == nil {
				at, ok := m.footer.locate(r)
				n, cause = at.len, flaws[at.frame]
				if !ok {
					n, cause = r.Blocks()[0].Len, absent(r.Addr)
				}
			}
			hit = hit || cause != nil
			if cause != nil {
				a.Unreadable(r.Slice(0, n), cause)
			} else {
				a.Sound(n)
			}
			r = r.Slice(n, r.Len-n)
		}
		return nil
	})
	if flaw != nil || hit {
		s.markDamaged(nameOf(pack))
	}
	if flaw != nil && !hit {
		a.Flawed(flaw)
	}
	return err
}
