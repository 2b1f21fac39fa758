package view_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/host/view"
	"github.com/coppicefs/coppice/vfs"
)

// pair is a whole tree, as a server has it, and a view of it that fetches a few items at a time.
type pair struct {
	t      *testing.T
	rng    *rand.Rand
	server *fstest.FS
	client *view.Disk
	inodes []vfs.Ino
}

func (p *pair) ReadAt(b []byte, addr address.Addr) error {
	if view.IsWritten(addr) {
		return p.client.ReadAt(b, addr)
	}
	return p.server.Data.ReadAt(b, addr)
}

func (p *pair) fetch(from []byte) {
	var items tree.Batch
	until, left := []byte{0xff}, 1+p.rng.IntN(6)
	require.NoError(p.t, p.server.Tree.Scan(from, until, func(item tree.Item) bool {
		items.Put(item)
		if left--; left == 0 {
			until = tree.KeyAfter(item.Key)
		}
		return left > 0
	}))
	require.NoError(p.t, p.client.Learn(tree.KeyRange{From: from, To: until}, items))
}

func (p *pair) onClient(operate func() error) error {
	for {
		err := operate()
		unknown, ok := errors.AsType[tree.Unknown](err)
		if !ok {
			return err
		}
		if p.rng.IntN(2) == 0 {
			p.fetch(p.client.FetchFrom(unknown.Key))
		} else {
			p.fetch(unknown.Key)
		}
	}
}

// edit runs an operation on both, and requires the same outcome.
func (p *pair) edit(operate func(*filesys.Txn) error) {
	got := p.onClient(func() error {
		t := p.client.Begin(p.server.Now.Add(time.Second))
		err := operate(t)
		if err == nil {
			p.client.Commit(t, t.Finish())
		}
		return err
	})
	next := p.server.Totals.NextIno
	want := p.server.Edit(func(t *filesys.Txn) error {
		t.InUse = func(vfs.Ino) bool { return true }
		return operate(t)
	})
	require.Equal(p.t, fmt.Sprint(want), fmt.Sprint(got))
	if p.server.Totals.NextIno > next {
		p.inodes = append(p.inodes, next)
	}
}

func (p *pair) pick() vfs.Ino { return p.inodes[p.rng.IntN(len(p.inodes))] }

func (p *pair) name() string { return string(rune('a' + p.rng.IntN(6))) }

func (p *pair) editContent(ino vfs.Ino, edit func(*filesys.Txn, filesys.Content) error) {
	p.edit(func(t *filesys.Txn) error {
		c, err := t.EditFile(ino, false)
		if err != nil {
			return err
		}
		return edit(t, c)
	})
}

const fileSpan = 4000

func (p *pair) step() {
	ino, other, name, newName := p.pick(), p.pick(), p.name(), p.name()
	offset, n := p.rng.Int64N(fileSpan), 1+p.rng.Int64N(300)
	switch choice := p.rng.IntN(24); choice {
	case 0:
		spec := vfs.Spec{Mode: uint32(p.rng.IntN(3)/2) * syscall.S_IFDIR}
		p.edit(func(t *filesys.Txn) error { _, err := t.Make(ino, name, spec); return err })
	case 1:
		p.edit(func(t *filesys.Txn) error { return t.Rename(ino, name, other, newName, vfs.RenameReplace) })
	case 2:
		p.edit(func(t *filesys.Txn) error { return t.Remove(ino, name, false) })
	case 3:
		p.edit(func(t *filesys.Txn) error { _, err := t.SetAttr(ino, vfs.AttrChange{Size: &offset}); return err })
	case 4:
		p.editContent(ino, func(_ *filesys.Txn, c filesys.Content) error { return c.Punch(offset, offset+n) })
	case 5:
		p.editContent(ino, func(_ *filesys.Txn, c filesys.Content) error {
			_, err := c.Allocate(offset, offset+n, false)
			return err
		})
	case 6:
		p.client.Empty()
	case 7, 8, 9, 10:
		p.rewriteOnServer(ino, offset, offset+3*n)
	case 11, 12, 13, 14, 15:
		p.compare(ino, offset, n)
	default:
		data := fmt.Appendf(nil, "%0*d", n, p.rng.Uint64())
		p.editContent(ino, func(t *filesys.Txn, c filesys.Content) error {
			stored, _ := t.PutData(data)
			return c.Write(offset, []address.Range{stored})
		})
	}
}

// rewriteOnServer merges and splits extents behind the view's back, as defragmentation does.
func (p *pair) rewriteOnServer(ino vfs.Ino, from, to int64) {
	files, held := p.server.View(), int64(0)
	require.NoError(p.t, files.Extents(ino, from, to, func(e filesys.Extent) bool {
		held += e.Clip(from, to).Data.Len
		return true
	}))
	if held < to-from {
		return
	}
	data := make([]byte, to-from)
	require.NoError(p.t, p.server.ReadAt(ino, data, from))
	p.server.MustEdit(func(t *filesys.Txn) error {
		stored, _ := t.PutData(data)
		return t.Remap(ino, from, to, []filesys.Extent{{From: from, To: to, Data: stored}})
	})
}

func (p *pair) compare(ino vfs.Ino, offset, n int64) {
	describe := func(files filesys.View) (string, error) {
		attr, err := files.Stat(ino)
		if err != nil {
			return "", err
		}
		if attr.IsDir() {
			page, err := files.ReadDirPage(ino, 0, 100)
			return fmt.Sprint(attr, page), err
		}
		data := make([]byte, n)
		err = files.ReadLocal(p, ino, data, offset)
		return fmt.Sprint(attr, string(data)), err
	}
	var got string
	require.NoError(p.t, p.onClient(func() (err error) {
		got, err = describe(p.client.Files())
		return err
	}))
	require.Equal(p.t, fstest.Must(describe(p.server.View())), got)
}

func TestAViewAnswersAsTheWholeTreeWouldWhileTheServerRewritesExtents(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			p := &pair{t: t, rng: rand.New(rand.NewPCG(seed, 0)), server: fstest.New(t), inodes: []vfs.Ino{vfs.Root}}
			p.inodes = append(p.inodes, p.server.WriteFile("a", fmt.Sprintf("%0*d", fileSpan, 1)))
			p.client = view.New(p.server.Totals.NextIno)
			defer p.client.Empty()
			for range 600 {
				p.step()
			}
			for _, ino := range p.inodes {
				p.compare(ino, 0, 2*fileSpan)
			}
		})
	}
}

func TestAViewRefusesKeysThatAreOutOfOrder(t *testing.T) {
	var items tree.Batch
	items.Put(tree.Item{Key: []byte("b")})
	items.Put(tree.Item{Key: []byte("a")})
	keys := tree.KeyRange{From: []byte("a"), To: []byte("c")}
	require.ErrorContains(t, view.New(2).Learn(keys, items), "out of order")
}
