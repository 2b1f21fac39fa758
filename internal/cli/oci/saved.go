package oci

import (
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// This file reads images that were saved as files. Its functions return no image, and no error, for other files.

// files opens the files of a folder or an archive by their paths.
type files func(path string) (io.ReadCloser, error)

func (f files) opener(path string) func() (io.ReadCloser, error) {
	return func() (io.ReadCloser, error) { return f(path) }
}

// fromFolder returns the image in an OCI layout.
func fromFolder(dir string, platform Platform) (*Image, error) {
	return fromLayout(func(path string) (io.ReadCloser, error) {
		info, err := os.Stat(filepath.Join(dir, path))
		if err == nil && !info.Mode().IsRegular() { // Opening a FIFO would wait for ever.
			return nil, fmt.Errorf("%s is not a file", path)
		}
		return os.Open(filepath.Join(dir, path))
	}, platform)
}

func isLayout(f files) bool {
	var marker struct{ ImageLayoutVersion string }
	err := readJSON("oci-layout", f.opener("oci-layout"), &marker)
	return err == nil && marker.ImageLayoutVersion != ""
}

func fromLayout(f files, platform Platform) (*Image, error) {
	if !isLayout(f) {
		return nil, nil
	}
	var index v1.IndexManifest
	if err := readJSON("the layout's index.json", f.opener("index.json"), &index); err != nil {
		return nil, err
	}
	blobs := store(func(d v1.Descriptor) (io.ReadCloser, error) {
		return f(path.Join("blobs", d.Digest.Algorithm, d.Digest.Hex))
	})
	return blobs.image(index.Manifests, platform)
}

// dockerImage is an entry in the manifest.json of docker save.
type dockerImage struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// digestInName finds the digest in the name that docker save gives an image's configuration.
var digestInName = regexp.MustCompile(`[0-9a-f]{64}`)

// fromArchive reads an archive of either format. Newer versions of docker save write both, and then manifest.json
// names the one platform that was saved, while index.json may name others too.
func fromArchive(f files, platform Platform) (*Image, error) {
	var images []dockerImage
	err := readJSON("manifest.json", f.opener("manifest.json"), &images)
	isDocker := err == nil && len(images) > 0 && digestInName.MatchString(images[0].Config)
	if !isDocker || platform.IsSet() && isLayout(f) {
		return fromLayout(f, platform)
	}
	if len(images) > 1 {
		var names []string
		for _, image := range images {
			names = append(names, strings.Join(image.RepoTags, " or "))
		}
		return nil, errSeveralImages(names)
	}
	blobs := store(func(v1.Descriptor) (io.ReadCloser, error) { return f(images[0].Config) })
	digest := v1.Hash{Algorithm: "sha256", Hex: digestInName.FindString(images[0].Config)}
	config, err := readSmall(blobs.opener(v1.Descriptor{Digest: digest})())
	if err != nil {
		return nil, fmt.Errorf("cannot read the image's configuration: %w", err)
	}
	var layers []func() (io.ReadCloser, error)
	for _, name := range images[0].Layers {
		layers = append(layers, f.opener(name))
	}
	return newImage(config, layers, platform)
}
