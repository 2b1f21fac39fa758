package nbd

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// gated is a bucket whose gets wait while it is locked.
type gated struct {
	backends.Bucket
	sync.RWMutex
}

func (g *gated) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	g.RLock()
	defer g.RUnlock()
	return g.Bucket.Get(ctx, key, offset, p)
}

func TestAReadThatWaitsForTheBucketHoldsUpNoOtherRequest(t *testing.T) {
	folder, err := dir.Open(t.TempDir())
	require.NoError(t, err)
	bucket := &gated{Bucket: folder}
	first, err := engine.Open(t.TempDir(), engine.Options{Bucket: bucket})
	require.NoError(t, err)
	_, err = first.Create(t.Context(), "a", engine.CreateOptions{Kind: engine.KindBlock, Size: diskSize})
	require.NoError(t, err)
	disk, err := first.OpenBlock(t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{})
	require.NoError(t, err)
	cold := bytes.Repeat([]byte("cold"), 100_000)
	require.NoError(t, disk.Write(cold, 0, engine.WriteOptions{}))
	require.NoError(t, first.Close())

	restored, err := engine.Open(t.TempDir(), engine.Options{Bucket: bucket, TakeOver: true})
	require.NoError(t, err)
	c := connect(t, listen(t, restored), "a")
	c.read(1<<20, 1) // This read fetches the disk's map.
	bucket.Lock()
	c.send(encode(nbdwire.Request{Command: nbdwire.CmdRead, Length: uint32(len(cold))}))
	require.Zero(t, c.do(nbdwire.Request{
		Command: nbdwire.CmdWrite, Flags: nbdwire.CmdFlagFUA, Offset: 1 << 20, Length: 4,
	}, []byte("warm")))
	require.Equal(t, "warm", string(c.read(1<<20, 4)))
	bucket.Unlock()
	require.True(t, bytes.Equal(cold, c.serveWrite(16 + len(cold))[16:]))
}

func TestAReadOnlyServerSaysThatItsDisksAre(t *testing.T) {
	data := t.TempDir()
	e, err := engine.Open(data, engine.Options{})
	require.NoError(t, err)
	_, err = e.Create(t.Context(), "a", engine.CreateOptions{Kind: engine.KindBlock, Size: diskSize})
	require.NoError(t, errors.Join(err, e.Close()))
	e, err = engine.Open(data, engine.Options{ReadOnly: true})
	require.NoError(t, err)
	c := dial(t, listen(t, e))
	c.send(appendOption(nbdwire.OptExportName, []byte("a")))
	require.NotZero(t, be.Uint16(c.serveWrite(10)[8:])&nbdwire.FlagReadOnly)
}
