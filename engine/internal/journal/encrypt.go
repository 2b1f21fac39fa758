package journal

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/internal/bufpool"
	"github.com/coppicefs/coppice/internal/uncached"
)

// This file encrypts the segments that were written before the journal had keys.

// draftName is the file that a segment is encrypted into, before it gets its name.
const draftName = "encrypting"

// PlainSegments returns the starts of the segments in opts.Dir that are not encrypted.
func PlainSegments(opts Options) ([]int64, error) {
	names, err := opts.FS.List(opts.Dir)
	var starts []int64
	for _, name := range names {
		if start, notPlain := startOf(name, plainSuffix); notPlain == nil {
			starts = append(starts, start)
		}
	}
	slices.Sort(starts)
	return starts, err
}

// EncryptSegment replaces a plain segment with an encrypted one, under opts.Keys. The journal must not be open. After a
// crash it may be called again.
func EncryptSegment(opts Options, start int64) error {
	fsys, draft := opts.FS, opts.FS.PathJoin(opts.Dir, draftName)
	plain := fsys.PathJoin(opts.Dir, segmentName(start, plainSuffix))
	encrypted := fsys.PathJoin(opts.Dir, segmentName(start, encryptedSuffix))
	_, err := fsys.Stat(encrypted) // One that exists is whole, and may have been appended to.
	if errors.Is(err, fs.ErrNotExist) {
		if err := writeEncrypted(opts, draft, plain, start); err != nil {
			return errors.Join(err, fsys.RemoveAll(draft))
		}
		err = fsys.Rename(draft, encrypted)
	}
	if err != nil {
		return err
	}
	if err := SyncDir(fsys, opts.Dir); err != nil {
		return err
	}
	return fsys.Remove(plain)
}

func writeEncrypted(opts Options, target, source string, start int64) error {
	in, err := opts.FS.Open(source)
	if err != nil {
		return err
	}
	defer in.Close()
	content := bufpool.Get(int(opts.SegmentSize))
	defer bufpool.Put(content)
	n, err := uncached.ReadAt(in, content, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	out, err := opts.FS.Create(target, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	for offset := 0; offset < n; {
		run := nonZeroPrefix(content[offset:n]) // Holes stay holes.
		opts.Keys.crypt(run, run, start+int64(offset))
		if _, err := uncached.WriteAt(out, run, int64(offset)); err != nil {
			return errors.Join(err, out.Close())
		}
		offset += len(run) + blockSize
	}
	return errors.Join(out.Sync(), out.Close())
}

// nonZeroPrefix returns the blocks before the first that holds only zeros.
func nonZeroPrefix(blocks []byte) []byte {
	for at := 0; at+blockSize <= len(blocks); at += blockSize {
		if bytes.Equal(blocks[at:at+blockSize], zeros[:blockSize]) {
			return blocks[:at]
		}
	}
	return blocks
}
