package project

import (
	"bufio"
	"compress/zlib"
	"crypto/sha1"
	"encoding/binary"
	"fmt"
	"io"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

// GitRefuses reports whether "git apply" refuses to touch a path, because some file system would take it for a part of
// a repository.
func GitRefuses(path string) bool {
	for name := range strings.FieldsFuncSeq(strings.ToLower(path), func(r rune) bool { return r == '/' || r == '\\' }) {
		name, _, _ = strings.Cut(name, ":")
		if name = strings.TrimRight(name, ". "); name == gitDirName || name == "git~1" {
			return true
		}
	}
	return false
}

// WriteBinaryPatch writes the part of a git patch that follows a binary file's header. Either node may be missing.
func WriteBinaryPatch(out io.Writer, before, after advice.Node) error {
	was, err := blobID(before)
	if err != nil {
		return err
	}
	is, err := blobID(after)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriter(out) // Its Flush returns the first error of any write.
	_, _ = fmt.Fprintf(buffered, "index %x..%x\nGIT binary patch\nliteral %d\n", was, is, after.Size)
	lines := &base85Lines{out: buffered}
	compressor := zlib.NewWriter(lines)
	if _, err := io.Copy(compressor, after.Open()); err != nil {
		return err
	}
	if err := compressor.Close(); err != nil {
		return err
	}
	if err := lines.endLine(); err != nil {
		return err
	}
	_ = buffered.WriteByte('\n')
	return buffered.Flush()
}

// blobID returns git's name for a file's content, which is zeros for a missing file.
func blobID(n advice.Node) ([]byte, error) {
	if !n.Exists() {
		return make([]byte, sha1.Size), nil
	}
	digest := sha1.New()
	_, _ = fmt.Fprintf(digest, "blob %d\x00", n.Size)
	_, err := io.Copy(digest, n.Open())
	return digest.Sum(nil), err
}

// base85Lines writes bytes as the lines of a binary patch. Each starts with a letter that counts its bytes.
type base85Lines struct {
	out     io.Writer
	pending []byte
}

const (
	base85Digits = "0123456789" + lineLengths + "!#$%&()*+-;<=>?@^_`{|}~"
	lineLengths  = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

func (l *base85Lines) Write(p []byte) (int, error) {
	for i, b := range p {
		l.pending = append(l.pending, b)
		if len(l.pending) < len(lineLengths) {
			continue
		}
		if err := l.endLine(); err != nil {
			return i, err
		}
	}
	return len(p), nil
}

func (l *base85Lines) endLine() error {
	if len(l.pending) == 0 {
		return nil
	}
	line := append(make([]byte, 0, 2*len(lineLengths)), lineLengths[len(l.pending)-1])
	for padded := append(l.pending, 0, 0, 0); len(padded) >= 4; padded = padded[4:] {
		n := binary.BigEndian.Uint32(padded)
		for place := uint32(85 * 85 * 85 * 85); place > 0; place /= 85 {
			line = append(line, base85Digits[n/place%85])
		}
	}
	l.pending = l.pending[:0]
	_, err := l.out.Write(append(line, '\n'))
	return err
}
