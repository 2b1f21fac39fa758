package engine_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// device is an attachment of the block disk "b", whose kernel holds one write back.
type device struct {
	*remote.Device
	*mount
	image  vfs.File
	cached atomic.Pointer[string]
	// A pause takes delay, and then fails with any failure.
	delay   time.Duration
	failure error
	frozen  atomic.Bool
}

var diskB = engine.Ref{Disk: "b"}

func (h *host) attach(prepare func(*device)) *device {
	if _, err := h.Disk(h.t.Context(), "b"); err != nil {
		must(h.Create(h.t.Context(), "b", engine.CreateOptions{Kind: engine.KindBlock, Size: 1 << 20}))
	}
	d := &device{mount: &mount{h: h, dropped: map[engine.Notice]bool{}}}
	opts := remote.Options{Ref: diskB, Patience: time.Minute, Server: "far"}
	d.Device = must(remote.OpenDevice(h.t.Context(), d.dial, opts, d.mount))
	d.FileSystem, h.mounts = d.Device, append(h.mounts, d.mount)
	d.image = must(d.Open(must(d.Device.Lookup(engine.Root, engine.ImageName)).Ino, true))
	if prepare != nil {
		prepare(d)
	}
	go d.ServePauses(func() (func(), error) {
		if text := d.cached.Swap(nil); text != nil {
			if err := d.write(*text); err != nil {
				return nil, err
			}
		}
		d.frozen.Store(d.failure == nil)
		time.Sleep(d.delay)
		return func() { d.frozen.Store(false) }, d.failure
	})
	return d
}

func (d *device) write(text string) error {
	return d.image.Write([]byte(text), 0, engine.WriteOptions{})
}

func (h *host) blocks(ref engine.Ref, n int) string {
	f, p := must(h.OpenBlock(h.t.Context(), ref, engine.OpenOptions{ReadOnly: true})), make([]byte, n)
	defer f.Close()
	must(f.ReadAt(p, 0))
	return string(p)
}

func TestADeviceReplaysWhatAPowerCutTook(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		d := h.attach(nil)
		require.NoError(t, errors.Join(d.write("first"), d.write("sec"), d.image.Punch(4, 1)))
		d.apart.Store(true)
		h.crash(0)
		require.Equal(t, "\x00\x00\x00\x00\x00", h.blocks(diskB, 5))
		d.apart.Store(false)
		require.NoError(t, d.image.Sync())
		h.crash(0)
		require.Equal(t, "secs\x00", h.blocks(diskB, 5))
	})
}

func TestADeviceThatCannotReplayNeverFlushesAgain(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		d := h.attach(nil)
		require.NoError(t, d.write("lost"))
		d.apart.Store(true)
		h.crash(0)
		time.Sleep(2 * engine.LeaseTime)
		next := h.attach(nil)
		require.NoError(t, next.write("next"))
		d.apart.Store(false)
		require.ErrorContains(t, d.image.Sync(), "may have lost")
		require.Error(t, d.write("late"))
		require.Equal(t, "next", h.blocks(diskB, 4))
	})
}

func TestOnlyADeviceThatIsWaitedForRunsOutOfPatience(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		d := h.attach(nil)
		require.NoError(t, d.write("kept"))
		h.cut()
		h.LosePower(0)
		time.Sleep(time.Hour)
		h.restart()
		require.NoError(t, d.image.Sync())
		require.Equal(t, "kept", h.blocks(diskB, 4))

		h.cut()
		require.ErrorContains(t, d.write("late"), "no answer for 1m0s")
		h.crash(100)
		require.Error(t, d.image.Sync())
	})
}

func TestWhateverSavesAnAttachedDiskHasWhatItsKernelHeldBack(t *testing.T) {
	for name, save := range map[string]func(*host) engine.Ref{
		"checkpoint": func(h *host) engine.Ref {
			return must(h.Checkpoint(h.t.Context(), "b", engine.CheckpointOptions{})).Ref
		},
		"branch": func(h *host) engine.Ref {
			return engine.Ref{Disk: must(h.Branch(h.t.Context(), diskB, "c"))[0].Name}
		},
		"export": func(h *host) engine.Ref {
			return must(diskB, must(h.OpenFiles(h.t.Context(), diskB, engine.OpenOptions{Frozen: true})).Close())
		},
		"flush": func(h *host) engine.Ref { return must(diskB, h.WriteBack(h.t.Context(), "")) },
		"checkpoint after a restart": func(h *host) engine.Ref {
			h.crash(0)
			return must(h.Checkpoint(h.t.Context(), "b", engine.CheckpointOptions{})).Ref
		},
		"schedule": func(h *host) engine.Ref {
			schedule := &engine.Schedule{Every: time.Second}
			must(0, h.Update(h.t.Context(), diskB, engine.UpdateOptions{Schedule: schedule}))
			for range 3 {
				must(0, h.KeepHouse())
				time.Sleep(time.Second)
			}
			return must(h.Checkpoints(h.t.Context(), "b"))[0].Ref
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, h *host) {
				d := h.attach(func(d *device) { d.cached.Store(new("cached")) })
				require.NoError(t, d.write("before"))
				require.Equal(t, "cached", h.blocks(save(h), 6))
				synctest.Wait()
				require.False(t, d.frozen.Load())
			})
		})
	}
}

func TestACheckpointFailsRatherThanMissWhatAKernelHolds(t *testing.T) {
	for why, prepare := range map[string]func(*device){
		"a test's failure":               func(d *device) { d.failure = errors.New("a test's failure") },
		"longer than 2m0s":               func(d *device) { d.delay = 3 * time.Minute },
		"without writing its cache back": func(d *device) { d.apart.Store(true) },
	} {
		t.Run(why, func(t *testing.T) {
			simulate(t, func(t *testing.T, h *host) {
				d := h.attach(prepare)
				_, err := h.Checkpoint(t.Context(), "b", engine.CheckpointOptions{})
				require.ErrorContains(t, err, why)
				require.Empty(t, must(h.Checkpoints(t.Context(), "b")))
				time.Sleep(2 * time.Minute)
				require.False(t, d.frozen.Load())
			})
		})
	}
}

func TestAPauseEndsWhenItsServerDoes(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		d, e := h.attach(func(d *device) { d.delay = 100 * time.Millisecond }), h.Engine
		outcome := meanwhile(func() error {
			_, err := e.Checkpoint(t.Context(), "b", engine.CheckpointOptions{})
			return err
		})
		require.True(t, d.frozen.Load())
		h.cut()
		time.Sleep(time.Second)
		require.False(t, d.frozen.Load())
		h.crash(0)
		require.Error(t, outcome())
	})
}
