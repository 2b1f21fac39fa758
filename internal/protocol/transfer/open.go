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
	// HoldsExt4 is set for a raw image that is an ext2, ext3 or ext4 file system.
	HoldsExt4 bool
	// Folder is the path of the input, if it is a folder.
	Folder string
	// Archive is the tar archive that Source reads, decompressed. It is nil for other input.
	Archive io.Reader
	// ArchiveFile is set if the input is a file that holds a tar archive and is not compressed, whatever its Kind.
	ArchiveFile *io.SectionReader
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

// Decompress returns what r holds, whether that is compressed or not.
func Decompress(r io.Reader) (io.Reader, error) {
	content := bufio.NewReaderSize(r, pieceSize)
	head, err := content.Peek(sniffSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if decompress := decompressors[mimetype.Detect(head).String()]; decompress != nil {
		return decompress(content)
	}
	return content, nil
}

// Identify tells a folder, a tar archive (compressed or not) and a raw image apart. A raw image may hold
// any bytes, even a tar archive. So if the input is for a block disk, a file that is not compressed is taken for an
// archive only if its name promises one, or if it is stdin.
func Identify(f *os.File, forBlockDisk bool) (Input, error) {
	info, err := f.Stat()
	switch {
	case err != nil:
		return Input{}, err
	case info.IsDir():
		return Input{Source: FromFolder(f.Name()), Kind: engine.KindFiles, Folder: f.Name()}, nil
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
	kind, namedAsArchive := mimetype.Detect(head), archiveName.MatchString(f.Name())
	input := Input{Source: FromTar(content), Kind: engine.KindFiles, Archive: content}
	if kind.Is("application/x-tar") && info.Mode().IsRegular() && f != os.Stdin {
		input.ArchiveFile = io.NewSectionReader(f, 0, info.Size())
	}
	switch {
	case kind.Is("application/x-tar"):
		if !forBlockDisk || namedAsArchive || f == os.Stdin || info.Mode().Type() == os.ModeNamedPipe {
			return input, nil
		}
	case decompressors[kind.String()] != nil:
		archive, err := decompressors[kind.String()](content)
		return Input{Source: FromTar(archive), Kind: engine.KindFiles, Archive: archive}, ExplainArchive(err)
	case forBlockDisk && !namedAsArchive:
	case kind.Is("application/zip"):
		return Input{}, fmt.Errorf("%s is a zip archive; unpack it, and import the folder", f.Name())
	case len(head) < tarBlockSize && (f == os.Stdin || bytes.IndexByte(head, 0) >= 0):
		// It is too short to recognise, and much likelier to be the start of an archive than a whole image.
		return Input{}, fmt.Errorf("%s is cut short: it has only %d bytes", f.Name(), len(head))
	case namedAsArchive:
		return input, nil
	}
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return Input{}, fmt.Errorf("%s is not a tar archive, and a raw image must be a file or a device", f.Name())
	}
	if err := requireWholeImage(f.Name(), head, size); err != nil {
		return Input{}, err
	}
	format, _ := declaredSize(head)
	return Input{
		Source: FromImage(f, size), Kind: engine.KindBlock, Size: size, HoldsExt4: format == extFormat,
		ArchiveFile: input.ArchiveFile,
	}, nil
}
