package index

import (
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/stretchr/testify/require"
)

// backlog is a database that has some compactions waiting.
type backlog struct {
	pebble.DBForCompaction
	waiting int
}

func (b *backlog) Schedule(pebble.CompactionGrantHandle) bool {
	if b.waiting == 0 {
		return false
	}
	b.waiting--
	return true
}

func TestCompactionsRunOneAtATimeAndOnlyWhileTheDatabaseIsOpen(t *testing.T) {
	s, db := newScheduler(), &backlog{waiting: 2}
	allowed := func() bool {
		ok, _ := s.TrySchedule()
		return ok
	}
	s.Register(1, db)
	require.False(t, allowed())

	s.start()
	require.Equal(t, 1, db.waiting)
	require.False(t, allowed())
	s.Done()
	require.Zero(t, db.waiting)
	s.Done()
	require.True(t, allowed())

	db.waiting = 1
	s.Unregister()
	s.Done()
	require.Equal(t, 1, db.waiting)
	require.False(t, allowed())
}
