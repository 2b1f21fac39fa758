package volume

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/record"
)

func TestABadEndingStaysUntilASessionEndsThatBeganAfterIt(t *testing.T) {
	r := &record.Resume{Writers: []*record.Writer{{Id: 1}, {Id: 2}, {Id: 3}}}
	end := func(writer, event uint64, how record.How, survived int64, open ...*record.OpenFile) {
		applyEnding(r, []uint64{writer}, &record.Ending{Event: event, How: how, SurvivedUnixNano: survived, Open: open})
	}
	end(1, 4, record.How_HOW_CRASH, 100, &record.OpenFile{Inode: 10})
	end(2, 5, record.How_HOW_CLEAN, 200)
	require.Equal(t, record.How_HOW_CRASH, r.GetLast().GetHow())

	end(3, 6, record.How_HOW_INTERRUPTED, 300, &record.OpenFile{Inode: 30})
	require.Equal(t, record.How_HOW_CRASH, r.GetLast().GetHow())
	require.EqualValues(t, 100, r.GetLast().GetSurvivedUnixNano())
	require.Len(t, r.GetLast().GetOpen(), 2)
	require.Empty(t, r.GetWriters())

	end(7, 8, record.How_HOW_CLEAN, 400)
	require.Equal(t, record.How_HOW_CLEAN, r.GetLast().GetHow())
	require.Empty(t, r.GetLast().GetOpen())
}

func TestTheListOfOpenFilesIsBounded(t *testing.T) {
	w := &record.Writer{}
	for ino := range uint64(MaxOpenListed + 1) {
		applyOpenFile(w, &record.ResumeChange{Opened: ino + 1})
	}
	applyOpenFile(w, &record.ResumeChange{Closed: 1})
	require.Len(t, w.GetOpen(), MaxOpenListed-1)
	require.True(t, w.GetMoreOpen())
}
