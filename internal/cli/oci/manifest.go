package oci

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// store opens the blobs of a registry's repository, or of a layout. It need not check them.
type store func(v1.Descriptor) (io.ReadCloser, error)

// opener returns a function that opens a blob, whose reader fails at its end unless the blob matches its digest.
func (s store) opener(d v1.Descriptor) func() (io.ReadCloser, error) {
	return func() (io.ReadCloser, error) {
		blob, err := s(d)
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{verified(blob, d.Digest), blob}, nil
	}
}

// image returns the one image for a platform that some manifests and indexes lead to.
func (s store) image(roots []v1.Descriptor, platform Platform) (*Image, error) {
	offered, err := s.manifests(roots)
	if err != nil {
		return nil, err
	}
	chosen, err := choose(offered, platform)
	if err != nil {
		return nil, err
	}
	var manifest v1.Manifest
	if err := readJSON("the image's manifest", s.opener(chosen), &manifest); err != nil {
		return nil, err
	}
	if !manifest.Config.MediaType.IsConfig() {
		return nil, fmt.Errorf("it is not a container image, but has the type %q", manifest.Config.MediaType)
	}
	config, err := readSmall(s.opener(manifest.Config)())
	if err != nil {
		return nil, fmt.Errorf("cannot read the image's configuration: %w", err)
	}
	var layers []func() (io.ReadCloser, error)
	for _, d := range manifest.Layers {
		layers = append(layers, s.opener(d))
	}
	return newImage(config, layers, platform)
}

// manifests returns the images' manifests among some descriptors, and in the indexes among them, each once.
func (s store) manifests(queue []v1.Descriptor) (found []v1.Descriptor, err error) {
	const maxDescriptors = 10_000
	seen := map[v1.Hash]bool{}
	for i := 0; i < len(queue); i++ {
		d := queue[i]
		switch {
		case len(queue) > maxDescriptors:
			return nil, fmt.Errorf("its indexes have more than %d entries", maxDescriptors)
		case seen[d.Digest]:
		case d.MediaType.IsImage():
			found = append(found, d)
		case d.MediaType.IsIndex():
			var index v1.IndexManifest
			if err := readJSON("the image's index", s.opener(d), &index); err != nil {
				return nil, err
			}
			for _, entry := range index.Manifests {
				entry.Annotations = d.Annotations // They have the image's name.
				queue = append(queue, entry)
			}
		}
		seen[d.Digest] = true
	}
	if len(found) == 0 {
		return nil, errors.New("it holds no container image in the OCI format, or in Docker's second one")
	}
	return found, nil
}

// choose returns the manifest for a platform. It refuses to choose between images that have different names.
func choose(offered []v1.Descriptor, platform Platform) (v1.Descriptor, error) {
	var accepted []v1.Descriptor
	var names, others []string
	for _, d := range offered {
		if d.Platform == nil || platform.accepts(*d.Platform) {
			accepted = append(accepted, d)
			names = append(names, nameOf(d))
		} else if d.Platform.OS != "unknown" { // That marks an attestation.
			others = append(others, d.Platform.String())
		}
	}
	if len(accepted) == 0 {
		return v1.Descriptor{}, platform.notAmong(others)
	}
	if names = slices.Compact(names); len(names) > 1 {
		return v1.Descriptor{}, errSeveralImages(names)
	}
	preferred := slices.IndexFunc(accepted, func(d v1.Descriptor) bool {
		return d.Platform != nil && platform.prefers(*d.Platform)
	})
	return accepted[max(preferred, 0)], nil
}

// nameOf returns an image's name in a layout. An image that has neither a name nor a platform goes by its digest.
func nameOf(d v1.Descriptor) string {
	name := cmp.Or(d.Annotations["io.containerd.image.name"], d.Annotations["org.opencontainers.image.ref.name"])
	if name == "" && d.Platform == nil {
		return d.Digest.String()
	}
	return name
}

func errSeveralImages(names []string) error {
	return fmt.Errorf("it holds several images (%.500s); save just one", strings.Join(names, ", "))
}
