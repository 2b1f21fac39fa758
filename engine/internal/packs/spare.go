package packs

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// From format 2 on, each manifest ends with a spare copy of the HEAD that is about to list it, data keys included.
// So a store outlives the loss of HEAD, at the cost of no further request.

const (
	firstFormatWithSpares = 2
	spareLengthSize       = 4
)

// appendSpareHead adds the state's HEAD to the stored bytes of its last manifest.
func (e *bucketState) appendSpareHead(stored []byte, secrets [][]byte) ([]byte, error) {
	if e.head.GetVersion() < firstFormatWithSpares {
		return stored, nil
	}
	if err := e.encodeHead(secrets); err != nil {
		return nil, err
	}
	stored = append(stored, e.encoded...)
	lastManifest(e.head).SpareHead = int64(len(e.encoded) + spareLengthSize)
	return binary.LittleEndian.AppendUint32(stored, uint32(len(e.encoded))), nil
}

func lastManifest(head *record.Head) *record.Object {
	return head.GetManifests()[len(head.GetManifests())-1]
}

// RenewSpareHead stores a manifest, unless this owner has stored one in the present format. The newest spare HEAD then
// names the present owner, and has the present keys.
func (s *Store) RenewSpareHead(ctx context.Context) error {
	if format := s.opts.Format(); format < firstFormatWithSpares || s.spareFormat.Load() == format {
		return nil
	}
	return s.publish(ctx, func(*bucketState) {})
}

// SpareHeadHasOldKey reports whether the newest spare HEAD is from before the last change of key.
func (s *Store) SpareHeadHasOldKey() bool {
	e := s.current.Load()
	return len(e.head.GetManifests()) > 0 && lastManifest(e.head).GetKey() != e.keys.Newest()
}

// HasManifests reports whether the bucket holds any manifest. One that has no HEAD has then lost it.
func (s *Store) HasManifests(ctx context.Context) (bool, error) {
	manifests, err := s.listManifests(ctx)
	return len(manifests) > 0, err
}

func (s *Store) listManifests(ctx context.Context) (manifests []backends.Object, err error) {
	err = backends.Each(ctx, s.opts.Bucket, manifestFolder+"/", func(o backends.Object) error {
		if namePattern.MatchString(o.Key) {
			manifests = append(manifests, o)
		}
		return nil
	})
	return manifests, s.failed(err)
}

// spare is a HEAD that was found at the end of a manifest.
type spare struct {
	sealed   *record.SealedHead
	head     *record.Head
	manifest backends.Object
}

// LoadSpare is Load for a bucket that has lost its HEAD. It takes the newest spare HEAD that usable accepts and whose
// objects are all there, or failing that the newest that usable accepts. It writes nothing. If the bucket has no
// manifest, the store stays without a HEAD.
func (s *Store) LoadSpare(ctx context.Context, usable func(Head, Contents) bool) error {
	manifests, err := s.listManifests(ctx)
	if err != nil || len(manifests) == 0 {
		return err
	}
	spares, err := s.readSpares(ctx, manifests)
	if err != nil {
		return err
	}
	var chosen *bucketState
	for _, candidate := range spares {
		e, err := s.loadSpare(ctx, candidate)
		if errors.Is(err, errs.ErrDamaged) || err == nil && !usable(e.describe(), e.Contents) {
			continue
		}
		if err != nil {
			return fmt.Errorf("%s: %w", s.opts.Name, err)
		}
		err = s.requireWhole(ctx, e)
		if err == nil {
			chosen = e
			break
		}
		if !errors.Is(err, errs.ErrDamaged) {
			return err
		}
		chosen = cmp.Or(chosen, e)
	}
	if chosen == nil {
		return errs.New(errs.ErrDamaged, "%s has lost its HEAD, and none of its manifests has a usable spare, which "+
			"release 1 did not write; put HEAD back from a copy of the bucket, or from an earlier version of "+
			"the object",
			s.opts.Name)
	}
	chosen.lastGeneration = spares[0].head.GetGeneration()
	s.current.Store(chosen)
	return nil
}

// HasLaterSpare reports whether some manifest was written after HEAD, and still has all of its objects. Either a swap
// was cut short, or HEAD has been put back to an old copy.
func (s *Store) HasLaterSpare(ctx context.Context) (bool, error) {
	newest := New(s.life, s.memory, s.opts)
	err := newest.LoadSpare(ctx, func(Head, Contents) bool { return true })
	if err == nil {
		err = newest.RequireWhole(ctx)
	}
	if errors.Is(err, errs.ErrDamaged) || errors.Is(err, errs.ErrWrongKey) {
		return false, nil
	}
	return err == nil && compareHeads(newest.current.Load().head, s.current.Load().head) > 0, err
}

// readSpares returns the spare HEADs of some manifests, newest first.
func (s *Store) readSpares(ctx context.Context, manifests []backends.Object) (spares []spare, err error) {
	for _, manifest := range manifests {
		trailer := make([]byte, min(manifest.Size, maxHead+spareLengthSize))
		_, err := s.opts.Bucket.Get(ctx, manifest.Key, manifest.Size-int64(len(trailer)), trailer)
		if errors.Is(err, backends.ErrNotFound) {
			continue
		}
		if err != nil {
			return nil, s.failed(err)
		}
		found, err := decodeSpare(manifest, string(trailer))
		if errors.Is(err, errs.ErrNewerFormat) {
			return nil, fmt.Errorf("%s: %w", s.opts.Name, err)
		}
		if err == nil {
			spares = append(spares, found)
		}
	}
	slices.SortFunc(spares, func(a, b spare) int {
		return cmp.Or(compareHeads(b.head, a.head), time.Time.Compare(b.manifest.Modified, a.manifest.Modified))
	})
	return spares, nil
}

// decodeSpare is given the last bytes of a manifest.
func decodeSpare(manifest backends.Object, trailer string) (spare, error) {
	errNone := errs.New(errs.ErrDamaged, "%s has no spare HEAD", manifest.Key)
	end := len(trailer) - spareLengthSize
	if end < 0 {
		return spare{}, errNone
	}
	length := int64(binary.LittleEndian.Uint32([]byte(trailer[end:])))
	if length > int64(end) || !strings.HasPrefix(trailer[end-int(length):], headMagic) {
		return spare{}, errNone
	}
	sealed, head, err := decodeHead(trailer[end-int(length) : end])
	if err != nil {
		return spare{}, err
	}
	if len(head.GetManifests()) == 0 || lastManifest(head).GetName() != manifest.Key {
		return spare{}, errNone
	}
	// The spare was written before the manifest's size was known.
	own := lastManifest(head)
	own.Size, own.SpareHead = manifest.Size, length+spareLengthSize
	head.Released = false
	return spare{sealed, head, manifest}, nil
}

func (s *Store) loadSpare(ctx context.Context, from spare) (*bucketState, error) {
	e := &bucketState{}
	return e, s.loadManifests(ctx, e, from.sealed, from.head)
}

// HeadIsLost reports whether the store was loaded from a spare HEAD, which has not been written back yet.
func (s *Store) HeadIsLost() bool {
	e := s.current.Load()
	return e.head != nil && e.version == ""
}

// RestoreHead writes the HEAD that LoadSpare found, for the owner that it names. It fails with ErrFenced, and changes
// nothing, if the bucket has a HEAD again.
func (s *Store) RestoreHead(ctx context.Context) error {
	next := *s.current.Load()
	next.head = proto.CloneOf(next.head)
	next.head.Generation = next.nextGeneration()
	err := s.swap(ctx, &next)
	s.unresolved = nil
	return err
}
