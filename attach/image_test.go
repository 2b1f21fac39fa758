package attach

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/vfs"
)

func TestAnImagesConcurrentWritersOutlastARestart(t *testing.T) {
	const writers, blocks, blockSize = 4, 32, 4096
	s := newTestServer(t)
	image, err := OpenImage(t.Context(), s.client, "a")
	require.NoError(t, err)
	_, err = OpenImage(t.Context(), s.client, "a")
	require.ErrorIs(t, err, vfs.ErrBusy)

	want := make([]byte, writers*blocks*blockSize)
	var writing errgroup.Group
	halfway := make(chan struct{}, writers)
	for w := range writers {
		writing.Go(func() error {
			for i := range blocks {
				if i == blocks/2 {
					halfway <- struct{}{}
				}
				at := (w*blocks + i) * blockSize
				copy(want[at:], bytes.Repeat([]byte{byte(w*blocks + i + 1)}, blockSize))
				if _, err := image.WriteAt(want[at:at+blockSize], int64(at)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	<-halfway
	s.restart()
	require.NoError(t, writing.Wait())
	require.NoError(t, image.Close())
	require.True(t, bytes.Equal(want, s.read(engine.Ref{Disk: "a"}, len(want))))
}
