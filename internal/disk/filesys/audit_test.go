package filesys_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/disk/wire"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// These are the inodes of newSample.
const (
	dirIno vfs.Ino = iota + 2
	subIno
	fileIno
	symlinkIno
)

func newSample(t *testing.T) *fstest.FS {
	fs := fstest.New(t)
	fs.Mkdir("dir", "dir/sub")
	fs.WriteFile("file", "0123456789")
	require.NoError(t, fs.WriteAt(fileIno, []byte("0123456789"), 20))
	fs.Make("link", vfs.Spec{Mode: syscall.S_IFLNK, Target: "file"})
	require.NoError(t, fs.Audit())
	return fs
}

// forgery makes edits that no operation would.
type forgery func(*filesys.Txn)

func (f forgery) applyTo(fs *fstest.FS) {
	fs.MustEdit(func(txn *filesys.Txn) error {
		f(txn)
		return nil
	})
}

func all(steps ...forgery) forgery {
	return func(txn *filesys.Txn) {
		for _, step := range steps {
			step(txn)
		}
	}
}

func put(key []byte, value string, dataLen int64) forgery {
	data := address.Range{Addr: address.Addr{Epoch: 1}, Len: dataLen}
	return func(txn *filesys.Txn) { txn.Batch.Put(tree.Item{Key: key, Value: []byte(value), Data: data}) }
}

func drop(ino vfs.Ino, kind fskey.Kind) forgery {
	return func(txn *filesys.Txn) { txn.Batch.DeleteRange(fskey.New(ino, kind), fskey.End(ino, kind)) }
}

func alter(ino vfs.Ino, change func(*filesys.Inode)) forgery {
	return func(txn *filesys.Txn) { change(fstest.Must(txn.EditAny(ino))) }
}

func addNamed(name string, cookie vfs.Cookie) forgery {
	return func(txn *filesys.Txn) {
		dir := fstest.Must(txn.EditDir(dirIno))
		fstest.Must(txn.AddInode(dir, vfs.DirEntry{Name: name, Cookie: cookie}, vfs.Spec{}))
	}
}

func attach(ino, dir vfs.Ino) forgery {
	return func(txn *filesys.Txn) { fstest.Must(0, txn.Attach(ino, filesys.Dentry{Dir: dir, Name: "attached"})) }
}

func detach(dir vfs.Ino, name string) forgery {
	return func(txn *filesys.Txn) { fstest.Must(0, txn.Detach(filesys.Dentry{Dir: dir, Name: name})) }
}

func addExtent(ino vfs.Ino, e filesys.Extent) forgery {
	return func(txn *filesys.Txn) {
		txn.PutExtent(ino, e)
		fstest.Must(txn.Edit(ino)).Allocated += e.To - e.From
	}
}

func depthNote(dir vfs.Ino, depth int) forgery {
	value := wire.AppendSize(binary.AppendUvarint([]byte{0}, uint64(dir)), depth)
	return put(fskey.New(vfs.Root, fskey.Depth), string(value), 0)
}

var (
	remoteBytes = addExtent(fileIno, filesys.Extent{From: 10, To: 20, Remote: true})
	source      = put(fskey.Named(fileIno, fskey.Source, "key"), "", 0)
)

func TestAnAuditNamesEachFault(t *testing.T) {
	sound := newSample(t)
	before := sound.Snapshot()
	for i, c := range []struct {
		forge forgery
		want  string
	}{
		{addNamed("..", 0), "impossible name"},
		{addNamed(".", 0), "impossible name"},
		{addNamed("", 0), "impossible name"},
		{addNamed("a/b", 0), "impossible name"},
		{addNamed("a\x00", 0), "impossible name"},
		{addNamed(strings.Repeat("n", 256), 0), "malformed key"},
		{addNamed("early", 2), "cookie"},
		{addNamed("late", 99), "cookie"},
		{attach(subIno, vfs.Root), "inode 3 has a wrong link count"},
		{attach(vfs.Root, subIno), "inode 1 has a wrong link count"},
		{all(detach(vfs.Root, "dir"), attach(dirIno, subIno)), "cannot be reached from the root"},
		{all(detach(dirIno, "sub"), attach(subIno, subIno)), "cannot be reached from the root"},
		{all(detach(vfs.Root, "dir"), alter(dirIno, func(n *filesys.Inode) { n.Links = 0 })), "removed directory"},
		{detach(vfs.Root, "file"), "list of orphans"},
		{alter(fileIno, func(n *filesys.Inode) { n.Size = 25 }), "data past its end"},
		{alter(fileIno, func(n *filesys.Inode) { n.Mode = 0o170644 }), "no known file type"},
		{alter(fileIno, func(n *filesys.Inode) { n.Mode |= 1 << 20 }), "unknown bits"},
		{alter(symlinkIno, func(n *filesys.Inode) { n.Size++ }), "length of link target"},
		{all(drop(symlinkIno, fskey.Target), alter(symlinkIno, func(n *filesys.Inode) { n.Mode = syscall.S_IFREG })),
			"directory entries and inodes disagree"},
		{drop(dirIno, fskey.Listing), "names and its listing"},
		{drop(fileIno, fskey.Inode), "left items behind"},
		{addExtent(fileIno, filesys.Extent{From: 9, To: 15}), "overlapping"},
		{addExtent(fileIno, filesys.Extent{From: 15, To: 21}), "overlapping"},
		{addExtent(dirIno, filesys.Extent{To: 1}), "is no file, but has extents"},
		{remoteBytes, "no object there"},
		{all(remoteBytes, source), "no such bucket"},
		{put(fskey.Named(0, fskey.Known, "key"), "", 0), "the disk has none"},
		{put([]byte("short"), "", 0), "no kind"},
		{put(fskey.New(fileIno, 99), "", 0), "no kind"},
		{put(fskey.New(^vfs.Ino(0), fskey.Stamp), "\x00\x00\x00\x00", 0), "left items behind"},
		{put(fskey.New(fileIno, fskey.Orphan, 4), "", 0), "does not belong"},
		{put(fskey.New(fileIno, fskey.Inode, 1), "", 0), "malformed key"},
		{put(fskey.New(fileIno, fskey.Stamp), "\x00", 0), "malformed stamp"},
		{put(fskey.New(fileIno, fskey.Part, 1), "", 1), "too much data"},
		{put(fskey.Named(fileIno, fskey.Xattr, "user.a"), "", filesys.MaxXattr+1), "too much data"},
		{put(fskey.Named(fileIno, fskey.Xattr, "user.a"), "both", 600), "cannot have a value"},
		{put(fskey.Named(fileIno, fskey.Xattr, "user.\x00"), "", 0), "name of an attribute"},
		{put(fskey.Named(fileIno, fskey.Xattr, "user.a"), "", 0), "count of attributes"},
		{put(fskey.New(symlinkIno, fskey.Target), "fi\x00e", 0), "impossible link target"},
		{put(fskey.Series(fskey.Upload, "key", 1), "\x04", 0), "versions or uploads"},
		{func(txn *filesys.Txn) { txn.NewHidden() }, "versions or uploads"},
		{depthNote(subIno, 1), "understates"},
		{depthNote(99, 1), "not been made yet"},
		{func(txn *filesys.Txn) { txn.Totals.NextIno-- }, "next inode number"},
		{func(txn *filesys.Txn) { txn.Totals.NextIno = 1 << 62 }, "next inode number"},
		{func(txn *filesys.Txn) { txn.Totals.Inodes++ }, "count of inodes"},
		{func(txn *filesys.Txn) { txn.Totals.Orphans++ }, "count of orphans"},
		{func(txn *filesys.Txn) { txn.Batch.DeleteRange(nil, []byte{0xff}) }, "no root"},
		{func(txn *filesys.Txn) {
			txn.ImportingCheckpoint = 7
			addNamed("imported", 0)(txn)
			txn.Totals.Imported = 0
		}, "has not handed out"},
	} {
		fs := sound.Branch()
		c.forge.applyTo(fs)
		for _, from := range []fstest.Snapshot{{}, before} {
			err := fs.AuditSince(from)
			require.ErrorIs(t, err, errs.ErrDamaged, "case %d", i)
			require.ErrorContains(t, err, c.want, "case %d", i)
		}
	}
}

func TestAnAuditNoticesWhatAChangeMakesWrongWithoutTouchingIt(t *testing.T) {
	t.Run("a note of depth", func(t *testing.T) {
		fs := newSample(t)
		fs.Mkdir("other")
		depthNote(subIno, 2).applyTo(fs)
		require.NoError(t, fs.Audit())
		all(detach(vfs.Root, "dir"), attach(dirIno, fs.Stat("other").Ino)).applyTo(fs)
		require.ErrorContains(t, fs.Audit(), "understates")
	})
	t.Run("a cookie", func(t *testing.T) {
		fs := newSample(t)
		older, _, err := fs.Branch().Tree.Get(fskey.New(vfs.Root, fskey.Inode))
		require.NoError(t, err)
		fs.WriteFile("new", "")
		require.NoError(t, fs.Remove("file"))
		require.NoError(t, fs.Audit())
		put(older.Key, string(older.Value), 0).applyTo(fs)
		require.ErrorContains(t, fs.Audit(), "cookie")
	})
	t.Run("remote bytes", func(t *testing.T) {
		fs := newSample(t)
		fs.Rules.Linked = true
		all(remoteBytes, source).applyTo(fs)
		require.NoError(t, fs.Audit())

		unlinked := fs.Branch()
		unlinked.Rules.Linked, unlinked.Rules.BeforeLinked = false, true
		require.ErrorContains(t, unlinked.Audit(), "no such bucket")
		drop(fileIno, fskey.Source).applyTo(fs)
		require.ErrorContains(t, fs.Audit(), "no object there")
	})
}

func TestAnAuditAcceptsATreeFromBeforeTheLimitOfDepth(t *testing.T) {
	fs := fstest.New(t)
	fs.MustEdit(func(txn *filesys.Txn) (err error) {
		dir := fstest.Must(txn.EditDir(vfs.Root))
		for i := 0; i < filesys.MaxDepth+10 && err == nil; i++ {
			dir, err = txn.AddInode(dir, vfs.DirEntry{Name: "d"}, vfs.Spec{Mode: syscall.S_IFDIR})
		}
		return err
	})
	require.NoError(t, fs.Audit())
	fs.Mkdir(strings.Repeat("d/", 600) + "noted")
	require.NoError(t, fs.Audit())
}

func TestABlockDiskMustHoldExactlyItsImage(t *testing.T) {
	sound := fstest.New(t)
	sound.Rules = filesys.Change{Fixed: true, ImageSize: 100}
	require.ErrorContains(t, sound.Audit(), "no image")
	sound.Make(vfs.ImageName, vfs.Spec{})
	sound.MustEdit(func(txn *filesys.Txn) error { return txn.ResizeImage(filesys.ImageIno, 100) })
	sound.MustEdit(func(txn *filesys.Txn) error {
		return txn.EditImage(filesys.ImageIno, 100).Write(90, []address.Range{fstest.Must(txn.PutData([]byte("end")))})
	})
	require.NoError(t, sound.Audit())

	for want, change := range map[string]func(*fstest.FS){
		"wrong size":   func(fs *fstest.FS) { fs.Rules.ImageSize++ },
		"more than":    func(fs *fstest.FS) { fs.Mkdir("other") },
		"no image":     func(fs *fstest.FS) { require.NoError(t, fs.Rename(vfs.ImageName, "other")) },
		"past its end": put(fskey.New(filesys.ImageIno, fskey.Extent, 101), "", 1).applyTo,
	} {
		fs := sound.Branch()
		change(fs)
		require.ErrorContains(t, fs.Audit(), want)
	}
}

func TestAnAuditEndsWithItsContext(t *testing.T) {
	fs := newSample(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := filesys.AuditChange(ctx, filesys.Change{Trees: fs.Trees, After: fs.Tree.Freeze(), AfterTotals: fs.Totals})
	require.ErrorIs(t, err, context.Canceled)
}

// storedNodes is a tree.Source that counts its reads.
type storedNodes struct{ fstest.Data }

func (s *storedNodes) ReadNode(p []byte, addr address.Addr, _ bool) error { return s.ReadAt(p, addr) }

func TestAuditingASmallChangeToALargeDirectoryOrFileReadsFewNodes(t *testing.T) {
	const many = 100_000
	fs := fstest.New(t)
	file := fs.WriteFile("file", "")
	data := fstest.Must(fs.Data.Put([]byte("x")))
	for from := int64(0); from < many; from += 1000 {
		fs.MustEdit(func(txn *filesys.Txn) error {
			dir, n := fstest.Must(txn.EditDir(vfs.Root)), fstest.Must(txn.Edit(file))
			for i := from; i < from+1000; i++ {
				fstest.Must(txn.AddInode(dir, vfs.DirEntry{Name: fmt.Sprint(i)}, vfs.Spec{}))
				txn.PutExtent(file, filesys.Extent{From: 2 * i, To: 2*i + 1, Data: data})
				n.Size, n.Allocated = 2*i+1, i+1
			}
			return nil
		})
	}
	before, nodes := fs.Snapshot(), &storedNodes{}
	changes := map[string]fstest.Snapshot{}
	for name, change := range map[string]func(*fstest.FS){
		"a new file":   func(fs *fstest.FS) { fs.WriteFile("5-new", "text") },
		"a write":      func(fs *fstest.FS) { require.NoError(t, fs.WriteAt(file, []byte("text"), many)) },
		"a truncation": func(fs *fstest.FS) { fs.SetAttr(file, vfs.AttrChange{Size: new(int64(2*many - 9))}) },
	} {
		branch := fs.Branch()
		change(branch)
		changes[name] = branch.Snapshot()
	}
	for name, after := range changes {
		require.NoError(t, fs.Trees.Write(before.Root, nodes.Put))
		require.NoError(t, fs.Trees.Write(after.Root, nodes.Put))
		nodes.Reads = 0
		require.NoError(t, filesys.AuditChange(t.Context(), filesys.Change{
			Trees:  tree.NewStore(nodes, 64<<20),
			Before: before.Root, BeforeTotals: before.Totals, After: after.Root, AfterTotals: after.Totals,
		}))
		t.Logf("%s: %d nodes", name, nodes.Reads)
		require.Positive(t, nodes.Reads, name)
		require.Less(t, nodes.Reads, 40, name)
	}
}
