package transfer

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"path"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// This file has the rules in which a layer of a container image differs from any other tar archive.

const (
	// whiteoutPrefix starts the name of an entry that removes the rest of that name from the layers below.
	whiteoutPrefix = ".wh."
	// opaqueMarker names an entry that removes all that the layers below have in its directory.
	opaqueMarker = ".wh..wh..opq"
)

// AddLayer applies a layer of a container image, which is a tar archive that is not compressed. The archive needs no
// end marker, since some builders write none, so the caller must check its digest.
func (t *Tree) AddLayer(layer io.Reader) error {
	t.layers++
	return t.add(func(put Sink) error {
		return readTar(tar.NewReader(layer), layer, func(p *coppicev1.Piece) error {
			if e := p.GetEntry(); e != nil { // Some builders write absolute paths, which start at the image's root.
				e.Path = bytes.TrimLeft(e.GetPath(), "/")
				if e.GetLinkTo() != nil {
					e.LinkTo = []byte("./" + strings.TrimLeft(string(e.GetLinkTo()), "/"))
				}
			}
			return put(p)
		})
	}, true)
}

// isWhiteout also reports true for what is below a whiteout, where AUFS kept files of its own.
func isWhiteout(name string) bool { return strings.Contains("/"+name, "/"+whiteoutPrefix) }

// whiteOut applies a whiteout. It follows no symbolic link: where a layer replaces a directory with a link, some
// builders also write whiteouts for what the directory held.
func (w *treeWriter) whiteOut(name string) error {
	dirName, base := path.Split(name)
	hidden := strings.TrimPrefix(base, whiteoutPrefix)
	if hidden == "" || hidden == "." || hidden == ".." {
		return fmt.Errorf("%w: it is a whiteout that names no entry of its directory", engine.ErrInvalid)
	}
	dir := w.Root
	for component := range strings.FieldsFuncSeq(dirName, func(r rune) bool { return r == '/' }) {
		if dir = dir.Child(component); dir == nil {
			return nil
		}
	}
	if base == opaqueMarker {
		w.hideAll(dir)
	} else {
		w.hide(dir, hidden)
	}
	return nil
}

// hide removes what the layers below have at a name. What this layer has there stays, even if it came first.
func (w *treeWriter) hide(dir *Node, name string) {
	if c := dir.children[name]; c.layer == w.layers {
		w.hideAll(c.node)
	} else {
		delete(dir.children, name)
	}
}

func (w *treeWriter) hideAll(dir *Node) {
	for name := range dir.children {
		w.hide(dir, name)
	}
}
