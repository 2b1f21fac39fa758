package s3

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

const (
	maxParts  = 10_000
	abortTime = 10 * time.Second
)

// Put is part of backends.Bucket. With a condition, the body is at most 5 GiB.
func (b *Bucket) Put(ctx context.Context, key string, body *io.SectionReader, when backends.Condition) (backends.Version, error) {
	if when.Version != "" && b.config.Endpoint != "" { // MinIO lets If-Match through when the key is missing
		if _, err := b.head(ctx, key); errors.Is(err, backends.ErrNotFound) {
			return "", backends.ErrCondition
		} else if err != nil {
			return "", err
		}
	}
	var etag *string
	var err error
	// Some stores ignore conditions on an upload in parts, and the probe tries only whole ones.
	if body.Size() > rest.LargestWholePut && when == (backends.Condition{}) {
		etag, err = b.putParts(ctx, key, body)
	} else {
		etag, err = b.putWhole(ctx, key, body, when)
	}
	if err = sorted(err); errors.Is(err, backends.ErrNotFound) && when.Version != "" {
		err = backends.ErrCondition // S3 answers 404 to If-Match on a missing key
	}
	return backends.Version(aws.ToString(etag)), err
}

func ifNoneMatch(when backends.Condition) *string {
	if when.Absent {
		return aws.String("*")
	}
	return nil
}

func (b *Bucket) encryption() types.ServerSideEncryption {
	if b.config.KMSKey != "" {
		return types.ServerSideEncryptionAwsKms
	}
	return ""
}

func contentMD5(part *io.SectionReader) (*string, error) {
	sum, err := rest.MD5(part)
	return aws.String(base64.StdEncoding.EncodeToString(sum)), err
}

func (b *Bucket) putWhole(ctx context.Context, key string, body *io.SectionReader, when backends.Condition) (*string, error) {
	sum, err := contentMD5(body)
	if err != nil {
		return nil, err
	}
	out, err := b.client.PutObject(ctx, &s3.PutObjectInput{
		Bucket: &b.config.Bucket, Key: b.key(key), Body: io.NewSectionReader(body, 0, body.Size()), ContentMD5: sum,
		IfNoneMatch: ifNoneMatch(when), IfMatch: optional(when.Version),
		ServerSideEncryption: b.encryption(), SSEKMSKeyId: optional(b.config.KMSKey),
	})
	if err != nil {
		return nil, err
	}
	return out.ETag, nil
}

// putParts uploads equal parts, which R2 demands. After any failure the upload starts over, which
// S3 demands after a conflict.
func (b *Bucket) putParts(ctx context.Context, key string, body *io.SectionReader) (_ *string, err error) {
	bucket, name := &b.config.Bucket, b.key(key)
	upload, err := b.client.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{
		Bucket: bucket, Key: name, ServerSideEncryption: b.encryption(), SSEKMSKeyId: optional(b.config.KMSKey),
	})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTime)
			defer cancel()
			_, _ = b.client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: bucket, Key: name, UploadId: upload.UploadId})
		}
	}()

	parts, err := rest.SendParts(ctx, body, maxParts, func(ctx context.Context, i int, part *io.SectionReader) (types.CompletedPart, error) {
		done := types.CompletedPart{PartNumber: aws.Int32(int32(i + 1))}
		sum, err := contentMD5(part)
		if err != nil {
			return done, err
		}
		out, err := b.client.UploadPart(ctx, &s3.UploadPartInput{
			Bucket: bucket, Key: name, UploadId: upload.UploadId, PartNumber: done.PartNumber, Body: part, ContentMD5: sum,
		})
		if err == nil {
			done.ETag = out.ETag
		}
		return done, err
	})
	if err != nil {
		return nil, err
	}
	out, err := b.client.CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
		Bucket: bucket, Key: name, UploadId: upload.UploadId, MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
	})
	if err != nil {
		return nil, err
	}
	return out.ETag, nil
}
