package backends_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/fsouza/fake-gcs-server/fakestorage"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
)

// fakeS3 returns the endpoint of a store that has the bucket "bucket". Requests pass through front.
func fakeS3(t *testing.T, front func(http.ResponseWriter, *http.Request, http.Handler)) string {
	buckettest.UseStaticAWSCredentials(t, "id", "a-secret-key")
	store := s3mem.New()
	require.NoError(t, store.CreateBucket("bucket"))
	next := gofakes3.New(store).Server()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { front(w, r, next) }))
	t.Cleanup(server.Close)
	return server.URL
}

func direct(w http.ResponseWriter, r *http.Request, next http.Handler) { next.ServeHTTP(w, r) }

func fakeGCS(t *testing.T) string {
	store, err := fakestorage.NewServerWithOptions(fakestorage.Options{
		Scheme: "http", Host: "127.0.0.1", PublicHost: "127.0.0.1",
	})
	require.NoError(t, err)
	t.Cleanup(store.Stop)
	store.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "bucket"})
	return store.URL()
}

func TestAFolderConforms(t *testing.T) { buckettest.Run(t, "file://"+t.TempDir()) }

func TestFakeS3Conforms(t *testing.T) {
	buckettest.Run(t, "s3://bucket/some/prefix?endpoint="+fakeS3(t, direct))
}

func TestFakeGCSConforms(t *testing.T) {
	buckettest.Run(t, "gs://bucket/some/prefix/?endpoint="+fakeGCS(t))
}

func probe(t *testing.T, url string) error {
	b, err := bucketurl.Open(t.Context(), url, backends.Policy{Attempts: 2})
	if err != nil {
		return err
	}
	defer func() { require.NoError(t, b.Close()) }()
	return backends.Probe(t.Context(), b)
}

func TestAWrongURLOrStoreIsNamedAndNoSecretIsRepeated(t *testing.T) {
	careless := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.Header.Del("If-Match")
		next.ServeHTTP(w, r)
	})
	readOnly := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method != http.MethodGet {
			http.Error(w, "<Error><Code>AccessDenied</Code></Error>", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
	stopped := httptest.NewServer(nil)
	stopped.Close()
	for url, message := range map[string]string{
		"bucket/prefix":                       "a bucket's URL is",
		"file://relative/path":                "a bucket's URL is",
		"s3://id:a-secret-key@bucket":         "must not hold credentials",
		"s3://id:a-secret-key/x@bucket":       "a bucket's URL is",
		"s3://bucket?password=a-secret-key":   `no option "password"; it takes region, endpoint, kms_key`,
		"gs://bucket?endpoint=localhost:1":    "starts with https://",
		"r2://bucket":                         "needs ?account=ID",
		"file://" + t.TempDir() + "/absent":   "does not exist",
		"s3://absent?endpoint=" + careless:    "no such bucket",
		"gs://absent?endpoint=" + fakeGCS(t):  "no such bucket",
		"s3://bucket?endpoint=" + careless:    "ignores conditions",
		"r2://bucket?endpoint=" + readOnly:    "cannot be written: put",
		"s3://bucket?endpoint=" + stopped.URL: "connection refused",
	} {
		err := probe(t, url)
		require.ErrorContains(t, err, message, url)
		require.NotContains(t, err.Error(), "a-secret-key")
	}
}

func TestS3RequestsKeepEveryProvidersRules(t *testing.T) {
	var mu sync.Mutex
	var partSizes []int64
	var keys []string
	endpoint := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		mu.Lock()
		if r.URL.Query().Has("partNumber") {
			partSizes = append(partSizes, r.ContentLength)
		} else if r.Method == http.MethodPut || r.URL.Query().Has("uploads") {
			keys = append(keys,
				r.Header.Get("X-Amz-Server-Side-Encryption")+" "+
					r.Header.Get("X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id"))
		}
		mu.Unlock()
		if r.Header.Get("X-Amz-Checksum-Crc32") != "" ||
			r.Method == http.MethodPut && r.Header.Get("Content-Md5") == "" {
			t.Errorf("%s %s has the wrong checksum headers", r.Method, r.URL)
		}
		next.ServeHTTP(w, r)
	})
	for _, put := range []struct {
		options string
		size    int
	}{{"", 1}, {"&kms_key=alias/a", 1}, {"&kms_key=alias/a", 33 << 20}} {
		b, err := bucketurl.Open(t.Context(), "s3://bucket?endpoint="+endpoint+put.options, backends.Policy{})
		require.NoError(t, err)
		_, err = b.Put(t.Context(), "key", backends.Text(strings.Repeat("x", put.size)), backends.Condition{})
		require.NoError(t, err)
	}
	require.Equal(t, []string{" ", "aws:kms alias/a", "aws:kms alias/a"}, keys)
	require.ElementsMatch(t, []int64{16 << 20, 16 << 20, 1 << 20}, partSizes)
}
