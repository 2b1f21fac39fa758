package packs

import (
	"maps"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// A start that has only the buckets lacks what waited in the journal. It rewinds each such tenant's disks to the last
// commit whose bytes the buckets hold. Whatever has taken access away since then stays in force: tokens and settings
// are the latest, and a purged entry stays purged.

// maxRewinds bounds a manifest's list of them. Beyond that, the oldest are merged.
const maxRewinds = 16

// Rewind is a part of the journal, between two places, of whose changes the store has given up some.
type Rewind struct{ From, To int64 }

// FirstGivenUp returns the place after which a journal that begins at start would have changes that the store has
// given up. It is the highest place if there are none.
func (c Contents) FirstGivenUp(start int64) int64 {
	for _, r := range c.Rewinds {
		if start < r.To {
			return r.From
		}
	}
	return math.MaxInt64
}

// Rewind is called once Options.LacksJournalBefore has changed, and applies that to the commit that was last loaded.
// The next manifest stores the result.
func (s *Store) Rewind() {
	e := *s.current.Load()
	s.rewindIfLacking(&e)
	s.current.Store(&e)
}

func (s *Store) rewindIfLacking(e *bucketState) {
	if len(e.Waiting) == 0 || s.opts.LacksJournalBefore == nil || e.End.Byte > s.opts.LacksJournalBefore() {
		return
	}
	e.Rewinds = append(slices.Clone(e.Rewinds), Rewind{From: e.StoredForAll(), To: e.End.Byte})
	if len(e.Rewinds) > maxRewinds {
		e.Rewinds[1].From = e.Rewinds[0].From
		e.Rewinds = e.Rewinds[1:]
	}
	e.States = maps.Clone(e.States)
	now := e.Time.UnixNano()
	for _, w := range e.Waiting {
		w.rewind(e.States, now)
		if w.Time.Before(e.Time) {
			e.Time = w.Time
		}
	}
	e.Waiting = nil
}

// rewind changes a catalog, which was saved at the given time.
func (w *Waiting) rewind(states map[uint64]string, nowUnixNano int64) {
	purged := map[uint64]*record.Entry{}
	for id, before := range w.Before {
		if states[id] == "" {
			purged[id] = DecodeState(before).GetEntry()
		}
	}
	for id, before := range w.Before {
		if purged[id] != nil {
			continue
		}
		latest, state := DecodeState(states[id]), DecodeState(before)
		switch {
		case latest.GetEntry().GetKind() == record.Kind_KIND_TENANT:
			latest.Receipts = state.GetReceipts() // The later requests have been undone.
			states[id] = encodeState(latest)
		case before == "":
			delete(states, id)
		default:
			keepLaterDecisions(state.GetEntry(), latest.GetEntry(), nowUnixNano)
			forgetPurged(state, purged)
			states[id] = encodeState(state)
			// A link goes once nothing shows it, but this entry shows it again.
			if link := state.GetEntry().GetLinkedTo(); purged[link] != nil {
				states[link] = w.Before[link]
			}
		}
	}
}

// keepLaterDecisions keeps a rewound entry from reviving a token, and from being purged on a date that no longer holds.
func keepLaterDecisions(rewound, latest *record.Entry, nowUnixNano int64) {
	rewound.TokensEndedThrough, rewound.ExpiresUnixNano = latest.GetTokensEndedThrough(), latest.GetExpiresUnixNano()
	if rewound.IsDeleted() && rewound.GetDeletedUnixNano() != latest.GetDeletedUnixNano() { // It was restored.
		rewound.DeletedUnixNano = nowUnixNano
	}
}

// forgetPurged does to a rewound state what the purge of its disk's checkpoints would have done.
func forgetPurged(state *record.State, purged map[uint64]*record.Entry) {
	info := state.GetEntry()
	isDisk, disk := info.GetDisk() == 0, info.GetDisk()
	if isDisk {
		disk = info.GetId()
	}
	for range len(purged) { // The bound is for a damaged manifest, whose parents may form a loop.
		parent := purged[info.GetParent()]
		if parent.GetDisk() != disk {
			break
		}
		info.Parent, state.Edited = parent.GetParent(), isDisk
	}
	if try := state.GetResume().GetRunning(); try != nil && purged[try.GetBefore()] != nil {
		state.Resume.Running = nil
	}
}

func encodeRewinds(rewinds []Rewind) (encoded []*record.Rewind) {
	for _, r := range rewinds {
		encoded = append(encoded, &record.Rewind{From: r.From, To: r.To})
	}
	return encoded
}

func decodeRewinds(encoded []*record.Rewind) (rewinds []Rewind) {
	for _, r := range encoded {
		rewinds = append(rewinds, Rewind{From: r.GetFrom(), To: r.GetTo()})
	}
	return rewinds
}

// DecodeState decodes one of a commit's states, or "" as an empty one. It cannot fail, since those were checked when
// they were read.
func DecodeState(encoded string) *record.State {
	state := &record.State{}
	_ = record.Decode([]byte(encoded), state)
	return state
}

// encodeState is for a state that has been decoded, and so is valid.
func encodeState(state *record.State) string {
	encoded, _ := proto.Marshal(state)
	return string(encoded)
}
