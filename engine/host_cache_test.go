package engine

import (
	"bytes"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/slotfile"
	"github.com/coppicefs/coppice/internal/disk/address"
)

func (f *fixture) epoch() address.Epoch { return f.store.Position().Epoch }

func (f *fixture) scopeOf(epoch address.Epoch) [32]byte {
	scope, ok := f.store.EpochScope(epoch)
	require.True(f.t, ok)
	return scope
}

// scopeNotes holds the scope of each epoch in which a test has written.
type scopeNotes map[address.Epoch][32]byte

// writeAndCheck requires the earlier scopes to be unchanged, and notes that of a new write.
func (notes scopeNotes) writeAndCheck(f *fixture, name string) {
	notes.check(f)
	synced(f, name, name)
	notes[f.epoch()] = f.scopeOf(f.epoch())
}

func (notes scopeNotes) check(f *fixture) {
	distinct := map[[32]byte]bool{}
	for epoch, scope := range notes {
		require.Equal(f.t, scope, f.scopeOf(epoch), "epoch %d", epoch.Number())
		distinct[scope] = true
	}
	require.Len(f.t, distinct, len(notes))
}

// twins returns two running servers that started from one backup, each with its own copy of the bucket. They have
// written different bytes in the same epoch.
func twins(original *fixture, where place) (pair [2]*fixture) {
	for i := range pair {
		twin := original.cloneTo(where, takeOver)
		twin.link = &link{memoryBucket: original.link.clone()}
		twin.start()
		synced(twin, "file", noise(byte(i), 1000))
		pair[i] = twin
	}
	require.Equal(original.t, pair[0].epoch(), pair[1].epoch())
	return pair
}

// dropLineage leaves a stopped server's data directory with no list of runs, as release 1 did.
func (f *fixture) dropLineage() {
	const path = "data/owner"
	encoded, ok := slotfile.Decode(must(slotfile.ReadAll(f.mem, path)))
	require.True(f.t, ok)
	owner := &record.Owner{}
	require.NoError(f.t, record.Decode(encoded, owner))
	owner.Lineage = nil
	require.NoError(f.t, slotfile.Write(f.mem, path, must(proto.Marshal(owner))))
}

func TestAnEpochsScopeOutlastsRestartsAndTakeOvers(t *testing.T) {
	f := newFixture(t, remote)
	require.NoError(t, f.create("a").Close())
	notes := scopeNotes{}
	notes.writeAndCheck(f, "first")
	backup := f.cloneTo(f.place.rebooted())
	f.restart()
	notes.writeAndCheck(f, "restarted")
	f.crash()
	notes.writeAndCheck(f, "crashed")
	f.mustFlush()
	require.NoError(t, f.Close())

	backup.start()
	notes.writeAndCheck(backup, "restored")
	backup.mustFlush()
	require.NoError(t, backup.Close())
	heir := f.beside(takeOver)
	notes.writeAndCheck(heir, "taken over")
	heir.mustFlush()
	notes.check(f.beside(readOnly))
}

func TestOnlyAStoresOwnEpochsHaveScopes(t *testing.T) {
	f := newFixture(t)
	for _, epoch := range []address.Epoch{f.epoch() + 1, address.MakeEpoch(f.epoch().ID()-1, f.epoch().Number())} {
		_, ok := f.store.EpochScope(epoch)
		require.False(t, ok)
	}
}

func TestTwoStartsFromOneBackupShareOnlyTheBackupsScopes(t *testing.T) {
	for name, where := range map[string]place{"a snapshot": place{}.rebooted(), "a copy": place{}.copied()} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, remote)
			require.NoError(t, f.create("a").Close())
			notes := scopeNotes{}
			notes.writeAndCheck(f, "shared")
			pair := twins(f, where)
			parted := pair[0].epoch()
			for range 2 {
				notes.check(pair[0])
				notes.check(pair[1])
				require.NotEqual(t, pair[0].scopeOf(parted), pair[1].scopeOf(parted))
				pair[0].crash()
				pair[1].crash()
			}
		})
	}
}

func TestEpochsThatTheLineageHasForgottenAreToldApart(t *testing.T) {
	SkipBulkWork(t)
	f := newFixture(t, remote)
	require.NoError(t, f.create("a").Close())
	pair := twins(f, f.place.rebooted())
	parted := pair[0].epoch()
	seenAt := map[[32]byte]*fixture{}
	for range 70 {
		for _, twin := range pair {
			scope := twin.scopeOf(parted)
			require.Contains(t, []*fixture{nil, twin}, seenAt[scope])
			seenAt[scope] = twin
			twin.restart()
		}
	}
	require.GreaterOrEqual(t, len(seenAt), 4, "both lineages must have forgotten the epoch")
}

func TestEpochsWithNoRunAreToldApartAndKeepTheirScopesOnceUpgraded(t *testing.T) {
	f := newFixture(t, remote)
	require.NoError(t, f.create("a").Close())
	pair := twins(f, f.place.rebooted())
	parted := pair[0].epoch()
	seen := map[[32]byte]bool{}
	for _, twin := range pair {
		require.NoError(t, twin.Close())
		twin.dropLineage()
		for range 2 { // A reader begins no run, so it has nothing to go by.
			reader := twin.cloneTo(twin.place, readOnly)
			reader.link = twin.link
			reader.start()
			seen[reader.scopeOf(parted)] = true
		}
		twin.start()
		upgraded := twin.scopeOf(parted)
		seen[upgraded] = true
		twin.restart()
		require.Equal(t, upgraded, twin.scopeOf(parted))
	}
	require.Len(t, seen, 6)
}

func TestAnEpochsScopeOutlastsFailovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		notes := scopeNotes{}
		for _, n := range c.nodes {
			notes.writeAndCheck(c.transferTo(n), n.Name)
		}
		for _, n := range c.nodes {
			n.losePower()
		}
		c.startAll()
		_, f := c.leader()
		notes.writeAndCheck(f, "restarted")
		require.Len(t, notes, 4)
	})
}

func TestARestoredClusterGivesARepeatedTermANewScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := holding(t, "old")
		c.bucketDown.Store(false)
		_, f := c.leader()
		shared := scopeNotes{}
		shared.writeAndCheck(f, "shared")
		f.mustFlush()
		var backups []*faultyHost
		for _, n := range c.nodes {
			n.losePower()
			backups = append(backups, n.backUp())
		}
		bucket := c.bucket.clone()
		for restored := (scopeNotes{}); ; { // Each round starts from the same backups, until a term comes up again.
			c.bucket = bucket.clone()
			for i, n := range c.nodes {
				n.restoreSnapshot(backups[i])
			}
			c.startAll()
			_, f := c.leader()
			shared.check(f)
			if earlier, repeated := restored[f.epoch()]; repeated {
				require.NotEqual(t, earlier, f.scopeOf(f.epoch()))
				return
			}
			restored[f.epoch()] = f.scopeOf(f.epoch())
		}
	})
}

func TestTheHostCacheKeyFollowsTheUsersKey(t *testing.T) {
	require.Nil(t, newFixture(t).store.HostCacheKey())

	first, second := bytes.Repeat([]byte{1}, MinKey), bytes.Repeat([]byte{2}, MinKey)
	useFirst := func(o *Options) { o.Key = first }
	f := newFixture(t, remote, useFirst)
	key := f.store.HostCacheKey()
	require.Len(t, key, 32)
	require.NotEqual(t, first, key)
	f.restart()
	require.Equal(t, key, f.store.HostCacheKey())
	require.Equal(t, key, f.beside(readOnly, useFirst).store.HostCacheKey())

	f.adjust = append(f.adjust, func(o *Options) { o.Key, o.OldKey = second, first })
	f.restart()
	require.NotEqual(t, key, f.store.HostCacheKey())
}
