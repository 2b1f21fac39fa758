package engine_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// reportTime is enough for a client to hear of the server's progress and its new credit, and is less than a renewal.
const reportTime = 50 * time.Millisecond

// delegated returns a mount that has the disk to itself, and knows its root.
func (h *host) delegated() *mount {
	m := h.mount()
	require.NoError(h.t, m.create("first", "x").Close())
	require.NoError(h.t, m.Sync())
	time.Sleep(reportTime)
	return m
}

// isDelegated reports whether the mount makes a change without sending anything.
func (m *mount) isDelegated() bool {
	must(m.SetAttr(engine.Root, engine.AttrChange{}))
	synctest.Wait() // The mount acknowledges notices in the background.
	before := m.sent.Load()
	must(m.SetAttr(engine.Root, engine.AttrChange{}))
	return m.sent.Load() == before
}

func (h *host) readIn(ref engine.Ref, name string) string {
	s := must(h.OpenFiles(h.t.Context(), ref, engine.OpenOptions{ReadOnly: true}))
	defer s.Close()
	return content(must(s.Open(must(s.Resolve(name)).Ino, false)))
}

// save makes the checkpoint savedA.
func (h *host) save() error {
	_, err := h.Checkpoint(h.t.Context(), "a", engine.CheckpointOptions{Name: savedA.Checkpoint})
	return err
}

var savedA = engine.Ref{Disk: "a", Checkpoint: "c"}

func TestADisksOnlyWriterWaitsForTheServerOnlyToSync(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		before := m.sent.Load()
		for i := range 20 {
			name := fmt.Sprint("file", i)
			require.NoError(t, m.create(name+".new", name).Close())
			require.NoError(t, m.Rename(engine.Root, name+".new", engine.Root, name, engine.RenameReplace))
			require.Equal(t, name, content(m.open(name)))
		}
		require.Equal(t, before, m.sent.Load())
		require.NoError(t, m.Sync())
		require.Equal(t, before+1, m.sent.Load(), "the sync travels with the changes")
		h.crash(0)
		require.Equal(t, "file19", h.readIn(engine.Ref{Disk: "a"}, "file19"))
	})
}

func TestWhateverReadsADelegatedDiskHasEveryChangeThatReturned(t *testing.T) {
	readers := map[string]func(h *host) string{
		"a checkpoint": func(h *host) string {
			require.NoError(h.t, h.save())
			return h.readIn(savedA, "file")
		},
		"a branch": func(h *host) string {
			must(h.Branch(h.t.Context(), engine.Ref{Disk: "a"}, "b"))
			return h.readIn(diskB, "file")
		},
		"an export": func(h *host) string {
			s := must(h.OpenFiles(h.t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{Frozen: true}))
			defer s.Close()
			return content(must(s.Open(must(s.Resolve("file")).Ino, false)))
		},
		"S3": func(h *host) string {
			objects := must(h.OpenObjects(h.t.Context(), engine.Ref{Disk: "a"}))
			object := must(objects.Open(engine.ObjectRef{Key: "file"}))
			defer object.Close()
			return content(object)
		},
		"a flush": func(h *host) string {
			require.NoError(h.t, h.WriteBack(h.t.Context(), ""))
			return h.readIn(engine.Ref{Disk: "a"}, "file")
		},
	}
	for name, read := range readers {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, h *host) {
				m := h.delegated()
				m.create("file", "unsent")
				require.Equal(t, "unsent", read(h))
				require.True(t, m.isDelegated(), "a reader only drains")
			})
		})
	}
}

func TestAnotherWriterRecallsTheDelegationUntilItLeaves(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		m.create("file", "unsent")
		other := h.local()
		_, err := other.Make(engine.Root, "file", engine.Spec{})
		require.ErrorIs(t, err, engine.ErrExists)
		must(other.Make(engine.Root, "other", engine.Spec{}))
		time.Sleep(time.Minute)
		require.False(t, m.isDelegated())

		other.Close()
		time.Sleep(time.Second)
		require.True(t, m.isDelegated())
		must(m.Lookup(engine.Root, "other"))
	})
}

func TestARollbackKeepsADelegationsLastChangesInItsCheckpointAndMakesTheirFilesStale(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		kept, changed := m.create("kept", "same"), m.create("changed", "old")
		require.NoError(t, h.save())
		require.NoError(t, changed.Write([]byte("new"), 0, engine.WriteOptions{}))
		done := must(h.Rollback(t.Context(), savedA, engine.RollbackOptions{}))
		require.Equal(t, "new", h.readIn(done.Saved.Ref, "changed"))

		time.Sleep(time.Second)
		require.True(t, m.isDelegated())
		require.ErrorIs(t, changed.Write([]byte("late"), 0, engine.WriteOptions{}), engine.ErrStale)
		require.Equal(t, "same", content(kept))
		require.Equal(t, "old", content(m.open("changed")))
	})
}

func TestACheckpointFailsRatherThanMissADeadClientsChangesAndThenGoesOn(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		m.create("lost", "unsent")
		m.apart.Store(true)
		began := time.Now()
		require.ErrorIs(t, h.save(), engine.ErrNotDrained)
		require.GreaterOrEqual(t, time.Since(began), engine.LeaseTime-time.Second)
		require.NoError(t, h.save())
		require.True(t, must(h.ResumeReport(t.Context(), "a")).LastSession.LaterWritesMayBeLost)

		must(h.local().Make(engine.Root, "later", engine.Spec{}))
		m.apart.Store(false)
		require.ErrorContains(t, m.Sync(), "may have lost its last changes")
	})
}

func TestAMountThatReturnsLateLosesOnlyItsUnlinkedFiles(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		temporary, log := m.create("temporary", "x"), m.create("log", "one")
		require.NoError(t, errors.Join(m.Unlink(engine.Root, "temporary"), m.Sync()))
		m.apart.Store(true)
		require.NoError(t, temporary.Write([]byte("unsent"), 0, engine.WriteOptions{}))
		must(temporary.SetAttr(engine.AttrChange{Size: new(int64(3))}))
		must(m.Copy(temporary, 0, log, 0, 100))
		require.NoError(t, log.Write([]byte(" two"), 3, engine.WriteOptions{}))
		time.Sleep(2 * engine.LeaseTime)
		require.NoError(t, h.Maintain())

		m.apart.Store(false)
		require.NoError(t, log.Sync())
		require.ErrorIs(t, temporary.Sync(), engine.ErrStale)
		require.Equal(t, "one two", h.read("log"))
	})
}

func TestARestartedServerWaitsForADelegationThatIsLateToReconnect(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		m.create("file", "unsent")
		m.apart.Store(true)
		h.crash(0)
		time.AfterFunc(engine.LeaseTime/2, func() { m.apart.Store(false) })
		require.Equal(t, "unsent", h.read("file"))
		require.NoError(t, m.Sync())
	})
}

func TestAClientThatHasNotRenewedItsLeaseAnswersNothing(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		m.apart.Store(true)
		time.Sleep(vfs.CacheLease)
		began := time.Now()
		time.AfterFunc(time.Second, func() { m.apart.Store(false) })
		must(m.Lookup(engine.Root, "first"))
		require.GreaterOrEqual(t, time.Since(began), time.Second)
	})
}

func TestForceTakesALiveClientsLastChangesWithTheDisk(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.delegated().create("file", "unsent")
		next := must(h.tryMount("", remote.Options{Exclusive: true, Force: true}))
		require.Equal(t, "unsent", content(next.open("file")))
	})
}

func TestADelegatedDiskRefusesExactlyTheWriteThatDoesNotFit(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		const size, part = 2 << 20, 64 << 10
		must(h.Resize(t.Context(), "a", size+1, engine.ResizeOptions{})) // The first file has a byte.
		m := h.delegated()
		require.True(t, m.isDelegated())
		f := m.create("file", "x")
		for offset := int64(0); offset < size; offset += part {
			require.NoError(t, f.Write(make([]byte, part), offset, engine.WriteOptions{}))
		}
		require.ErrorIs(t, f.Write([]byte("x"), size, engine.WriteOptions{}), engine.ErrNoSpace)
		require.NoError(t, f.Sync())
		require.Len(t, h.read("file"), size)
	})
}

func TestAnS3WriteRecallsTheDelegationAndTheMountSeesIt(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		m.create("file", "unsent")
		objects := must(h.OpenObjects(t.Context(), engine.Ref{Disk: "a"}))
		body := must(objects.Stage(strings.NewReader("from S3"), 7, io.Discard))
		must(objects.Put(engine.NewObject{Key: "file"}, body))
		require.Equal(t, "from S3", content(m.open("file")))
		require.False(t, m.isDelegated())
		time.Sleep(3 * time.Second)
		require.True(t, m.isDelegated())
		require.Equal(t, "from S3", content(m.open("file")))
	})
}

func (h *host) setQuota(bytes int64) {
	must(h.SetTenant(h.t.Context(), engine.DefaultTenant, engine.TenantOptions{Quota: &bytes}))
}

func TestAWriteThatHasReturnedIsKeptThoughTheQuotaFillsBeforeItArrives(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		m := h.delegated()
		f := m.create("file", "unsent")
		h.setQuota(1)
		require.NoError(t, f.Sync())
		time.Sleep(reportTime)
		require.ErrorIs(t, f.Write([]byte("more"), 6, engine.WriteOptions{}), engine.ErrQuota)
		h.crash(0)
		require.Equal(t, "unsent", h.readIn(engine.Ref{Disk: "a"}, "file"))
	})
}

func TestADeviceWaitsForRoomUpToItsPatience(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		must(h.Create(t.Context(), "b", engine.CreateOptions{Kind: engine.KindBlock, Size: 1 << 20}))
		h.setQuota(1)
		d := h.attach(nil)
		written := meanwhile(func() error { return d.write("late") })
		time.Sleep(30 * time.Second)
		h.setQuota(0)
		require.NoError(t, errors.Join(written(), d.image.Sync()))
		require.Equal(t, "late", h.blocks(diskB, 4))

		time.Sleep(time.Second) // The device gets a delegation, with credit.
		h.setQuota(1)
		require.NoError(t, errors.Join(d.write("on credit"), d.image.Sync()))
		time.Sleep(reportTime)
		require.Error(t, d.write("never"))
		require.Error(t, d.Err())
	})
}

// fill gives the disk "a" some small files and a large one, and saves them as the checkpoint "c".
func (h *host) fill() (files map[string]string) {
	files = map[string]string{"large": strings.Repeat("0123456789", 300_000)}
	for i := range 300 {
		files[fmt.Sprint("small", i)] = strings.Repeat(fmt.Sprint(i, " "), 500)
	}
	s := h.local()
	defer s.Close()
	for name, text := range files {
		f, _, err := s.Create(engine.Root, name, engine.Spec{Mode: 0o644})
		require.NoError(h.t, err)
		must(f.WriteAt([]byte(text), 0))
	}
	require.NoError(h.t, h.save())
	return files
}

func (m *mount) requireFiles(files map[string]string) {
	for name, text := range files {
		f := must(m.Open(must(m.Lookup(engine.Root, name)).Ino, false))
		var got bytes.Buffer
		must(io.CopyBuffer(struct{ io.Writer }{&got}, io.NewSectionReader(f, 0, 1<<30), make([]byte, 128<<10)))
		require.True(m.h.t, text == got.String(), name)
		require.NoError(m.h.t, f.Close())
	}
}

func TestAColdTreeTakesFewRequests(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		files := h.fill()
		m := h.mount()
		m.requireFiles(files)
		require.Less(t, m.sent.Load(), int64(len(files)/4))
	})
}

func TestSmallFilesThatAMountWroteLongAgoAreFetchedTogether(t *testing.T) {
	engine.SkipBulkWork(t)
	simulate(t, func(t *testing.T, h *host) {
		m, files := h.delegated(), map[string]string{}
		for i := range 200 {
			name := fmt.Sprint("small", i)
			files[name] = strings.Repeat(name, 100)
			require.NoError(t, m.create(name, files[name]).Close())
		}
		churn, data := m.create("churn", "x"), make([]byte, 1<<20)
		for range 80 { // This is more than the client keeps of its own writes.
			require.NoError(t, churn.Write(data, 0, engine.WriteOptions{}))
		}
		before := m.sent.Load()
		m.requireFiles(files)
		require.Less(t, m.sent.Load()-before, int64(len(files)/4))
	})
}

func TestBranchesAndReadOnlyMountsOnOneHostFetchSharedDataOnce(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		files := h.fill()
		must(h.Branch(t.Context(), savedA, "b"))
		received := func(opts remote.Options) int64 {
			m := must(h.tryMount("", opts))
			m.requireFiles(files)
			return m.received.Load()
		}
		first := received(remote.Options{})
		require.Greater(t, first, int64(len(files["large"])))
		require.Less(t, received(remote.Options{Ref: diskB}), first/10)
		require.Less(t, received(remote.Options{Ref: savedA}), first/10)
		require.Less(t, received(remote.Options{ReadOnly: true}), first/10)
		require.Greater(t, received(remote.Options{Ref: savedA, Server: "another"}), first*9/10)
	})
}

func TestADeviceWritesBehindAndReadsItsOwnWritesOverCachedData(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		first := h.attach(nil)
		require.NoError(t, first.write("old old"))
		require.NoError(t, first.Close())

		d := h.attach(nil)
		synctest.Wait() // A connection's first notice is acknowledged in the background.
		read := func() string { return string(must(io.ReadAll(io.NewSectionReader(d.image, 0, 7)))) }
		require.Equal(t, "old old", read())
		before := d.sent.Load()
		require.Equal(t, "old old", read())
		require.NoError(t, d.write("new"))
		require.NoError(t, d.image.Punch(1<<19, 4096)) // The server has nothing to do for this one.
		require.Equal(t, before, d.sent.Load())
		require.Equal(t, "new old", read())

		require.NoError(t, d.image.Sync())
		h.crash(0)
		require.Equal(t, "new old", read())
	})
}

func TestAnAdministratorsFlushDrainsEveryTenantsClients(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		must(h.CreateTenant(t.Context(), "acme", engine.TenantOptions{}))
		acme := must(h.In("acme"))
		must(acme.Create(t.Context(), "a", engine.CreateOptions{}))
		_, token, err := acme.CreateToken(t.Context(), engine.TokenOptions{})
		require.NoError(t, err)
		must(h.tryMount(token, remote.Options{})).create("file", "unsent")
		require.NoError(t, h.WriteBack(t.Context(), ""))
		require.EqualValues(t, 2, must(acme.Disk(t.Context(), "a")).Inodes)
	})
}
