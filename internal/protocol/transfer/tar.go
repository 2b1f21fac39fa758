package transfer

import (
	"archive/tar"
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/vfs"
)

const (
	xattrRecord        = "SCHILY.xattr."
	encodedXattrRecord = "LIBARCHIVE.xattr."
	aclRecord          = "SCHILY.acl."

	gnuVolumeLabel = 'V'
	gnuDumpDir     = 'D'
)

var (
	tarTypes = map[uint32]byte{
		syscall.S_IFREG: tar.TypeReg, syscall.S_IFDIR: tar.TypeDir, syscall.S_IFLNK: tar.TypeSymlink,
		syscall.S_IFCHR: tar.TypeChar, syscall.S_IFBLK: tar.TypeBlock, syscall.S_IFIFO: tar.TypeFifo,
	}
	fileTypes = map[byte]uint32{
		tar.TypeReg: syscall.S_IFREG, tar.TypeDir: syscall.S_IFDIR, tar.TypeSymlink: syscall.S_IFLNK,
		tar.TypeChar: syscall.S_IFCHR, tar.TypeBlock: syscall.S_IFBLK, tar.TypeFifo: syscall.S_IFIFO,
		tar.TypeLink: syscall.S_IFREG, tar.TypeCont: syscall.S_IFREG, tar.TypeGNUSparse: syscall.S_IFREG,
		gnuDumpDir: syscall.S_IFDIR,
	}
)

// FromTar reads a tar archive up to its end marker, and then the rest of r, which must be padding.
func FromTar(r io.Reader) Source {
	return func(put Sink) error { return readTar(tar.NewReader(noEOFReader{r}), r, put) }
}

// readTar sends an archive's entries. R is what the archive reads from.
func readTar(archive *tar.Reader, r io.Reader, put Sink) error {
	return ExplainArchive(send(put, func(s *sender) error {
		for empty := true; ; empty = false {
			header, err := archive.Next()
			if errors.Is(err, io.EOF) {
				err = s.requireZeros(r)
				if empty && errors.Is(err, errAfterEnd) {
					return tar.ErrHeader // A disk image that starts with zeros looks like an empty archive.
				}
				return err
			}
			if err != nil {
				return err
			}
			if err := s.tarEntry(header, archive); err != nil {
				return err
			}
		}
	}))
}

// ExplainArchive rewords an error from reading an archive.
func ExplainArchive(err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the archive is cut short; copy or make it again")
	case errors.Is(err, tar.ErrHeader):
		return errors.New("it is not one tar archive, or is a damaged one; a raw image must not be compressed")
	}
	return err
}

// noEOFReader turns the end of its input into an error. Package tar mistakes the end of its input for the end of the
// archive if that comes between entries or in padding, and it stops reading at a real end marker.
type noEOFReader struct{ io.Reader }

func (u noEOFReader) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	switch {
	case !errors.Is(err, io.EOF):
		return n, err
	case n > 0:
		return n, nil
	}
	return 0, io.ErrUnexpectedEOF
}

var errAfterEnd = errors.New(
	"there is more data after the end of the tar archive, as when archives are concatenated; " +
		"join them with 'tar --concatenate', or unpack them with 'tar --ignore-zeros' and import the directory")

// requireZeros reads the rest of r, which must be padding. Reading to the end also makes a decompressor verify its
// checksum.
func (s *sender) requireZeros(r io.Reader) error {
	for {
		n, err := r.Read(s.buf)
		if !bytes.Equal(s.buf[:n], zeros[:n]) {
			return errAfterEnd
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (s *sender) tarEntry(h *tar.Header, content io.Reader) error {
	kind, ok := fileTypes[h.Typeflag]
	if h.Typeflag == tar.TypeXGlobalHeader || h.Typeflag == gnuVolumeLabel {
		return nil
	}
	if !ok {
		return fmt.Errorf("%q has the unsupported tar type %q", h.Name, h.Typeflag)
	}
	e := &coppicev1.Entry{
		Path: []byte(h.Name), Mode: kind | uint32(h.Mode&0o7777), Uid: uint32(h.Uid), Gid: uint32(h.Gid),
		Modified: timestamppb.New(h.ModTime), Device: uint32(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor))),
	}
	switch {
	case h.Typeflag == tar.TypeLink:
		e.LinkTo = []byte(cmp.Or(h.Linkname, "."))
	case kind == syscall.S_IFLNK:
		e.Target = []byte(h.Linkname)
	case kind == syscall.S_IFREG:
		e.Size = h.Size
	}
	xattrs, err := tarXattrs(h.PAXRecords)
	if err != nil {
		return fmt.Errorf("%q: %w", h.Name, err)
	}
	e.Xattrs = xattrs
	if err := s.entry(e); err != nil {
		return err
	}
	return s.data(content, 0, e.GetSize())
}

// tarXattrs returns an entry's extended attributes, with its ACLs among them.
func tarXattrs(records map[string]string) (xattrs []*coppicev1.Xattr, err error) {
	for key, value := range records {
		xattr := &coppicev1.Xattr{Value: []byte(value)}
		if name, ok := strings.CutPrefix(key, xattrRecord); ok {
			xattr.Name = []byte(name)
		} else if kind, ok := strings.CutPrefix(key, aclRecord); ok {
			if _, repeated := records[xattrRecord+posixACLs[kind]]; repeated {
				continue
			}
			xattr = tarACL(kind, xattr.GetValue())
		} else if name, ok := strings.CutPrefix(key, encodedXattrRecord); ok {
			if _, repeated := records[xattrRecord+name]; repeated {
				continue
			}
			if xattr, err = decodeXattr(name, value); err != nil {
				return nil, fmt.Errorf("its attribute %q is damaged: %w", name, err)
			}
		} else {
			continue
		}
		xattrs = append(xattrs, xattr)
	}
	return xattrs, nil
}

// tarACL returns the attribute for an ACL in text. It stays text unless it is a POSIX ACL whose names are all known.
func tarACL(kind string, text []byte) *coppicev1.Xattr {
	if name, isPOSIX := posixACLs[kind]; isPOSIX {
		if list := parseACLText(text, localID); list != nil {
			return &coppicev1.Xattr{Name: []byte(name), Value: list.Encode()}
		}
	}
	return &coppicev1.Xattr{Name: []byte(textACLPrefix + kind), Value: text}
}

// decodeXattr reads bsdtar's own form: a name escaped as in a URL, and a value in base64.
func decodeXattr(escapedName, encodedValue string) (*coppicev1.Xattr, error) {
	name, err := url.PathUnescape(escapedName)
	if err != nil {
		return nil, err
	}
	value, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encodedValue, "="))
	return &coppicev1.Xattr{Name: []byte(name), Value: value}, err
}

// ToTar writes a source as a tar archive. It cannot hold sockets, which are passed to skipped, and
// it spells holes out as zeros.
func ToTar(w io.Writer, source Source, skipped func(error)) error {
	archive := tar.NewWriter(w)
	if err := receive(source, &tarWriter{archive: archive, skipped: skipped}); err != nil {
		return err
	}
	return archive.Close()
}

type tarWriter struct {
	archive *tar.Writer
	skipped func(error)
	written int64
}

func (w *tarWriter) start(name string, e *coppicev1.Entry) error {
	w.written = 0
	kind, ok := tarTypes[fileType(e)]
	if !ok {
		w.skipped(fmt.Errorf("%q is a socket, which a tar archive cannot hold", name))
		return nil
	}
	h := &tar.Header{
		Format:     tar.FormatPAX,
		Typeflag:   kind,
		Name:       name,
		Linkname:   string(e.GetTarget()),
		Size:       e.GetSize(),
		Mode:       int64(e.GetMode() &^ syscall.S_IFMT),
		Uid:        int(e.GetUid()),
		Gid:        int(e.GetGid()),
		ModTime:    e.GetModified().AsTime(),
		Devmajor:   int64(unix.Major(uint64(e.GetDevice()))),
		Devminor:   int64(unix.Minor(uint64(e.GetDevice()))),
		PAXRecords: map[string]string{},
	}
	if kind == tar.TypeDir {
		h.Name += "/"
	} else if e.GetLinkTo() != nil {
		h.Typeflag, h.Linkname = tar.TypeLink, string(e.GetLinkTo())
	}
	for _, x := range e.GetXattrs() {
		switch list := storableACL(e, x); {
		case list != nil && string(x.GetName()) == vfs.DefaultACL:
			h.PAXRecords[aclRecord+defaultACL] = formatACL(list)
		case list != nil:
			h.PAXRecords[aclRecord+accessACL] = formatACL(list)
			// The ACL restores the true mode. This one is for a program that unpacks the archive without its ACLs.
			h.Mode = int64(list.SafeMode(uint32(h.Mode)))
		case bytes.ContainsRune(x.GetName(), '='):
			w.skipped(fmt.Errorf("%q has the attribute %q, whose name a tar archive cannot hold", name, x.GetName()))
		default:
			h.PAXRecords[xattrRecord+string(x.GetName())] = string(x.GetValue())
		}
	}
	return w.archive.WriteHeader(h)
}

func (w *tarWriter) write(offset int64, data []byte) error {
	for w.written < offset {
		n, err := w.archive.Write(zeros[:min(offset-w.written, pieceSize)])
		w.written += int64(n)
		if err != nil {
			return err
		}
	}
	n, err := w.archive.Write(data)
	w.written += int64(n)
	return err
}

func (w *tarWriter) finish(_ string, e *coppicev1.Entry) error { return w.write(e.GetSize(), nil) }
