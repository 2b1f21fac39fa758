package packs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	headName  = "HEAD"
	headMagic = "coppice store\n"
	maxHead   = 64 << 10
	maxKeys   = 1000
)

// ErrSuperseded is the kind of ErrFenced that a later claim causes, as opposed to a HEAD that was put back.
var ErrSuperseded = errs.New(errs.ErrFenced, "a later server has claimed the bucket")

// Claim says who owns a store.
type Claim struct {
	Journal journal.ID
	// Owner is a token that differs for each claim.
	Owner string
	// Directory is the id of the owner's data directory.
	Directory uint64
	// Generation rises with each claim. For a new one, it is the last that the owner knows of.
	Generation uint64
	// Lineage is that of the owner's journal.
	Lineage lineage.Lineage
}

// Head says whose store a bucket holds.
type Head struct {
	Claim
	Format uint32
	Host   string
	// Tenant is set while the bucket is a tenant's, within the store.
	Tenant journal.Home
	// LastEpoch is the highest epoch that any owner has had.
	LastEpoch uint32
	// Released is set if the owner has stopped, and the bucket has all that it acknowledged.
	Released bool
	// Origin is what Options.Origin returned for this HEAD.
	Origin uint64
}

// Head returns what the bucket's HEAD said when it was last read or written, if there was one.
func (s *Store) Head() (Head, bool) {
	e := s.current.Load()
	return e.describe(), e.head != nil
}

// Latest returns Head and Contents as they were at one moment.
func (s *Store) Latest() (Head, Contents) {
	e := s.current.Load()
	return e.describe(), e.Contents
}

func (e *bucketState) describe() Head {
	h := e.head
	return Head{
		Claim: Claim{
			Journal: journal.ID(h.GetJournal()), Owner: h.GetOwner(), Directory: h.GetDirectory(),
			Generation: h.GetGeneration(), Lineage: h.GetLineage(),
		},
		Format: h.GetVersion(), Host: h.GetHost(), Tenant: journal.Home(h.GetTenant()), Released: h.GetReleased(),
		LastEpoch: max(h.GetLastEpoch(), uint32(e.End.Epoch)), Origin: h.GetOrigin(),
	}
}

// compareHeads orders HEADs by when they were written. Those of release 1 are all equal, and come first.
func compareHeads(a, b *record.Head) int {
	return cmp.Or(cmp.Compare(a.GetGeneration(), b.GetGeneration()), cmp.Compare(a.GetSequence(), b.GetSequence()))
}

func (e *bucketState) nextGeneration() uint64 {
	return max(e.head.GetGeneration(), e.lastGeneration) + 1
}

func hostName() string {
	host, _ := os.Hostname() // only for messages
	return strings.ToValidUTF8(host, "?")
}

// readHead returns an empty HEAD if there is none.
func (s *Store) readHead(ctx context.Context) (string, backends.Version, error) {
	buf := make([]byte, maxHead)
	found, err := s.opts.Bucket.Get(ctx, headName, 0, buf)
	if errors.Is(err, backends.ErrNotFound) {
		return "", "", nil
	}
	return string(buf[:found.Filled(0, len(buf))]), found.Version, s.failed(err)
}

func (e *bucketState) encodeHead(secrets [][]byte) error {
	head, err := proto.Marshal(e.head)
	if err != nil {
		return err
	}
	sealed := &record.SealedHead{Version: e.head.GetVersion(), Head: head}
	if len(secrets) > 0 {
		sealed.Keys, e.keyUsed = e.keys.Wrap(secrets[0], head), 0
	}
	content, err := proto.Marshal(sealed)
	e.encoded = string(frame.NewCodec(headName, nil).Append([]byte(headMagic), content))
	return err
}

// decodeHead returns the HEAD even if none of the secrets opens its keys.
func decodeHead(encoded string) (*record.SealedHead, *record.Head, error) {
	stored, ours := strings.CutPrefix(encoded, headMagic)
	if !ours {
		return nil, nil, errs.New(errs.ErrDamaged, "its HEAD is damaged, or is somebody else's; Coppice needs a "+
			"prefix of its own, and if this is that prefix, delete HEAD and start with --salvage")
	}
	sealed, head := &record.SealedHead{}, &record.Head{}
	content, err := frame.NewCodec(headName, nil).Open([]byte(stored), int64(len(headMagic)))
	if err == nil {
		err = record.Decode(content, sealed)
	}
	if err == nil {
		err = record.Decode(sealed.GetHead(), head)
	}
	if errors.Is(err, errs.ErrDamaged) {
		err = fmt.Errorf("%w; delete HEAD and start with --salvage, which writes it anew", err)
	}
	return sealed, head, err
}

func (e *bucketState) unwrapKeys(sealed *record.SealedHead, secrets [][]byte) error {
	if len(sealed.GetKeys()) == 0 {
		return nil
	}
	if len(secrets) == 0 {
		return errs.New(errs.ErrWrongKey, "it is encrypted; pass its key with --key-file")
	}
	for i, secret := range secrets {
		if keys, ok := frame.Unwrap(sealed.GetKeys(), secret, sealed.GetHead()); ok {
			e.keys, e.keyUsed = keys, i
			return nil
		}
	}
	return errs.New(errs.ErrWrongKey, "it is encrypted with another key; to change keys, pass the old one with "+
		"--old-key-file")
}

// NeedsNewKey reports whether the user's key is not yet the one in use, which a Claim puts right.
func (s *Store) NeedsNewKey() bool {
	e := s.current.Load()
	return len(s.opts.Keys) > 0 && (e.keys.Newest() == 0 || e.keyUsed > 0)
}

// Claim makes this server the owner of the store that Load found, or of a new one. It fails with
// ErrFenced, and changes nothing, if HEAD has changed since.
func (s *Store) Claim(ctx context.Context, claim Claim) error {
	next := *s.current.Load()
	next.head = s.nextHead(&next)
	next.head.Journal, next.head.Owner, next.head.Directory = uint32(claim.Journal), claim.Owner, claim.Directory
	next.head.Host, next.head.Tenant, next.head.Released = hostName(), uint64(s.opts.Tenant), false
	next.head.Generation = max(next.nextGeneration(), claim.Generation+1)
	setLineage(next.head, claim.Lineage)
	if s.NeedsNewKey() { // Add a data key that the old key has never wrapped.
		next.keys = next.keys.Extended()
		if next.keys.Newest() > maxKeys {
			return errs.New(errs.ErrTooLarge, "a store's key can be changed at most %d times", maxKeys)
		}
	}
	err := s.swap(ctx, &next)
	s.unresolved = nil
	s.owned.Store(err == nil)
	return err
}

func setLineage(head *record.Head, runs lineage.Lineage) {
	head.Lineage, head.LastEpoch = runs, max(head.GetLastEpoch(), runs.Last().GetEpoch())
}

// nextHead returns a copy of a state's HEAD, to change and swap in. No two of them have the same bytes, so a late
// request never meets its condition a second time.
func (s *Store) nextHead(last *bucketState) *record.Head {
	head := cmp.Or(proto.CloneOf(last.head), &record.Head{})
	s.sequence = max(s.sequence, head.GetSequence()) + 1
	head.Version, head.Sequence = max(head.GetVersion(), s.opts.Format()), s.sequence
	if s.opts.Origin != nil && head.GetVersion() > 1 {
		head.Origin = s.opts.Origin(last.describe())
	}
	if s.kept != nil {
		setLineage(head, s.kept.Lineage)
	}
	return head
}

// MayKeep reports whether HEAD is in the bucket, with the key and the format that a Claim would give it.
func (s *Store) MayKeep() bool {
	e := s.current.Load()
	return e.version != "" && e.head.GetVersion() >= s.opts.Format() && !s.NeedsNewKey() && !s.SpareHeadHasOldKey()
}

// Keep makes this server the owner with no swap, for a bucket that no other server can reach. The next swap records the
// claim's lineage.
func (s *Store) Keep(claim Claim) {
	s.kept = &claim
	if listed := s.current.Load().head.GetManifests(); len(listed) > 0 && listed[len(listed)-1].GetSpareHead() > 0 {
		s.spareFormat.Store(s.opts.Format())
	}
	s.owned.Store(true)
}

// SetReleased says in HEAD whether another server may take the store without asking. The owner must acknowledge no
// write from before it sets that until it has cleared it again.
func (s *Store) SetReleased(ctx context.Context, released bool) error {
	return s.withHeadLocked(ctx, func(last *bucketState) error {
		if last.head.GetReleased() == released {
			return nil
		}
		next := *last
		next.head = s.nextHead(last)
		next.head.Released = released
		return s.swap(ctx, &next)
	})
}

// withHeadLocked runs work while no other swap can start. It first makes sure that HEAD is known, and that nobody has
// seen it belong to another server.
func (s *Store) withHeadLocked(ctx context.Context, work func(*bucketState) error) error {
	if err := s.swapping.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.swapping.Release(1)
	if err := s.fenced(); err != nil {
		return err
	}
	if err := s.requireOwned(ctx); err != nil {
		return err
	}
	if err := s.resolveSwap(ctx); err != nil {
		return err
	}
	return work(s.current.Load())
}

func (s *Store) swap(ctx context.Context, next *bucketState) error {
	if err := next.encodeHead(s.opts.Keys); err != nil {
		return err
	}
	s.unresolved = next
	return s.resolveSwap(ctx)
}

// resolveSwap repeats a swap whose outcome is unknown, until the bucket says how it ended. Reading HEAD would not do,
// since a request that timed out may yet arrive.
func (s *Store) resolveSwap(ctx context.Context) error {
	next, last := s.unresolved, s.current.Load()
	if next == nil {
		return nil
	}
	when := backends.Condition{Absent: last.version == "", Version: last.version}
	version, err := s.opts.Bucket.Put(ctx, headName, backends.Text(next.encoded), when)
	if errors.Is(err, backends.ErrCondition) {
		var found string
		found, version, err = s.readHead(ctx)
		if err != nil {
			return err
		}
		if found == last.encoded && version != last.version { // The same HEAD was copied or restored.
			s.current.Store(last.withVersion(version))
			return s.resolveSwap(ctx)
		}
		if found != next.encoded {
			return s.explainForeignHead(found)
		}
	} else if err != nil {
		return s.failed(err)
	}
	s.adopt(next.withVersion(version))
	s.unresolved = nil
	s.discard(last, next)
	return nil
}

func (e bucketState) withVersion(v backends.Version) *bucketState {
	e.version = v
	return &e
}

// Verify asks the bucket whether this server still owns it.
func (s *Store) Verify(ctx context.Context) error {
	return s.withHeadLocked(ctx, func(e *bucketState) error { return s.verify(ctx, e) })
}

// MovedOn reports whether HEAD has changed since it was loaded, for a server that does not own it.
func (s *Store) MovedOn(ctx context.Context) (bool, error) {
	found, _, err := s.readHead(ctx)
	return found != s.current.Load().encoded, err
}

func (s *Store) verify(ctx context.Context, e *bucketState) error {
	found, _, err := s.readHead(ctx)
	if err == nil && found != e.encoded {
		return s.explainForeignHead(found)
	}
	return err
}

// explainForeignHead returns the error for a HEAD that is not ours. This server is fenced only by a sound HEAD with
// another owner, or by a later one that a clone of this very process wrote. Anything else may be a bucket that is
// unmounted, or being repaired.
func (s *Store) explainForeignHead(found string) error {
	if found == "" {
		return errs.New(errs.ErrBucket, "%s: its HEAD is missing; if it has been deleted, start this server "+
			"again with --salvage, which writes it anew", s.opts.Name)
	}
	_, head, err := decodeHead(found)
	ours := s.current.Load().head
	later := compareHeads(head, ours) > 0
	if err != nil && !errors.Is(err, errs.ErrNewerFormat) || s.owned.Load() && head.GetOwner() == ours.GetOwner() &&
		!later {
		return errs.New(errs.ErrBucket, "%s: its HEAD is not as this server left it; put the latest one back, or "+
			"delete it and start this server again with --salvage", s.opts.Name)
	}
	kind := errs.ErrFenced
	if later {
		kind = ErrSuperseded
	}
	err = errs.New(kind, "a server on %q has taken over %s, so this one takes no more writes", head.GetHost(),
		s.opts.Name)
	if s.owned.Load() {
		s.setFence(err)
	}
	return err
}

func (s *Store) setFence(reason error) {
	s.mu.Lock()
	s.fence = reason
	s.mu.Unlock()
	s.opts.Fenced(reason)
}

func (s *Store) fenced() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fence
}
