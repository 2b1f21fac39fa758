// Package bucketurl opens a bucket of any provider from its URL:
//
//	file:///path
//	s3://bucket/prefix?region=&endpoint=&kms_key=&addressing=&anonymous=&requester_pays=
//	r2://bucket/prefix?account=&endpoint=
//	gs://bucket/prefix?endpoint=&kms_key=&anonymous=&requester_pays=&project=
//	azblob://container/prefix?endpoint=&kms_key=&anonymous=&account=
//
// A URL must hold no secret, and an error never repeats a part of a URL that might hold one.
package bucketurl

import (
	"cmp"
	"context"
	"net/url"
	"strings"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/azure"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/backends/gcs"
	"github.com/coppicefs/coppice/backends/s3"
	"github.com/coppicefs/coppice/internal/bucketspec"
)

// Open returns the bucket, wrapped for retries. It makes no request: use backends.Probe to test the bucket.
func Open(ctx context.Context, text string, policy backends.Policy) (*backends.Reliable, error) {
	o, err := OpenOrigin(ctx, text, nil, policy)
	if err != nil {
		return nil, err
	}
	return o.Reliable, nil
}

// OpenOrigin is like Open, but the result also has what a linked disk needs. If credentials is nil, it uses the
// process's own.
func OpenOrigin(
	ctx context.Context, text string, credentials backends.Credentials, policy backends.Policy,
) (*backends.ReliableOrigin, error) {
	u, query, err := bucketspec.Parse(text)
	if err != nil {
		return nil, err
	}
	lasting := context.WithoutCancel(ctx)
	return backends.OpenReliableOrigin(func() (backends.Origin, error) {
		return open(lasting, u, query, credentials)
	}, policy)
}

func open(
	ctx context.Context, u *url.URL, query url.Values, credentials backends.Credentials,
) (backends.Origin, error) {
	prefix, endpoint, key := strings.Trim(u.Path, "/"), query.Get("endpoint"), query.Get("kms_key")
	if prefix != "" {
		prefix += "/"
	}
	anonymous, requesterPays := query.Get("anonymous") == "true", query.Get("requester_pays") == "true"
	switch u.Scheme {
	case "file":
		return dir.Open(u.Path)
	case "gs":
		return gcs.Open(ctx, gcs.Config{
			Bucket: u.Host, Prefix: prefix, Endpoint: endpoint, KMSKey: key, Credentials: credentials,
			Anonymous: anonymous, RequesterPays: requesterPays, Project: query.Get("project"),
		})
	case "azblob":
		return azure.Open(azure.Config{
			Container: u.Host, Prefix: prefix, Endpoint: endpoint, EncryptionScope: key, Credentials: credentials,
			Anonymous: anonymous, Account: query.Get("account"),
		})
	case "s3":
		return s3.Open(ctx, s3.Config{
			Bucket:        u.Host,
			Prefix:        prefix,
			Endpoint:      endpoint,
			Region:        query.Get("region"),
			KMSKey:        key,
			Credentials:   credentials,
			Addressing:    query.Get("addressing"),
			Anonymous:     anonymous,
			RequesterPays: requesterPays,
		})
	}
	endpoint = cmp.Or(endpoint, "https://"+query.Get("account")+".r2.cloudflarestorage.com")
	return s3.Open(ctx, s3.Config{
		Bucket: u.Host, Prefix: prefix, Endpoint: endpoint, Region: "auto", Credentials: credentials,
	})
}
