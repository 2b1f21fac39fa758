//go:build fuzz

package packs

import "github.com/coppicefs/coppice/engine/internal/frame"

// Decoders are this package's, for the engine to pass on to the fuzz targets. Each is given content
// as if its frame had verified.
var Decoders = map[string]func([]byte) error{
	"manifest": func(b []byte) error { return new(bucketState).apply(b) },
	"footer": func(b []byte) error {
		_, err := decodeFooter(b, 1)
		return err
	},
	"head": func(b []byte) error {
		_, _, err := decodeHead(string(frame.NewCodec(headName, nil).Append([]byte(headMagic), b)))
		return err
	},
	"frame": func(b []byte) error {
		_, err := frame.NewCodec(headName, nil).Open(b, 0)
		return err
	},
}
