//go:build fuzz

package store

import (
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Decoders are this package's, for the engine to pass on to the fuzz targets.
var Decoders = map[string]func([]byte) error{
	"store": func(b []byte) error {
		_, err := decodeIdentity(storeFile, b)
		return err
	},
	"owner": func(b []byte) error {
		_, err := decodeOwner(b)
		return err
	},
	"commit": func(b []byte) error {
		return (&replayed{states: map[uint64]*record.State{}}).Commit(b, journal.Position{})
	},
	"journal": decodeSegment,
}

// decodeSegment recovers a journal whose first segment starts with b, and reads from all over it.
func decodeSegment(b []byte) error {
	fs := vfs.NewMem()
	f, err := fs.Create("0000000000000000.seg", vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if _, err := f.Write(b); err != nil {
		return err
	}
	opts := journal.Options{FS: fs, SegmentSize: 1 << 20}
	j, err := journal.Open(opts, journal.Position{}, journal.Position{}, &replayed{states: map[uint64]*record.State{}})
	if err != nil {
		return err
	}
	for offset := 0; offset < len(b); offset += 1 + len(b)/64 {
		_ = j.ReadAt(make([]byte, 5), journal.Addr{Epoch: 1, Offset: int64(offset)})
	}
	return j.Close()
}
