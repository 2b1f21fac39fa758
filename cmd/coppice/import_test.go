package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func TestARootDiskIsMadeOfAnySourceThatCanHoldOne(t *testing.T) {
	t.Chdir(t.TempDir())
	server, err := launch.Start("coppice", "data", "log")
	require.NoError(t, err)
	defer func() { require.NoError(t, server.Stop()) }()
	a := &app{client: server.Client}
	importRoot := func(disk, source string, size int64) (imageConfig, int64) {
		config, err := a.importRoot(t.Context(), disk, source, size)
		require.NoError(t, err)
		made, err := server.GetDisk(t.Context(), &coppicev1.GetDiskRequest{Name: disk})
		require.NoError(t, err)
		require.Equal(t, "block", made.GetDisk().GetKind())
		return config, made.GetDisk().GetSize()
	}
	export := func(disk, path string) {
		command := (&app{}).root()
		command.SetArgs([]string{"--data", "data", "export", disk, path})
		require.NoError(t, command.ExecuteContext(t.Context()))
	}

	image, err := random.Image(1000, 2)
	require.NoError(t, err)
	image, err = mutate.Config(image, v1.Config{Env: []string{"A=1"}, User: "user", WorkingDir: "/app"})
	require.NoError(t, err)
	require.NoError(t, tarball.WriteToFile("saved", name.MustParseReference("localhost/app:1"), image))
	config, size := importRoot("image", "saved", 0)
	require.Equal(t, imageConfig{Env: []string{"A=1"}, User: "user", Dir: "/app"}, config)
	require.EqualValues(t, 9<<30, size)

	require.NoError(t, os.Mkdir("folder", 0o755))
	require.NoError(t, os.WriteFile(filepath.Join("folder", "text"), []byte("no file system"), 0o644))
	config, size = importRoot("folder", "folder", 16<<20)
	require.Zero(t, config)
	require.EqualValues(t, 16<<20, size)

	export("folder", "raw.img")
	_, size = importRoot("raw", "raw.img", 0)
	require.EqualValues(t, 16<<20, size)
	_, err = a.importRoot(t.Context(), "bad", "folder/text", 0)
	require.ErrorContains(t, err, "neither an archive nor an ext4")
}

func TestAnImportSharesWithDisksThatHaveEachOfItsLayers(t *testing.T) {
	var disks []*coppicev1.Disk
	add := func(name, layers string) {
		disks = append(disks, &coppicev1.Disk{Name: name, Labels: map[string]string{layersLabel: layers}})
	}
	add("unrelated", "x,y")
	add("top", "x,c")
	for range 10 {
		add("base", "a,b,z")
	}
	require.Equal(t, []string{"base", "top", "base", "base", "base", "base", "base", "base"},
		disksWithLayers(disks, []string{"a", "b", "c"}))
}
