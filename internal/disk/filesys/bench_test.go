package filesys_test

import (
	"strconv"
	"testing"

	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/filesys/fstest"
	"github.com/coppicefs/coppice/vfs"
)

// filled returns a file system whose root has many files, and their names.
func filled(b *testing.B) (*fstest.FS, []string) {
	fs, names := fstest.New(b), make([]string, 10_000)
	for i := range names {
		names[i] = "file" + strconv.Itoa(i)
		fs.Make(names[i], vfs.Spec{})
	}
	b.ReportAllocs()
	return fs, names
}

func BenchmarkCreate(b *testing.B) {
	fs, _ := filled(b)
	for i := 0; b.Loop(); i++ {
		fs.MustEdit(func(txn *filesys.Txn) error {
			_, err := txn.Make(vfs.Root, strconv.Itoa(i), vfs.Spec{})
			return err
		})
	}
}

func BenchmarkLookup(b *testing.B) {
	fs, names := filled(b)
	for i := 0; b.Loop(); i++ {
		fstest.Must(fs.View().Lookup(vfs.Root, names[i*7919%len(names)]))
	}
}

func BenchmarkReadDirPage(b *testing.B) {
	fs, _ := filled(b)
	for b.Loop() {
		fstest.Must(fs.View().ReadDir(vfs.Root, 0, 1000))
	}
}

// BenchmarkWriteExtent measures scattered 4 KiB writes to a file of 256 MiB, without the cost of storing their data.
func BenchmarkWriteExtent(b *testing.B) {
	const block, blocks = 4 << 10, 1 << 16
	fs, names := filled(b)
	ino := fs.Stat(names[0]).Ino
	for i := int64(0); b.Loop(); i++ {
		data := []address.Range{{Addr: address.Addr{Epoch: 1, Offset: i * block}, Len: block}}
		fs.MustEdit(func(txn *filesys.Txn) error {
			return fstest.Must(txn.EditFile(ino, false)).Write(i*7919%blocks*block, data)
		})
	}
}
