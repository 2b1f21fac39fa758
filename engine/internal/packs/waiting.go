package packs

import (
	"maps"
	"slices"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// A tenant whose own bucket is behind may not want its bytes in the server's. They then wait in the journal, and the
// server's manifest says where. That manifest serves two kinds of start. One that has the journal takes the catalog as
// it is. One that has only the buckets rewinds the tenant to the last commit whose bytes they hold; see rewind.go.

// spanGap is the distance under which two waiting ranges are recorded as one span.
const spanGap = 16 << 10

// Waiting is what only the journal holds of one tenant. It never changes.
type Waiting struct {
	// Since is the last commit for which the buckets have all of the tenant's bytes. It includes every write before
	// Time.
	Since Mark
	Time  time.Time
	// Spans cover the tenant's live bytes after Since, by lane and in order. Those of a later manifest lie within
	// these, or after this manifest's position.
	Spans [len(record.Lanes)][]journal.Range
	// Bytes is about the space that the spans take. None counts for less than spanGap, so a limit on Bytes also limits
	// their number.
	Bytes int64
	// Before has the state at Since of each of the tenant's entries that has changed, or "" if it did not exist.
	Before map[uint64]string
	// SharesImages is set if those states may refer to bytes of the default tenant.
	SharesImages bool
}

// AllSpans returns the spans of both lanes. A nil Waiting has none.
func (w *Waiting) AllSpans() []journal.Range {
	if w == nil {
		return nil
	}
	return slices.Concat(w.Spans[:]...)
}

func (w *Waiting) measure() {
	for _, span := range w.AllSpans() {
		from, to := journal.BlocksOf(span)
		w.Bytes += max(to-from, spanGap)
	}
}

// Stored returns how far the buckets, between them, have all the bytes of a home.
func (c Contents) Stored(home journal.Home) Mark {
	if w := c.Waiting[home]; w != nil {
		return w.Since
	}
	return c.Mark
}

// StoredForAll returns the place up to which the buckets have every tenant's changes.
func (c Contents) StoredForAll() int64 {
	place := c.Position.Byte
	for _, w := range c.Waiting {
		place = min(place, w.Since.Position.Byte)
	}
	return place
}

// WaitingSpans returns every tenant's waiting spans.
func (c Contents) WaitingSpans() (spans []journal.Range) {
	for _, w := range c.Waiting {
		spans = append(spans, w.AllSpans()...)
	}
	return spans
}

// LeaveInJournal returns what waits if the flush from last to next stores none of a home's bytes. It returns nil if
// the home has no live bytes that the buckets lack. Changed lists the tenant's entries that differ between the two.
func LeaveInJournal(
	commit *index.Snapshot, last, next Contents, home journal.Home, changed []uint64,
) (*Waiting, error) {
	earlier := last.Waiting[home]
	w := &Waiting{Since: last.Mark, Time: last.Time, Before: map[uint64]string{}}
	if earlier != nil {
		w.Since, w.Time, w.Before = earlier.Since, earlier.Time, maps.Clone(earlier.Before)
		w.Spans = earlier.Spans
	}
	var grew bool
	for _, lane := range record.Lanes {
		partition, kept := record.Partition{Home: home, Lane: lane}, w.Spans[lane]
		added, err := liveSpans(commit, partition, last.Limit(lane), next.Limit(lane))
		if err == nil && len(changed) > 0 && IsCounted(commit, w.Since) {
			kept, err = shrinkSpans(commit, partition, kept)
		}
		if err != nil {
			return nil, err
		}
		w.Spans[lane], grew = slices.Concat(kept, added), grew || len(added) > 0
	}
	if len(changed) == 0 && !grew {
		return earlier, nil
	}
	w.measure()
	if w.Bytes == 0 {
		return nil, nil
	}

	for _, id := range changed {
		if _, known := w.Before[id]; !known {
			w.Before[id] = last.States[id]
		}
		if w.Before[id] == next.States[id] {
			delete(w.Before, id)
		}
	}
	w.SharesImages = !DecodeState(next.States[uint64(home)]).GetEntry().GetSettings().GetSelfContained()
	return w, nil
}

// IsCounted reports whether a commit knows which of the bytes after an earlier one are live. A rebuilt index takes a
// while to find out.
func IsCounted(commit *index.Snapshot, after Mark) bool {
	return commit.Applied.GetUncounted().Journal().Compare(after.Limit(record.Nodes)) <= 0
}

// shrinkSpans returns the parts of some spans that are still live.
func shrinkSpans(
	commit *index.Snapshot, partition record.Partition, spans []journal.Range,
) (kept []journal.Range, err error) {
	for _, span := range spans {
		live, err := liveSpans(commit, partition, span.Addr, span.Next())
		if err != nil {
			return nil, err
		}
		kept = append(kept, live...)
	}
	return kept, nil
}

func liveSpans(
	commit *index.Snapshot, partition record.Partition, from, to journal.Addr,
) (spans []journal.Range, err error) {
	err = commit.Live(partition, from, to, func(r journal.Range) error {
		if last := len(spans) - 1; last >= 0 && spans[last].Epoch == r.Epoch && r.Offset-spans[last].End() < spanGap {
			spans[last].Len = r.End() - spans[last].Offset
		} else {
			spans = append(spans, r)
		}
		return nil
	})
	return spans, err
}

// isNeededToRewind reports whether a pack may hold bytes that are dead now, but that a waiting tenant's earlier states
// refer to. Which bytes those are cannot be known without reading the tenant's bucket, so the pack is left alone.
func (c Contents) isNeededToRewind(p *record.Pack) bool {
	key := p.Partition()
	mayHoldImages := key.Home == 0 && slices.Contains(p.GetTenants(), record.DefaultTenant)
	for home, w := range c.Waiting {
		isOlder := p.GetFrom().Journal().Compare(w.Since.Limit(key.Lane)) < 0
		if isOlder && (key.Home == home || w.SharesImages && mayHoldImages) {
			return true
		}
	}
	return false
}

// encode returns nil for a nil Waiting.
func (w *Waiting) encode() *record.Waiting {
	if w == nil {
		return nil
	}
	m := &record.Waiting{
		Since: record.NewPosition(w.Since.Position), SinceEnd: record.NewPosition(w.Since.End),
		SharesImages: w.SharesImages,
	}
	if !w.Time.IsZero() {
		m.TimeUnixNano = w.Time.UnixNano()
	}
	for _, span := range w.Spans[record.Data] {
		m.Data = append(m.Data, record.NewRange(span))
	}
	for _, span := range w.Spans[record.Nodes] {
		m.Nodes = append(m.Nodes, record.NewRange(span))
	}
	for _, id := range slices.Sorted(maps.Keys(w.Before)) {
		if state := w.Before[id]; state != "" {
			m.States = append(m.States, []byte(state))
		} else {
			m.Added = append(m.Added, id)
		}
	}
	return m
}

// decodeWaiting returns what waits once a manifest has been applied to what waited before it.
func decodeWaiting(before map[journal.Home]*Waiting, m *record.Manifest) (map[journal.Home]*Waiting, error) {
	waiting := map[journal.Home]*Waiting{}
	maps.Copy(waiting, before)
	for _, home := range m.GetHomes() {
		tenant := journal.Home(home.GetTenant())
		delete(waiting, tenant)
		if home.GetWaiting() == nil {
			continue
		}
		w, err := decodeOneWaiting(home.GetWaiting())
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(w.AllSpans(), func(span journal.Range) bool {
			return span.Offset < 0 || span.Len <= 0 || span.Len > m.GetEnd().GetByte()-span.Offset
		}) {
			return nil, errs.New(errs.ErrDamaged, "a manifest gives a tenant's waiting data an impossible place")
		}
		w.measure()
		waiting[tenant] = w
	}
	return waiting, nil
}

func decodeOneWaiting(m *record.Waiting) (*Waiting, error) {
	w := &Waiting{
		Since: Mark{m.GetSince().Journal(), m.GetSinceEnd().Journal()}, Time: record.Time(m.GetTimeUnixNano()),
		Before: map[uint64]string{}, SharesImages: m.GetSharesImages(),
	}
	for _, span := range m.GetData() {
		w.Spans[record.Data] = append(w.Spans[record.Data], span.Journal())
	}
	for _, span := range m.GetNodes() {
		w.Spans[record.Nodes] = append(w.Spans[record.Nodes], span.Journal())
	}
	for _, encoded := range m.GetStates() {
		state := &record.State{}
		if err := record.Decode(encoded, state); err != nil {
			return nil, err
		}
		w.Before[state.GetEntry().GetId()] = string(encoded)
	}
	for _, id := range m.GetAdded() {
		w.Before[id] = ""
	}
	return w, nil
}
