package azure

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime"
	"regexp"
	"time"
	"unicode"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

const (
	// blockIDBytes is the length of the block ids that Coppice makes. All ids in one blob must have the same length.
	blockIDBytes = 32
	// shortestBlockID is the shortest id that can be drawn at random without colliding with a racing writer's.
	shortestBlockID  = 8
	copyPollInterval = 200 * time.Millisecond
	largestBlobPut   = 5000 << 20
)

// upload is one put or copy.
type upload struct {
	backends.Write
	bucket   *Bucket
	client   *blockblob.Client
	scope    *blob.CPKScopeInfo
	tier     *blob.AccessTier
	headers  *blob.HTTPHeaders
	metadata map[string]*string
}

// writeResult is what Azure says of a blob that it has written.
type writeResult struct {
	etag      *azcore.ETag
	versionID *string
}

func conditions(when backends.Condition) *blob.AccessConditions {
	var c blob.ModifiedAccessConditions
	if when.Absent {
		c.IfNoneMatch = new(azcore.ETagAny)
	} else if when.Version != "" {
		c.IfMatch = new(azcore.ETag(when.Version))
	}
	return &blob.AccessConditions{ModifiedAccessConditions: &c}
}

func optional[T ~string](s T) *T {
	if s == "" {
		return nil
	}
	return &s
}

// Put is part of backends.Bucket.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	o, err := b.Write(ctx, backends.Write{Key: key, Body: body, When: when})
	return o.Version, err
}

// Write is part of backends.Origin.
func (b *Bucket) Write(ctx context.Context, w backends.Write) (o backends.Entry, err error) {
	name, isFolder := markerName(w.Key)
	if isFolder && w.When.Version != "" {
		name, err = b.blobNameOf(ctx, w.Key)
		if err != nil {
			return o, rest.Superseded(0, err)
		}
	}
	u := b.newUpload(name, w)
	if name != w.Key {
		u.metadata[folderFlag] = new("true")
	} else {
		delete(u.metadata, folderFlag)
	}
	done, err := u.send(ctx)
	// Data Lake takes no blocks for a file that its own API made, nor does a blob on which another tool has left
	// blocks.
	if bloberror.HasCode(err, "BlobOperationNotSupported", bloberror.InvalidBlobOrBlock) &&
		w.Body.Size() <= largestBlobPut {
		done, err = u.putWhole(ctx)
	}
	err = classify(err)
	if errors.Is(err, backends.ErrNotFound) && (w.When.Version != "" || w.Start != nil) {
		err = backends.ErrCondition
	}
	o.Object = backends.Object{Key: w.Key, Size: w.Body.Size(), Modified: time.Now(), Version: version(done.etag)}
	o.VersionID = value(done.versionID)
	return o, err
}

func (b *Bucket) newUpload(name string, w backends.Write) upload {
	h := w.Headers
	u := upload{
		Write: w, bucket: b, client: b.client.NewBlockBlobClient(b.config.Prefix + name),
		tier: optional(blob.AccessTier(w.Settings[settingTier])), metadata: map[string]*string{},
		headers: &blob.HTTPHeaders{
			BlobCacheControl:       optional(h.CacheControl),
			BlobContentDisposition: optional(h.ContentDisposition),
			BlobContentEncoding:    optional(h.ContentEncoding),
			BlobContentLanguage:    optional(h.ContentLanguage),
			BlobContentType:        optional(h.ContentType),
		},
	}
	for name, text := range w.Metadata {
		u.metadata[metadataName(name)] = new(mime.QEncoding.Encode("utf-8", text))
	}
	if scope := cmp.Or(w.Settings[settingScope], b.config.EncryptionScope); scope != "" {
		u.scope = &blob.CPKScopeInfo{EncryptionScope: &scope}
	}
	return u
}

var notInIdentifier = regexp.MustCompile(`\W`)

// metadataName returns a name that Azure accepts, which must be a C# identifier.
func metadataName(name string) string {
	if name == "" || unicode.IsDigit(rune(name[0])) {
		name = "_" + name
	}
	return notInIdentifier.ReplaceAllString(name, "_")
}

func (u upload) send(ctx context.Context) (writeResult, error) {
	inPlace := u.Start != nil && u.Start.Key == u.Key && u.Start.Version == u.When.Version
	changesMarker := u.metadata[folderFlag] != nil && u.When.Version != "" // Data Lake cannot replace a directory.
	switch {
	case u.IsCopy() && inPlace, changesMarker:
		out, err := u.client.SetMetadata(ctx, u.metadata, &blob.SetMetadataOptions{
			AccessConditions: conditions(u.When), CPKScopeInfo: u.scope,
		})
		return writeResult{out.ETag, out.VersionID}, err
	case u.IsCopy() && u.scope == nil: // A copy cannot be given an encryption scope.
		return u.copy(ctx)
	case inPlace:
		return u.extend(ctx)
	case u.Body.Size() > rest.LargestWholePut:
		return u.putBlocks(ctx, nil, u.Body)
	}
	return u.putWhole(ctx)
}

func (u upload) putWhole(ctx context.Context) (writeResult, error) {
	sum, err := rest.MD5(u.Body)
	if err != nil {
		return writeResult{}, err
	}
	out, err := u.client.Upload(ctx, streaming.NopCloser(io.NewSectionReader(u.Body, 0, u.Body.Size())),
		&blockblob.UploadOptions{
			TransactionalValidation: blob.TransferValidationTypeMD5(sum), AccessConditions: conditions(u.When),
			CPKScopeInfo: u.scope, Tier: u.tier, HTTPHeaders: u.headers, Metadata: u.metadata,
		})
	return writeResult{out.ETag, out.VersionID}, err
}

// copy copies Start, with its headers, and waits until the copy ends. Within one account it has nearly always ended by
// the time Azure answers.
func (u upload) copy(ctx context.Context) (writeResult, error) {
	out, err := u.client.StartCopyFromURL(ctx, u.bucket.blob(u.Start.Key).URL(), &blob.StartCopyFromURLOptions{
		SourceModifiedAccessConditions: &blob.SourceModifiedAccessConditions{
			SourceIfMatch: new(azcore.ETag(u.Start.Version)),
		},
		AccessConditions: conditions(u.When), Tier: u.tier, Metadata: u.metadata,
	})
	done, status := writeResult{out.ETag, out.VersionID}, value(out.CopyStatus)
	for err == nil && status == blob.CopyStatusTypePending {
		time.Sleep(copyPollInterval)
		var now blob.GetPropertiesResponse
		now, err = u.client.GetProperties(ctx, nil)
		if err == nil && value(now.CopyID) != value(out.CopyID) {
			return done, backends.ErrCondition
		}
		done, status = writeResult{now.ETag, now.VersionID}, value(now.CopyStatus)
	}
	if err == nil && status != blob.CopyStatusTypeSuccess {
		err = fmt.Errorf("the copy ended as %q", status)
	}
	return done, err
}

// extend appends blocks to those that the blob has. A blob that was uploaded in a single request has no blocks, so all
// of it is sent again.
func (u upload) extend(ctx context.Context) (writeResult, error) {
	out, err := u.client.GetBlockList(ctx, blockblob.BlockListTypeCommitted, nil)
	if err != nil {
		return writeResult{}, err
	}
	var ids []string
	var size int64
	for _, block := range out.CommittedBlocks {
		ids, size = append(ids, value(block.Name)), size+value(block.Size)
	}
	if size != u.Start.Size || len(ids) > blockblob.MaxBlocks/2 || idBytes(ids) < shortestBlockID {
		return u.putBlocks(ctx, nil, u.Body)
	}
	return u.putBlocks(ctx, ids, u.Tail())
}

func idBytes(ids []string) int {
	if len(ids) == 0 {
		return blockIDBytes
	}
	id, _ := base64.StdEncoding.DecodeString(ids[0])
	return len(id)
}

// putBlocks commits the blocks that are kept, and then those of body.
func (u upload) putBlocks(ctx context.Context, kept []string, body *io.SectionReader) (writeResult, error) {
	size := rest.PartSize(body, blockblob.MaxBlocks/2)
	ids, err := rest.SendParts(ctx, body, size,
		func(ctx context.Context, _ int, part *io.SectionReader) (string, error) {
			// Staged blocks belong to the key, so racing writers must not share ids.
			unique := make([]byte, idBytes(kept))
			_, _ = rand.Read(unique)
			id := base64.StdEncoding.EncodeToString(unique)
			sum, err := rest.MD5(part)
			if err == nil {
				_, err = u.client.StageBlock(ctx, id, streaming.NopCloser(part), &blockblob.StageBlockOptions{
					TransactionalValidation: blob.TransferValidationTypeMD5(sum), CPKScopeInfo: u.scope,
				})
			}
			return id, err
		})
	if err != nil {
		return writeResult{}, err
	}
	out, err := u.client.CommitBlockList(ctx, append(kept, ids...), &blockblob.CommitBlockListOptions{
		AccessConditions: conditions(u.When),
		CPKScopeInfo:     u.scope,
		Tier:             u.tier,
		HTTPHeaders:      u.headers,
		Metadata:         u.metadata,
	})
	return writeResult{out.ETag, out.VersionID}, err
}
