package s3

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// These are the names of an object's Settings.
const (
	settingEncryption = "encryption"
	settingKey        = "key"
	settingBucketKey  = "bucket-key"
	settingClass      = "class"
	settingTags       = "tags"
	settingExpires    = "expires"
	settingRedirect   = "redirect"
)

// Browse is part of backends.Origin.
func (b *Bucket) Browse(ctx context.Context, q backends.Query) (page backends.Listing, err error) {
	in := &s3.ListObjectsV2Input{
		Bucket:            &b.config.Bucket,
		Prefix:            b.key(q.Prefix),
		ContinuationToken: optional(q.From),
		StartAfter:        b.startAfter(q),
		MaxKeys:           aws.Int32(int32(q.Limit)),
		EncodingType:      types.EncodingTypeUrl, // XML cannot hold every key.
	}
	if !q.Deep {
		in.Delimiter = aws.String("/")
	}
	out, err := b.client().ListObjectsV2(ctx, in)
	if err != nil {
		return page, b.classify(err)
	}
	page.Seekable = true
	add := func(key *string, e backends.Entry) {
		e.Key = aws.ToString(key)
		if out.EncodingType == types.EncodingTypeUrl && err == nil {
			e.Key, err = url.QueryUnescape(e.Key)
		}
		e.Key = strings.TrimPrefix(e.Key, b.config.Prefix)
		page.Entries = append(page.Entries, e)
	}
	for _, o := range out.Contents {
		add(o.Key, backends.Entry{
			Object: backends.Object{
				Size: aws.ToInt64(o.Size), Modified: aws.ToTime(o.LastModified), Version: version(o.ETag),
			},
		})
	}
	for _, folder := range out.CommonPrefixes {
		add(folder.Prefix, backends.Entry{Folder: true})
	}
	rest.Sort(page.Entries)
	if aws.ToBool(out.IsTruncated) {
		page.Next = backends.Token(aws.ToString(out.NextContinuationToken))
		if page.Next == "" {
			return page, fmt.Errorf("%w: the store cut a listing short and gave no way to go on", backends.ErrRefused)
		}
	}
	return page, err
}

func (b *Bucket) startAfter(q backends.Query) *string {
	if q.After == "" || q.From != "" {
		return nil
	}
	return b.key(q.After)
}

func version(etag *string) backends.Version { return backends.Version(aws.ToString(etag)) }

// Describe is part of backends.Origin.
func (b *Bucket) Describe(ctx context.Context, key string) (backends.Entry, error) {
	out, err := b.client().HeadObject(ctx, &s3.HeadObjectInput{Bucket: &b.config.Bucket, Key: b.key(key)})
	if err != nil {
		return backends.Entry{}, b.classifyHead(ctx, key, err)
	}
	p := &backends.Properties{
		Headers: backends.Headers{
			CacheControl: aws.ToString(out.CacheControl), ContentDisposition: aws.ToString(out.ContentDisposition),
			ContentEncoding: aws.ToString(out.ContentEncoding), ContentLanguage: aws.ToString(out.ContentLanguage),
			ContentType: aws.ToString(out.ContentType),
		},
		Metadata: out.Metadata,
		Settings: map[string]string{
			settingEncryption: string(out.ServerSideEncryption),
			settingKey:        aws.ToString(out.SSEKMSKeyId),
			settingExpires:    aws.ToString(out.ExpiresString),
			settingRedirect:   aws.ToString(out.WebsiteRedirectLocation),
		},
	}
	archival := out.StorageClass == types.StorageClassGlacier || out.StorageClass == types.StorageClassDeepArchive
	if !archival { // What replaces an archived object must be readable.
		p.Settings[settingClass] = string(out.StorageClass)
	}
	restored := strings.Contains(aws.ToString(out.Restore), `ongoing-request="false"`)
	if aws.ToBool(out.BucketKeyEnabled) {
		p.Settings[settingBucketKey] = "true"
	}
	if aws.ToInt32(out.TagCount) > 0 {
		p.Settings[settingTags], err = b.tags(ctx, key)
	}
	return backends.Entry{
		Object: backends.Object{
			Key:      key,
			Size:     aws.ToInt64(out.ContentLength),
			Modified: aws.ToTime(out.LastModified),
			Version:  version(out.ETag),
		},
		VersionID: aws.ToString(out.VersionId), Properties: p,
		Archived: archival && !restored || out.ArchiveStatus != "",
	}, err
}

func (b *Bucket) tags(ctx context.Context, key string) (string, error) {
	out, err := b.client().GetObjectTagging(ctx, &s3.GetObjectTaggingInput{Bucket: &b.config.Bucket, Key: b.key(key)})
	err = b.classify(err)
	if errors.Is(err, backends.ErrDenied) && b.config.Anonymous { // Nothing will be written, so they are not needed.
		return "", nil
	}
	if err != nil {
		return "", err
	}
	tags := url.Values{}
	for _, tag := range out.TagSet {
		tags.Set(aws.ToString(tag.Key), aws.ToString(tag.Value))
	}
	return tags.Encode(), nil
}

// Read is part of backends.Origin. It names an old version only when it must, since that takes another permission.
func (b *Bucket) Read(ctx context.Context, o backends.Entry, offset int64, p []byte) error {
	_, err := b.read(ctx, o, "", offset, p)
	if !errors.Is(err, backends.ErrCondition) {
		return err
	}
	id, oldErr := b.versionIDOf(ctx, o)
	if oldErr == nil {
		_, oldErr = b.read(ctx, o, id, offset, p)
	}
	if !backends.Permanent(oldErr) {
		return oldErr
	}
	return err
}

// Fetch is part of backends.Fetcher.
func (b *Bucket) Fetch(ctx context.Context, o backends.Entry, p []byte) (backends.Entry, error) {
	out, err := b.read(ctx, o, "", 0, p)
	if err != nil {
		return backends.Entry{}, err
	}
	o.Modified, o.VersionID = aws.ToTime(out.LastModified), aws.ToString(out.VersionId)
	o.Properties = &backends.Properties{
		Headers: backends.Headers{
			CacheControl: aws.ToString(out.CacheControl), ContentDisposition: aws.ToString(out.ContentDisposition),
			ContentEncoding: aws.ToString(out.ContentEncoding), ContentLanguage: aws.ToString(out.ContentLanguage),
			ContentType: aws.ToString(out.ContentType),
		},
		Metadata: out.Metadata,
	}
	return o, nil
}

// read also returns the answer, whose body it has closed.
func (b *Bucket) read(
	ctx context.Context, o backends.Entry, versionID string, offset int64, p []byte,
) (*s3.GetObjectOutput, error) {
	out, err := b.client().GetObject(ctx, &s3.GetObjectInput{
		Bucket: &b.config.Bucket, Key: b.key(o.Key), IfMatch: optional(o.Version), VersionId: optional(versionID),
		Range: aws.String(fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(p))-1)),
	})
	if err != nil {
		return nil, rest.Superseded(statusOf(err), b.classifyRead(err))
	}
	size, err := rest.WholeSize(aws.ToString(out.ContentRange), aws.ToInt64(out.ContentLength), offset)
	if err == nil && (version(out.ETag) != o.Version || size != o.Size) {
		err = backends.ErrCondition
	}
	if err != nil {
		return nil, errors.Join(err, out.Body.Close())
	}
	return out, rest.Fill(p, out.Body)
}

// Remove is part of backends.Origin.
func (b *Bucket) Remove(ctx context.Context, key string, version backends.Version) error {
	in := &s3.DeleteObjectInput{Bucket: &b.config.Bucket, Key: b.key(key)}
	if b.amazon { // Other stores ignore If-Match on a delete, or refuse it.
		in.IfMatch = optional(version)
	}
	_, err := b.client().DeleteObject(ctx, in)
	err = b.classify(err)
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}
