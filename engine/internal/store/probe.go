package store

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
)

// Probe lets the tests of a whole engine observe a store's parts and drive its background work by hand.
type Probe struct{ s *Store }

// Probe is for tests alone.
func (s *Store) Probe() Probe { return Probe{s} }

// Journal returns the store's journal.
func (p Probe) Journal() *journal.Journal { return p.s.journal }

// Index returns the store's index.
func (p Probe) Index() *index.Index { return p.s.index }

// Packs returns the store's view of the server's bucket.
func (p Probe) Packs() *packs.Store { return p.s.packs }

// SegmentSize returns the size of the journal's files.
func (p Probe) SegmentSize() int64 { return p.s.dir.id.SegmentSize }

// TenantBuckets counts the tenants' own buckets that the store has open.
func (p Probe) TenantBuckets() int { return len(p.s.tenantBuckets()) }

// StallWriters makes writers wait for the next commit.
func (p Probe) StallWriters() { p.s.backlog.add(stallAt*commitOps, 0) }

// AnswerQuestion answers a server that has asked about the bucket, if one has.
func (p Probe) AnswerQuestion(ctx context.Context) error { return p.s.answerQuestion(ctx) }

// StopAnswering makes the store ignore questions, as release 1 does.
func (p Probe) StopAnswering() { p.s.handOver.stopAnswering() }

// HandingOver reports whether a hand-over has begun.
func (p Probe) HandingOver() bool { return p.s.handOver.running.Load() }

// Released reports whether the store has released the bucket to another server.
func (p Probe) Released() bool { return p.s.handOver.released.Load() }
