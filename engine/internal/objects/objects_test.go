package objects

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// memoryDisk is a Disk with no engine around it.
type memoryDisk struct {
	*fstest.FS
	mu     *sync.Mutex
	info   *record.Entry
	tenant int
	// overtaken makes each edit ask for its data to be put again.
	overtaken bool
	// unconfirmed is the result of Confirm.
	unconfirmed error
}

func newDisk(t *testing.T) *memoryDisk {
	return &memoryDisk{FS: fstest.New(t), mu: &sync.Mutex{}, info: &record.Entry{Id: 1}}
}

func (d *memoryDisk) Image() *Image                                        { return nil }
func (d *memoryDisk) Info() *record.Entry                                  { return d.info }
func (d *memoryDisk) Context() context.Context                             { return d.T.Context() }
func (d *memoryDisk) Confirm() error                                       { return d.unconfirmed }
func (d *memoryDisk) ReadData(read func(filesys.Reader) error) error       { return read(d.Data) }
func (d *memoryDisk) Admit(context.Context, journal.Priority, int64) error { return nil }
func (d *memoryDisk) Put(p []byte) (journal.Range, error)                  { return d.Data.Put(p) }
func (d *memoryDisk) Open(ino vfs.Ino) File                                { return memoryFile{d, ino} }
func (d *memoryDisk) Close() error                                         { return nil }

func (d *memoryDisk) Read(read func(filesys.View) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return read(d.View())
}

func (d *memoryDisk) Snapshot() (Snapshot, error) {
	snapshot := *d
	snapshot.FS = d.Branch()
	return &snapshot, nil
}

func (d *memoryDisk) CreateUnnamed(int64) (File, error) {
	var attr vfs.Attr
	err := d.FS.Edit(func(t *filesys.Txn) (err error) {
		attr, err = t.MakeUnnamed(vfs.Root, vfs.Spec{})
		return err
	})
	return memoryFile{d, attr.Ino}, err
}

func (d *memoryDisk) Owns(f File) (sameTenant, sameDisk bool) {
	other := f.(memoryFile).memoryDisk
	return other.tenant == d.tenant, other == d
}

func (d *memoryDisk) Edit(
	_ context.Context, _ journal.Priority, putAgain func() error, edit func(*filesys.Txn) error,
) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.overtaken {
		d.Data = &fstest.Data{} // What was put before is lost.
		fstest.Must(d.Data.Put([]byte("other data")))
		require.NoError(d.T, putAgain())
	}
	return d.FS.Edit(edit)
}

type memoryFile struct {
	*memoryDisk
	ino vfs.Ino
}

func (f memoryFile) Uncached() io.ReaderAt { return f }

func (f memoryFile) ReadAt(p []byte, offset int64) (int, error) {
	return len(p), f.FS.ReadAt(f.ino, p, offset)
}

func (f memoryFile) Write(p []byte, offset int64, _ vfs.WriteOptions) error {
	if len(p) == 0 {
		return nil
	}
	return f.WriteAt(f.ino, p, offset)
}

func (f memoryFile) Locate(read func(filesys.View, vfs.Ino) error) error {
	return f.Read(func(v filesys.View) error { return read(v, f.ino) })
}

func (f memoryFile) Close() error {
	return f.FS.Edit(func(t *filesys.Txn) error { return t.Reap(f.ino) })
}

func stage(b Bucket, text string) *Content {
	return fstest.Must(b.Stage(strings.NewReader(text), int64(len(text)), io.Discard))
}

func readAll(r *Reader) string {
	return string(fstest.Must(io.ReadAll(io.NewSectionReader(r, 0, r.Size))))
}

func TestABodyOfAnySizeIsStoredAndHashedWholeWithOrWithoutLargeBuffers(t *testing.T) {
	body := make([]byte, (largeBuffers+1)*largeBuffer+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(body)
	for _, stagingBytes := range []int64{0, largeBuffers * largeBuffer} {
		for _, size := range []int{0, 1, smallBuffer, smallBuffer + 1, largeBuffer, len(body)} {
			for _, stated := range []int64{int64(size), -1} {
				b := NewService(stagingBytes).Bucket(newDisk(t))
				var digest bytes.Buffer
				c := fstest.Must(b.Stage(iotest.HalfReader(bytes.NewReader(body[:size])), stated, &digest))
				fstest.Must(b.Put(objectfs.NewObject{Key: "k"}, c))
				require.NoError(t, c.Close())
				require.True(t, bytes.Equal(body[:size], digest.Bytes()), "%d bytes", size)
				require.True(t, string(body[:size]) == readAll(fstest.Must(b.Open(Ref{Key: "k"}))), "%d bytes", size)
			}
		}
	}
}

func TestABodyThatBreaksOffLeavesNothingBehind(t *testing.T) {
	disk, service := newDisk(t), NewService(largeBuffers*largeBuffer)
	body := io.MultiReader(bytes.NewReader(make([]byte, largeBuffer+1)), iotest.ErrReader(io.ErrUnexpectedEOF))
	_, err := service.Bucket(disk).Stage(body, -1, io.Discard)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.Zero(t, disk.Tree.Mapped())
	require.True(t, service.staging.TryAcquire(largeBuffers*largeBuffer))
}

func TestSmallContentIsPutAgainIfACommitOvertakesIt(t *testing.T) {
	disk := newDisk(t)
	disk.overtaken = true
	b := NewService(0).Bucket(disk)
	fstest.Must(b.Put(objectfs.NewObject{Key: "k"}, stage(b, "text")))
	require.Equal(t, "text", disk.ReadFile("k"))
}

func TestAReaderKeepsItsStateWhenTheObjectIsReplaced(t *testing.T) {
	for _, text := range []string{"small", strings.Repeat("x", maxReadAtOnce+1)} {
		disk := newDisk(t)
		disk.WriteFile("k", text)
		r := fstest.Must(NewService(0).Bucket(disk).Open(Ref{Key: "k"}))
		disk.WriteFile("k", "replaced")
		require.True(t, text == readAll(r))
	}
}

func TestEvenAFailedReadMustBeConfirmed(t *testing.T) {
	disk := newDisk(t)
	disk.unconfirmed = errs.ErrUnavailable
	_, err := NewService(0).Bucket(disk).Describe(Ref{Key: "missing"})
	require.ErrorIs(t, err, errs.ErrUnavailable)
}

func TestContentIsNotSharedBetweenTenants(t *testing.T) {
	service, ours, theirs := NewService(0), newDisk(t), newDisk(t)
	theirs.tenant = 2
	theirs.WriteFile("k", "secret")
	source := fstest.Must(service.Bucket(theirs).OpenToShare(Ref{Key: "k"}))
	_, err := service.Bucket(ours).Put(objectfs.NewObject{Key: "copy"}, fstest.Must(source.Content(0, 6)))
	require.ErrorIs(t, err, errs.ErrDenied)
}

func TestDefaultRetentionNeedsAModeAndOnePeriod(t *testing.T) {
	const mode = objectfs.Governance
	for retention, valid := range map[DefaultRetention]bool{
		{}: true, {mode, 1, 0}: true, {mode, 0, maxRetentionYears}: true,
		{mode, 0, 0}: false, {mode, 1, 1}: false, {mode, -1, 0}: false, {0, 1, 0}: false,
		{mode, 0, maxRetentionYears + 1}: false,
	} {
		info := &record.Entry{Versioning: record.Versioning_VERSIONING_ENABLED}
		require.Equal(t, valid, SetObjectLock(info, retention) == nil, "%+v", retention)
	}
}

func TestLargeChangesWaitForEachOtherButSmallOnesDoNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const extents = 1 << 13
		disk, service := newDisk(t), NewService(0)
		b := service.Bucket(disk)
		require.NoError(t, SetVersioning(disk.info, true, disk.Now))
		ino := disk.WriteFile("scattered", "")
		for offset := range int64(extents) {
			require.NoError(t, disk.WriteAt(ino, []byte("x"), offset))
		}
		source := fstest.Must(b.OpenToShare(Ref{Key: "scattered"}))
		put := func(key string, c *Content) { fstest.Must(b.Put(objectfs.NewObject{Key: key}, c)) }
		versions := func() []objectfs.Object {
			return fstest.Must(b.List(objectfs.ListOptions{Limit: 10}, objectfs.View.ListVersions)).Objects
		}

		require.True(t, service.largeChange.TryAcquire(1))
		var waiting sync.WaitGroup
		waiting.Go(func() { put("copy", fstest.Must(source.Content(0, extents))) })
		waiting.Go(func() { put("scattered", stage(b, "keeps the file as a version")) })
		synctest.Wait()
		put("small", fstest.Must(source.Content(0, 10)))
		require.Len(t, versions(), 2)

		service.largeChange.Release(1)
		waiting.Wait()
		require.Len(t, versions(), 4)
		require.Equal(t, strings.Repeat("x", extents), disk.ReadFile("copy"))
	})
}
