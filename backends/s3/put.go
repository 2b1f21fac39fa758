package s3

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

const (
	maxParts     = 10_000
	smallestPart = 5 << 20
	// These limit the size of a part, and of a whole object, that the store copies by itself.
	largestCopiedPart = 256 << 20
	largestCopy       = 5 << 30
	abortTimeout      = 10 * time.Second
)

// upload is one put or copy.
type upload struct {
	*Bucket
	backends.Write
}

// Put is part of backends.Bucket. With a condition, the body is at most 5 GiB.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	u := upload{b, backends.Write{Key: key, Body: body, When: when}}
	if when.Version != "" && !b.amazon { // MinIO ignores If-Match when the key is missing.
		_, err := b.head(ctx, key)
		if errors.Is(err, backends.ErrNotFound) {
			return "", backends.ErrCondition
		}
		if err != nil {
			return "", err
		}
	}
	send := u.putWhole
	// Some stores ignore conditions on a multipart upload, and the probe tests only whole puts.
	if body.Size() > rest.LargestWholePut && when == (backends.Condition{}) {
		send = u.putParts
	}
	o, err := u.run(ctx, send)
	return o.Version, err
}

// Write is part of backends.Origin.
func (b *Bucket) Write(ctx context.Context, w backends.Write) (backends.Entry, error) {
	u := upload{b, w}
	switch {
	case w.IsCopy() && w.Body.Size() <= largestCopy:
		return u.run(ctx, u.copy)
	case w.Start != nil && w.Start.Size >= smallestPart:
		// Not every store can copy a part.
		if o, err := u.run(ctx, u.putParts); !errors.Is(err, backends.ErrRefused) {
			return o, err
		}
	}
	u.Start = nil
	if w.Body.Size() > rest.LargestWholePut {
		return u.run(ctx, u.putParts)
	}
	return u.run(ctx, u.putWhole)
}

// run sends the upload in one of the ways, and describes the new object.
func (u upload) run(
	ctx context.Context, send func(context.Context) (etag, versionID *string, err error),
) (backends.Entry, error) {
	wasBare := u.bareETags.Load()
	etag, versionID, err := send(ctx)
	if statusOf(err) == http.StatusPreconditionFailed && u.learnBareETags(ctx, wasBare) {
		etag, versionID, err = send(ctx)
	}
	u.noteVersion(versionID)
	err = u.classify(err)
	if errors.Is(err, backends.ErrNotFound) && (u.When.Version != "" || u.Start != nil) {
		err = backends.ErrCondition // S3 answers 404 to If-Match on a missing key.
	}
	o := backends.Object{Key: u.Key, Size: u.Body.Size(), Modified: time.Now(), Version: version(etag)}
	return backends.Entry{Object: o, VersionID: aws.ToString(versionID)}, err
}

// precheck tests a condition just before a request on which a store other than Amazon's may ignore it.
func (u upload) precheck(ctx context.Context, key string, when backends.Condition) error {
	if when == (backends.Condition{}) || u.amazon {
		return nil
	}
	o, err := u.head(ctx, key)
	if errors.Is(err, backends.ErrDenied) && when.Absent { // Ceph may say that of a missing key.
		o, err = u.listOne(ctx, key)
	}
	if err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	if o.Version != when.Version {
		return backends.ErrCondition
	}
	return nil
}

// listOne is like head, but asks a listing.
func (u upload) listOne(ctx context.Context, key string) (backends.Object, error) {
	page, err := u.List(ctx, key, "", 1)
	if len(page.Objects) == 0 || page.Objects[0].Key != key {
		return backends.Object{}, cmp.Or(err, backends.ErrNotFound)
	}
	return page.Objects[0], err
}

func (u upload) ifNoneMatch() *string {
	if u.When.Absent {
		return aws.String("*")
	}
	return nil
}

// putInput returns a PutObject request that lacks only its body. An object's own encryption key overrides the bucket's.
func (u upload) putInput() *s3.PutObjectInput {
	h := u.Headers
	in := &s3.PutObjectInput{
		Bucket:                  &u.config.Bucket,
		Key:                     u.key(u.Key),
		IfNoneMatch:             u.ifNoneMatch(),
		IfMatch:                 u.ifMatch(u.When.Version),
		CacheControl:            optional(h.CacheControl),
		ContentDisposition:      optional(h.ContentDisposition),
		ContentEncoding:         optional(h.ContentEncoding),
		ContentLanguage:         optional(h.ContentLanguage),
		ContentType:             optional(h.ContentType),
		Metadata:                u.Metadata,
		ServerSideEncryption:    types.ServerSideEncryption(u.Settings[settingEncryption]),
		SSEKMSKeyId:             optional(u.Settings[settingKey]),
		StorageClass:            types.StorageClass(u.Settings[settingClass]),
		Tagging:                 optional(u.Settings[settingTags]),
		WebsiteRedirectLocation: optional(u.Settings[settingRedirect]),
	}
	if expires, err := http.ParseTime(u.Settings[settingExpires]); err == nil { // The SDK can send only a date.
		in.Expires = &expires
	}
	if u.Settings[settingBucketKey] != "" {
		in.BucketKeyEnabled = aws.Bool(true)
	}
	if in.SSEKMSKeyId == nil && u.config.KMSKey != "" {
		in.ServerSideEncryption, in.SSEKMSKeyId = types.ServerSideEncryptionAwsKms, &u.config.KMSKey
	}
	return in
}

func contentMD5(part *io.SectionReader) (*string, error) {
	sum, err := rest.MD5(part)
	return aws.String(base64.StdEncoding.EncodeToString(sum)), err
}

func (u upload) putWhole(ctx context.Context) (etag, versionID *string, err error) {
	in := u.putInput()
	if in.ContentMD5, err = contentMD5(u.Body); err != nil {
		return nil, nil, err
	}
	in.Body = io.NewSectionReader(u.Body, 0, u.Body.Size())
	out, err := u.client().PutObject(ctx, in)
	if broken, ok := errors.AsType[*net.OpError](err); ok && broken.Op != "dial" {
		// A store may hang up on a large body before its redirect has been read. A HEAD finds the region for the retry.
		_, _ = u.head(ctx, u.Key)
	}
	if err != nil {
		return nil, nil, err
	}
	return out.ETag, out.VersionId, nil
}

// copySource returns the escaped name of Start for a copy. It never holds a plus, which only some stores read as a
// space.
func (u upload) copySource() *string {
	return aws.String(
		strings.NewReplacer("+", "%20", "%2F",
			"/").Replace(url.QueryEscape(u.config.Bucket + "/" + *u.key(u.Start.Key))))
}

func (u upload) copy(ctx context.Context) (etag, versionID *string, err error) {
	if err := u.precheck(ctx, u.Key, u.When); err != nil {
		return nil, nil, err
	}
	d := u.putInput()
	out, err := u.client().CopyObject(ctx, &s3.CopyObjectInput{
		Bucket:                  d.Bucket,
		Key:                     d.Key,
		IfNoneMatch:             d.IfNoneMatch,
		IfMatch:                 d.IfMatch,
		CopySource:              u.copySource(),
		CopySourceIfMatch:       optional(u.Start.Version),
		MetadataDirective:       types.MetadataDirectiveReplace,
		CacheControl:            d.CacheControl,
		ContentDisposition:      d.ContentDisposition,
		ContentEncoding:         d.ContentEncoding,
		ContentLanguage:         d.ContentLanguage,
		ContentType:             d.ContentType,
		Metadata:                d.Metadata,
		StorageClass:            d.StorageClass,
		Expires:                 d.Expires,
		WebsiteRedirectLocation: d.WebsiteRedirectLocation,
		ServerSideEncryption:    d.ServerSideEncryption,
		SSEKMSKeyId:             d.SSEKMSKeyId,
		BucketKeyEnabled:        d.BucketKeyEnabled,
	})
	if err != nil {
		return nil, nil, err
	}
	if out.CopyObjectResult == nil {
		return nil, nil, errors.New("the store did not say how a copy ended")
	}
	return aws.String(`"` + strings.Trim(aws.ToString(out.CopyObjectResult.ETag), `"`) + `"`), out.VersionId, nil
}

// partSize returns the size of the upload's parts. With a Start, the size divides that object into whole parts, but for
// a few bytes.
func (u upload) partSize() int64 {
	if u.Start == nil {
		return rest.PartSize(u.Body, maxParts)
	}
	parts := (u.Start.Size + largestCopiedPart - 1) / largestCopiedPart
	return max(u.Start.Size/parts, (u.Body.Size()+maxParts-1)/maxParts)
}

// putParts sends a multipart upload with equal parts, which R2 demands. After any failure the whole upload starts over,
// which S3 demands after a conflict.
func (u upload) putParts(ctx context.Context) (etag, versionID *string, err error) {
	d := u.putInput()
	started, err := u.client().CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{
		Bucket:                  d.Bucket,
		Key:                     d.Key,
		Tagging:                 d.Tagging,
		CacheControl:            d.CacheControl,
		ContentDisposition:      d.ContentDisposition,
		ContentEncoding:         d.ContentEncoding,
		ContentLanguage:         d.ContentLanguage,
		ContentType:             d.ContentType,
		Metadata:                d.Metadata,
		StorageClass:            d.StorageClass,
		Expires:                 d.Expires,
		WebsiteRedirectLocation: d.WebsiteRedirectLocation,
		ServerSideEncryption:    d.ServerSideEncryption,
		SSEKMSKeyId:             d.SSEKMSKeyId,
		BucketKeyEnabled:        d.BucketKeyEnabled,
	})
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
			defer cancel()
			_ = u.Abort(ctx, u.Key, aws.ToString(started.UploadId)) // The upload's own failure matters more.
		}
	}()
	if u.Begun != nil {
		if err := u.Begun(aws.ToString(started.UploadId)); err != nil {
			return nil, nil, err
		}
	}

	parts, err := rest.SendParts(ctx, u.Body, u.partSize(),
		func(ctx context.Context, i int, part *io.SectionReader) (types.CompletedPart, error) {
			number := aws.Int32(int32(i + 1))
			etag, err := u.sendPart(ctx, started.UploadId, number, part)
			return types.CompletedPart{PartNumber: number, ETag: etag}, err
		})
	if err == nil && u.Start != nil { // The condition on each copied part may have been ignored.
		err = u.precheck(ctx, u.Start.Key, backends.Condition{Version: u.Start.Version})
	}
	if err == nil {
		err = u.precheck(ctx, u.Key, u.When)
	}
	if err != nil {
		return nil, nil, err
	}
	out, err := u.client().CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
		Bucket: d.Bucket, Key: d.Key, IfNoneMatch: d.IfNoneMatch, IfMatch: d.IfMatch,
		UploadId: started.UploadId, MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
	})
	if err != nil {
		return nil, nil, err
	}
	return out.ETag, out.VersionId, nil
}

// Abort is part of backends.Aborter.
func (b *Bucket) Abort(ctx context.Context, key, upload string) error {
	_, err := b.client().AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{
		Bucket: &b.config.Bucket, Key: b.key(key), UploadId: &upload,
	})
	if statusOf(err) == http.StatusNotFound {
		return nil
	}
	return b.classify(err)
}

// sendPart sends one part. The store copies a part that lies within Start, and any other is uploaded.
func (u upload) sendPart(
	ctx context.Context, id *string, number *int32, part *io.SectionReader,
) (etag *string, err error) {
	if _, from, n := part.Outer(); u.Start != nil && from+n <= u.Start.Size {
		out, err := u.client().UploadPartCopy(ctx, &s3.UploadPartCopyInput{
			Bucket:            &u.config.Bucket,
			Key:               u.key(u.Key),
			UploadId:          id,
			PartNumber:        number,
			CopySource:        u.copySource(),
			CopySourceIfMatch: optional(u.Start.Version),
			CopySourceRange:   aws.String(fmt.Sprintf("bytes=%d-%d", from, from+n-1)),
		})
		if err != nil {
			return nil, err
		}
		if out.CopyPartResult == nil {
			return nil, errors.New("the store did not say how a copy ended")
		}
		return out.CopyPartResult.ETag, nil
	}
	sum, err := contentMD5(part)
	if err != nil {
		return nil, err
	}
	out, err := u.client().UploadPart(ctx, &s3.UploadPartInput{
		Bucket: &u.config.Bucket, Key: u.key(u.Key), UploadId: id, PartNumber: number, Body: part, ContentMD5: sum,
	})
	if err != nil {
		return nil, err
	}
	return out.ETag, nil
}
