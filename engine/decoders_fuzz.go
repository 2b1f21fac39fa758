//go:build fuzz

package engine

import (
	"context"
	"maps"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/tree"
)

// This file lets the fuzz directory reach internal decoders. It is in no normal build, and its
// names are not part of the package's interface.

// Decoders each take stored bytes, and fail with ErrDamaged or ErrNewerFormat if they are unsound.
var Decoders = map[string]func([]byte) error{
	"store":   func(b []byte) error { _, err := decodeIdentity(storeFile, b); return err },
	"node":    tree.CheckNode,
	"owner":   func(b []byte) error { _, err := decodeOwner(b); return err },
	"counts":  index.CheckRuns,
	"count":   index.CheckNode,
	"commit":  func(b []byte) error { return (&tail{states: map[uint64]*record.State{}}).Commit(b, journal.Position{}) },
	"op":      decodeOp,
	"items":   decodeItems,
	"journal": decodeSegment,
}

func init() {
	maps.Copy(Decoders, packs.Decoders)
	maps.Copy(Decoders, replica.Decoders)
}

// decodeOp applies an op to a catalog that has one disk.
func decodeOp(b []byte) error {
	op := &record.Op{}
	if err := record.Decode(b, op); err != nil {
		return err
	}
	life, end := context.WithCancel(context.Background())
	defer end()
	var c catalog
	c.init(&Engine{closing: life, opts: Options{now: time.Now}})
	c.start(tree.NewStore(nil, 0))
	if _, err := c.set(&record.Entry{Id: 2, Tenant: defaultTenantID, Name: "a"}); err != nil {
		return err
	}
	return c.apply(op)
}

// decodeItems applies a list of edits, and audits the result as a file system.
func decodeItems(b []byte) error {
	t, batch := tree.NewStore(nil, 0).Open(tree.Ref{}), tree.Batch(b)
	if err := batch.Check(); err != nil {
		return err
	} else if err := t.Prepare(batch); err != nil {
		return err
	}
	t.Apply(batch)
	audit := objectfs.NewAudit(false)
	if err := t.Scan(nil, []byte{0xff}, func(item tree.Item) bool { audit.Item(item); return true }); err != nil {
		return err
	}
	return audit.Finish(filesys.Totals{NextIno: Root + 1, Inodes: 1})
}

// decodeSegment recovers a journal whose first segment starts with b, and reads from all over it.
func decodeSegment(b []byte) error {
	fs := vfs.NewMem()
	f, err := fs.Create("0000000000000000.seg", vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	} else if _, err := f.Write(b); err != nil {
		return err
	}
	opts := journal.Options{FS: fs, SegmentSize: 1 << 20}
	j, err := journal.Open(opts, journal.Position{}, journal.Position{}, &tail{states: map[uint64]*record.State{}})
	if err != nil {
		return err
	}
	for offset := 0; offset < len(b); offset += 1 + len(b)/64 {
		_ = j.ReadAt(make([]byte, 5), journal.Addr{Epoch: 1, Offset: int64(offset)})
	}
	return j.Close()
}
