// Package s3 is a bucket on Amazon S3, Cloudflare R2, or another store that speaks S3.
package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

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
}

// Bucket is a prefix of an S3 bucket.
type Bucket struct {
	client *s3.Client
	config Config
}

// Open returns a Bucket, and makes no request.
func Open(ctx context.Context, c Config) (*Bucket, error) {
	transport := awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
		t.MaxIdleConnsPerHost = 64
	})
	shared, err := c.settings(ctx, transport)
	if err != nil {
		return nil, err
	}
	client := s3.NewFromConfig(shared, func(o *s3.Options) {
		o.Region, o.Retryer, o.Logger = cmp.Or(o.Region, "us-east-1"), aws.NopRetryer{}, logging.Nop{}
		// The SDK's own checksums break other stores. Content-MD5 does the same job everywhere.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		if c.Endpoint != "" {
			o.BaseEndpoint = &c.Endpoint
		}
		o.UsePathStyle = o.BaseEndpoint != nil
	})
	return &Bucket{client, c}, nil
}

func (c Config) settings(ctx context.Context, transport aws.HTTPClient) (aws.Config, error) {
	if c.Credentials == nil {
		shared, err := config.LoadDefaultConfig(ctx, config.WithRegion(c.Region), config.WithHTTPClient(transport))
		if err != nil {
			return shared, fmt.Errorf("read the AWS settings: %w", err)
		}
		return shared, nil
	}
	id, secret := c.Credentials["AWS_ACCESS_KEY_ID"], c.Credentials["AWS_SECRET_ACCESS_KEY"]
	if id == "" || secret == "" {
		return aws.Config{}, errors.New("the credentials must set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	return aws.Config{
		Region: cmp.Or(c.Region, c.Credentials["AWS_REGION"]), HTTPClient: transport,
		Credentials: credentials.NewStaticCredentialsProvider(id, secret, c.Credentials["AWS_SESSION_TOKEN"]),
	}, nil
}

// Close is part of backends.Bucket.
func (*Bucket) Close() error { return nil }

func (b *Bucket) key(key string) *string { return aws.String(b.config.Prefix + key) }

func optional[T ~string](s T) *string {
	if s == "" {
		return nil
	}
	return aws.String(string(s))
}

func statusOf(err error) int {
	if response, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		return response.HTTPStatusCode()
	}
	return 0
}

func classify(err error) error {
	response, ok := errors.AsType[smithy.APIError](err)
	if !ok || statusOf(err) == 0 {
		return rest.WithoutURL(err)
	}
	switch code := response.ErrorCode(); code {
	case "NoSuchBucket":
		return backends.ErrNoBucket
	case "ExpiredToken", "InvalidToken":
		return fmt.Errorf("%w (%s)", backends.ErrDenied, code)
	case "RequestTimeout", "BadDigest", "IncompleteBody", "InternalError", "NoSuchUpload":
		return fmt.Errorf("the store failed (%s)", code) // Whatever the status, another attempt may work.
	case "QuotaExceeded", "ObjectQuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull":
		return fmt.Errorf("%w (%s)", backends.ErrFull, code)
	case "PermanentRedirect", "MovedPermanently", "AuthorizationHeaderMalformed":
		return fmt.Errorf("%w (%s): the bucket is in another region; give it with ?region=", backends.ErrRefused, code)
	default:
		return rest.StatusError(statusOf(err), code+": "+response.ErrorMessage())
	}
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	out, err := b.client.GetObject(ctx, &s3.GetObjectInput{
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
		return backends.Object{}, classify(err)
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
	out, err := b.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &b.config.Bucket, Key: b.key(key)})
	if err != nil {
		return backends.Object{}, classify(err)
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
