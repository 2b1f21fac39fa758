package engine

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func openFrozen(t *testing.T, a *Access, disk string) (*Files, *File) {
	files := must(a.OpenFiles(t.Context(), Ref{Disk: disk}, OpenOptions{Frozen: true}))
	return files, must(files.Open(must(files.Resolve("file")).Ino, false))
}

func TestSharedDataOutlivesItsSourceWheneverAFlushComes(t *testing.T) {
	const steps = 4
	content := noise(1, 100<<10)
	for flushBefore := range steps + 1 {
		t.Run(fmt.Sprint(flushBefore), func(t *testing.T) {
			f := newFixture(t, remote)
			put(f.create("source"), "file", content)
			target := f.create("target")
			var frozen *Files
			var source *File
			for i, step := range [steps]func(){
				func() { frozen, source = openFrozen(t, f.Access, "source") },
				func() { f.purge("source") },
				func() { require.NoError(t, put(target, "file", "").ShareFrom(source, 0, int64(len(content)))) },
				func() { require.NoError(t, frozen.Close()) },
			} {
				if i == flushBefore {
					f.makeCold()
					f.gc()
				}
				step()
			}
			require.NoError(t, target.Sync())
			f.crash()
			f.makeCold()
			f.gc()
			require.Equal(t, content, get(f.files("target"), "file"))
			require.InDelta(t, len(content), f.liveBytes(), 4<<10)
		})
	}
}

func TestDataIsSharedOnlyFromAFrozenSessionOfTheSameTenant(t *testing.T) {
	f := newFixture(t)
	changing := put(f.create("source"), "file", "data")
	target := put(f.create("target"), "file", "")
	require.ErrorContains(t, target.ShareFrom(changing, 0, 4), "frozen")

	acme := f.tenant("acme")
	must(acme.Create(t.Context(), "theirs", CreateOptions{}))
	put(must(acme.OpenFiles(t.Context(), Ref{Disk: "theirs"}, OpenOptions{})), "file", "data")
	_, theirs := openFrozen(t, acme, "theirs")
	require.ErrorContains(t, target.ShareFrom(theirs, 0, 4), "within a tenant")

	frozen, source := openFrozen(t, f.Access, "source")
	require.NoError(t, frozen.Close())
	require.ErrorIs(t, target.ShareFrom(source, 0, 4), ErrClosed)
	require.Empty(t, get(f.files("target"), "file"))
}
