package s3

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

func statusOf(err error) int {
	if response, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		return response.HTTPStatusCode()
	}
	return 0
}

// classify converts the SDK's error. If that names the bucket's true region, later requests go there.
func (b *Bucket) classify(err error) error {
	if known, ok := errors.AsType[credentialsError](err); ok {
		return known.error
	}
	response, ok := errors.AsType[smithy.APIError](err)
	if !ok || statusOf(err) == 0 {
		return rest.WithoutURL(err)
	}
	if region := b.followRegion(err); region != "" {
		return fmt.Errorf("the bucket is in the region %.40q", region) // The next attempt goes there.
	}
	switch code := response.ErrorCode(); code {
	case "NoSuchBucket":
		return backends.ErrNoBucket
	case "ExpiredToken", "TokenRefreshRequired":
		return fmt.Errorf("%w (%s)", backends.ErrExpired, code)
	case "InvalidToken":
		return fmt.Errorf("%w (%s)", backends.ErrDenied, code)
	case "InvalidObjectState":
		return fmt.Errorf("%w: it is archived; restore it first", backends.ErrObject)
	case "NotImplemented":
		return fmt.Errorf("%w (%s)", backends.ErrUnsupported, response.ErrorMessage())
	case "RequestTimeout", "BadDigest", "IncompleteBody", "InternalError", "NoSuchUpload":
		return fmt.Errorf("the store failed (%s)", code) // Whatever the status, another attempt may work.
	case "QuotaExceeded", "ObjectQuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull":
		return fmt.Errorf("%w (%s)", backends.ErrFull, code)
	case "PermanentRedirect", "MovedPermanently", "AuthorizationHeaderMalformed":
		return fmt.Errorf("%w (%s): the bucket is in another region; give it with ?region=", backends.ErrRefused, code)
	default:
		if strings.Contains(code, "Throttl") { // KMS's limit arrives as a 400.
			return fmt.Errorf("%w (%s)", backends.ErrThrottled, code)
		}
		return rest.StatusError(statusOf(err), code+": "+response.ErrorMessage())
	}
}

// followRegion returns the bucket's region, if a request has failed because it was signed for another.
func (b *Bucket) followRegion(err error) string {
	failure, _ := errors.AsType[*awshttp.ResponseError](err)
	region, status := failure.Response.Header.Get("X-Amz-Bucket-Region"), failure.HTTPStatusCode()
	redirected := status == http.StatusMovedPermanently || status == http.StatusTemporaryRedirect
	if region == "" || !redirected && status != http.StatusBadRequest {
		return ""
	}
	if client := b.client(); region != client.Options().Region {
		b.current.Store(s3.New(client.Options(), func(o *s3.Options) { o.Region = region }))
		return region
	}
	if redirected { // The request left before another had found the region.
		return region
	}
	return ""
}

// classifyHead is classify for a HEAD, whose answer has no body. A 400 may be for an expired token, for KMS's limit, or
// for an object that is encrypted with a key of its own. A GET says which.
func (b *Bucket) classifyHead(ctx context.Context, key string, err error) error {
	classified := b.classify(err)
	if statusOf(err) != http.StatusBadRequest || !errors.Is(classified, backends.ErrRefused) {
		return classified
	}
	out, err := b.client().GetObject(ctx, &s3.GetObjectInput{
		Bucket: &b.config.Bucket, Key: b.key(key), Range: aws.String("bytes=0-0"),
	})
	if err == nil {
		return errors.Join(errors.New("the store refused to describe an object that it sends"), out.Body.Close())
	}
	return b.classifyRead(err)
}

// classifyRead is classify for a request that reads an object, which a store refuses only because of the object.
func (b *Bucket) classifyRead(err error) error {
	classified := b.classify(err)
	if statusOf(err) == http.StatusBadRequest && errors.Is(classified, backends.ErrRefused) {
		return fmt.Errorf("%w: %s", backends.ErrObject, classified.Error())
	}
	return classified
}
