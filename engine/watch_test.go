package engine

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// watchDuring returns the events of some work, and the last cursor.
func (f *fixture) watchDuring(opts WatchOptions, work func()) (events []string, cursor string, err error) {
	ctx, cancel := context.WithCancel(f.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = f.Watch(ctx, "a", opts, func(batch []Event, last string) error {
			for _, e := range batch {
				events = append(events, fmt.Sprint(e.Kind, " ", e.Path))
			}
			cursor = last
			return nil
		})
	}()
	synctest.Wait()
	work()
	time.Sleep(time.Second)
	cancel()
	<-done
	return events, cursor, err
}

func TestAWatchHearsEveryKindOfChangeAndResumes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFixture(t), t.Context()
		a := f.create("a")
		save(a, "old", "1")
		f.checkpoint("a@start")
		save(f.branch("a", "b"), "merged", "1")
		events, cursor, _ := f.watchDuring(WatchOptions{}, func() {
			saveAll(a, "old", "2")
			time.Sleep(time.Second)
			f.merge("b", "a", MergeOptions{})
		})
		require.Equal(t, []string{"modified old", "added merged"}, events)

		must(f.Rollback(ctx, Ref{Disk: "a", Checkpoint: "start"}, RollbackOptions{}))
		for range 2 { // A cursor can be used again.
			events, _, _ = f.watchDuring(WatchOptions{Cursor: cursor}, func() {})
			require.Equal(t, []string{"removed merged", "modified old"}, events)
		}
		events, _, _ = f.watchDuring(WatchOptions{Since: Ref{Disk: "b"}}, func() {})
		require.Equal(t, []string{"removed merged"}, events)

		time.Sleep(time.Hour)
		_, _, err := f.watchDuring(WatchOptions{Cursor: cursor}, func() {})
		require.ErrorIs(t, err, ErrWouldLose)
		require.Empty(t, f.entries(func(e *record.Entry) bool { return e.HoldsFiles() && e.GetName() == "" }))

		_, _, err = f.watchDuring(WatchOptions{}, func() {
			require.NoError(t, f.Remove(ctx, Ref{Disk: "a"}, RemoveOptions{Force: true}))
		})
		require.ErrorIs(t, err, ErrNotFound)
	})
}

func TestAWatchThatIsCutOffInALargeChangeMissesAndRepeatsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const files = 1000
		f := newFixture(t)
		a := f.create("a")
		f.checkpoint("a@empty")
		for i := range files {
			must(a.Make(Root, fmt.Sprint(i), Spec{Mode: 0o644}))
		}
		opts := WatchOptions{Since: Ref{Disk: "a", Checkpoint: "empty"}}
		seen, errCut := map[string]int{}, errors.New("cut")
		for len(seen) < files {
			require.ErrorIs(t, f.Watch(t.Context(), "a", opts, func(batch []Event, _ string) error {
				for _, e := range batch[:min(len(batch), 100)] {
					seen[e.Path]++
					require.Equal(t, 1, seen[e.Path])
					opts = WatchOptions{Cursor: e.Cursor}
				}
				if len(batch) > 0 {
					return errCut
				}
				return nil
			}), errCut)
		}
	})
}
