package azure

import (
	"context"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/coppicefs/coppice/backends"
)

// Retention is part of backends.Versioned. The settings are the account's, which few credentials may read, so it goes
// by the answers to writes and deletes.
func (b *Bucket) Retention(context.Context) (backends.Retention, error) {
	return backends.Retention{
		Versions: b.versioned.Load(),
		VersionsRule: "allow the data action deleteBlobVersion, or give the account a lifecycle rule that deletes " +
			"previous versions",
		SoftDelete: b.softDeletes.Load(),
		SoftDeleteRule: "turn that off with: az storage account blob-service-properties update " +
			"--enable-delete-retention false",
	}, nil
}

// OldVersions is part of backends.Versioned.
func (b *Bucket) OldVersions(
	ctx context.Context, prefix string, from backends.Token,
) (page backends.VersionPage, err error) {
	out, err := b.client.NewListBlobsFlatPager(&container.ListBlobsFlatOptions{
		Prefix: new(b.config.Prefix + prefix), Marker: optional(string(from)),
		Include: container.ListBlobsInclude{Versions: true},
	}).NextPage(ctx)
	for _, item := range value(out.Segment).BlobItems {
		if item.VersionID != nil && !value(item.IsCurrentVersion) {
			page.Versions = append(page.Versions, backends.OldVersion{
				Key: strings.TrimPrefix(value(item.Name), b.config.Prefix), ID: *item.VersionID,
			})
		}
	}
	page.Next = backends.Token(value(out.NextMarker))
	return page, classify(err)
}

// DeleteVersion is part of backends.Versioned.
func (b *Bucket) DeleteVersion(ctx context.Context, v backends.OldVersion) error {
	client, err := b.blob(v.Key).WithVersionID(v.ID)
	if err == nil {
		_, err = client.Delete(ctx, nil)
	}
	return classify(err)
}
