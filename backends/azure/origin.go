package azure

import (
	"context"
	"errors"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

const (
	// These are the names of a blob's Settings.
	settingScope = "scope"
	settingTier  = "tier"

	// folderFlag is the metadata by which Azure's own tools make a blob "a" the marker of the folder "a/".
	folderFlag = "hdi_isfolder"
)

// Browse is part of backends.Origin.
func (b *Bucket) Browse(ctx context.Context, q backends.Query) (page backends.Listing, err error) {
	blobs, folders, next, err := b.browse(ctx, q)
	for _, folder := range folders {
		page.Entries = append(page.Entries, folderEntry(strings.TrimPrefix(value(folder.Name), b.config.Prefix)))
	}
	for _, item := range blobs {
		p := value(item.Properties)
		e := backends.Entry{
			Object: backends.Object{
				Key:      strings.TrimPrefix(value(item.Name), b.config.Prefix),
				Size:     value(p.ContentLength),
				Modified: value(p.LastModified),
				Version:  version(p.ETag),
			},
			VersionID: value(item.VersionID),
			Archived:  value(p.AccessTier) == blob.AccessTierArchive,
			Properties: &backends.Properties{Metadata: metadataOf(item.Metadata), Headers: backends.Headers{
				CacheControl:       value(p.CacheControl),
				ContentDisposition: value(p.ContentDisposition),
				ContentEncoding:    value(p.ContentEncoding),
				ContentLanguage:    value(p.ContentLanguage),
				ContentType:        value(p.ContentType),
			}},
		}
		if marksFolder(e) && q.Deep {
			e.Key += "/"
		} else if marksFolder(e) {
			e = folderEntry(e.Key + "/")
		}
		page.Entries = append(page.Entries, e)
	}
	rest.Sort(page.Entries)
	page.Next = backends.Token(value(next))
	return page, classify(err)
}

func (b *Bucket) browse(
	ctx context.Context, q backends.Query,
) ([]*container.BlobItem, []*container.BlobPrefix, *string, error) {
	prefix, limit, marker := new(b.config.Prefix+q.Prefix), new(int32(q.Limit)), optional(string(q.From))
	include := container.ListBlobsInclude{Metadata: true}
	if q.Deep {
		options := &container.ListBlobsFlatOptions{Prefix: prefix, MaxResults: limit, Marker: marker, Include: include}
		out, err := b.client.NewListBlobsFlatPager(options).NextPage(ctx)
		return value(out.Segment).BlobItems, nil, out.NextMarker, err
	}
	options := &container.ListBlobsHierarchyOptions{Prefix: prefix, MaxResults: limit, Marker: marker, Include: include}
	out, err := b.client.NewListBlobsHierarchyPager("/", options).NextPage(ctx)
	return value(out.Segment).BlobItems, value(out.Segment).BlobPrefixes, out.NextMarker, err
}

func folderEntry(key string) backends.Entry {
	return backends.Entry{Object: backends.Object{Key: key}, Folder: true}
}

func marksFolder(e backends.Entry) bool {
	return strings.EqualFold(e.Properties.Metadata[folderFlag], "true") && !strings.HasSuffix(e.Key, "/")
}

// version returns an ETag with its quotes, which a listing leaves out.
func version(etag *azcore.ETag) backends.Version {
	return backends.Version(`"` + strings.Trim(string(value(etag)), `"`) + `"`)
}

// metadataOf returns metadata with lower-case names, since HTTP headers lose the original case and Azure ignores it.
func metadataOf(m map[string]*string) map[string]string {
	metadata := make(map[string]string, len(m))
	for name, text := range m {
		metadata[strings.ToLower(name)] = value(text)
	}
	return metadata
}

// Describe is part of backends.Origin.
func (b *Bucket) Describe(ctx context.Context, key string) (backends.Entry, error) {
	e, err := b.find(ctx, key)
	e.Key = key
	return e, err
}

// find returns the blob that stands for a key, under its own name. A folder's marker is a blob with the folder's name
// and folderFlag. An account without Data Lake's hierarchy may have one whose name ends in a slash instead.
func (b *Bucket) find(ctx context.Context, key string) (backends.Entry, error) {
	name, isFolder := markerName(key)
	e, err := b.describe(ctx, name)
	if err == nil && marksFolder(e) != isFolder {
		err = backends.ErrNotFound
	}
	if !isFolder || !errors.Is(err, backends.ErrNotFound) {
		return e, err
	}
	e, err = b.describe(ctx, key)
	if errors.Is(err, backends.ErrRefused) && !errors.Is(err, backends.ErrObject) { // Data Lake has no such names.
		return e, backends.ErrNotFound
	}
	return e, err
}

// markerName returns the name of the blob that a new object with a key gets, and whether that marks a folder.
func markerName(key string) (name string, isFolder bool) {
	if name, found := strings.CutSuffix(key, "/"); found && name != "" {
		return name, true
	}
	return key, false
}

// blobNameOf returns the name of the blob that stands for a key. It fails with ErrNotFound only for a folder.
func (b *Bucket) blobNameOf(ctx context.Context, key string) (string, error) {
	if _, isFolder := markerName(key); !isFolder {
		return key, nil
	}
	e, err := b.find(ctx, key)
	return e.Key, err
}

var errStillCopying = errors.New("the store is still copying the blob")

func (b *Bucket) describe(ctx context.Context, name string) (backends.Entry, error) {
	out, err := b.blob(name).GetProperties(ctx, nil)
	if err != nil {
		return backends.Entry{}, classify(err)
	}
	if value(out.CopyStatus) == blob.CopyStatusTypePending {
		return backends.Entry{}, errStillCopying
	}
	p := &backends.Properties{
		Headers: backends.Headers{
			CacheControl:       value(out.CacheControl),
			ContentDisposition: value(out.ContentDisposition),
			ContentEncoding:    value(out.ContentEncoding),
			ContentLanguage:    value(out.ContentLanguage),
			ContentType:        value(out.ContentType),
		},
		Metadata: metadataOf(out.Metadata), Settings: map[string]string{settingScope: value(out.EncryptionScope)},
	}
	archived := value(out.AccessTier) == string(blob.AccessTierArchive)
	if !value(out.AccessTierInferred) && !archived { // What replaces an archived blob must be readable.
		p.Settings[settingTier] = value(out.AccessTier)
	}
	if status := value(out.CopyStatus); status == blob.CopyStatusTypeFailed || status == blob.CopyStatusTypeAborted {
		clear(p.Metadata) // The copy left an empty blob, which the metadata does not describe.
	}
	return backends.Entry{
		Object: backends.Object{
			Key: name, Size: value(out.ContentLength), Modified: value(out.LastModified), Version: version(out.ETag),
		},
		VersionID: value(out.VersionID), Archived: archived, Properties: p,
	}, nil
}

// Read is part of backends.Origin.
func (b *Bucket) Read(ctx context.Context, o backends.Entry, offset int64, p []byte) error {
	err := read(ctx, b.blob(o.Key), o, offset, p)
	if !errors.Is(err, backends.ErrCondition) || o.VersionID == "" {
		return err
	}
	client, versionErr := b.blob(o.Key).WithVersionID(o.VersionID)
	if versionErr != nil {
		return versionErr
	}
	if old := read(ctx, client, o, offset, p); !backends.Permanent(old) {
		return old
	}
	return err
}

func read(ctx context.Context, client *blob.Client, o backends.Entry, offset int64, p []byte) error {
	out, err := client.DownloadStream(ctx, &blob.DownloadStreamOptions{
		Range:            blob.HTTPRange{Offset: offset, Count: int64(len(p))},
		AccessConditions: conditions(backends.Condition{Version: o.Version}),
	})
	if err != nil {
		return rest.Superseded(statusOf(err), classify(err))
	}
	_, err = rest.WholeSize(value(out.ContentRange), value(out.ContentLength), offset)
	if err == nil && version(out.ETag) != o.Version {
		err = backends.ErrCondition
	}
	if err != nil {
		return errors.Join(err, out.Body.Close())
	}
	return rest.Fill(p, out.Body)
}

// Remove is part of backends.Origin.
func (b *Bucket) Remove(ctx context.Context, key string, version backends.Version) error {
	name, err := b.blobNameOf(ctx, key)
	if err == nil {
		_, err = b.blob(name).Delete(ctx, &blob.DeleteOptions{
			AccessConditions: conditions(backends.Condition{Version: version}),
		})
	}
	err = classify(err)
	if errors.Is(err, backends.ErrCondition) { // Azure gives the same answer for a missing blob.
		if _, describeErr := b.describe(ctx, name); describeErr != nil {
			err = describeErr
		}
	}
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}
