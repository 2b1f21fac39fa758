package gcs

import (
	"context"

	"cloud.google.com/go/storage"
	"google.golang.org/api/iterator"

	"github.com/coppicefs/coppice/backends"
)

const (
	versionsRule = "allow storage.objects.list and storage.objects.delete, or give the bucket a lifecycle rule that " +
		"deletes noncurrent versions"
	softDeleteRule = "turn that off with: gcloud storage buckets update gs://BUCKET --clear-soft-delete"
)

// Retention is part of backends.Versioned. If the credentials may not read the bucket's settings, it assumes that there
// may be versions, and that soft delete is on, as it is by default.
func (b *Bucket) Retention(ctx context.Context) (backends.Retention, error) {
	r := backends.Retention{VersionsRule: versionsRule, SoftDeleteRule: softDeleteRule}
	attrs, err := b.bucket.Attrs(ctx)
	err = classify(err)
	if backends.Permanent(err) {
		r.Versions, r.SoftDelete = true, true
		r.SoftDeleteRule += " (that is the default, which storage.buckets.get would let Coppice check)"
		return r, nil
	}
	if err != nil {
		return r, err
	}
	r.Versions = attrs.VersioningEnabled
	if policy := attrs.SoftDeletePolicy; policy != nil {
		r.SoftDelete, r.SoftDeleteTime = policy.RetentionDuration > 0, policy.RetentionDuration
	}
	return r, nil
}

// OldVersions is part of backends.Versioned.
func (b *Bucket) OldVersions(
	ctx context.Context, prefix string, from backends.Token,
) (page backends.VersionPage, err error) {
	const pageSize = 1000
	query := &storage.Query{Prefix: b.config.Prefix + prefix, Versions: true, Projection: storage.ProjectionNoACL}
	var found []*storage.ObjectAttrs
	next, err := iterator.NewPager(b.bucket.Objects(ctx, query), pageSize, string(from)).NextPage(&found)
	for _, o := range found {
		if e := b.entry(o); !o.Deleted.IsZero() {
			page.Versions = append(page.Versions, backends.OldVersion{Key: e.Key, ID: string(e.Version)})
		}
	}
	page.Next = backends.Token(next)
	return page, classify(err)
}

// DeleteVersion is part of backends.Versioned.
func (b *Bucket) DeleteVersion(ctx context.Context, v backends.OldVersion) error {
	return classify(b.object(v.Key).Generation(generation(backends.Version(v.ID))).Delete(ctx))
}
