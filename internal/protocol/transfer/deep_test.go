package transfer

import (
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func liveBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestAnExportOfDeepHardLinksHoldsNoWholePaths(t *testing.T) {
	const depth = 600
	name := strings.Repeat("n", 200)
	files, err := toDisk(t, func(Sink) error { return nil })
	require.NoError(t, err)
	for dir, level := engine.Root, 0; level < depth; level++ {
		below, err := files.Make(dir, name, engine.Spec{Mode: syscall.S_IFDIR | 0o755})
		require.NoError(t, err)
		dir = below.Ino
		file, err := files.Make(dir, "first", engine.Spec{})
		require.NoError(t, err)
		_, err = files.Link(file.Ino, dir, "second")
		require.NoError(t, err)
	}

	before, links, held := liveBytes(), 0, int64(0)
	require.NoError(t, FromDisk(files)(func(piece *coppicev1.Piece) error {
		dir, isSecond := strings.CutSuffix(string(piece.GetEntry().GetPath()), "second")
		if !isSecond {
			return nil
		}
		require.Equal(t, dir+"first", string(piece.GetEntry().GetLinkTo()))
		if links == 0 {
			held = liveBytes() - before
		}
		links++
		return nil
	}))
	require.Equal(t, depth, links)
	require.Less(t, held, int64(16<<20), "the whole paths come to 36 MB")
}
