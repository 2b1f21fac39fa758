package fuse

import (
	"context"
	"log/slog"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/vfs"
)

// slowlyClosedFile has a lock, which conflicts with every other until a slow Close has finished.
type slowlyClosedFile struct {
	vfs.File
	closed atomic.Bool
}

func (f *slowlyClosedFile) Close() error {
	time.Sleep(10 * releaseGrace)
	f.closed.Store(true)
	return nil
}

func (f *slowlyClosedFile) TestLock(vfs.Lock) (vfs.Lock, bool, error) {
	if f.closed.Load() {
		return vfs.Lock{}, false, nil
	}
	return vfs.Lock{Mode: vfs.LockExclusive}, true, nil
}

func (f *slowlyClosedFile) TryLock(vfs.Lock) error {
	if f.closed.Load() {
		return nil
	}
	return vfs.ErrLocked
}

func (*slowlyClosedFile) Lock(ctx context.Context, _ vfs.Lock) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestTheLockOfAClosedFileIsFreeWhileItsReleaseIsInProgress(t *testing.T) {
	for name, isFree := range map[string]func(*handler, *gofuse.LkIn) bool{
		"take": func(h *handler, in *gofuse.LkIn) bool { return h.SetLk(nil, in).Ok() },
		"test": func(h *handler, in *gofuse.LkIn) bool {
			var out gofuse.LkOut
			return h.GetLk(nil, in, &out).Ok() && out.Lk.Typ == syscall.F_UNLCK
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			h, f := newHandler(&fakeSession{}, &echo{}, slog.New(slog.DiscardHandler)), &slowlyClosedFile{}
			holder, other := h.files.add(f, 2, 0), h.files.add(f, 2, 0)
			h.files.markClosing(h.files.get(holder))
			require.False(t, isFree(h, &gofuse.LkIn{Fh: other}), name)

			go h.Release(nil, &gofuse.ReleaseIn{Fh: holder})
			require.True(t, isFree(h, &gofuse.LkIn{Fh: other}), name)
		})
	}
}
