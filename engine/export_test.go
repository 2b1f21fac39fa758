package engine

import "testing"

// Simulated is a fixture for tests outside the package, which may import its clients.
type Simulated struct{ *fixture }

func NewSimulated(t *testing.T) Simulated { return Simulated{newFixture(t)} }

func (s Simulated) LosePower(unsyncedPercent int) { s.halt(unsyncedPercent) }
func (s Simulated) Start()                        { s.start() }
func (s Simulated) Maintain() error               { return s.maintain() }
func (s Simulated) SyncJournal() error            { return s.journal.SyncAll() }
func (s Simulated) JournalEnd() int64             { return s.journal.Position().Byte }
func (s Simulated) Damage() []Damage              { return s.damage() }
