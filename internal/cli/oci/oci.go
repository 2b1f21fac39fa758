// Package oci reads container images from registries, from OCI layouts, and from the archives of docker save. Whatever
// has a digest is checked against it, wherever it comes from.
package oci

import (
	"bytes"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/coppicefs/coppice/internal/protocol/transfer"
)

// maxJSONBytes limits an index, a manifest or a configuration.
const maxJSONBytes = 16 << 20

// Image is a container image for one platform, whose layers have not been read yet.
type Image struct {
	// ID is the digest of the image's configuration, which is the same in every form of the image.
	ID       string
	Platform string
	Config   v1.Config
	layers   []layer
}

type layer struct {
	// diffID is the digest of the layer when it is not compressed.
	diffID v1.Hash
	open   func() (io.ReadCloser, error)
}

// newImage makes an image of its configuration, and a function to open each layer.
func newImage(config []byte, layers []func() (io.ReadCloser, error), wanted Platform) (*Image, error) {
	file, err := v1.ParseConfigFile(bytes.NewReader(config))
	if err != nil {
		return nil, fmt.Errorf("the image's configuration is damaged: %w", err)
	}
	if len(file.RootFS.DiffIDs) != len(layers) {
		return nil, fmt.Errorf("it is not a container image: it has %d layers, and its configuration lists %d",
			len(layers), len(file.RootFS.DiffIDs))
	}
	image := &Image{ID: fmt.Sprintf("sha256:%x", sha256.Sum256(config)), Config: file.Config}
	if platform := file.Platform(); platform != nil {
		image.Platform = platform.String()
		if wanted.chosen != nil && !wanted.accepts(*platform) {
			return nil, wanted.notAmong([]string{image.Platform})
		}
	}
	for i, open := range layers {
		image.layers = append(image.layers, layer{file.RootFS.DiffIDs[i], open})
	}
	return image, nil
}

// LayerIDs returns the hexadecimal digests of the layers' contents, from the lowest layer up.
func (i *Image) LayerIDs() (ids []string) {
	for _, l := range i.layers {
		ids = append(ids, l.diffID.Hex)
	}
	return ids
}

// Unpack applies the image's layers to a tree, and copies what it reads to progress. After an error, the tree may hold
// data that did not match its digest.
func (i *Image) Unpack(tree *transfer.Tree, progress io.Writer) error {
	for n, l := range i.layers {
		if err := l.unpack(tree, progress); err != nil {
			return fmt.Errorf("layer %d of %d: %w", n+1, len(i.layers), err)
		}
	}
	return nil
}

func (l layer) unpack(tree *transfer.Tree, progress io.Writer) error {
	blob, err := l.open()
	if err != nil {
		return err
	}
	defer blob.Close()
	archive, err := transfer.Decompress(io.TeeReader(blob, progress))
	if err != nil {
		return unreadable(err)
	}
	if err := tree.AddLayer(verified(archive, l.diffID)); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, blob) // A digest is checked at the end, which a decompressor need not reach.
	return err
}

// damageError says that a blob could not be read whole, or was not what its digest says.
type damageError struct{ cause string }

func (e damageError) Error() string { return "it is damaged or cut short: " + e.cause }

// unreadable returns a damageError for an error of a connection or a decompressor.
func unreadable(err error) error {
	if _, ok := errors.AsType[damageError](err); ok {
		return err
	}
	return damageError{err.Error()}
}

// verified returns a reader that fails at its end, unless what it has read has a digest.
func verified(r io.Reader, digest v1.Hash) io.Reader {
	if digest.Algorithm == "sha512" {
		return &verifier{r, sha512.New(), digest}
	}
	return &verifier{r, sha256.New(), digest}
}

type verifier struct {
	r      io.Reader
	hash   hash.Hash
	digest v1.Hash
}

func (v *verifier) Read(p []byte) (int, error) {
	n, err := v.r.Read(p)
	v.hash.Write(p[:n])
	switch {
	case err == nil:
		return n, nil
	case !errors.Is(err, io.EOF):
		return n, unreadable(err)
	case hex.EncodeToString(v.hash.Sum(nil)) != v.digest.Hex:
		return n, damageError{"it does not match its digest " + v.digest.String()}
	}
	return n, io.EOF
}

// readSmall returns all that r holds, and closes it. It takes the results of a call that opens r.
func readSmall(r io.ReadCloser, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer r.Close()
	content, err := io.ReadAll(io.LimitReader(r, maxJSONBytes+1))
	if len(content) > maxJSONBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxJSONBytes>>20)
	}
	return content, err
}

// readJSON decodes what open returns. What names it in errors.
func readJSON(what string, open func() (io.ReadCloser, error), into any) error {
	content, err := readSmall(open())
	if err == nil {
		err = json.Unmarshal(content, into)
	}
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", what, err)
	}
	return nil
}
