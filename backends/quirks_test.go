package backends_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
)

// Each mock in this file has the quirks that its provider documents, or that its users have reported. Those of Azure
// are in e2e, since they stand in front of Azurite.

func refuse(w http.ResponseWriter, status int, code string) {
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
}

func openOrigin(t *testing.T, url string, credentials backends.Credentials) *backends.ReliableOrigin {
	b, err := bucketurl.OpenOrigin(t.Context(), url, credentials, backends.Policy{Attempts: 2})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Close()) })
	return b
}

func putKey(t *testing.T, b backends.Bucket) error {
	_, err := b.Put(t.Context(), "key", backends.Text("content"), backends.Condition{})
	return err
}

// Ceph and Spaces answer 412 to a PUT with a quoted ETag (https://github.com/slatedb/slatedb/issues/1818). With
// ListBucket limited to a prefix, a missing key gets 403 (https://github.com/ceph/ceph/pull/68577).
func ceph(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if tag := r.Header.Get("If-Match"); r.Method == http.MethodPut && strings.HasPrefix(tag, `"`) {
		refuse(w, http.StatusPreconditionFailed, "PreconditionFailed")
		return
	} else if r.Method == http.MethodPut && tag != "" {
		r.Header.Set("If-Match", `"`+tag+`"`)
	}
	if r.Method == http.MethodGet && r.URL.Path != "/bucket" {
		exists, head := httptest.NewRecorder(), httptest.NewRequest(http.MethodHead, r.URL.EscapedPath(), nil)
		if next.ServeHTTP(exists, head); exists.Code == http.StatusNotFound {
			refuse(w, http.StatusForbidden, "AccessDenied")
			return
		}
	}
	next.ServeHTTP(w, r)
}

// R2 has no conditions on the copy of a part (https://developers.cloudflare.com/r2/api/s3/api/).
func r2(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if r.URL.Query().Has("partNumber") && r.Header.Get("X-Amz-Copy-Source-If-Match") != "" {
		refuse(w, http.StatusNotImplemented, "NotImplemented")
		return
	}
	next.ServeHTTP(w, r)
}

// Amazon names a bucket's region when it redirects a request that was signed for another
// (https://docs.aws.amazon.com/AmazonS3/latest/API/API_HeadBucket.html). A requester must agree to pay
// (https://docs.aws.amazon.com/AmazonS3/latest/userguide/RequesterPaysBuckets.html).
func amazon(w http.ResponseWriter, r *http.Request, next http.Handler) {
	switch {
	case !strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/"):
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		refuse(w, http.StatusMovedPermanently, "PermanentRedirect")
	case r.Header.Get("X-Amz-Request-Payer") != "requester":
		refuse(w, http.StatusForbidden, "AccessDenied")
	default:
		next.ServeHTTP(w, r)
	}
}

func TestCephConforms(t *testing.T) {
	buckettest.Run(t, "s3://bucket/prefix?endpoint="+fakeS3(t, ceph))
}

func TestR2Conforms(t *testing.T) { buckettest.Run(t, "r2://bucket?endpoint="+fakeS3(t, r2)) }

func TestARequesterPaysBucketInAnotherRegionConforms(t *testing.T) {
	buckettest.Run(t, "s3://bucket?requester_pays=true&endpoint="+fakeS3(t, amazon))
}

// GCS refuses a requester who names no project (https://cloud.google.com/storage/docs/requester-pays), and keeps
// deleted objects for a week by default (https://cloud.google.com/storage/docs/soft-delete).
func TestARequesterPaysGCSBucketConformsAndWarnsOfSoftDelete(t *testing.T) {
	target, err := url.Parse(fakeGCS(t))
	require.NoError(t, err)
	next := httputil.NewSingleHostReverseProxy(target)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		switch {
		case query.Get("userProject")+r.Header.Get("X-Goog-User-Project") == "" && !query.Has("upload_id"):
			w.WriteHeader(http.StatusBadRequest)
			_, _ = fmt.Fprint(w, `{"error": {"code": 400, "message":
				"Bucket is a requester pays bucket but no user project provided."}}`)
		case r.URL.Path == "/storage/v1/b/bucket":
			_, _ = fmt.Fprint(w, `{"name": "bucket", "softDeletePolicy": {"retentionDurationSeconds": "604800",
				"effectiveTime": "2024-03-01T00:00:00Z"}}`)
		default:
			next.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(front.Close)
	require.ErrorContains(t, probe(t, "gs://bucket?endpoint="+front.URL), "add ?requester_pays=true")

	paying := "gs://bucket?requester_pays=true&project=ours&endpoint=" + front.URL
	buckettest.Run(t, paying)
	warning, err := backends.RetentionWarning(t.Context(), openOrigin(t, paying, nil))
	require.NoError(t, err)
	require.Regexp(t, "for 7 days.*--clear-soft-delete", warning)
}

// B2 has no conditional writes (https://github.com/sathinduga/obsidian-s3-sync-and-backup/pull/84). S3 Express lists
// only whole folders, in no order (https://docs.aws.amazon.com/AmazonS3/latest/API/API_ListObjectsV2.html).
func TestAStoreThatCannotWorkIsRefusedAtOnceWithTheReason(t *testing.T) {
	var refused atomic.Int32
	b2 := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("If-None-Match") == "" {
			next.ServeHTTP(w, r)
			return
		}
		refused.Add(1)
		refuse(w, http.StatusNotImplemented, "NotImplemented")
	})
	for url, reason := range map[string]string{
		"s3://bucket": "condition", "s3://bucket--use1-az4--x-s3": "S3 Express",
	} {
		err := probe(t, url+"?endpoint="+b2)
		require.ErrorIs(t, err, backends.ErrUnsupported)
		require.ErrorContains(t, err, reason)
	}
	require.EqualValues(t, 1, refused.Load())
}

// The answer to a HEAD has no body, so its 400 does not say why
// (https://docs.aws.amazon.com/AmazonS3/latest/API/API_HeadObject.html).
func TestEachRefusalOfAnObjectIsSortedByItsCause(t *testing.T) {
	for _, c := range []struct {
		code       string
		status     int
		wholeStore bool
		want       error
	}{
		{"ExpiredToken", http.StatusBadRequest, true, backends.ErrExpired},
		{"TokenRefreshRequired", http.StatusBadRequest, true, backends.ErrExpired},
		{"AccessDenied", http.StatusForbidden, true, backends.ErrDenied},
		{"KMS.ThrottlingException", http.StatusBadRequest, false, backends.ErrThrottled},
		{"InvalidRequest", http.StatusBadRequest, false, backends.ErrObject}, // It has a customer's key.
		{"AccessDenied", http.StatusForbidden, false, backends.ErrObject},
		{"InvalidObjectState", http.StatusForbidden, false, backends.ErrObject},
	} {
		var refusing atomic.Bool
		endpoint := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			if refusing.Load() && (c.wholeStore || r.URL.Path == "/bucket/key") {
				refuse(w, c.status, c.code)
				return
			}
			next.ServeHTTP(w, r)
		})
		b := openOrigin(t, "s3://bucket?endpoint="+endpoint, nil)
		require.NoError(t, putKey(t, b))
		refusing.Store(true)
		_, err := b.Describe(t.Context(), "key")
		require.ErrorIs(t, err, c.want, c.code)
	}
}

func TestRenewedKeysAreFoundWithoutARestart(t *testing.T) {
	endpoint := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if !strings.Contains(r.Header.Get("Authorization"), "Credential=renewed/") {
			refuse(w, http.StatusBadRequest, "ExpiredToken")
			return
		}
		next.ServeHTTP(w, r)
	})
	b := openOrigin(t, "s3://bucket?endpoint="+endpoint, nil)
	t.Setenv("AWS_ACCESS_KEY_ID", "renewed")
	require.NoError(t, putKey(t, b))
}

func TestATenantsCredentialsMayBeARoleAndNameTheEndpoint(t *testing.T) {
	endpoint := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch {
		case r.URL.Path == "/" && r.PostFormValue("WebIdentityToken") == "a-token":
			_, _ = fmt.Fprint(w, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
				<AccessKeyId>assumed</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
				<Expiration>2999-01-01T00:00:00Z</Expiration>
				</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`)
		case strings.Contains(r.Header.Get("Authorization"), "Credential=assumed/"):
			next.ServeHTTP(w, r)
		default:
			refuse(w, http.StatusForbidden, "AccessDenied")
		}
	})
	token := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(token, []byte("a-token"), 0o600))
	require.NoError(t, putKey(t, openOrigin(t, "s3://bucket", backends.Credentials{
		"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/tenant", "AWS_WEB_IDENTITY_TOKEN_FILE": token,
		"AWS_ENDPOINT_URL": endpoint,
	})))
}

func TestWithNoCredentialsOnlyAnAnonymousURLWorks(t *testing.T) {
	endpoint := fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("Authorization") != "" {
			t.Error("an anonymous request was signed")
		}
		next.ServeHTTP(w, r)
	})
	buckettest.UseStaticAWSCredentials(t, "", "")
	err := probe(t, "s3://bucket?endpoint="+endpoint)
	require.ErrorIs(t, err, backends.ErrNoCredentials)
	require.ErrorContains(t, err, "?anonymous=true")
	_, err = openOrigin(t, "s3://bucket?anonymous=true&endpoint="+endpoint, nil).List(t.Context(), "", "", 1)
	require.NoError(t, err)
}

// MinIO ignores If-Match on a missing key, so it must not be taken for Amazon, however its endpoint is given.
func TestAnEndpointFromTheEnvironmentIsNotTakenForAmazon(t *testing.T) {
	t.Setenv("AWS_ENDPOINT_URL", fakeS3(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.Header.Del("If-Match")
		next.ServeHTTP(w, r)
	}))
	t.Setenv("AWS_ENDPOINT_URL_S3", os.Getenv("AWS_ENDPOINT_URL"))
	b := openOrigin(t, "s3://bucket", nil)
	_, err := b.Put(t.Context(), "key", backends.Text(""), backends.Condition{Version: `"1"`})
	require.ErrorIs(t, err, backends.ErrCondition)
}
