package packs

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/errs"
)

const testSegment = 16 << 20

// fakeSegments is a journal with no files.
type fakeSegments struct{ Segments }

func (fakeSegments) SegmentSize() int64          { return testSegment }
func (fakeSegments) WantsResident() bool         { return true }
func (fakeSegments) WritersSince(int64) []uint64 { return []uint64{record.DefaultTenant} }

func TestAManifestThatCouldNotBeReadBackIsNotStored(t *testing.T) {
	defer func(usual int) { maxManifestBytes = usual }(maxManifestBytes)
	maxManifestBytes = 4096
	s := newFixture(t).owner
	publish := func(messageBytes int) error {
		entry := &record.Entry{Id: 2, Message: strings.Repeat("m", messageBytes)}
		state := record.Encode(&record.State{Version: record.Version, Entry: entry})
		return s.publish(t.Context(), func(e *bucketState) { e.States = map[uint64]string{2: string(state)} })
	}
	require.NoError(t, publish(1000))
	require.ErrorIs(t, publish(5000), errs.ErrTooLarge)
	require.NoError(t, s.Load(t.Context()))
	require.Len(t, DecodeState(s.Contents().States[2]).GetEntry().GetMessage(), 1000)
}

// BenchmarkUpkeepOfATebibyte has 65,536 resident packs.
func BenchmarkUpkeepOfATebibyte(b *testing.B) {
	s := newFixture(b, func(o *Options) { o.Segments = fakeSegments{} }).owner
	grow := func(bytes int64) {
		require.NoError(b, s.publish(b.Context(), func(e *bucketState) {
			addr := func(place int64) journal.Addr {
				return journal.Addr{Epoch: 1, Offset: address.FromFileOffset(place + address.HeaderSize)}
			}
			var spans []residentSpan
			end := e.Position.Byte + bytes
			for at := e.Position.Byte; at < end; at = s.segmentOf(at) + testSegment {
				to := min(end, s.segmentOf(at)+testSegment)
				spans = append(spans, residentSpan{start: at, from: addr(at), to: addr(to)})
			}
			s.addResident(e, spans, end)
			e.Position.Byte = end
		}))
	}
	grow(1 << 40)
	b.Run("flush", func(b *testing.B) {
		for b.Loop() {
			grow(1 << 20)
			s.NeededSegments()
			s.NeededSegments()
			s.WorthCleaning(s.PackedBytes())
		}
	})
	b.Run("status", func(b *testing.B) {
		for b.Loop() {
			s.NeededSegments()
			s.Encrypted()
			s.StoredBytes()
			s.PackedBytes()
		}
	})
}
