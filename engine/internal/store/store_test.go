package store_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

func TestAWriteIsDurableOnceItHasBeenSynced(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.put("synced", "value")
		require.NoError(t, s.table.Put("unsynced", "value"))
		s.requireValue("unsynced", "value")

		s.kill()
		s.start()
		s.requireValue("synced", "value")
		_, err := s.table.Get("unsynced")
		require.ErrorIs(t, err, errs.ErrNotFound)
	})
}

func TestRecoveryReplaysOnlyTheOpsAfterTheLastCommit(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.put("a", "before")
		s.put("b", "before")
		require.NoError(t, s.table.Commit())
		s.put("b", "after")

		s.kill()
		s.start()
		require.Equal(t, 1, s.table.Replayed)
		s.requireValue("a", "before")
		s.requireValue("b", "after")

		s.stop()
		s.start()
		require.Zero(t, s.table.Replayed, "a clean stop commits")
	})
}

func TestALostIndexIsRebuiltFromTheBucketAndTheJournal(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		flushed := randomText(500_000)
		s.put("flushed", flushed)
		s.flush()
		s.table.DropCaches()
		s.put("committed", "value")
		require.NoError(t, s.table.Commit())
		s.put("synced", "value")

		s.kill()
		require.NoError(t, s.Disk.RemoveAll("data/index"))
		s.start()
		s.requireValue("flushed", flushed)
		s.requireValue("committed", "value")
		s.requireValue("synced", "value")
	})
}

func TestTheBucketHoldsTheStoreAsOfTheLastFlush(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.put("key", "flushed")
		require.Positive(t, s.table.LocalBytes())
		s.flush()
		require.Zero(t, s.table.LocalBytes())
		s.put("key", "only synced")

		reader := newServer(t, s.folder)
		reader.ReadOnly = true
		reader.start()
		reader.requireValue("key", "flushed")
		require.ErrorIs(t, reader.table.Put("key", "refused"), errs.ErrReadOnly)
	})
}

func TestTheJournalLetsGoOfDataOnlyOnceItHasBeenFlushed(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		value := randomText(500_000)
		s.put("key", value)
		s.Link.Down.Store(true)
		require.ErrorIs(t, s.table.Flush(t.Context()), errs.ErrBucket)
		require.ErrorContains(t, s.table.Fault(), "flushing has stopped")
		s.table.DropCaches()
		s.requireValue("key", value)

		s.Link.Down.Store(false)
		s.flush()
		require.NoError(t, s.table.Fault())
		s.table.DropCaches()
		s.Link.Down.Store(true)
		_, err := s.table.Get("key")
		require.ErrorIs(t, err, errs.ErrBucket)
		s.Link.Down.Store(false)
		s.requireValue("key", value)
	})
}

func TestWritesAreRefusedWhileTheJournalIsFullAndCannotBeFlushed(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.JournalSize = 1 << 20
		s.stop()
		s.start()
		value := randomText(100_000)
		var err error
		for written := int64(0); err == nil && written < 4*s.JournalSize; written += int64(len(value)) {
			err = s.table.Put("key", value)
		}
		require.ErrorIs(t, err, errs.ErrNoSpace)
		s.flush()
		s.put("key", "there is room again")
	})
}

func TestTheBackgroundSyncsAndFlushes(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.restartInBackground()
		time.Sleep(time.Second) // The first flush comes at once.
		require.NoError(t, s.table.Put("key", "value"))
		time.Sleep(time.Second)
		s.kill()
		s.start()
		s.put("later", "value")
		s.requireValue("key", "value")
		time.Sleep(store.FlushInterval + time.Second)
		require.Zero(t, s.table.LocalBytes())
	})
}

func TestCleaningDeletesDeadDataAfterItsGracePeriod(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		const deadSize = 600_000
		kept := randomText(10_000)
		s.put("kept", kept)
		s.put("replaced", randomText(deadSize))
		s.flush()
		s.put("replaced", "small")

		grace := time.Hour
		collected, err := s.table.Collect(t.Context(), &grace)
		require.NoError(t, err)
		require.Zero(t, collected.Deleted)
		require.Greater(t, collected.Waiting, int64(deadSize/2))

		time.Sleep(grace)
		collected, err = s.table.Collect(t.Context(), &grace)
		require.NoError(t, err)
		require.Greater(t, collected.Deleted, int64(deadSize/2))
		require.Less(t, s.table.Status().StoredBytes, int64(deadSize/10))
		s.table.DropCaches()
		s.requireValue("kept", kept)
	})
}

func TestAnAuditFindsDataThatTheBucketHasLost(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		damagedBytes := func() (total int64) {
			opts := store.AuditOptions{Deep: true, Problem: func(string) {}}
			require.NoError(t, s.table.Audit(t.Context(), opts, func(audit *store.Audit) error {
				for _, span := range audit.Damaged {
					total += span.Len
				}
				return nil
			}))
			return total
		}
		s.put("key", randomText(500_000))
		require.Zero(t, damagedBytes())

		s.table.DropCaches()
		packs, err := filepath.Glob(filepath.Join(s.folder, "packs", "*"))
		require.NoError(t, err)
		for _, pack := range packs {
			require.NoError(t, os.Remove(pack))
		}
		require.Positive(t, damagedBytes())
	})
}

func TestACloseThatCannotFlushSaysToKeepTheDataDirectory(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.restartInBackground()
		s.Link.Down.Store(true)
		s.put("key", "value")
		require.ErrorContains(t, s.table.Close(), "only in the data directory")
		s.Link.Down.Store(false)
		s.start()
		s.requireValue("key", "value")
	})
}
