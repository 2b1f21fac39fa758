package node

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
)

// linkPolicy gives up on a linked bucket soon, since a program may be waiting, and write-back retries by itself.
var linkPolicy = backends.Policy{Attempts: 3, Timeout: 8 * time.Second}

// checkOutsideLink refuses to mount a linked disk inside the folder that it is linked to.
func checkOutsideLink(dir string, link *engine.Link) error {
	if link == nil {
		return nil
	}
	if folder, isFolder := bucketspec.Folder(link.URL); isFolder {
		if folder, err := mountpoint.Canonical(folder); err == nil && within(dir, folder) {
			return fmt.Errorf("%w: a mount at %s would be part of the folder that it shows; "+
				"choose a directory outside %s", engine.ErrInvalid, dir, folder)
		}
	}
	return nil
}

func (n *node) openOrigin(b engine.LinkedBucket) (backends.Origin, error) {
	c := n.config
	if err := bucketspec.Check(b.URL); err != nil {
		return nil, err
	}
	if b.Public && !bucketspec.IsPublic(b.URL) {
		return nil, fmt.Errorf("%w: only an administrator may link a file: URL, or one with an endpoint",
			engine.ErrDenied)
	}
	dataDir := (&url.URL{Scheme: "file", Path: c.DataDir}).String()
	for _, own := range []string{c.BucketURL, b.TenantBucketURL, dataDir} {
		if bucketspec.Overlap(b.URL, own) {
			return nil, errors.New("a linked disk must not show the place where the server keeps its own data; " +
				"link a prefix beside that")
		}
	}
	credentials, err := readCredentials(b.CredentialsFile)
	if err != nil {
		return nil, err
	}
	if b.Anonymous {
		credentials = backends.Credentials{}
	}
	origin, err := n.config.OpenBucket(context.Background(), b.URL, credentials,
		n.metrics.Observing("linked", linkPolicy))
	if err != nil {
		return nil, err
	}
	return origin, nil
}
