package s3

import (
	"context"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/coppicefs/coppice/backends"
)

const versionsRule = "allow s3:ListBucketVersions and s3:DeleteObjectVersion, or give the prefix a lifecycle rule " +
	"with NoncurrentVersionExpiration and ExpiredObjectDeleteMarker"

// noteVersion takes the version id in the answer to a write.
func (b *Bucket) noteVersion(id *string) {
	if id := aws.ToString(id); id != "" && id != "null" {
		b.versioned.Store(true)
	}
}

// Retention is part of backends.Versioned. Credentials that may not read the setting still see the ids of versions.
func (b *Bucket) Retention(ctx context.Context) (backends.Retention, error) {
	out, err := b.client().GetBucketVersioning(ctx, &s3.GetBucketVersioningInput{Bucket: &b.config.Bucket})
	if err == nil {
		return backends.Retention{Versions: out.Status != "", VersionsRule: versionsRule}, nil
	}
	if err := b.classify(err); !backends.Permanent(err) {
		return backends.Retention{}, err
	}
	return backends.Retention{Versions: b.versioned.Load(), VersionsRule: versionsRule}, nil
}

// OldVersions is part of backends.Versioned. Its token is a version's id, a space, and that version's key.
func (b *Bucket) OldVersions(
	ctx context.Context, prefix string, from backends.Token,
) (page backends.VersionPage, err error) {
	afterID, afterKey, _ := strings.Cut(string(from), " ")
	out, err := b.client().ListObjectVersions(ctx, &s3.ListObjectVersionsInput{
		Bucket: &b.config.Bucket, Prefix: b.key(prefix), KeyMarker: optional(afterKey),
		VersionIdMarker: optional(afterID), EncodingType: types.EncodingTypeUrl,
	})
	if err != nil {
		return page, b.classify(err)
	}
	decode := func(key *string) string {
		decoded := aws.ToString(key)
		if out.EncodingType == types.EncodingTypeUrl && err == nil {
			decoded, err = url.QueryUnescape(decoded)
		}
		return decoded
	}
	add := func(key, id *string, v backends.OldVersion) {
		v.Key, v.ID = strings.TrimPrefix(decode(key), b.config.Prefix), aws.ToString(id)
		page.Versions = append(page.Versions, v)
	}
	for _, v := range out.Versions {
		if v.IsLatest != nil && !*v.IsLatest && v.VersionId != nil {
			add(v.Key, v.VersionId, backends.OldVersion{})
		}
	}
	for _, marker := range out.DeleteMarkers {
		if marker.VersionId != nil {
			add(marker.Key, marker.VersionId, backends.OldVersion{Marker: true})
		}
	}
	if aws.ToBool(out.IsTruncated) {
		page.Next = backends.Token(aws.ToString(out.NextVersionIdMarker) + " " + decode(out.NextKeyMarker))
	}
	return page, err
}

// DeleteVersion is part of backends.Versioned.
func (b *Bucket) DeleteVersion(ctx context.Context, v backends.OldVersion) error {
	_, err := b.client().DeleteObject(ctx, &s3.DeleteObjectInput{
		Bucket: &b.config.Bucket, Key: b.key(v.Key), VersionId: &v.ID,
	})
	return b.classify(err)
}

// versionIDOf returns the id of an object that has been replaced. A listing gives none, so it may have to be looked for
// among the key's latest versions.
func (b *Bucket) versionIDOf(ctx context.Context, o backends.Entry) (string, error) {
	if o.VersionID != "" {
		return o.VersionID, nil
	}
	out, err := b.client().ListObjectVersions(ctx, &s3.ListObjectVersionsInput{
		Bucket: &b.config.Bucket, Prefix: b.key(o.Key), EncodingType: types.EncodingTypeUrl,
	})
	if err != nil {
		return "", b.classify(err)
	}
	for _, v := range out.Versions { // The key's own come first, so a longer key's are reached only if none matches.
		if version(v.ETag) == o.Version && v.VersionId != nil {
			return *v.VersionId, nil
		}
	}
	return "", backends.ErrCondition
}
