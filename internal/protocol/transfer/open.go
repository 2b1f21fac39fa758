package transfer

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"

	"github.com/gabriel-vasile/mimetype"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/coppicefs/coppice/engine"
)

// Input is something to import.
type Input struct {
	Source Source
	Kind   engine.Kind
	Size   int64 // the size of a raw image
}

const sniffSize, tarBlockSize = 3072, 512

// archiveName matches a name that promises a tar archive. Such a file is never taken for a raw image.
var archiveName = regexp.MustCompile(`(?i)\.(tar(\.(gz|zst|xz|bz2))?|tgz|tzst|txz|tbz2?)$`)

// imageFormats holds the magic bytes of the disk image formats that are not raw.
var imageFormats = map[string]string{
	"qcow2": "QFI\xfb", "VMDK": "KDMV", "VHD": "conectix", "VHDX": "vhdxfile", "VDI": "<<< ",
}

var decompressors = map[string]func(io.Reader) (io.Reader, error){
	"application/gzip": func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"application/zstd": func(r io.Reader) (io.Reader, error) {
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
	},
	"application/x-xz":    func(r io.Reader) (io.Reader, error) { return xz.NewReader(&xzInput{Reader: r}) },
	"application/x-bzip2": func(r io.Reader) (io.Reader, error) { return bzip2.NewReader(r), nil },
}

// xzInput fails unless it ends with a stream's footer, since package xz accepts a stream that ends before its index.
type xzInput struct {
	io.Reader
	tail []byte // its last two bytes so far, other than padding
}

func (x *xzInput) Read(p []byte) (int, error) {
	const footerMagic = "YZ"
	n, err := x.Reader.Read(p)
	content := bytes.TrimRight(p[:n], "\x00")
	x.tail = append(x.tail, content[max(0, len(content)-len(footerMagic)):]...)
	x.tail = x.tail[:copy(x.tail, x.tail[max(0, len(x.tail)-len(footerMagic)):])]
	if errors.Is(err, io.EOF) && string(x.tail) != footerMagic {
		return n, io.ErrUnexpectedEOF
	}
	return n, err
}

// Identify tells a folder, a tar archive (compressed or not) and a raw image apart. If raw is set,
// a tar archive is taken for an image too.
func Identify(f *os.File, raw bool) (Input, error) {
	info, err := f.Stat()
	switch {
	case err != nil:
		return Input{}, err
	case info.IsDir() && raw:
		return Input{}, fmt.Errorf("%s is a folder, which makes a files disk; a block disk needs a raw image", f.Name())
	case info.IsDir():
		return Input{Source: FromFolder(f.Name()), Kind: engine.KindFiles}, nil
	}
	content := bufio.NewReaderSize(f, pieceSize)
	head, err := content.Peek(sniffSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return Input{}, err
	}
	if len(head) == 0 {
		return Input{}, fmt.Errorf("%s is empty", f.Name())
	}
	for format, magic := range imageFormats {
		if bytes.HasPrefix(head, []byte(magic)) {
			return Input{}, fmt.Errorf("%s is a %s image; make it raw first, with qemu-img convert -O raw",
				f.Name(), format)
		}
	}
	switch kind := mimetype.Detect(head); {
	case raw && decompressors[kind.String()] != nil:
		return Input{}, fmt.Errorf("%s is compressed; decompress a raw image first", f.Name())
	case raw:
	case kind.Is("application/x-tar"):
		return Input{Source: FromTar(content), Kind: engine.KindFiles}, nil
	case decompressors[kind.String()] != nil:
		archive, err := decompressors[kind.String()](content)
		return Input{Source: FromTar(archive), Kind: engine.KindFiles}, explainArchive(err)
	case kind.Is("application/zip"):
		return Input{}, fmt.Errorf("%s is a zip archive; unpack it, and import the folder", f.Name())
	case len(head) < tarBlockSize && (f == os.Stdin || bytes.IndexByte(head, 0) >= 0):
		// It is too short to recognise, and much likelier to be the start of an archive than a whole image.
		return Input{}, fmt.Errorf("%s is cut short: it has only %d bytes", f.Name(), len(head))
	case archiveName.MatchString(f.Name()):
		return Input{Source: FromTar(content), Kind: engine.KindFiles}, nil
	}
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return Input{}, fmt.Errorf("%s is not a tar archive, and a raw image must be a file or a device", f.Name())
	}
	if err := requireWholeImage(f.Name(), head, size); err != nil {
		return Input{}, err
	}
	return Input{Source: FromImage(f, size), Kind: engine.KindBlock, Size: size}, nil
}
