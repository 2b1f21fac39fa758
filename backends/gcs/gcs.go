// Package gcs is a bucket on Google Cloud Storage. It uses the native API, because the one that
// speaks S3 ignores conditions on writes.
package gcs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"strconv"
	"strings"

	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/iterator"
	"google.golang.org/api/option"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// Config describes a bucket.
type Config struct {
	Bucket string
	Prefix string // empty, or ending in a slash
	// Endpoint replaces Google's. One without TLS is taken for an emulator, and gets no credentials.
	Endpoint string
	// KMSKey names the key to encrypt with. Without one, the bucket's own settings apply.
	KMSKey      string
	Credentials backends.Credentials
}

// Bucket is a prefix of a GCS bucket.
type Bucket struct {
	client *storage.Client
	bucket *storage.BucketHandle
	config Config
}

// Open finds the credentials, and makes no request to the bucket.
func Open(ctx context.Context, c Config) (*Bucket, error) {
	options := []option.ClientOption{storage.WithJSONReads(), storage.WithDisabledClientMetrics()}
	if c.Endpoint != "" {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(c.Endpoint, "/")+"/storage/v1/"))
	}
	if strings.HasPrefix(c.Endpoint, "http://") {
		options = append(options, option.WithoutAuthentication())
	} else if file := c.Credentials["GOOGLE_APPLICATION_CREDENTIALS"]; file != "" {
		options = append(options, option.WithAuthCredentialsFile(option.ServiceAccount, file))
	} else if c.Credentials != nil {
		return nil, errors.New("the credentials must set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file")
	}
	client, err := storage.NewClient(context.WithoutCancel(ctx), options...)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backends.ErrDenied, err)
	}
	client.SetRetry(storage.WithPolicy(storage.RetryNever))
	return &Bucket{client, client.Bucket(c.Bucket), c}, nil
}

// Close is part of backends.Bucket.
func (b *Bucket) Close() error { return b.client.Close() }

func (b *Bucket) object(key string) *storage.ObjectHandle {
	return b.bucket.Object(b.config.Prefix + key)
}

func version(generation int64) backends.Version {
	return backends.Version(strconv.FormatInt(generation, 10))
}

func sorted(err error) error {
	answer, ok := errors.AsType[*googleapi.Error](err)
	switch {
	case errors.Is(err, storage.ErrBucketNotExist):
		return backends.ErrNoBucket
	case errors.Is(err, storage.ErrObjectNotExist):
		return backends.ErrNotFound
	case ok:
		return rest.StatusError(answer.Code, answer.Message)
	}
	return rest.WithoutURL(err)
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	r, err := b.object(key).NewRangeReader(ctx, offset, int64(len(p)))
	if answer, ok := errors.AsType[*googleapi.Error](err); ok && answer.Code == http.StatusRequestedRangeNotSatisfiable {
		o, err := b.head(ctx, key)
		return o, cmp.Or(err, rest.PastEnd(o, offset))
	} else if err != nil {
		return backends.Object{}, sorted(err)
	}
	o := backends.Object{Key: key, Size: r.Attrs.Size, Modified: r.Attrs.LastModified, Version: version(r.Attrs.Generation)}
	return o, rest.Fill(p[:o.Filled(offset, len(p))], r)
}

func (b *Bucket) head(ctx context.Context, key string) (backends.Object, error) {
	attrs, err := b.object(key).Attrs(ctx)
	if err != nil {
		return backends.Object{}, sorted(err)
	}
	return backends.Object{Key: key, Size: attrs.Size, Modified: attrs.Updated, Version: version(attrs.Generation)}, nil
}

// Put is part of backends.Bucket. It is one request at any size, which needs no buffer.
func (b *Bucket) Put(ctx context.Context, key string, body *io.SectionReader, when backends.Condition) (backends.Version, error) {
	object := b.object(key)
	if when != (backends.Condition{}) {
		generation, err := strconv.ParseInt(string(cmp.Or(when.Version, "0")), 10, 64)
		if err != nil {
			return "", fmt.Errorf("%w: %q is not a generation", backends.ErrCondition, when.Version)
		}
		object = object.If(storage.Conditions{DoesNotExist: when.Absent, GenerationMatch: generation})
	}
	// Sent ahead, the checksum makes GCS refuse a damaged upload. The SDK's own is compared too late.
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	if _, err := io.Copy(sum, io.NewSectionReader(body, 0, body.Size())); err != nil {
		return "", err
	}
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	w := object.NewWriter(ctx)
	w.ChunkSize, w.CRC32C, w.SendCRC32C = 0, sum.Sum32(), true
	w.ContentType, w.KMSKeyName = "application/octet-stream", b.config.KMSKey
	_, err := io.Copy(w, io.NewSectionReader(body, 0, body.Size()))
	if err == nil {
		err = w.Close()
	}
	if err != nil {
		return "", sorted(err)
	}
	return version(w.Attrs().Generation), nil
}

// List is part of backends.Bucket.
func (b *Bucket) List(ctx context.Context, prefix string, from backends.Token, limit int) (page backends.Page, err error) {
	var found []*storage.ObjectAttrs
	objects := b.bucket.Objects(ctx, &storage.Query{Prefix: b.config.Prefix + prefix, Projection: storage.ProjectionNoACL})
	next, err := iterator.NewPager(objects, limit, string(from)).NextPage(&found)
	for _, o := range found {
		key := strings.TrimPrefix(o.Name, b.config.Prefix)
		page.Objects = append(page.Objects, backends.Object{Key: key, Size: o.Size, Modified: o.Updated})
	}
	page.Next = backends.Token(next)
	return page, sorted(err)
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(ctx context.Context, key string) error {
	if err := sorted(b.object(key).Delete(ctx)); !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	return nil
}
