// Package gcs is a bucket on Google Cloud Storage. It uses the native API, because the one that
// speaks S3 ignores conditions on writes.
package gcs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// Config describes a bucket.
type Config struct {
	Bucket string
	Prefix string // empty, or ending in a slash
	// Endpoint replaces Google's. An endpoint without TLS is treated as an emulator, and gets no credentials.
	Endpoint string
	// KMSKey names the key to encrypt with. Without one, the bucket's own settings apply.
	KMSKey      string
	Credentials backends.Credentials
}

// Bucket is a prefix of a GCS bucket.
type Bucket struct {
	client *storage.Client
	// xml reads objects that are stored with gzip. The SDK cannot get their stored bytes through the JSON API.
	xml    *storage.Client
	bucket *storage.BucketHandle
	config Config
}

// Open finds the credentials, and makes no request to the bucket.
func Open(ctx context.Context, c Config) (*Bucket, error) {
	options := []option.ClientOption{storage.WithDisabledClientMetrics()}
	if c.Endpoint != "" {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(c.Endpoint, "/")+"/storage/v1/"))
	}
	if strings.HasPrefix(c.Endpoint, "http://") {
		options = append(options, option.WithoutAuthentication())
	} else if file := c.Credentials["GOOGLE_APPLICATION_CREDENTIALS"]; file != "" {
		options = append(options, option.WithAuthCredentialsFile(option.ServiceAccount, file))
	} else if c.Credentials != nil {
		return nil, errors.New(
			"the credentials must set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file")
	}
	client, err := connect(ctx, append(options, storage.WithJSONReads()))
	if err != nil {
		return nil, err
	}
	xml, err := connect(ctx, options)
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return &Bucket{client, xml, client.Bucket(c.Bucket), c}, nil
}

func connect(ctx context.Context, options []option.ClientOption) (*storage.Client, error) {
	client, err := storage.NewClient(context.WithoutCancel(ctx), options...)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backends.ErrDenied, err)
	}
	client.SetRetry(storage.WithPolicy(storage.RetryNever))
	return client, nil
}

// Close is part of backends.Bucket.
func (b *Bucket) Close() error { return errors.Join(b.client.Close(), b.xml.Close()) }

func (b *Bucket) object(key string) *storage.ObjectHandle {
	return b.bucket.Object(b.config.Prefix + key)
}

func version(generation int64) backends.Version {
	return backends.Version(strconv.FormatInt(generation, 10))
}

func classify(err error) error {
	response, ok := errors.AsType[*googleapi.Error](err)
	switch {
	case errors.Is(err, storage.ErrBucketNotExist):
		return backends.ErrNoBucket
	case errors.Is(err, storage.ErrObjectNotExist):
		return backends.ErrNotFound
	case ok:
		return rest.StatusError(response.Code, response.Message)
	}
	return rest.WithoutURL(err)
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	r, err := b.object(key).NewRangeReader(ctx, offset, int64(len(p)))
	if response, ok := errors.AsType[*googleapi.Error](err); ok &&
		response.Code == http.StatusRequestedRangeNotSatisfiable {
		o, err := b.head(ctx, key)
		if err != nil {
			return o, err
		}
		return o, rest.PastEnd(o, offset)
	}
	if err != nil {
		return backends.Object{}, classify(err)
	}
	o := backends.Object{
		Key: key, Size: r.Attrs.Size, Modified: r.Attrs.LastModified, Version: version(r.Attrs.Generation),
	}
	return o, rest.Fill(p[:o.Filled(offset, len(p))], r)
}

func (b *Bucket) head(ctx context.Context, key string) (backends.Object, error) {
	attrs, err := b.object(key).Attrs(ctx)
	if err != nil {
		return backends.Object{}, classify(err)
	}
	return backends.Object{Key: key, Size: attrs.Size, Modified: attrs.Updated, Version: version(attrs.Generation)}, nil
}

// Put is part of backends.Bucket.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	o, err := b.Write(ctx, backends.Write{Key: key, Body: body, When: when})
	return o.Version, err
}

// List is part of backends.Bucket.
func (b *Bucket) List(ctx context.Context, prefix string, from backends.Token, limit int) (backends.Page, error) {
	return rest.Objects(b.Browse(ctx, backends.Query{Prefix: prefix, Deep: true, From: from, Limit: limit}))
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(ctx context.Context, key string) error { return b.Remove(ctx, key, "") }
