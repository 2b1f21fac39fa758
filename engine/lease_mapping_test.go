package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func TestATryCollectsThePagesOfAFileThatTheServerHasNotSeenOpened(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		db := m.create("db", "old old")
		m.writeMapped(db, "new old")
		try, ended, err := h.BeginTry(t.Context(), "a", engine.TryOptions{})
		require.NoError(t, err)
		m.writeMapped(db, "new bad")
		must(h.EndTry(t.Context(), "a", try.ID, engine.TryResult{Outcome: engine.TryFailed}))
		<-ended
		require.Equal(t, "new old", h.read("db"))
	})
}

func TestARollbackSavesThePagesOfAFileThatTheServerHasNotSeenOpened(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		require.NoError(t, h.save())
		m.writeMapped(m.create("db", "old"), "new")
		done := must(h.Rollback(t.Context(), savedA, engine.RollbackOptions{}))
		require.Equal(t, "new", h.readIn(done.Saved.Ref, "db"))
	})
}

func TestADirtyPageLeavesWhatAnotherMountHasChanged(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		mapper, writer := h.mount(), h.mount()
		mapped := mapper.create("file", "........")
		written := writer.open("file")
		changes := []struct {
			page   string
			change func() error
			want   string
		}{
			{"m.......", func() error { return written.Write([]byte("ww"), 2, engine.WriteOptions{}) }, "m.ww...."},
			{"mmMw....", func() error { return written.Punch(4, 1) }, "mmMw\x00..."},
			{"MmMw\x00..m", func() error {
				_, err := written.SetAttr(engine.AttrChange{Size: new(int64(3))})
				return err
			}, "MmM"},
		}
		for _, c := range changes {
			mapper.writeMapped(mapped, c.page)
			require.NoError(t, c.change())
			require.NoError(t, written.Sync())
			require.Equal(t, c.want, content(written))
		}
		h.crash(0)
		require.Equal(t, "MmM", content(mapped), "a replay must not write the page whole")
	})
}
