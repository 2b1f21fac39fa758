//go:build fuzz

package replica

import (
	"bytes"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

// Decoders are this package's, for the engine to pass on to the fuzz targets.
var Decoders = map[string]func([]byte) error{
	"replica": func(b []byte) error {
		_, err := decodeState("replica", b)
		return err
	},
	"members": func(b []byte) error {
		_, _, err := decodeChange(b)
		return err
	},
	"packet": func(b []byte) error {
		files, err := journal.OpenCopy(journal.Options{FS: vfs.NewMem(), SegmentSize: 1 << 20})
		if err == nil {
			_, err = (&Group{files: files}).readPacket(bytes.NewReader(b))
		}
		return err
	},
}
