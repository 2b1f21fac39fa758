package engine_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

// walker is a mount with no delegation, which has listed a directory of small files. Each file holds its own name.
type walker struct {
	*mount
	ref     engine.Ref
	entries []vfs.DirEntry // those that it has yet to read
}

func filesThatHoldTheirNames(n int) map[string]string {
	files := map[string]string{}
	for i := range n {
		files[fmt.Sprint("file", i)] = fmt.Sprint("file", i)
	}
	return files
}

func (h *host) walk(disk string) *walker {
	ref := engine.Ref{Disk: disk}
	w := &walker{mount: must(h.tryMount("", remote.Options{Ref: ref})), ref: ref}
	synctest.Wait() // A connection's first notice drops everything, which includes what was opened ahead.
	w.list()
	return w
}

func (w *walker) list() {
	w.entries = must(w.ReadDirPage(engine.Root, 0, wire.MaxEntries, true)).Entries
}

func (w *walker) cat(ino vfs.Ino) string {
	f := must(w.Open(ino, false))
	defer func() { require.NoError(w.h.t, f.Close()) }()
	return content(f)
}

func (w *walker) readNext(n int) {
	for _, e := range w.entries[:n] {
		require.Equal(w.h.t, e.Name, w.cat(e.Ino))
	}
	w.entries = w.entries[n:]
}

// packetsFor returns how many packets some work sends. No renewal is among them, since the clock stands still.
func (w *walker) packetsFor(work func()) int64 {
	synctest.Wait()
	before := w.sent.Load()
	work()
	return w.sent.Load() - before
}

// getAhead reads until the next few files have been opened ahead, and returns the first of those.
func (w *walker) getAhead() vfs.DirEntry {
	w.readNext(4)
	require.Zero(w.h.t, w.packetsFor(func() { w.readNext(1) }), "nothing was opened ahead")
	return w.entries[0]
}

func (w *walker) other() *engine.Files {
	return must(w.h.OpenFiles(w.h.t.Context(), w.ref, engine.OpenOptions{}))
}

// walkLinked returns a walker of a linked disk whose server has cached every file.
func (h *host) walkLinked(files int) *walker {
	h.Link("linked", filesThatHoldTheirNames(files))
	first := h.walk("linked")
	first.readNext(files)
	require.NoError(h.t, first.Close())
	return h.walk("linked")
}

// walkShared returns a walker of an ordinary disk that has another writer.
func (h *host) walkShared(files int) *walker {
	other := h.mount()
	for name, text := range filesThatHoldTheirNames(files) {
		require.NoError(h.t, other.create(name, text).Close())
	}
	require.NoError(h.t, other.Sync())
	return h.walk("a")
}

func TestAWalkOfALinkedDiskTakesFarFewerRequestsThanFiles(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		w := h.walkLinked(300)
		for range 2 * wire.MaxAhead / 300 { // The files that it has closed must not count against it for ever.
			w.list()
			last := w.entries[299].Cookie
			require.Less(t, w.packetsFor(func() { w.readNext(300) }), int64(20))
			require.Zero(t, w.packetsFor(func() {
				require.Empty(t, must(w.ReadDirPage(engine.Root, last, 100, true)).Entries)
			}))
			time.Sleep(time.Second)
		}
	})
}

func TestAFileThatWasOpenedAheadShowsEveryWriteThatIsVisible(t *testing.T) {
	writers := map[string]func(*testing.T, *walker, vfs.DirEntry){
		"its own": func(t *testing.T, w *walker, e vfs.DirEntry) {
			require.NoError(t, must(w.Open(e.Ino, true)).Write([]byte("FILE"), 0, engine.WriteOptions{}))
		},
		"another's": func(t *testing.T, w *walker, e vfs.DirEntry) {
			other := w.other()
			defer other.Close()
			require.NoError(t, must(other.Open(e.Ino, true)).Write([]byte("FILE"), 0, engine.WriteOptions{}))
			require.NoError(t, other.Sync())
		},
	}
	walkers := map[string]func(*host, int) *walker{"linked": (*host).walkLinked, "shared": (*host).walkShared}
	for kind, walk := range walkers {
		for whose, change := range writers {
			t.Run(kind+"/"+whose, func(t *testing.T) {
				simulate(t, func(t *testing.T, h *host) {
					w := walk(h, 20)
					unopened := w.getAhead()
					opened := w.entries[1]
					f := must(w.Open(opened.Ino, false))
					change(t, w, unopened)
					change(t, w, opened)
					require.Equal(t, strings.ToUpper(unopened.Name), w.cat(unopened.Ino))
					require.Equal(t, strings.ToUpper(opened.Name), content(f))
				})
			})
		}
	}
}

func TestAMountThatHearsNothingStopsUsingWhatItOpenedAhead(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		w := h.walkShared(20)
		next, other := w.getAhead(), w.other()
		defer other.Close()
		w.apart.Store(true)
		require.NoError(t, must(other.Open(next.Ino, true)).Write([]byte("FILE"), 0, engine.WriteOptions{}))
		require.NoError(t, other.Sync())
		w.apart.Store(false)
		require.Equal(t, strings.ToUpper(next.Name), w.cat(next.Ino))
	})
}

func TestAFileThatWasOpenedAheadIsOpenLikeAnyOther(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		w := h.walkShared(20)
		next, locked := w.getAhead(), w.entries[1]
		f, holder := must(w.Open(next.Ino, false)), must(w.Open(locked.Ino, false))
		lock := vfs.Lock{Mode: vfs.LockExclusive, Last: vfs.LockToEnd, Flock: true, Owner: 1}
		require.NoError(t, holder.TryLock(lock))

		other := w.other()
		rival := must(other.Open(locked.Ino, false))
		require.ErrorIs(t, rival.TryLock(lock), vfs.ErrLocked)
		require.NoError(t, holder.Close())
		require.NoError(t, rival.TryLock(lock))

		require.NoError(t, other.Unlink(engine.Root, next.Name))
		require.NoError(t, other.Sync())
		other.Close()
		require.Equal(t, next.Name, content(f))
		h.crash(0)
		require.Equal(t, next.Name, content(f))
	})
}

func TestFilesThatWereOpenedAheadAreClosedWhetherOrNotTheyWereUsed(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		w := h.walkShared(20)
		all := w.entries
		w.getAhead()
		time.Sleep(vfs.CacheLease)
		other := w.other()
		defer other.Close()
		for _, e := range all {
			require.NoError(t, other.Unlink(engine.Root, e.Name))
			_, err := other.Stat(e.Ino)
			require.ErrorIs(t, err, vfs.ErrStale, "%s is still open", e.Name)
		}
	})
}

func TestARollbackShowsInFilesThatWereOpenedAhead(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		w := h.walkShared(20)
		overwrite := func(text string) {
			f := must(w.Open(w.entries[5].Ino, true))
			require.NoError(t, f.Write([]byte(text), 0, engine.WriteOptions{}))
			require.NoError(t, f.Close())
		}
		overwrite("FILE")
		saved := must(h.Checkpoint(t.Context(), "a", engine.CheckpointOptions{}))
		overwrite("file")
		next := w.getAhead()
		must(h.Rollback(t.Context(), saved.Ref, engine.RollbackOptions{}))
		require.Equal(t, strings.ToUpper(next.Name), w.cat(next.Ino))
	})
}

func TestOpeningAheadLeavesOutWhatIsLargeOrOnlyInTheBucket(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		large := strings.Repeat("x", wire.MaxAheadSize+1)
		h.Link("linked", map[string]string{"cached": "cached", "cold": "cold", "large": large})
		w := h.walk("linked")
		request := &wire.Request{Op: wire.Op_OP_OPEN_AHEAD, Count: wire.MaxPayload}
		ask := func(ino vfs.Ino) {
			number := uint64(len(request.Files) + 1)
			request.Files = append(request.Files, &wire.Handle{Number: number, Ino: uint64(ino)})
		}
		for _, name := range []string{"cold", "large", "cached"} {
			ino := must(w.Lookup(engine.Root, name)).Ino
			ask(ino)
			if name != "cold" {
				w.cat(ino)
			}
		}
		synctest.Wait() // A read returns before what it downloaded is in the cache.
		ask(engine.Root)
		ask(vfs.StatusIno)
		ask(1 << 30)
		reply, data, err := h.dialBare("linked", engine.TokenOptions{ReadOnly: true}).call(request)
		require.NoError(t, err)
		require.Len(t, reply.GetFiles(), 1)
		require.Equal(t, "cached", string(data))
	})
}
