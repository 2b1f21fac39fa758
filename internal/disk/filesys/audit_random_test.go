package filesys_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomOperation changes a file system as a user might. It tries again until an operation succeeds.
func randomOperation(r *rand.Rand, fs *fstest.FS) {
	inodes := fstest.Must(fs.View().Inodes(0, 1000))
	ino := func() vfs.Ino { return pick(r, inodes...) }
	name := func() string { return pick(r, "a", "b", "c") }
	text := func() string { return strings.Repeat("x", pick(r, 1, 7, 600)) }
	edit := func(txn *filesys.Txn) (err error) {
		switch r.IntN(12) {
		case 0, 1:
			mode := pick[uint32](r, syscall.S_IFDIR, syscall.S_IFDIR, syscall.S_IFREG, syscall.S_IFLNK, syscall.S_IFIFO)
			_, err = txn.Make(ino(), name(), vfs.Spec{Mode: mode, Target: text()})
		case 2:
			_, err = txn.Link(ino(), ino(), name())
		case 3, 4:
			mode := pick(r, vfs.RenameReplace, vfs.RenameExchange, vfs.RenameWhiteout)
			err = txn.Rename(ino(), name(), ino(), name(), mode)
		case 5:
			fs.Open[ino()] = r.IntN(2) == 0
			err = txn.Remove(ino(), name(), r.IntN(2) == 0)
		case 6:
			_, err = txn.SetAttr(ino(), vfs.AttrChange{Size: new(r.Int64N(40))})
		case 7:
			err = pick(r, txn.Reap, func(ino vfs.Ino) error { return txn.Stamp(ino, txn.Now, txn.Now) })(ino())
		case 8:
			err = txn.SetXattr(ino(), "user."+name(), []byte(text()), vfs.XattrAny)
		default:
			err = randomContent(r, txn, ino())
		}
		return err
	}
	for fs.Edit(edit) != nil {
	}
}

func randomContent(r *rand.Rand, txn *filesys.Txn, ino vfs.Ino) error {
	content, err := txn.EditFile(ino, false)
	if err != nil {
		return err
	}
	from, n := r.Int64N(40), 1+r.Int64N(9)
	switch r.IntN(4) {
	case 0:
		return content.Punch(from, from+n)
	case 1:
		_, err = content.Allocate(from, from+n, false)
		return err
	}
	return content.Write(from, []address.Range{fstest.Must(txn.PutData(make([]byte, n)))})
}

// randomStates returns the states of a history that has branches, so one number can stand for different inodes.
func randomStates(t *testing.T, r *rand.Rand, count int) []*fstest.FS {
	states := []*fstest.FS{fstest.New(t)}
	for len(states) < count {
		fs := states[len(states)-1].Branch()
		if r.IntN(10) == 0 {
			fs = states[max(0, len(states)-1-r.IntN(8))].Branch()
		}
		randomOperation(r, fs)
		states = append(states, fs)
	}
	return states
}

func TestEveryChangeBetweenRealStatesPassesItsAudit(t *testing.T) {
	for seed := range uint64(30) {
		r := rand.New(rand.NewPCG(seed, 1))
		states := randomStates(t, r, 150)
		for i, fs := range states[1:] {
			for _, before := range []fstest.Snapshot{{}, states[i].Snapshot(), pick(r, states...).Snapshot()} {
				require.NoError(t, fs.AuditSince(before), "seed %d, state %d", seed, i)
			}
		}
	}
}

func itemsOf(fs *fstest.FS) (items []tree.Item) {
	fstest.Must(0, fs.Branch().Tree.Scan(nil, []byte{0xff}, func(item tree.Item) bool {
		items = append(items, item)
		return true
	}))
	return items
}

// randomForgery damages one item, or takes on some of the differences of a related state.
func randomForgery(r *rand.Rand, fs, related *fstest.FS) forgery {
	item := pick(r, itemsOf(fs)...)
	nudge := func(b []byte) []byte {
		b = slices.Clone(b)
		if len(b) > 0 {
			b[r.IntN(len(b))] += pick[byte](r, 1, 2, 0x10, 0xff)
		}
		return b
	}
	return func(txn *filesys.Txn) {
		switch r.IntN(8) {
		case 0:
			txn.Batch.Delete(item.Key)
		case 1:
			txn.Batch.Put(tree.Item{Key: item.Key, Value: nudge(item.Value), Data: item.Data})
		case 2:
			txn.Batch.Delete(item.Key)
			txn.Batch.Put(tree.Item{Key: nudge(item.Key), Value: item.Value, Data: item.Data})
		default:
			skipped := r.IntN(6)
			fstest.Must(0, fs.Trees.Diff(fs.Tree.Freeze(), related.Tree.Freeze(), func(key []byte) error {
				skipped--
				if skipped == -1 {
					return nil
				}
				txn.Batch.Delete(key)
				theirs, found, err := related.Tree.Get(key)
				if found {
					txn.Batch.Put(theirs)
				}
				return err
			}))
		}
	}
}

// recount makes the totals fit the tree, so that they do not give a forgery away.
func recount(fs *fstest.FS) {
	fs.Totals = filesys.Totals{NextIno: 1000}
	for _, item := range itemsOf(fs) {
		switch fskey.KindOf(item.Key) {
		case fskey.Inode:
			fs.Totals.Inodes++
		case fskey.Orphan:
			fs.Totals.Orphans++
		}
	}
}

// requireReadable follows every name, and requires each inode to be found or to be an orphan.
func requireReadable(t *testing.T, fs *fstest.FS) {
	v, found := fs.View(), map[vfs.Ino]bool{vfs.Root: true}
	require.NoError(t, v.Walk(vfs.Root, func(e vfs.DirEntry, _ int64) bool {
		require.False(t, e.IsDir() && found[e.Ino])
		found[e.Ino] = true
		attr := fstest.Must(v.Stat(e.Ino))
		require.Equal(t, e.Type, attr.Type())
		require.Equal(t, e.Ino, fs.Stat(fstest.Must(v.Path(e.Ino))).Ino)
		require.NoError(t, fs.ReadAt(e.Ino, make([]byte, 64), 0))
		return true
	}))
	require.EqualValues(t, fs.Totals.Inodes-fs.Totals.Orphans, len(found))
}

func TestTheAuditOfAForgedChangeAgreesWithThatOfTheWholeTree(t *testing.T) {
	var passed, refused int
	for seed := range uint64(30) {
		r := rand.New(rand.NewPCG(seed, 2))
		states := randomStates(t, r, 100)
		for i := range 300 {
			at := r.IntN(len(states))
			fs, related := states[at].Branch(), states[min(len(states)-1, max(0, at-2+r.IntN(5)))]
			randomForgery(r, fs, related).applyTo(fs)
			recount(fs)
			whole := fs.AuditSince(fstest.Snapshot{})
			for _, before := range []*fstest.FS{states[at], related, pick(r, states...)} {
				change := fs.AuditSince(before.Snapshot())
				require.Equal(t, whole == nil, change == nil, "seed %d, forgery %d: %v, but %v", seed, i, whole, change)
			}
			if whole == nil {
				requireReadable(t, fs)
				passed++
			} else {
				require.True(t, errors.Is(whole, errs.ErrDamaged) || errors.Is(whole, errs.ErrNewerFormat), whole)
				refused++
			}
		}
	}
	require.Greater(t, passed, 1000)
	require.Greater(t, refused, 1000)
}
