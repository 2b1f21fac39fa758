// Package azure stores objects in a container of Azure Blob Storage.
package azure

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// apiVersion is the oldest that has all that this package uses. Some accounts refuse the SDK's own, which is the newest
// (Azure/azure-sdk-for-go#27543).
const apiVersion = "2021-12-02"

// Config describes a container.
type Config struct {
	Container string
	Prefix    string // empty, or ending in a slash
	// Account defaults to AZURE_STORAGE_ACCOUNT.
	Account string
	// Endpoint is the account's URL. The default is Azure's.
	Endpoint string
	// EncryptionScope names the scope, and so the key, to encrypt with. Without one, the
	// container's own settings apply.
	EncryptionScope string
	Credentials     backends.Credentials
	// Anonymous sends requests with no credentials.
	Anonymous bool
}

// Bucket is a prefix of a container.
type Bucket struct {
	client *container.Client
	config Config
	// These are learnt from the store's answers.
	versioned, softDeletes atomic.Bool
}

// Open returns a Bucket, and makes no request.
func Open(c Config) (*Bucket, error) {
	b := &Bucket{config: c}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = rest.IdleConnections, rest.IdleConnections
	transport.DisableCompression = true // Otherwise a blob that is stored with gzip would be unpacked.
	var err error
	b.client, err = c.connect(&container.ClientOptions{ClientOptions: azcore.ClientOptions{
		Retry:           policy.RetryOptions{MaxRetries: -1},
		Telemetry:       policy.TelemetryOptions{Disabled: true},
		Transport:       &http.Client{Transport: transport},
		PerCallPolicies: []policy.Policy{(*exchange)(b)},
	}})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backends.ErrDenied, err)
	}
	return b, nil
}

// exchange is a policy.Policy that sets each request's version, and learns from each answer.
type exchange Bucket

func (e *exchange) Do(request *policy.Request) (*http.Response, error) {
	request.Raw().Header["x-ms-version"] = []string{apiVersion} //nolint:staticcheck // The SDK uses this spelling.
	response, err := request.Next()
	if err != nil {
		return response, err
	}
	if response.Header.Get("X-Ms-Version-Id") != "" {
		e.versioned.Store(true)
	}
	if response.Header.Get("X-Ms-Delete-Type-Permanent") == "false" {
		e.softDeletes.Store(true)
	}
	return response, nil
}

// Close is part of backends.Bucket.
func (*Bucket) Close() error { return nil }

func (b *Bucket) blob(key string) *blob.Client { return b.client.NewBlobClient(b.config.Prefix + key) }

func value[T any](p *T) (v T) {
	if p != nil {
		v = *p
	}
	return v
}

func statusOf(err error) int {
	if response, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return response.StatusCode
	}
	return 0
}

// classify goes by https://learn.microsoft.com/rest/api/storageservices/blob-service-error-codes. Most of its 409s and
// 412s are about a blob that is leased, immutable, archived or of another type, and so are lasting.
func classify(err error) error {
	if refusal, ok := errors.AsType[*azidentity.AuthenticationFailedError](err); ok && refusal.RawResponse != nil &&
		refusal.RawResponse.StatusCode < http.StatusInternalServerError {
		return fmt.Errorf("%w: Azure refused the server's identity (HTTP %d)", backends.ErrDenied,
			refusal.RawResponse.StatusCode)
	}
	if known, ok := errors.AsType[credentialsError](err); ok {
		return known.error
	}
	response, ok := errors.AsType[*azcore.ResponseError](err)
	switch {
	case !ok:
		return rest.WithoutURL(err)
	case bloberror.HasCode(err, bloberror.ContainerNotFound):
		return backends.ErrNoBucket
	case bloberror.HasCode(err, bloberror.BlobAlreadyExists, bloberror.ConditionNotMet,
		bloberror.SourceConditionNotMet, bloberror.TargetConditionNotMet):
		return backends.ErrCondition
	case bloberror.HasCode(err, bloberror.MD5Mismatch, bloberror.InvalidBlockList, bloberror.PendingCopyOperation):
		return fmt.Errorf("the store failed (%s)", response.ErrorCode) // Another attempt may work.
	case bloberror.HasCode(err, bloberror.BlobArchived, bloberror.BlobBeingRehydrated):
		return fmt.Errorf("%w: it is archived; restore it first", backends.ErrObject)
	case response.StatusCode == http.StatusConflict, response.StatusCode == http.StatusPreconditionFailed &&
		response.ErrorCode != "" && !bloberror.HasCode(err, bloberror.CannotVerifyCopySource):
		return fmt.Errorf("%w (%s)", backends.ErrObject, response.ErrorCode)
	}
	return rest.StatusError(response.StatusCode, response.ErrorCode)
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	out, err := b.blob(key).DownloadStream(ctx, &blob.DownloadStreamOptions{
		Range: blob.HTTPRange{Offset: offset, Count: int64(len(p))},
	})
	if bloberror.HasCode(err, bloberror.InvalidRange) {
		o, err := b.head(ctx, key)
		if err != nil {
			return o, err
		}
		return o, rest.PastEnd(o, offset)
	}
	if err != nil {
		return backends.Object{}, classify(err)
	}
	o := backends.Object{Key: key, Modified: value(out.LastModified), Version: backends.Version(value(out.ETag))}
	if o.Size, err = rest.WholeSize(value(out.ContentRange), value(out.ContentLength), offset); err != nil {
		return o, errors.Join(err, out.Body.Close())
	}
	return o, rest.Fill(p[:o.Filled(offset, len(p))], out.Body)
}

func (b *Bucket) head(ctx context.Context, key string) (backends.Object, error) {
	out, err := b.blob(key).GetProperties(ctx, nil)
	return backends.Object{
		Key:      key,
		Size:     value(out.ContentLength),
		Modified: value(out.LastModified),
		Version:  backends.Version(value(out.ETag)),
	}, classify(err)
}

// List is part of backends.Bucket.
func (b *Bucket) List(ctx context.Context, prefix string, from backends.Token, limit int) (backends.Page, error) {
	return rest.Objects(b.Browse(ctx, backends.Query{Prefix: prefix, Deep: true, From: from, Limit: limit}))
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(ctx context.Context, key string) error { return b.Remove(ctx, key, "") }
