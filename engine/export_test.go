package engine

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Simulated is a fixture for tests outside the package, which may import its clients.
type Simulated struct{ *fixture }

func NewSimulated(t *testing.T) Simulated { return Simulated{newFixture(t)} }

func (s Simulated) LosePower(unsyncedPercent int) { s.halt(unsyncedPercent) }
func (s Simulated) Start()                        { s.start() }
func (s Simulated) Maintain() error               { return s.store.Maintain() }
func (s Simulated) KeepHouse() error              { return s.history.KeepHouse(s.t.Context()) }
func (s Simulated) SyncJournal() error            { return s.store.SyncAll() }
func (s Simulated) JournalEnd() int64             { return s.store.Position().Byte }
func (s Simulated) Damage() []Damage              { return s.damage() }

// BackUp returns a function after which the next loss of power leaves the data directory as it is now.
func (s Simulated) BackUp() (restore func()) {
	saved := s.mem.CrashClone(vfs.CrashCloneCfg{})
	return func() { s.mem = saved }
}

// Link makes a linked disk, and returns a way to see its bucket.
func (s Simulated) Link(name string, objects map[string]string) (contents func() map[string]string) {
	o := newMemoryOrigin(objects)
	o.reachable(&s.opts)
	s.catalog.Links.OpenOrigin = s.opts.OpenOrigin
	s.adjust = append(s.adjust, o.reachable)
	must(s.Create(s.t.Context(), name, CreateOptions{Link: &LinkOptions{URL: "s3://bucket"}}))
	return o.contents
}

func (s Simulated) LimitLeases(n int64) { s.catalog.Leases.MaxHeld = n }

// StallWriters has them wait for the next commit.
func (s Simulated) StallWriters() { s.store.Probe().StallWriters() }
