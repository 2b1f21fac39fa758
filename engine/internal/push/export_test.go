package push

import (
	"bytes"
	"io"
)

// DecodeStream returns the frames in what a sender wrote.
func DecodeStream(stream []byte) (frames []*Frame) {
	in := frameReader{in: bytes.NewReader(stream), limit: maxFrame}
	for f, err := in.read(); err == nil; f, err = in.read() {
		frames = append(frames, f)
	}
	return frames
}

// EncodeStream writes frames with the right checksums.
func EncodeStream(out io.Writer, frames []*Frame) {
	w := frameWriter{out: out}
	for _, f := range frames {
		_ = w.write(f) // Some changes give a string that is not UTF-8.
	}
}
