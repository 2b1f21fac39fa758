// Package azure stores objects in a container of Azure Blob Storage.
package azure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// Config describes a container.
type Config struct {
	Container string
	Prefix    string // empty, or ending in a slash
	// Endpoint is the account's URL. The default is Azure's, for AZURE_STORAGE_ACCOUNT.
	Endpoint string
	// EncryptionScope names the scope, and so the key, to encrypt with. Without one, the
	// container's own settings apply.
	EncryptionScope string
	Credentials     backends.Credentials
}

// Bucket is a prefix of a container.
type Bucket struct {
	client *container.Client
	config Config
}

// Open returns a Bucket, and makes no request. It uses AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with
// AZURE_STORAGE_KEY, or else the SDK's default credential.
func Open(c Config) (*Bucket, error) {
	client, err := connect(c)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backends.ErrDenied, err)
	}
	return &Bucket{client, c}, nil
}

func connect(c Config) (*container.Client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 64
	transport.DisableCompression = true // Otherwise a blob that is stored with gzip would be unpacked.
	options := &container.ClientOptions{ClientOptions: azcore.ClientOptions{
		Retry:     policy.RetryOptions{MaxRetries: -1},
		Telemetry: policy.TelemetryOptions{Disabled: true},
		Transport: &http.Client{Transport: transport},
	}}
	variable := os.Getenv
	if c.Credentials != nil {
		variable = func(name string) string { return c.Credentials[name] }
	}
	if connection := variable("AZURE_STORAGE_CONNECTION_STRING"); connection != "" {
		if c.Endpoint != "" {
			connection = strings.TrimRight(connection, ";") + ";BlobEndpoint=" + c.Endpoint
		}
		return container.NewClientFromConnectionString(connection, c.Container, options)
	}
	account, key := variable("AZURE_STORAGE_ACCOUNT"), variable("AZURE_STORAGE_KEY")
	if account == "" && (c.Endpoint == "" || key != "") {
		return nil, errors.New("set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING")
	}
	address := strings.TrimSuffix(cmp.Or(c.Endpoint, "https://"+account+".blob.core.windows.net"), "/") +
		"/" + c.Container
	if key != "" {
		credential, err := container.NewSharedKeyCredential(account, key)
		if err != nil {
			return nil, errors.New("AZURE_STORAGE_KEY is not base64")
		}
		return container.NewClientWithSharedKeyCredential(address, credential, options)
	}
	if c.Credentials != nil {
		return nil, errors.New("the credentials must set AZURE_STORAGE_KEY, or AZURE_STORAGE_CONNECTION_STRING")
	}
	credential, err := azidentity.NewDefaultAzureCredential(nil)
	if err != nil {
		return nil, err
	}
	return container.NewClient(address, credential, options)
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

func classify(err error) error {
	response, ok := errors.AsType[*azcore.ResponseError](err)
	switch {
	case !ok:
		return rest.WithoutURL(err)
	case bloberror.HasCode(err, bloberror.ContainerNotFound):
		return backends.ErrNoBucket
	case bloberror.HasCode(err, bloberror.BlobAlreadyExists): // Azure answers 409 where other stores answer 412.
		return backends.ErrCondition
	case bloberror.HasCode(err, bloberror.MD5Mismatch, bloberror.InvalidBlockList):
		return fmt.Errorf("the store failed (%s)", response.ErrorCode) // Another attempt may work.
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
