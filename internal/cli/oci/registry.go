package oci

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// Scheme starts the URL of an image in a registry.
const Scheme = "oci://"

// FromRegistry finds the image that a reference such as registry.example.com/app:1 names. It takes credentials from
// Docker's or Podman's configuration, and from the helpers that those name. Unpack stops when ctx ends.
func FromRegistry(ctx context.Context, reference string, platform Platform) (*Image, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, fmt.Errorf("an image is named as %sREGISTRY/IMAGE:TAG, or with @DIGEST in place of :TAG", Scheme)
	}
	puller, err := remote.NewPuller(remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithUserAgent("coppice"))
	if err != nil {
		return nil, err
	}
	root, err := puller.Get(ctx, ref)
	if err != nil {
		return nil, explainRegistry(err, ref)
	}
	blobs := store(func(d v1.Descriptor) (io.ReadCloser, error) {
		if d.Digest == root.Digest {
			return io.NopCloser(bytes.NewReader(root.Manifest)), nil
		}
		return fetch(ctx, puller, ref.Context().Digest(d.Digest.String()), d)
	})
	return blobs.image([]v1.Descriptor{root.Descriptor}, platform)
}

func fetch(ctx context.Context, puller *remote.Puller, ref name.Digest, d v1.Descriptor) (io.ReadCloser, error) {
	if d.MediaType.IsIndex() || d.MediaType.IsImage() {
		manifest, err := puller.Get(ctx, ref)
		if err != nil {
			return nil, err
		}
		return io.NopCloser(bytes.NewReader(manifest.Manifest)), nil
	}
	blob, err := puller.Layer(ctx, ref)
	if err != nil {
		return nil, err
	}
	return blob.Compressed()
}

func explainRegistry(err error, ref name.Reference) error {
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("cannot trust the registry; check its name, or name its CA certificate in SSL_CERT_FILE: %w",
			untrusted.Err)
	}
	refusal, ok := errors.AsType[*transport.Error](err)
	if !ok {
		return err
	}
	switch refusal.StatusCode {
	case http.StatusUnauthorized, http.StatusForbidden:
		return fmt.Errorf("the registry refused access; check the image's name, and sign in with 'docker login %s': %w",
			ref.Context().RegistryStr(), err)
	case http.StatusNotFound:
		return fmt.Errorf("the registry has no such image: %w", err)
	}
	return err
}
