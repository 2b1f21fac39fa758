//go:build fuzz

package engine

import (
	"context"
	"maps"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// This file lets the fuzz directory reach internal decoders. It is in no normal build, and its
// names are not part of the package's interface.

// Decoders each take stored bytes, and fail with ErrDamaged or ErrNewerFormat if they are unsound.
var Decoders = map[string]func([]byte) error{
	"node":   tree.CheckNode,
	"counts": index.CheckRuns,
	"count":  index.CheckNode,
	"op":     decodeOp,
	"items":  decodeItems,
}

func init() {
	maps.Copy(Decoders, store.Decoders)
	maps.Copy(Decoders, packs.Decoders)
	maps.Copy(Decoders, replica.Decoders)
}

// decodeOp applies an op to a catalog that has one disk.
func decodeOp(b []byte) error {
	op := &record.Op{}
	if err := record.Decode(b, op); err != nil {
		return err
	}
	opts := Options{fs: vfs.NewMem()}
	if err := opts.fillDefaults("data"); err != nil {
		return err
	}
	s, err := store.Open("data", opts.forStore())
	if err != nil {
		return err
	}
	defer func() { _ = s.Close() }()
	return newEngine(s, opts, nil).catalog.ApplyToSample(op)
}

// decodeItems applies a list of edits, and audits the result as a file system.
func decodeItems(b []byte) error {
	trees := tree.NewStore(nil, 0)
	t, batch := trees.Open(tree.Ref{}), tree.Batch(b)
	if err := batch.Check(); err != nil {
		return err
	} else if err := t.Prepare(batch); err != nil {
		return err
	}
	t.Apply(batch)
	return filesys.AuditChange(context.Background(), filesys.Change{
		Trees: trees, After: t.Freeze(), AfterTotals: filesys.Totals{NextIno: Root + 1, Inodes: 1},
		HiddenInode: objectfs.HiddenInode,
	})
}
