package engine

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

const dbPage = 4096

// scatterPages writes content at offset zero, one page at a time and in random order.
func scatterPages(file *File, content string) {
	for _, page := range testRand().Perm(len(content) / dbPage) {
		must(file.WriteAt([]byte(content[page*dbPage:][:dbPage]), int64(page)*dbPage))
	}
}

// scatteredDisk makes the block disk "db", in which each page is an extent, and returns its content.
func (f *fixture) scatteredDisk(pages int) (*File, string) {
	disk, content := f.createBlock("db", int64(pages)*dbPage), noise(1, pages*dbPage)
	scatterPages(disk, content)
	return disk, content
}

// defragment runs one round, and returns how many bytes it wrote again.
func (f *fixture) defragment() int64 { return f.defragmentAfter(func() {}) }

// defragmentAfter calls meanwhile between the round's commit and its first step.
func (f *fixture) defragmentAfter(meanwhile func()) int64 {
	return must(f.defragmenter.Round(f.t.Context(), f.store.Position(), func(_ context.Context, step func()) {
		meanwhile()
		meanwhile = func() {}
		step()
	}))
}

// Defragment is for the tests of remote sessions.
func (s Simulated) Defragment() int64 { return s.defragment() }

// imageExtents returns the extents of the block disk "db".
func (f *fixture) imageExtents() []filesys.Extent {
	s := must(f.OpenFiles(f.t.Context(), Ref{Disk: "db"}, OpenOptions{ReadOnly: true}))
	defer s.Close()
	return readTree(s, func(v filesys.View) (all []filesys.Extent, err error) {
		err = v.Extents(volume.ImageIno, 0, MaxDiskSize, func(e filesys.Extent) bool {
			all = append(all, e)
			return true
		})
		return all, err
	})
}

func (f *fixture) image(ref string) string {
	disk := must(f.OpenBlock(f.t.Context(), must(ParseRef(ref)), OpenOptions{ReadOnly: true}))
	defer disk.Close()
	return must(readAll(disk))
}

func TestScatteredPagesAreJoinedInFileOrder(t *testing.T) {
	f := newFixture(t)
	_, content := f.scatteredDisk(1024)
	before := f.liveBytes()
	require.EqualValues(t, len(content), f.defragment())

	f.crash() // The ops are replayed.
	extents := f.imageExtents()
	require.Len(t, extents, 8)
	for i := 1; i < len(extents); i++ {
		require.Positive(t, extents[i].Data.Compare(extents[i-1].Data.Addr))
	}
	require.Equal(t, content, f.image("db"))
	require.Less(t, f.liveBytes(), before)
	require.Zero(t, f.defragment())
}

func TestDefragmentationRunsByItselfOnceWritesHaveSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, inBackground)
		disk, content := f.scatteredDisk(128)
		for range 10 { // Every other page stays hot.
			time.Sleep(20 * time.Second)
			for page := 0; page < 128; page += 2 {
				must(disk.WriteAt([]byte(content[page*dbPage:][:dbPage]), int64(page)*dbPage))
			}
		}
		require.Len(t, f.imageExtents(), 128)
		time.Sleep(2 * time.Minute)
		require.Len(t, f.imageExtents(), 1)
		require.Equal(t, content, f.image("db"))

		end := f.store.Position()
		time.Sleep(3 * time.Hour)
		require.Equal(t, end, f.store.Position())
	})
}

func TestDefragmentationIsNotAWrite(t *testing.T) {
	f, ctx := newFixture(t, remote), t.Context()
	f.scatteredDisk(64)
	s := f.create("files")
	scatterPages(put(s, "table", ""), noise(2, 64*dbPage))
	require.NoError(t, s.Close())
	for _, disk := range []string{"db", "files"} { // A removed checkpoint shares nothing any more.
		f.checkpoint(disk + "@gone")
		require.NoError(t, f.Remove(ctx, Ref{Disk: disk, Checkpoint: "gone"}, RemoveOptions{Purge: true}))
	}
	require.NoError(t, f.Flush(ctx))
	observe := func() []any {
		return []any{
			must(f.objects("db").Describe(ObjectRef{Key: ImageName})),
			must(f.objects("files").Describe(ObjectRef{Key: "table"})),
			must(f.Disks(ctx)), f.writeMarks(),
		}
	}
	before := observe()
	require.EqualValues(t, 2*64*dbPage, f.defragment())
	require.Equal(t, before, observe())
	require.True(t, must(f.Disk(ctx, "db")).InBucket)
}

func TestDefragmentationLeavesSharedBytesUntilTheyAreNoLongerShared(t *testing.T) {
	now := time.Now()
	f := newFixture(t, func(o *Options) { o.now = func() time.Time { return now } })
	_, content := f.scatteredDisk(128)
	f.checkpoint("db@saved")
	require.Zero(t, f.defragment())
	require.True(t, must(f.Checkpoint(t.Context(), "db", CheckpointOptions{IfChanged: true})).Reused)

	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "db", Checkpoint: "saved"}, RemoveOptions{Purge: true}))
	now = now.Add(time.Hour)
	require.EqualValues(t, len(content), f.defragment())
}

func TestDefragmentationNoticesWhatHappensAfterItsCommit(t *testing.T) {
	for name, meanwhile := range map[string]func(*fixture, *File){
		"a checkpoint": func(f *fixture, _ *File) { f.checkpoint("db@saved") },
		"a frozen reader": func(f *fixture, _ *File) {
			must(f.OpenBlock(t.Context(), Ref{Disk: "db"}, OpenOptions{Frozen: true}))
		},
		"a copy within the disk": func(_ *fixture, disk *File) { must(disk.CopyFrom(disk, 0, 1<<20, 16*dbPage)) },
		"a write":                func(_ *fixture, disk *File) { must(disk.WriteAt([]byte("new"), 100)) },
		"a removal": func(f *fixture, _ *File) {
			require.NoError(t, f.Remove(t.Context(), Ref{Disk: "db"}, RemoveOptions{Force: true}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			disk := f.createBlock("db", 2<<20)
			scatterPages(disk, noise(1, 16*dbPage))
			rewritten := f.defragmentAfter(func() { meanwhile(f, disk) })
			require.Zero(t, rewritten)
			require.Empty(t, f.damage())
		})
	}
}

// Random writes, copies, checkpoints, branches and removals make disks that share some of their pages.
func TestDefragmentationChangesNoDiffAndAddsNoUsage(t *testing.T) {
	SkipBulkWork(t)
	const size, pageSize = 256 << 10, 256 // Small pages make trees of many leaves.
	f, ctx, rng := newFixture(t), t.Context(), testRand()
	require.NoError(t, f.createBlock("d0", size).Close())
	disks, checkpoints := []string{"d0"}, []Ref(nil)
	observe := func() (seen []any) {
		for _, disk := range disks {
			seen = append(seen, f.image(disk))
			for _, from := range checkpoints {
				visitor := DiffVisitor{Range: func(offset, length int64) error {
					seen = append(seen, offset, length)
					return nil
				}}
				require.NoError(t, f.Diff(ctx, from, Ref{Disk: disk}, DiffOptions{}, visitor))
			}
		}
		return seen
	}
	var rewritten int64
	for i := range 60 {
		name := disks[rng.IntN(len(disks))]
		disk := must(f.OpenBlock(ctx, Ref{Disk: name}, OpenOptions{}))
		first, pages := rng.IntN(size/pageSize/2), 1+rng.IntN(size/pageSize/2)
		for _, page := range rng.Perm(pages) {
			must(disk.WriteAt([]byte(noise(1, pageSize)), int64(first+page)*pageSize))
		}
		switch choice := rng.IntN(8); {
		case choice < 2:
			must(disk.CopyFrom(disk, rng.Int64N(size/4), size/2, rng.Int64N(size/4)))
		case choice == 2 && len(checkpoints) < 3:
			checkpoints = append(checkpoints, must(f.Checkpoint(ctx, name, CheckpointOptions{})).Ref)
		case choice == 3 && len(checkpoints) > 0 && len(disks) < 3:
			disks = append(disks, fmt.Sprint("b", i))
			must(f.Branch(ctx, checkpoints[0], fmt.Sprint("b", i)))
		case choice == 4 && len(checkpoints) > 0:
			require.NoError(t, f.Remove(ctx, checkpoints[0], RemoveOptions{Purge: true, Force: true}))
			checkpoints = checkpoints[1:]
		}
		require.NoError(t, disk.Close())

		before, used := observe(), f.liveBytes()
		rewritten += f.defragment()
		require.Equal(t, before, observe(), "step %d", i)
		require.LessOrEqual(t, f.liveBytes(), used, "step %d", i)
	}
	require.Greater(t, rewritten, int64(4*size))
}

func TestDefragmentationWritesNoMoreThanUsersHave(t *testing.T) {
	const pages = 128
	f := newFixture(t)
	disk, _ := f.scatteredDisk(pages)
	written, rewritten := int64(pages*dbPage), f.defragment()
	for range 32 { // Each round of writes leaves all of the disk in fragments.
		for page := int64(0); page < pages; page += 8 {
			must(disk.WriteAt(make([]byte, dbPage), page*dbPage))
			written += dbPage
		}
		rewritten += f.defragment()
		require.LessOrEqual(t, rewritten, written)
	}
	require.Greater(t, rewritten, int64(2*pages*dbPage))
}

func TestDefragmentationFetchesNothing(t *testing.T) {
	f := newFixture(t, remote)
	_, content := f.scatteredDisk(512)
	require.NoError(t, f.Flush(t.Context()))
	var requests atomic.Int32
	for _, nodesAreLocal := range []bool{false, true} {
		f.link.mend()
		f.restart()
		f.store.DropCaches()
		if nodesAreLocal {
			f.imageExtents()
		}
		f.link.intercept(func(_, _ string, do func() error) error {
			requests.Add(1)
			return do()
		})
		require.Less(t, f.defragment(), int64(len(content)/8))
		require.Zero(t, requests.Load())
	}
}

func TestDefragmentationWaitsForSpareRoom(t *testing.T) {
	const pages, bytes = 128, 128 * dbPage
	t.Run("in the quota", func(t *testing.T) {
		f := newFixture(t)
		must(f.CreateTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(bytes + bytes/32))}))
		operator := f.Access
		f.Access = must(f.In("acme"))
		f.scatteredDisk(pages)
		require.Zero(t, f.defragment())

		// The quota has no room for two copies, and needs none.
		must(operator.SetTenant(t.Context(), "acme", TenantOptions{Quota: new(int64(bytes + bytes/4))}))
		require.NoError(t, f.store.Commit())
		used := f.caller.Tenant().Used()
		require.EqualValues(t, bytes, f.defragment())
		require.LessOrEqual(t, f.caller.Tenant().Used(), used)
	})
	t.Run("on the host", func(t *testing.T) {
		f := newFixture(t)
		f.scatteredDisk(pages)
		f.mem.TestingSetDiskUsage(vfs.DiskUsage{TotalBytes: 2 << 20, AvailBytes: 2 * bytes})
		require.Zero(t, f.defragment())
		smallHost(f.mem)
		require.EqualValues(t, bytes, f.defragment())
	})
	t.Run("in the bucket", func(t *testing.T) {
		f := newFixture(t, remote)
		f.scatteredDisk(pages)
		f.link.fail(errUnplugged)
		require.Error(t, f.Flush(t.Context()))
		require.Zero(t, f.defragment())
		f.link.mend()
		require.NoError(t, f.Flush(t.Context()))
		require.EqualValues(t, bytes, f.defragment())
	})
}

func TestDefragmentationLeavesFilesWithNoName(t *testing.T) {
	f := newFixture(t)
	s := f.create("a")
	file := put(s, "file", "")
	scatterPages(file, strings.Repeat("x", 16*dbPage))
	require.NoError(t, s.Unlink(Root, "file"))
	require.Zero(t, f.defragment())
}
