//go:build e2e

package e2e

import (
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"cloud.google.com/go/storage"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
	"google.golang.org/api/iterator"
	"google.golang.org/api/option"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// outsider reaches the emulator's bucket with the provider's own SDK, and nothing of ours.
type outsider interface {
	put(key string, o plain)
	get(key string) plain
	keys(prefix string) []string
}

type plain struct {
	content, contentType, encoding string
	metadata                       map[string]string
}

// store is an emulator of a provider's object store. Coppice reaches it through the proxy.
type store struct {
	outsider
	scheme, path string
	proxy        *launch.Proxy
}

func (s store) url(prefix string) string {
	return s.scheme + "://bucket/" + prefix + "?endpoint=" + s.proxy.URL + s.path
}

func startStore(t *testing.T, emulator func(*testing.T) string) store {
	bucket := must(url.Parse(emulator(t)))
	endpoint := must(url.Parse(bucket.Query().Get("endpoint")))
	s := store{scheme: bucket.Scheme, path: endpoint.Path, proxy: launch.NewProxy(endpoint.Host)}
	t.Cleanup(s.proxy.Close)
	switch bucket.Scheme {
	case "s3":
		s.outsider = s3Outsider{
			t, launch.S3Client(endpoint.String(), launch.MinIOUser, launch.MinIOPassword, http.DefaultClient),
		}
	case "gs":
		client := must(storage.NewClient(t.Context(), option.WithEndpoint(endpoint.String()+"/storage/v1/"),
			option.WithoutAuthentication(),
			storage.WithDisabledClientMetrics(), storage.WithJSONReads()))
		s.outsider = gcsOutsider{t, client.Bucket("bucket")}
	default:
		key := must(
			container.NewSharedKeyCredential(os.Getenv("AZURE_STORAGE_ACCOUNT"), os.Getenv("AZURE_STORAGE_KEY")))
		s.outsider = azureOutsider{
			t, must(container.NewClientWithSharedKeyCredential(endpoint.String()+"/bucket", key, forAzurite)),
		}
	}
	return s
}

func readAndClose(body io.ReadCloser) string {
	defer body.Close()
	return string(must(io.ReadAll(body)))
}

func orNil(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

type s3Outsider struct {
	t *testing.T
	*s3.Client
}

func (s s3Outsider) put(key string, o plain) {
	must(s.PutObject(s.t.Context(), &s3.PutObjectInput{
		Bucket:          new("bucket"),
		Key:             &key,
		Body:            strings.NewReader(o.content),
		ContentType:     orNil(o.contentType),
		ContentEncoding: orNil(o.encoding),
		Metadata:        o.metadata,
	}))
}

func (s s3Outsider) get(key string) plain {
	out := must(s.GetObject(s.t.Context(), &s3.GetObjectInput{Bucket: new("bucket"), Key: &key}))
	return plain{readAndClose(out.Body), aws.ToString(out.ContentType), aws.ToString(out.ContentEncoding), out.Metadata}
}

func (s s3Outsider) keys(prefix string) (keys []string) {
	for pages := s3.NewListObjectsV2Paginator(s, &s3.ListObjectsV2Input{
		Bucket: new("bucket"), Prefix: &prefix, EncodingType: "url",
	}); pages.HasMorePages(); {
		for _, o := range must(pages.NextPage(s.t.Context())).Contents {
			keys = append(keys, must(url.QueryUnescape(*o.Key)))
		}
	}
	return keys
}

type gcsOutsider struct {
	t *testing.T
	*storage.BucketHandle
}

func (g gcsOutsider) put(key string, o plain) {
	w := g.Object(key).NewWriter(g.t.Context())
	w.ChunkSize, w.ContentType, w.ContentEncoding, w.Metadata = 0, o.contentType, o.encoding, o.metadata
	must(io.WriteString(w, o.content))
	require.NoError(g.t, w.Close())
}

func (g gcsOutsider) get(key string) plain {
	attrs := must(g.Object(key).Attrs(g.t.Context()))
	return plain{
		readAndClose(must(g.Object(key).NewReader(g.t.Context()))), attrs.ContentType, attrs.ContentEncoding,
		attrs.Metadata,
	}
}

func (g gcsOutsider) keys(prefix string) (keys []string) {
	for objects := g.Objects(g.t.Context(), &storage.Query{Prefix: prefix}); ; {
		o, err := objects.Next()
		if err == iterator.Done { //nolint:errorlint // as the SDK documents it
			return keys
		}
		keys = append(keys, must(o, err).Name)
	}
}

type azureOutsider struct {
	t *testing.T
	*container.Client
}

func (a azureOutsider) put(key string, o plain) {
	metadata := map[string]*string{}
	for name, value := range o.metadata {
		metadata[name] = &value
	}
	must(a.NewBlockBlobClient(key).Upload(a.t.Context(), streaming.NopCloser(strings.NewReader(o.content)),
		&blockblob.UploadOptions{
			Metadata: metadata,
			HTTPHeaders: &blob.HTTPHeaders{
				BlobContentType: orNil(o.contentType), BlobContentEncoding: orNil(o.encoding),
			},
		}))
}

func (a azureOutsider) get(key string) plain {
	out := must(a.NewBlobClient(key).DownloadStream(a.t.Context(), nil))
	o := plain{
		readAndClose(out.Body), aws.ToString(out.ContentType), aws.ToString(out.ContentEncoding), map[string]string{},
	}
	for name, value := range out.Metadata {
		o.metadata[strings.ToLower(name)] = *value
	}
	return o
}

func (a azureOutsider) keys(prefix string) (keys []string) {
	for pages := a.NewListBlobsFlatPager(&container.ListBlobsFlatOptions{Prefix: &prefix}); pages.More(); {
		for _, item := range must(pages.NextPage(a.t.Context())).Segment.BlobItems {
			keys = append(keys, *item.Name)
		}
	}
	return keys
}
