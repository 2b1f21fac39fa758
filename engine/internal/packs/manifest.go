package packs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// HEAD lists a whole manifest, and usually a second that holds every change since. So a restore
// reads two objects, and a flush writes about what has changed lately. A new whole one is written
// once the second kind have cost as much as it would.

// maxManifestBytes keeps a manifest, with its spare HEAD, small enough to be read back. A test lowers it.
var maxManifestBytes = frame.MaxContent - 1<<20

// Load reads HEAD and its manifests. A bucket with no HEAD is no error.
func (s *Store) Load(ctx context.Context) error {
	e, err := s.load(ctx)
	if err == nil {
		s.current.Store(e)
	}
	return err
}

func (s *Store) load(ctx context.Context) (*bucketState, error) {
	for last := ""; ; {
		e, err := &bucketState{}, error(nil)
		e.encoded, e.version, err = s.readHead(ctx)
		if err != nil || e.version == "" {
			return e, err
		}
		err = s.loadFromHead(ctx, e)
		if err == nil || errors.Is(err, errs.ErrBucket) {
			return e, err
		}
		if !errors.Is(err, errMissing) || e.encoded == last { // otherwise its owner has just moved on
			return nil, fmt.Errorf("%s: %w", s.opts.Name, err)
		}
		last = e.encoded
	}
}

func (s *Store) loadFromHead(ctx context.Context, e *bucketState) error {
	sealed, head, err := decodeHead(e.encoded)
	if err != nil {
		return err
	}
	return s.loadManifests(ctx, e, sealed, head)
}

func (s *Store) loadManifests(ctx context.Context, e *bucketState, sealed *record.SealedHead, head *record.Head) error {
	return s.loadManifestsWith(ctx, e, sealed, head, s.download)
}

// manifestSource returns a manifest's frame.
type manifestSource func(context.Context, *record.Object) ([]byte, error)

func (s *Store) loadManifestsWith(
	ctx context.Context, e *bucketState, sealed *record.SealedHead, head *record.Head, read manifestSource,
) error {
	if err := e.unwrapKeys(sealed, s.opts.Keys); err != nil {
		return err
	}
	if s.HasKey() && e.keys.Newest() == 0 {
		return errs.New(errs.ErrWrongKey, "it was encrypted, and its HEAD no longer is")
	}
	e.head = head
	for i, object := range head.GetManifests() {
		if last := s.current.Load(); i == 0 && last.base != nil &&
			last.head.GetManifests()[0].GetName() == object.GetName() {
			e.Contents, e.tables, e.base = last.base.Contents, last.base.tables, last.base
			continue
		}
		content, err := s.openManifest(ctx, e.keys, object, read)
		if err != nil {
			return err
		}
		if err := e.apply(content); err != nil {
			return err
		}
		if i == 0 {
			e.rebase()
		} else {
			e.deltaBytes += object.GetSize()
		}
	}
	s.rewindIfLacking(e)
	return nil
}

func (s *Store) openManifest(
	ctx context.Context, keys frame.Keyring, object *record.Object, read manifestSource,
) ([]byte, error) {
	codec, err := keys.Codec(object.GetName(), object.GetKey())
	if err != nil {
		return nil, err
	}
	stored, err := read(ctx, object)
	if err != nil {
		return nil, err
	}
	content, err := codec.Open(stored, 0)
	if err == nil {
		s.mirrorManifest(object, stored)
	}
	return content, err
}

func (s *Store) download(ctx context.Context, manifest *record.Object) ([]byte, error) {
	size, spare := manifest.GetSize(), manifest.GetSpareHead()
	if spare < 0 || size < spare || size > frame.MaxContent {
		return nil, errs.New(errs.ErrDamaged, "HEAD gives %s an impossible size", manifest.GetName())
	}
	stored := make([]byte, size-spare)
	return stored, s.get(ctx, manifest, 0, stored)
}

func (e *bucketState) rebase() {
	e.base, e.deltaBytes = &bucketState{Contents: e.Contents, tables: e.tables}, 0
}

// apply is the inverse of since.
func (e *bucketState) apply(encoded []byte) error {
	m := &record.Manifest{}
	if err := record.Decode(encoded, m); err != nil {
		return err
	}
	states := map[uint64]string{}
	maps.Copy(states, e.States)
	for _, encoded := range m.GetStates() {
		state := &record.State{}
		if err := record.Decode(encoded, state); err != nil {
			return err
		}
		states[state.GetEntry().GetId()] = string(encoded)
	}
	for _, id := range m.GetRemoved() {
		delete(states, id)
	}
	for _, p := range m.GetPacks() {
		if size := p.GetObject().GetSize(); p.GetFooter() < 0 || size <= p.GetFooter() || size > maxPackBytes {
			return errs.New(errs.ErrDamaged, "a manifest gives %s an impossible size", nameOf(p))
		}
		if isResident(p) && (p.Partition() != residentPartition || p.GetResidence().GetStart() < 0) {
			return errs.New(errs.ErrDamaged, "a manifest gives %s an impossible place", nameOf(p))
		}
	}
	homes := map[journal.Home]Home{}
	maps.Copy(homes, e.Homes)
	for _, home := range m.GetHomes() {
		homes[journal.Home(home.GetTenant())] = decodeHome(home)
	}
	waiting, err := decodeWaiting(e.Waiting, m)
	if err != nil {
		return err
	}
	e.Contents = Contents{
		Mark: Mark{m.GetPosition().Journal(), m.GetEnd().Journal()}, Nonce: string(m.GetNonce()), LastID: m.GetLastId(),
		States: states, Homes: homes, Basis: Basis{m.GetBasis().GetBucket(), m.GetBasis().GetPlace()},
		Waiting: waiting, Rewinds: decodeRewinds(m.GetRewinds()), Upkeep: decodeUpkeep(m),
	}
	if m.GetTimeUnixNano() != 0 {
		e.Time = time.Unix(0, m.GetTimeUnixNano())
	}
	e.dropRemovedHomes()
	e.replace(m.GetDropped(), m.GetPacks())
	return nil
}

// since returns the manifest that turns another state into this one.
func (e *bucketState) since(base *bucketState) *record.Manifest {
	m := &record.Manifest{
		Version: record.Version, Position: record.NewPosition(e.Position), End: record.NewPosition(e.End),
		LastId: e.LastID, Nonce: []byte(e.Nonce), Rewinds: encodeRewinds(e.Rewinds),
	}
	e.addTo(m)
	if !e.Time.IsZero() {
		m.TimeUnixNano = e.Time.UnixNano()
	}
	if e.Basis != (Basis{}) {
		m.Basis = &record.Basis{Bucket: e.Basis.Bucket, Place: e.Basis.Place}
	}
	for _, id := range slices.Sorted(maps.Keys(e.States)) {
		if e.States[id] != base.States[id] {
			m.States = append(m.States, []byte(e.States[id]))
		}
	}
	for id := range base.States {
		if e.States[id] == "" {
			m.Removed = append(m.Removed, id)
		}
	}
	for tenant, home := range e.Homes {
		if home != base.Homes[tenant] || e.Waiting[tenant] != base.Waiting[tenant] {
			m.Homes = append(m.Homes, home.encode(tenant, e.Waiting[tenant]))
		}
	}
	dropped, added := e.changedPacks(base)
	m.Packs = added
	for _, p := range dropped {
		m.Dropped = append(m.Dropped, nameOf(p))
	}
	return m
}

// publish stores a manifest for a changed copy of the current state, and swaps HEAD to it.
func (s *Store) publish(ctx context.Context, change func(*bucketState)) error {
	return s.withHeadLocked(ctx, func(last *bucketState) error { return s.publishAfter(ctx, last, change) })
}

// publishAfter is publish for a caller that has HEAD locked.
func (s *Store) publishAfter(ctx context.Context, last *bucketState, change func(*bucketState)) error {
	next := *last
	change(&next)
	s.updateUpkeep(last, &next)
	next.head = s.nextHead(last)
	base, listed := next.base, last.head.GetManifests()
	whole := base == nil || last.deltaBytes >= listed[0].GetSize() || listed[0].GetKey() != last.keys.Newest() ||
		len(next.States) < len(base.States)/2
	next.head.Manifests = nil
	if whole {
		base = &bucketState{}
	} else {
		next.head.Manifests = listed[:1:1]
	}

	content, err := proto.Marshal(next.since(base))
	if err != nil {
		return err
	}
	if len(content) > maxManifestBytes {
		return errs.New(errs.ErrTooLarge,
			"the catalog takes %d bytes, and a manifest holds at most %d; remove some disks or checkpoints",
			len(content), maxManifestBytes)
	}
	object, codec := last.newObject(manifestFolder)
	next.head.Manifests = append(next.head.Manifests, object)
	stored, err := next.appendSpareHead(codec.Append(nil, content), s.opts.Keys)
	if err != nil {
		return err
	}
	if err := s.put(ctx, object, stored); err != nil {
		return err
	}
	s.mirrorManifest(object, stored[:object.GetSize()-object.GetSpareHead()])
	next.deltaBytes += object.GetSize()
	if whole {
		next.rebase()
	}
	if err := s.swap(ctx, &next); err != nil {
		return err
	}
	s.spareFormat.Store(next.head.GetVersion())
	return nil
}
