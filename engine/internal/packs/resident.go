package packs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

// A bucket that is a folder beside the journal gains nothing from a second copy of the data. There a flush lists each
// segment that has live data as a resident pack, and the journal keeps the segment for as long as it is listed. The
// cleaner treats it like any pack: it drops a dead one, and rewrites a sparse one as an ordinary pack. But first it
// punches out what it can.
//
// A resident pack counts all of its segment's bytes, so ops and nodes count as dead. Only the last one can be open,
// which means that the journal's flushed part ends inside its segment, and that the next flush replaces it.

// Segments is the journal that lies beside a bucket.
type Segments interface {
	// SegmentSize is the size of each of its files.
	SegmentSize() int64
	// SegmentPath names the file that holds a place.
	SegmentPath(place int64) string
	// WantsResident reports whether data is to stay in the segments. Otherwise the cleaner packs what they hold.
	WantsResident() bool
	// WritersSince returns at least the tenants that have written anything from a place on. It may add UnknownTenant.
	WritersSince(place int64) []uint64
	// Punch is journal.Journal's.
	Punch(start int64, holes []journal.Hole) error
}

// UnknownTenant stands for writers of which there is no record. Since they may have been removed, a pack that lists it
// is rewritten.
const UnknownTenant = 0

// residentPartition is the only one with resident packs. Nodes are packed, since most of them die soon.
var residentPartition = record.Partition{Lane: record.Data}

func isResident(p *record.Pack) bool { return p.GetResidence() != nil }

func (s *Store) wantsResident() bool {
	return s.opts.Segments != nil && s.opts.Segments.WantsResident()
}

func (s *Store) segmentOf(place int64) int64 { return place - place%s.opts.Segments.SegmentSize() }

// isOpen reports whether the next flush will replace a pack.
func (s *Store) isOpen(e *bucketState, p *record.Pack) bool {
	end := p.GetResidence().GetEnd()
	return isResident(p) && s.wantsResident() && end == e.Position.Byte && end != s.segmentOf(end)
}

// HasResidentPacks reports whether some of the store's data is only in the journal beside the bucket.
func (s *Store) HasResidentPacks() bool { return s.ResidentBytes() > 0 }

// residentSpan is the addresses between which one segment has live data.
type residentSpan struct {
	// start is the place from which the pack accounts for the segment, while it is open.
	start    int64
	from, to journal.Addr
	tenants  []uint64
}

// findResident returns the live data of a flush, segment by segment. It reads none of it.
func (s *Store) findResident(f Flush) (spans []residentSpan, err error) {
	size := s.opts.Segments.SegmentSize()
	from, to := f.From.Limit(record.Data), f.To.Limit(record.Data)
	err = f.Commit.Live(residentPartition, from, to, func(r journal.Range) error {
		for r.Len > 0 {
			segment := s.segmentOf(address.ToFileOffset(r.Offset))
			nextSegment := address.FromFileOffset(segment + size + address.HeaderSize)
			part := r.Slice(0, min(r.Len, nextSegment-r.Offset))
			if len(spans) == 0 || spans[len(spans)-1].start < segment {
				spans = append(spans, residentSpan{start: max(segment, f.From.Position.Byte), from: part.Addr})
			}
			spans[len(spans)-1].to = part.Next()
			r = r.Slice(part.Len, r.Len-part.Len)
		}
		return nil
	})
	return spans, err
}

// addResident lists a flush's spans in a state that is about to move on to a place. The open pack joins the first.
func (s *Store) addResident(e *bucketState, spans []residentSpan, place int64) {
	if place == e.Position.Byte {
		return
	}
	var dropped []string
	if t := e.tables[residentPartition]; len(t) > 0 && s.isOpen(e, t[len(t)-1]) {
		last := t[len(t)-1]
		open := residentSpan{
			start: last.GetResidence().GetStart(), from: last.GetFrom().Journal(), to: last.GetTo().Journal(),
			tenants: last.GetTenants(),
		}
		if len(spans) > 0 && s.segmentOf(spans[0].start) == s.segmentOf(open.start) {
			open.to, spans = spans[0].to, spans[1:]
		}
		dropped, spans = []string{nameOf(last)}, append([]residentSpan{open}, spans...)
	}
	var added []*record.Pack
	for _, span := range spans {
		added = append(added, s.newResidentPack(span, place))
	}
	e.replace(dropped, added)
}

func (s *Store) newResidentPack(span residentSpan, flushedTo int64) *record.Pack {
	segment := s.segmentOf(span.start)
	residence := &record.Residence{Start: span.start, End: flushedTo}
	if end := segment + s.opts.Segments.SegmentSize(); end <= flushedTo {
		residence.Start, residence.End = segment, end
	}
	tenants := slices.Concat(span.tenants, s.opts.Segments.WritersSince(segment))
	slices.Sort(tenants)
	return residentPack(residence, span.from, span.to, slices.Compact(tenants))
}

// residentPack names a pack for its residence, since a manifest tells packs apart by name.
func residentPack(r *record.Residence, from, to journal.Addr, tenants []uint64) *record.Pack {
	name, size := fmt.Sprintf("journal/%x-%x", r.GetStart(), r.GetEnd()), r.GetEnd()-r.GetStart()-r.GetPunched()
	if r.GetPunched() > 0 {
		name += fmt.Sprintf("-%x", r.GetPunched())
	}
	return &record.Pack{
		Object: &record.Object{Name: name, Size: size},
		Lane:   record.Data, From: record.NewAddr(from), To: record.NewAddr(to),
		Bytes: size, Tenants: tenants, Residence: r,
	}
}

// readResident reads as much as a resident pack holds.
func (s *Store) readResident(pack *record.Pack, p []byte, addr journal.Addr) (int, error) {
	p = p[:min(int64(len(p)), pack.GetTo().GetOffset()-addr.Offset)]
	if len(p) == 0 {
		return 0, absent(addr)
	}
	err := s.opts.Local(record.Data, p, addr)
	if errors.Is(err, journal.ErrTrimmed) {
		err = errs.New(errMissing, "%s is missing", s.opts.Segments.SegmentPath(pack.GetResidence().GetStart()))
	}
	return len(p), err
}

// auditResident reads the live bytes of a resident pack, up to an address.
func (s *Store) auditResident(commit *index.Snapshot, pack *record.Pack, to journal.Addr, a Auditor) error {
	var buf []byte
	read := func(r journal.Range) error {
		buf = slices.Grow(buf[:0], int(r.Len))[:r.Len]
		_, err := s.readResident(pack, buf, r.Addr)
		return err
	}
	return commit.Live(residentPartition, pack.GetFrom().Journal(), to, func(r journal.Range) error {
		if read(r) == nil {
			a.Sound(r.Len)
			return nil
		}
		for _, block := range r.Blocks() {
			switch err := read(block); {
			case err == nil:
				a.Sound(block.Len)
			case errors.Is(err, errs.ErrDamaged):
				s.markDamaged(nameOf(pack))
				a.Unreadable(block, err)
			default:
				return err
			}
		}
		return nil
	})
}
