// Package gcs is a bucket on Google Cloud Storage. It uses the native API, because the one that
// speaks S3 ignores conditions on writes.
package gcs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/storage"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

// Config describes a bucket.
type Config struct {
	Bucket string
	Prefix string // empty, or ending in a slash
	// Endpoint replaces Google's. An endpoint without TLS is treated as an emulator, and gets no credentials.
	Endpoint string
	// KMSKey names the key to encrypt with. Without one, the bucket's own settings apply.
	KMSKey      string
	Credentials backends.Credentials
	// Anonymous sends requests with no credentials.
	Anonymous bool
	// RequesterPays bills requests to the Project, which defaults to GOOGLE_CLOUD_PROJECT.
	RequesterPays bool
	Project       string
}

// Bucket is a prefix of a GCS bucket.
type Bucket struct {
	client *storage.Client
	// xmlClient reads objects that are stored with gzip. The SDK cannot get their stored bytes through the JSON API.
	xmlClient   *storage.Client
	bucket, xml *storage.BucketHandle
	config      Config
}

// Open finds the credentials, and makes no request to the bucket.
func Open(ctx context.Context, c Config) (*Bucket, error) {
	options := []option.ClientOption{storage.WithDisabledClientMetrics()}
	if c.Endpoint != "" {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(c.Endpoint, "/")+"/storage/v1/"))
	}
	identity, err := c.identity()
	if err != nil {
		return nil, err
	}
	project, err := c.payingProject()
	if err != nil {
		return nil, err
	}
	options = append(options, identity...)
	client, err := connect(ctx, append(options, storage.WithJSONReads()))
	if err != nil {
		return nil, err
	}
	xml, err := connect(ctx, options)
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return &Bucket{
		client: client, xmlClient: xml, config: c,
		bucket: client.Bucket(c.Bucket).UserProject(project), xml: xml.Bucket(c.Bucket).UserProject(project),
	}, nil
}

// identity returns the options that choose the credentials. With none, the SDK finds the process's own.
func (c Config) identity() ([]option.ClientOption, error) {
	file := c.Credentials["GOOGLE_APPLICATION_CREDENTIALS"]
	switch {
	case c.Anonymous || strings.HasPrefix(c.Endpoint, "http://"):
		return []option.ClientOption{option.WithoutAuthentication()}, nil
	case c.Credentials == nil:
		return nil, nil
	case file == "":
		return nil, errors.New("the credentials must set GOOGLE_APPLICATION_CREDENTIALS to a file of credentials")
	}
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var described struct{ Type option.CredentialsType } // such as a service account, or a workload's identity
	if json.Unmarshal(content, &described) != nil {     // The parser's error may quote a secret.
		return nil, fmt.Errorf("%s is not the JSON of Google credentials", file)
	}
	return []option.ClientOption{option.WithAuthCredentialsJSON(described.Type, content)}, nil
}

// payingProject returns the project that is billed for requests, or "" if the bucket's owner is.
func (c Config) payingProject() (string, error) {
	if !c.RequesterPays {
		return "", nil
	}
	const name = "GOOGLE_CLOUD_PROJECT"
	project := cmp.Or(c.Project, c.Credentials[name])
	if c.Credentials == nil {
		project = cmp.Or(project, os.Getenv(name))
	}
	if project == "" {
		return "", errors.New("requester_pays needs a project to bill; add ?project=, or set " + name)
	}
	return project, nil
}

func connect(ctx context.Context, options []option.ClientOption) (*storage.Client, error) {
	client, err := storage.NewClient(context.WithoutCancel(ctx), options...)
	if err != nil {
		return nil, fmt.Errorf("%w: the server has no Google credentials; start it from a shell that has them, or "+
			"add ?anonymous=true for a public bucket (%w)", backends.ErrNoCredentials, err)
	}
	client.SetRetry(storage.WithPolicy(storage.RetryNever))
	return client, nil
}

// Close is part of backends.Bucket.
func (b *Bucket) Close() error { return errors.Join(b.client.Close(), b.xmlClient.Close()) }

func (b *Bucket) object(key string) *storage.ObjectHandle {
	return b.bucket.Object(b.config.Prefix + key)
}

func version(generation int64) backends.Version {
	return backends.Version(strconv.FormatInt(generation, 10))
}

func classify(err error) error {
	response, ok := errors.AsType[*googleapi.Error](err)
	switch {
	case errors.Is(err, storage.ErrBucketNotExist):
		return backends.ErrNoBucket
	case errors.Is(err, storage.ErrObjectNotExist):
		return backends.ErrNotFound
	case ok && response.Code == http.StatusBadRequest && strings.Contains(response.Error(), "requester pays"):
		return fmt.Errorf("%w: the requester pays; add ?requester_pays=true&project=", backends.ErrDenied)
	case ok && slices.ContainsFunc(response.Errors, isAboutObject):
		return fmt.Errorf("%w (HTTP %d %s)", backends.ErrObject, response.Code, response.Message)
	case ok:
		return rest.StatusError(response.Code, response.Message)
	}
	if refusal, ok := errors.AsType[*auth.Error](err); ok && refusal.Response != nil && !refusal.Temporary() {
		return fmt.Errorf("%w, and cannot be renewed (HTTP %d)", backends.ErrExpired, refusal.Response.StatusCode)
	}
	return rest.WithoutURL(err)
}

// isAboutObject goes by the reasons in https://cloud.google.com/storage/docs/json_api/v1/status-codes.
func isAboutObject(e googleapi.ErrorItem) bool {
	return slices.Contains([]string{
		"objectUnderActiveHold", "retentionPolicyNotMet", "resourceIsEncryptedWithCustomerEncryptionKey",
	}, e.Reason)
}

// Get is part of backends.Bucket.
func (b *Bucket) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	if len(p) == 0 {
		return b.head(ctx, key)
	}
	r, err := b.object(key).NewRangeReader(ctx, offset, int64(len(p)))
	if response, ok := errors.AsType[*googleapi.Error](err); ok &&
		response.Code == http.StatusRequestedRangeNotSatisfiable {
		o, err := b.head(ctx, key)
		if err != nil {
			return o, err
		}
		return o, rest.PastEnd(o, offset)
	}
	if err != nil {
		return backends.Object{}, classify(err)
	}
	o := backends.Object{
		Key: key, Size: r.Attrs.Size, Modified: r.Attrs.LastModified, Version: version(r.Attrs.Generation),
	}
	return o, rest.Fill(p[:o.Filled(offset, len(p))], r)
}

func (b *Bucket) head(ctx context.Context, key string) (backends.Object, error) {
	attrs, err := b.object(key).Attrs(ctx)
	if err != nil {
		return backends.Object{}, classify(err)
	}
	return backends.Object{Key: key, Size: attrs.Size, Modified: attrs.Updated, Version: version(attrs.Generation)}, nil
}

// Put is part of backends.Bucket.
func (b *Bucket) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	o, err := b.Write(ctx, backends.Write{Key: key, Body: body, When: when})
	return o.Version, err
}

// List is part of backends.Bucket.
func (b *Bucket) List(ctx context.Context, prefix string, from backends.Token, limit int) (backends.Page, error) {
	return rest.Objects(b.Browse(ctx, backends.Query{Prefix: prefix, Deep: true, From: from, Limit: limit}))
}

// Delete is part of backends.Bucket.
func (b *Bucket) Delete(ctx context.Context, key string) error { return b.Remove(ctx, key, "") }
