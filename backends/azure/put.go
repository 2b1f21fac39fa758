package azure

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// upload is one put.
type upload struct {
	client *blockblob.Client
	body   *io.SectionReader
	when   *blob.AccessConditions
	scope  *blob.CPKScopeInfo
}

// Put is part of backends.Bucket.
func (b *Bucket) Put(ctx context.Context, key string, body *io.SectionReader, when backends.Condition) (backends.Version, error) {
	var conditions blob.ModifiedAccessConditions
	if when.Absent {
		conditions.IfNoneMatch = new(azcore.ETagAny)
	} else if when.Version != "" {
		conditions.IfMatch = new(azcore.ETag(when.Version))
	}
	u := upload{
		client: b.client.NewBlockBlobClient(b.config.Prefix + key), body: body,
		when: &blob.AccessConditions{ModifiedAccessConditions: &conditions},
	}
	if b.config.EncryptionScope != "" {
		u.scope = &blob.CPKScopeInfo{EncryptionScope: &b.config.EncryptionScope}
	}
	send := u.whole
	if body.Size() > rest.LargestWholePut {
		send = u.inBlocks
	}
	etag, err := send(ctx)
	if err = sorted(err); errors.Is(err, backends.ErrNotFound) && when.Version != "" {
		err = backends.ErrCondition
	}
	return backends.Version(value(etag)), err
}

func (u upload) whole(ctx context.Context) (*azcore.ETag, error) {
	sum, err := rest.MD5(u.body)
	if err != nil {
		return nil, err
	}
	out, err := u.client.Upload(ctx, streaming.NopCloser(io.NewSectionReader(u.body, 0, u.body.Size())), &blockblob.UploadOptions{
		TransactionalValidation: blob.TransferValidationTypeMD5(sum), AccessConditions: u.when, CPKScopeInfo: u.scope,
	})
	return out.ETag, err
}

func (u upload) inBlocks(ctx context.Context) (*azcore.ETag, error) {
	unique := rand.Text() // staged blocks belong to the key, so racing writers must not share ids
	ids, err := rest.SendParts(ctx, u.body, blockblob.MaxBlocks, func(ctx context.Context, i int, part *io.SectionReader) (string, error) {
		id := base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%s%05d", unique, i))
		sum, err := rest.MD5(part)
		if err == nil {
			_, err = u.client.StageBlock(ctx, id, streaming.NopCloser(part), &blockblob.StageBlockOptions{
				TransactionalValidation: blob.TransferValidationTypeMD5(sum), CPKScopeInfo: u.scope,
			})
		}
		return id, err
	})
	if err != nil {
		return nil, err
	}
	out, err := u.client.CommitBlockList(ctx, ids, &blockblob.CommitBlockListOptions{AccessConditions: u.when, CPKScopeInfo: u.scope})
	return out.ETag, err
}
