package store_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/errs"
)

func TestAnEmptyDataDirectoryNeedsATakeOver(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		require.ErrorContains(t, newServer(t, s.folder).tryStart(), "pass --take-over")
		s.flush()
	})
}

func TestATakeOverAsksUnlessTheOwnerStoppedCleanly(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*server)
		asks bool
	}{
		"stopped": {(*server).stop, false},
		"killed":  {func(s *server) { s.flush(); s.kill() }, true},
		"running": {func(*server) {}, true},
	} {
		t.Run(name, func(t *testing.T) {
			withServer(t, func(t *testing.T, s *server) {
				s.restartInBackground()
				s.put("key", "value")
				c.end(s)
				next := s.successor()
				next.start()
				next.requireValue("key", "value")
				require.Equal(t, c.asks, next.Link.Asked.Load())
			})
		})
	}
}

func TestAFencedOwnerKeepsWhatItHadNotFlushed(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.flush()
		s.put("key", "unflushed")
		s.successor().start() // With no background work, the owner does not answer.
		head := s.head()

		require.ErrorIs(t, s.table.Flush(t.Context()), errs.ErrFenced)
		require.ErrorIs(t, s.table.PutAndSync("key", "too late"), errs.ErrFenced)
		s.kill()
		require.ErrorContains(t, s.tryStart(), "pass --read-only")
		s.ReadOnly = true
		s.start()
		s.requireValue("key", "unflushed")
		require.Equal(t, head, s.head())
	})
}

func TestASnapshotGoesOnFromTheBucketAndItsDivergedOriginalStops(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.put("key", "first")
		snapshot := s.clone()
		s.put("key", "second")
		s.flush()
		s.put("key", "only in the original")
		s.kill()

		snapshot.start()
		snapshot.requireValue("key", "second")
		snapshot.put("key", "third")
		snapshot.flush()
		require.ErrorContains(t, s.tryStart(), "has diverged")
	})
}

func TestSalvageWritesALostHeadAgain(t *testing.T) {
	withServer(t, func(t *testing.T, s *server) {
		s.put("key", "value")
		s.flush()
		s.kill()
		require.NoError(t, os.Remove(filepath.Join(s.folder, "HEAD")))
		next := s.successor()
		require.ErrorContains(t, next.tryStart(), "--salvage")
		next.Salvage = true
		next.start()
		next.requireValue("key", "value")
	})
}

// copyOver writes the files of a backup over those of a data directory, as cp does.
func copyOver(t *testing.T, backup, disk vfs.FS, folder string) {
	names, err := backup.List(folder)
	require.NoError(t, err)
	for _, name := range names {
		path := backup.PathJoin(folder, name)
		info, err := backup.Stat(path)
		require.NoError(t, err)
		if info.IsDir() {
			copyOver(t, backup, disk, path)
		} else {
			require.NoError(t, vfs.CopyAcrossFS(backup, path, disk, path))
		}
	}
}

func TestABackupCopiedOverItsDirectoryIsRefusedThoughNoServerHasStartedSince(t *testing.T) {
	for name, end := range map[string]func(*server){
		"after a stop":  (*server).stop,
		"after a flush": func(s *server) { s.flush(); s.kill() },
		"after a commit while the bucket is down": func(s *server) {
			s.Link.Down.Store(true)
			time.Sleep(store.CommitInterval + time.Second)
			s.kill()
		},
	} {
		t.Run(name, func(t *testing.T) {
			withServer(t, func(t *testing.T, s *server) {
				s.restartInBackground()
				s.flush()
				synctest.Wait()
				backup := s.SyncedFiles()
				s.put("key", "newer than the backup")
				end(s)
				copyOver(t, backup, s.Disk, "data")
				require.ErrorContains(t, s.tryStart(), "a backup has been copied over data")
			})
		})
	}
}

// leaveAsRelease1 gives a data directory the owner file of release 1, which does not say where the directory is.
func (s *server) leaveAsRelease1(token string) {
	names, err := s.Disk.List("data")
	require.NoError(s.t, err)
	for _, name := range names {
		if strings.HasPrefix(name, "stamp.") {
			require.NoError(s.t, s.Disk.Remove("data/"+name))
		}
	}
	owner, err := s.Disk.Create("data/owner", vfs.WriteCategoryUnspecified)
	require.NoError(s.t, err)
	_, err = owner.Write([]byte("version 1\n" + token + strings.Repeat("\n", 17) + s.BucketName + "\n"))
	require.NoError(s.t, err)
	require.NoError(s.t, owner.Close())
}

func TestAnUpgradedCopyDoesNotFenceAnIdleServerOfRelease1(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		original := newServer(t, t.TempDir())
		original.NewestFormat, original.Location.BornUnixNano = 1, time.Now().UnixNano()
		original.start()
		head, _ := original.table.Probe().Packs().Head()
		upgradedCopy := func() *server {
			time.Sleep(time.Second)
			other := original.clone()
			other.Location.BornUnixNano = time.Now().UnixNano()
			other.leaveAsRelease1(head.Owner)
			return other
		}
		original.put("key", "first")
		original.flush()
		older := upgradedCopy()
		original.put("key", "second")
		original.flush()

		for _, copied := range []*server{older, upgradedCopy()} {
			require.ErrorContains(t, copied.tryStart(), "is a copy of a data directory")
		}
		original.flush()

		inPlace := upgradedCopy()
		inPlace.Location.BornUnixNano = original.Location.GetBornUnixNano()
		original.kill()
		inPlace.start()
		inPlace.requireValue("key", "second")
	})
}
