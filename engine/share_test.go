package engine

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store"
)

// These tests are of how tenants share the journal and the flushes.

func smallJournal(o *Options) { o.JournalSize = MinJournalSize }

// fill writes files of 256 KiB until one is refused, and returns how many bytes that took.
func fill(s *Files, prefix string) (written int64, err error) {
	for content := []byte(noise(5, 256<<10)); ; written += int64(len(content)) {
		attr, err := s.Make(Root, fmt.Sprint(prefix, written), Spec{Mode: 0o644})
		if err != nil {
			return written, err
		}
		file := must(s.Open(attr.Ino, true))
		_, err = file.WriteAt(content, 0)
		if must(0, file.Close()); err != nil {
			return written, err
		}
	}
}

func TestATenantThatFillsItsShareWaitsAndIsThenRefusedAlone(t *testing.T) {
	SkipBulkWork(t)
	for name, where := range map[string]func(*Options){"with a bucket": remote, "with none": func(*Options) {}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var w world
				f, ctx := newFixture(t, where, inBackground, w.reachable, smallJournal), t.Context()
				s, began := f.filesAs(f.startOutage(&w), "a"), time.Now()
				written, err := fill(s, "")
				require.ErrorIs(t, err, ErrNoSpace)
				require.ErrorContains(t, err, `tenant "acme" has filled its share of the journal`)
				require.ErrorContains(t, err, errUnplugged.Error())
				require.InDelta(t, MinJournalSize/2, written, mebibyte)
				require.GreaterOrEqual(t, time.Since(began), store.ShareTimeout)
				require.InDelta(t, 1, f.status().FullestShare, 0.1)
				require.Greater(t, f.status().LocalBytes, written)

				began = time.Now()
				other := f.create("other")
				for i := range byte(2 * MinJournalSize / mebibyte) {
					require.NoError(t, put(other, "file", noise(i, mebibyte)).Sync())
				}
				require.NoError(t, f.Flush(ctx))
				require.Equal(t, began, time.Now(), "the other tenant has waited")

				for offset := 0; offset < 4*mebibyte; offset += 256 << 10 {
					require.NoError(t, s.Unlink(Root, fmt.Sprint(offset)))
				}
				time.Sleep(2 * store.FlushInterval)
				require.NoError(t, put(s, "after a delete", noise(6, mebibyte)).Sync())

				time.AfterFunc(time.Second, w.link("acme").mend)
				time.Sleep(2 * store.LongestBackoff)
				for i := range byte(MinJournalSize / mebibyte) {
					require.NoError(t, put(s, "again", noise(i, mebibyte)).Sync())
				}
				require.Empty(t, f.damage())
			})
		})
	}
}

func TestAWriterAtItsShareGoesOnIfItsBucketReturnsInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f := newFixture(t, remote, inBackground, w.reachable, smallJournal)
		s, began := f.filesAs(f.startOutage(&w), "a"), time.Now()
		time.AfterFunc(store.ShareTimeout/4, w.link("acme").mend)
		for i := range byte(MinJournalSize / mebibyte) {
			require.NoError(t, put(s, fmt.Sprint(i), noise(i, mebibyte)).Sync())
		}
		require.Greater(t, time.Since(began), store.ShareTimeout/4)
	})
}

func TestOneTenantCannotFillTheJournalWhileTheServersBucketIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t, remote, inBackground, smallJournal), t.Context()
		names := []string{"first", "second", "third"}
		for _, name := range names {
			must(f.tenant(name).Create(ctx, "a", CreateOptions{}))
		}
		f.mustFlush()
		const reserve = MinJournalSize / 2 / 4
		refusePacks := func(_, key string, do func() error) error {
			if strings.HasPrefix(key, "packs/") {
				return errUnplugged
			}
			return do()
		}
		fillAs := func(tenant, prefix string) int64 {
			written, err := fill(f.filesAs(must(f.In(tenant)), "a"), prefix)
			require.ErrorContains(t, err, "has filled its share of the journal")
			require.NotContains(t, err.Error(), errUnplugged.Error())
			return written
		}
		f.link.intercept(refusePacks)
		// A write that a commit overtakes is appended twice, so a tenant may get somewhat less than its share.
		require.InDelta(t, reserve+MinJournalSize/4, fillAs("first", ""), reserve-1)
		require.NoError(t, f.store.SyncAll())
		f.halt(0)
		f.link.intercept(refusePacks)
		f.start()
		require.Less(t, fillAs("first", "again"), int64(reserve), "a restart is no new share")
		for _, name := range names[1:] {
			require.Greater(t, fillAs(name, ""), int64(reserve))
		}
		require.Less(t, f.store.Unflushed(), int64(MinJournalSize-reserve))
	})
}

func TestOneTenantsBulkWritesToASlowBucketDoNotHoldUpAnothers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground, smallJournal)
		quiet := f.tenant("quiet")
		must(quiet.Create(t.Context(), "a", CreateOptions{}))
		small, bulk, done := f.filesAs(quiet, "a"), f.create("bulk"), make(chan struct{})
		f.link.intercept(func(_, _ string, do func() error) error {
			time.Sleep(time.Second)
			return do()
		})
		began := time.Now()
		go func() {
			defer close(done)
			for i := range byte(2 * MinJournalSize / mebibyte) {
				put(bulk, fmt.Sprint(i), noise(i, mebibyte))
			}
		}()
		for range 30 {
			time.Sleep(time.Second)
			before := time.Now()
			require.NoError(t, put(small, "file", noise(1, 4096)).Sync())
			require.Equal(t, before, time.Now())
		}
		<-done
		require.Greater(t, time.Since(began), 30*time.Second, "the bulk writer was not held to the bucket's pace")
	})
}

func TestOneTenantsSlowBucketDoesNotHoldUpAnothersFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w world
		f := newFixture(t, remote, inBackground, w.reachable)
		a, done := f.housed("acme", "first"), make(chan struct{})
		bulk, small := f.filesAs(a, "a"), f.create("small")
		w.link("acme").intercept(func(_, key string, do func() error) error {
			if strings.HasPrefix(key, "packs/") {
				time.Sleep(time.Second)
			}
			return do()
		})
		go func() {
			defer close(done)
			for i := range byte(16) {
				put(bulk, fmt.Sprint(i), noise(i, mebibyte))
			}
		}()
		for range 3 {
			time.Sleep(time.Second)
			began := time.Now()
			put(small, "file", began.String())
			f.mustFlush()
			require.Less(t, time.Since(began), store.TenantStallTimeout)
		}
		<-done
		require.NoError(t, must(a.Status(t.Context())).Fault)
	})
}
