package filesys_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func TestAFileReadsLikeASliceThatGotTheSameChanges(t *testing.T) {
	fs, random := fstest.New(t), rand.New(rand.NewPCG(1, 2))
	ino := fs.WriteFile("file", "")
	var want []byte
	extendTo := func(size int) { want = append(want, make([]byte, max(0, size-len(want)))...) }
	for step := range 2000 {
		from := random.IntN(1000)
		to := from + 1 + random.IntN(100)
		switch random.IntN(10) {
		case 0:
			fs.SetAttr(ino, vfs.AttrChange{Size: new(int64(from))})
			extendTo(from)
			want = want[:from]
		case 1, 2:
			fs.MustEdit(func(txn *filesys.Txn) error {
				return fstest.Must(txn.EditFile(ino, false)).Punch(int64(from), int64(to))
			})
			clear(want[min(from, len(want)):min(to, len(want))])
		case 3:
			var kept []filesys.FileSpan
			for range random.IntN(4) {
				at := int64(from - 10 + random.IntN(110))
				kept = append(kept, filesys.FileSpan{Ino: ino, From: at, To: at + 1 + random.Int64N(30)})
			}
			fill := byte(1 + step%255)
			fs.MustEdit(func(txn *filesys.Txn) error {
				half := (to - from + 1) / 2
				data := []address.Range{fstest.Must(txn.PutData(bytes.Repeat([]byte{fill}, half)))}
				data = append(data, fstest.Must(txn.PutData(bytes.Repeat([]byte{fill}, half))))
				to = from + 2*half
				return fstest.Must(txn.EditFile(ino, false)).WriteAround(int64(from), data, kept)
			})
			for at := int64(from); at < int64(min(to, len(want))); at++ {
				if !slices.ContainsFunc(kept, func(s filesys.FileSpan) bool { return s.From <= at && at < s.To }) {
					want[at] = fill
				}
			}
		default:
			p := bytes.Repeat([]byte{byte(1 + step%255)}, to-from)
			require.NoError(t, fs.WriteAt(ino, p, int64(from)))
			extendTo(to)
			copy(want[from:], p)
		}
		require.Equal(t, string(want), fs.Text(ino), "step %d", step)
		require.EqualValues(t, len(want)-bytes.Count(want, []byte{0}), fs.Tree.Mapped(), "step %d", step)
	}
	require.NoError(t, fs.Audit())
}

func TestAFullDiskStillAcceptsAnOverwrite(t *testing.T) {
	fs := fstest.New(t)
	fs.Limit = 4
	ino := fs.WriteFile("file", "full")
	require.ErrorIs(t, fs.WriteAt(ino, []byte("!"), 4), errs.ErrNoSpace)
	require.NoError(t, fs.WriteAt(ino, []byte("b"), 0))
	require.Equal(t, "bull", fs.Text(ino))
}

func TestCoalescingJoinsSmallWritesWithoutChangingTheFile(t *testing.T) {
	const line, lines = "0123456789abcdef", 2048
	fs := fstest.New(t)
	ino := fs.WriteFile("log", "")
	for i := range int64(lines) {
		require.NoError(t, fs.WriteAt(ino, []byte(line), i*int64(len(line))))
	}
	before := fs.Stat("log")
	end, finished := filesys.FinishedChunk(before.Size-int64(len(line)), int64(len(line)))
	require.True(t, finished)
	fs.MustEdit(func(txn *filesys.Txn) error { return txn.Coalesce(ino, end) })

	fs.Data.Reads = 0
	require.Equal(t, strings.Repeat(line, lines), fs.Text(ino))
	require.Equal(t, 1, fs.Data.Reads)
	require.Equal(t, before, fs.Stat("log"))
}

func TestAWriteDropsFileCapabilitiesButNoOtherAttribute(t *testing.T) {
	fs := fstest.New(t)
	ino := fs.WriteFile("program", "code")
	long := bytes.Repeat([]byte("v"), filesys.MaxInline+1)
	for _, name := range []string{"security.capability", "user.note"} {
		fs.MustEdit(func(txn *filesys.Txn) error { return txn.SetXattr(ino, name, long, vfs.XattrCreate) })
	}
	require.NoError(t, fs.WriteAt(ino, []byte("other"), 0))
	require.Equal(t, []string{"user.note"}, fstest.Must(fs.View().Xattrs(ino)))
	require.Equal(t, long, fstest.Must(fstest.Must(fs.View().Xattr(ino, "user.note")).Read(fs.Data)))
	require.NoError(t, fs.Audit())
}

func TestAnAllocationMustFitTheDisk(t *testing.T) {
	fs := fstest.New(t)
	fs.Limit = 100
	fs.WriteFile("other", "0123456789")
	file := fs.WriteFile("file", "0123456789")
	allocate := func(from, to int64) error {
		return fs.Edit(func(t *filesys.Txn) error {
			return failure(fstest.Must(t.EditFile(file, false)).Allocate(from, to, false))
		})
	}
	require.ErrorIs(t, allocate(0, 91), errs.ErrNoSpace)
	require.NoError(t, allocate(0, 90))
	require.ErrorIs(t, allocate(90, 101), errs.ErrNoSpace, "the file as a whole could never be written")
	fs.Limit = 5
	require.NoError(t, allocate(0, 10), "the span needs nothing more")
}
