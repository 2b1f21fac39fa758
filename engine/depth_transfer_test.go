package engine_test

import (
	"archive/tar"
	"bytes"
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

// importFiles makes a disk from an archive that has only an empty file at each path.
func importFiles(t *testing.T, e engine.Simulated, paths ...string) (*engine.Files, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, path := range paths {
		require.NoError(t, w.WriteHeader(&tar.Header{Name: path, Mode: 0o644}))
	}
	require.NoError(t, w.Close())
	fill := func(files *engine.Files) error {
		_, err := transfer.ToDisk(files, transfer.FromTar(&archive))
		return err
	}
	if _, err := e.Create(t.Context(), "a", engine.CreateOptions{Fill: fill}); err != nil {
		return nil, err
	}
	return e.OpenFiles(t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{})
}

func TestImportsAndExportsAreLinearInTheDepthOfATree(t *testing.T) {
	engine.RequireLinear(t, 600, func(depth int) map[string]float64 {
		e, work := engine.NewSimulated(t), map[string]float64{}
		var deepestFirst []string
		for level := depth; level > 0; level-- {
			deepestFirst = append(deepestFirst, strings.Repeat("d/", level)+"file")
		}
		var files *engine.Files
		var err error
		work["import"] = engine.Allocations(func() { files, err = importFiles(t, e, deepestFirst...) })
		require.NoError(t, err)
		for _, name := range []string{"folder", "archive.tar"} {
			work["export to "+name] = engine.Allocations(func() {
				path := filepath.Join(t.TempDir(), name)
				require.NoError(t, transfer.Save(path, engine.KindFiles, transfer.FromDisk(files), nil))
			})
		}
		return work
	})
}

func TestAnImportPastTheLimitOfDepthIsRefused(t *testing.T) {
	e := engine.NewSimulated(t)
	_, err := importFiles(t, e, strings.Repeat("d/", 100_000)+"file")
	require.ErrorContains(t, err, "at most 2048 deep")
	require.Less(t, len(err.Error()), 1000)
	_, err = importFiles(t, e, strings.Repeat("d/", engine.MaxDepth)+"file")
	require.NoError(t, err)
}

func TestATreeThatIsAlreadyTooDeepCanBeExported(t *testing.T) {
	const depth = 3000
	files, err := importFiles(t, engine.NewSimulated(t))
	require.NoError(t, err)
	engine.NestPastLimit(files, "d", depth)
	require.NoError(t, transfer.ToTar(io.Discard, transfer.FromDisk(files), nil))
	var last []byte
	require.NoError(t, transfer.FromDisk(files)(func(piece *coppicev1.Piece) error {
		last = piece.GetEntry().GetPath()
		return nil
	}))
	require.Equal(t, strings.Repeat("d/", depth), string(last)+"/")
}
