package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"

	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

// A tar archive can be told for an image only by files that may come last in it. So one that starts as an image would
// is searched, which takes a copy unless it is a plain file. Any other archive is read once, as a stream.

// peekSize is how much of an archive is searched for a name that an image would have.
const peekSize = 64 << 10

var imageMember = regexp.MustCompile(`^(oci-layout|index\.json|manifest\.json|repositories|blobs/sha(256|512)(/.*)?|` +
	`(sha256:)?[0-9a-f]{64}([./].*)?)$`)

// Content is what an input holds.
type Content struct {
	// Image is nil unless the input is a saved image.
	Image *Image
	// Source takes the place of the input's own, which may have been partly read.
	Source transfer.Source

	spool *os.File
}

// Look looks for a saved image in an input. The caller must close the content once it has read it.
func Look(input transfer.Input, platform Platform) (_ *Content, err error) {
	c := &Content{Source: input.Source}
	file := input.ArchiveFile
	switch {
	case input.Folder != "":
		c.Image, err = fromFolder(input.Folder, platform)
	case file == nil && input.Archive != nil:
		file, err = c.copyIfImage(input.Archive)
	}
	if file != nil && startsAsImage(io.NewSectionReader(file, 0, peekSize)) {
		c.Image, err = fromArchive(indexArchive(file).open, platform)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close frees the copy of an archive, if one was made.
func (c *Content) Close() {
	if c.spool != nil {
		_ = c.spool.Close()
	}
}

func startsAsImage(head io.Reader) bool {
	archive := tar.NewReader(head)
	for {
		header, err := archive.Next()
		if err != nil {
			return false
		}
		if imageMember.MatchString(path.Clean(header.Name)) {
			return true
		}
	}
}

// copyIfImage copies an archive to a temporary file if it starts as an image would, and otherwise returns nil.
func (c *Content) copyIfImage(archive io.Reader) (*io.SectionReader, error) {
	stream := bufio.NewReaderSize(archive, peekSize)
	head, err := stream.Peek(peekSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, transfer.ExplainArchive(err)
	}
	if !startsAsImage(bytes.NewReader(head)) {
		c.Source = transfer.FromTar(stream)
		return nil, nil
	}
	if c.spool, err = transfer.TempFile(); err != nil {
		return nil, err
	}
	size, err := io.Copy(c.spool, stream)
	if err != nil {
		return nil, transfer.ExplainArchive(err)
	}
	c.Source = transfer.FromTar(bufio.NewReaderSize(io.NewSectionReader(c.spool, 0, size), peekSize))
	return io.NewSectionReader(c.spool, 0, size), nil
}

// members has an archive's files by their paths.
type members map[string]*io.SectionReader

// indexArchive finds an archive's files, as far as it can be read.
func indexArchive(file *io.SectionReader) members {
	found, links := members{}, map[string]string{}
	position := io.NewSectionReader(file, 0, file.Size())
	for archive := tar.NewReader(position); ; {
		header, err := archive.Next()
		if err != nil {
			break
		}
		switch name := path.Clean(header.Name); header.Typeflag {
		case tar.TypeReg:
			offset, _ := position.Seek(0, io.SeekCurrent)
			found[name] = io.NewSectionReader(file, offset, header.Size)
		case tar.TypeSymlink: // An image that has the same layer twice holds it once.
			links[name] = path.Join(path.Dir(name), header.Linkname)
		case tar.TypeLink:
			links[name] = path.Clean(header.Linkname)
		}
	}
	for name, target := range links {
		found[name] = found[target]
	}
	return found
}

func (m members) open(name string) (io.ReadCloser, error) {
	member := m[path.Clean(name)]
	if member == nil {
		return nil, fmt.Errorf("the archive lacks %.200q, and may be cut short", name)
	}
	return io.NopCloser(io.NewSectionReader(member, 0, member.Size())), nil
}
