// Package s3 is a bucket on Amazon S3, Cloudflare R2, or another store that speaks S3.
package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// defaultRegion is asked first if nothing names a region. It answers with the right one.
const defaultRegion = "us-east-1"

// Config describes a bucket.
type Config struct {
	Bucket string
	Prefix string // empty, or ending in a slash
	// Endpoint is set for any store but Amazon's.
	Endpoint string
	Region   string
	// KMSKey names the key to encrypt with. Without one, the bucket's own settings apply.
	KMSKey      string
	Credentials backends.Credentials
	// Addressing is "virtual" or "path", or empty to go by the endpoint.
	Addressing string
	// Anonymous sends requests with no credentials. RequesterPays agrees to pay for them.
	Anonymous, RequesterPays bool
}

// Bucket is a prefix of an S3 bucket.
type Bucket struct {
	store
	config  Config
	current atomic.Pointer[s3.Client] // for the bucket's region, as far as that is known
	// These are learnt from the store's answers.
	bareETags, versioned atomic.Bool
}

// Open returns a Bucket, and makes no request.
func Open(ctx context.Context, c Config) (*Bucket, error) {
	transport := awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
		t.MaxIdleConns, t.MaxIdleConnsPerHost = rest.IdleConnections, rest.IdleConnections
	})
	shared, err := c.settings(ctx, transport)
	if err != nil {
		return nil, err
	}
	b := &Bucket{config: c}
	b.current.Store(s3.NewFromConfig(shared, func(o *s3.Options) {
		o.Region, o.Retryer, o.Logger = cmp.Or(o.Region, defaultRegion), aws.NopRetryer{}, logging.Nop{}
		// The SDK's own checksums break other stores. Content-MD5 does the same job everywhere.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.BaseEndpoint = cmp.Or(optional(c.Endpoint), o.BaseEndpoint)
		b.store, err = identify(c, o.BaseEndpoint)
		o.UsePathStyle = b.pathStyle
		if c.RequesterPays {
			o.APIOptions = append(o.APIOptions, smithyhttp.SetHeaderValue("X-Amz-Request-Payer", "requester"))
		}
	}))
	if err != nil {
		return nil, err
	}
	return b, nil
}

func (b *Bucket) client() *s3.Client { return b.current.Load() }

// Close is part of backends.Bucket.
func (*Bucket) Close() error { return nil }

func (b *Bucket) key(key string) *string { return aws.String(b.config.Prefix + key) }

func optional[T ~string](s T) *string {
	if s == "" {
		return nil
	}
	return aws.String(string(s))
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	out, err := b.client().GetObject(ctx, &s3.GetObjectInput{
		Bucket: &b.config.Bucket,
		Key:    b.key(key),
		Range:  aws.String(fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(p))-1)),
	})
	if statusOf(err) == http.StatusRequestedRangeNotSatisfiable {
		o, err := b.head(ctx, key)
		if err != nil {
			return o, err
		}
		return o, rest.PastEnd(o, offset)
	}
	if err != nil {
		return backends.Object{}, b.classify(err)
	}
	o := backends.Object{
		Key: key, Modified: aws.ToTime(out.LastModified), Version: backends.Version(aws.ToString(out.ETag)),
	}
	o.Size, err = rest.WholeSize(aws.ToString(out.ContentRange), aws.ToInt64(out.ContentLength), offset)
	if err != nil {
		return o, errors.Join(err, out.Body.Close())
	}
	return o, rest.Fill(p[:o.Filled(offset, len(p))], out.Body)
}

func (b *Bucket) head(ctx context.Context, key string) (backends.Object, error) {
	out, err := b.client().HeadObject(ctx, &s3.HeadObjectInput{Bucket: &b.config.Bucket, Key: b.key(key)})
	if err != nil {
		return backends.Object{}, b.classifyHead(ctx, key, err)
	}
	return backends.Object{
		Key: key, Size: aws.ToInt64(out.ContentLength), Modified: aws.ToTime(out.LastModified),
		Version: backends.Version(aws.ToString(out.ETag)),
	}, nil
}

// List is part of backends.Bucket.
func (b *Bucket) List(ctx context.Context, prefix string, from backends.Token, limit int) (backends.Page, error) {
	return rest.Objects(b.Browse(ctx, backends.Query{Prefix: prefix, Deep: true, From: from, Limit: limit}))
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(ctx context.Context, key string) error { return b.Remove(ctx, key, "") }
