package transfer

import (
	"errors"
	"hash/maphash"
	"io"
	"os"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

var errPastLimit = errors.New("the data is past the limit")

// DataSize returns how much data an import of f would store, by reading f as Identify would and then rewinding it.
// It stops counting once that is more than limit. It returns zero for input that can be read only once, like a pipe.
func DataSize(f *os.File, forBlockDisk bool, limit int64) (int64, error) {
	start, err := f.Seek(0, io.SeekCurrent)
	if canRewind := err == nil; !canRewind {
		return 0, nil
	}
	input, err := Identify(f, forBlockDisk)
	if err != nil {
		return 0, err
	}
	var total int64
	var file uint64
	seed, sizes := maphash.MakeSeed(), map[uint64]int64{} // by the hash of each file's path
	err = input.Source(func(piece *coppicev1.Piece) error {
		if entry := piece.GetEntry(); entry != nil {
			file = maphash.Bytes(seed, entry.GetPath())
			total -= sizes[file] // A later entry of an archive replaces an earlier one.
			delete(sizes, file)
		}
		sizes[file] += int64(len(piece.GetData()))
		total += int64(len(piece.GetData()))
		if total > limit {
			return errPastLimit
		}
		return nil
	})
	if err != nil && !errors.Is(err, errPastLimit) {
		return 0, err
	}
	_, err = f.Seek(start, io.SeekStart)
	return total, err
}
