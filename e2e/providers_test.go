//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// behind returns a bucket's URL with a mock in front of its store. The mock returns the status and the code with which
// to refuse a request, or zero.
func behind(t *testing.T, bucket string, mock func(*http.Request) (status int, code string)) string {
	address := must(url.Parse(endpointOf(bucket))).Host
	next := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	next.Transport = &http.Transport{DisableCompression: true}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, code := mock(r)
		if status == 0 {
			next.ServeHTTP(w, r)
			return
		}
		w.Header().Set("X-Ms-Error-Code", code)
		w.WriteHeader(status)
		_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
	}))
	t.Cleanup(front.Close)
	return strings.Replace(bucket, address, front.Listener.Addr().String(), 1)
}

// dataLake has no name that ends in a slash (https://github.com/rclone/rclone/issues/9577), and takes no blocks for a
// file that its own API made (https://learn.microsoft.com/azure/storage/blobs/data-lake-storage-known-issues). The
// table of codes is https://learn.microsoft.com/rest/api/storageservices/blob-service-error-codes.
func dataLake(r *http.Request) (status int, code string) {
	switch {
	case strings.HasSuffix(r.URL.Path, "/"):
		return http.StatusBadRequest, "InvalidUri"
	case r.Method == http.MethodPut && strings.HasPrefix(r.URL.Query().Get("comp"), "block"):
		return http.StatusConflict, "BlobOperationNotSupported"
	case r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/leased"):
		return http.StatusPreconditionFailed, "LeaseIdMissing"
	case r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/held"):
		return http.StatusConflict, "BlobImmutableDueToLegalHold"
	}
	return 0, ""
}

func TestAzureDataLakeConformsAndOneLockedBlobBlocksNoOther(t *testing.T) {
	url := behind(t, azurite(t), dataLake)
	buckettest.Run(t, url)

	s := newSite(t)
	s.start()
	s.sh("coppice mount '%s' m; mkdir m/empty m/gone; echo text | tee m/leased m/held m/plain", url)
	s.fails("coppice flush", "refused for this object")
	bucket := must(bucketurl.OpenOrigin(t.Context(), url, nil, backends.Policy{}))
	must(bucket.Describe(t.Context(), "plain"))
	s.sh("rm -r m/leased m/held m/gone; coppice flush")
	s.sh("coppice create again --link '%s'; coppice mount again again", url)
	require.Equal(t, "empty/\nplain", s.sh("ls -p again"))
}

func endpointOf(bucket string) string { return must(url.Parse(bucket)).Query().Get("endpoint") }

func minIOClient(bucket string) *s3.Client {
	return launch.S3Client(endpointOf(bucket), launch.MinIOUser, launch.MinIOPassword, http.DefaultClient)
}

func TestAVersionedBucketKeepsNoGarbageOrSaysWhatToSet(t *testing.T) {
	direct := minIO(t)
	client := minIOClient(direct)
	must(client.PutBucketVersioning(t.Context(), &s3.PutBucketVersioningInput{
		Bucket: new("bucket"), VersioningConfiguration: &types.VersioningConfiguration{Status: "Enabled"},
	}))
	var forbidden atomic.Bool
	url := behind(t, direct, func(r *http.Request) (int, string) {
		if forbidden.Load() && r.Method == http.MethodDelete && r.URL.Query().Has("versionId") {
			return http.StatusForbidden, "AccessDenied"
		}
		return 0, ""
	})
	secret := noise(32)
	holdsPlainText := func() (found bool) {
		all := must(client.ListObjectVersions(t.Context(), &s3.ListObjectVersionsInput{Bucket: new("bucket")}))
		for _, v := range all.Versions {
			got := must(client.GetObject(t.Context(),
				&s3.GetObjectInput{Bucket: new("bucket"), Key: v.Key, VersionId: v.VersionId}))
			found = strings.Contains(readAndClose(got.Body), secret) || found
		}
		return found
	}
	s := serving(t, "--bucket", url)
	content := noise(1<<20) + secret + noise(1<<20)
	require.NoError(t, os.WriteFile(s.path("work/file"), []byte(content), 0o600))
	s.sh("sync work/file; coppice flush; head -c 32 /dev/urandom | base64 > key")
	require.True(t, holdsPlainText())

	forbidden.Store(true)
	s.stop()
	s.flags = append(s.flags, "--key-file", s.path("key"))
	s.start()
	s.sh("coppice gc --grace 0s")
	require.Contains(t, s.sh("coppice status"), "NoncurrentVersionExpiration")
	require.Contains(t, s.sh("coppice doctor || true"), "NoncurrentVersionExpiration")

	forbidden.Store(false)
	require.NotContains(t, s.sh("coppice gc --grace 0s; coppice check --deep; coppice status"), "WARNING")
	require.False(t, holdsPlainText())
	require.True(t, content == string(must(os.ReadFile(s.path("work/file")))))
}

func TestPartOfALargeObjectThatAnOutsiderReplacesKeepsBothVersions(t *testing.T) {
	direct := minIO(t)
	client, old := minIOClient(direct), noise(20<<20)
	must(client.PutBucketVersioning(t.Context(), &s3.PutBucketVersioningInput{
		Bucket: new("bucket"), VersioningConfiguration: &types.VersioningConfiguration{Status: "Enabled"},
	}))
	outsider := s3Outsider{t, client}
	outsider.put("prefix/large", plain{content: old})
	outsider.put("prefix/small", plain{content: "old"})
	var held atomic.Bool
	s := newSite(t)
	s.start()
	s.sh("coppice mount '%s' m", behind(t, direct, func(r *http.Request) (int, string) {
		if held.Load() && r.Method == http.MethodPut {
			return http.StatusForbidden, "AccessDenied"
		}
		return 0, ""
	}))
	s.sh("ls -f m; coppice checkpoint bucket-prefix listed; coppice mount bucket-prefix@listed listed")
	outsider.put("prefix/small", plain{content: "newer"})
	require.Equal(t, "old", s.sh("cat listed/small"), "a listing gives no id, so the version is found by its ETag")

	held.Store(true)
	s.sh("printf ours | dd of=m/large bs=1 seek=1000 conv=notrunc,fsync")
	outsider.put("prefix/large", plain{content: "theirs"})
	held.Store(false)
	s.sh("coppice flush; coppice refresh")
	require.Equal(t, "theirs", s.sh("cat m/large"))
	require.True(t, old[:1000]+"ours"+old[1004:] == outsider.get("prefix/"+s.sh("cd m; ls large.conflict*")).content)
}

func TestANewcomerMountsABucketOrIsToldWhatToDo(t *testing.T) {
	need(t, "rclone")
	direct := minIO(t)
	url := behind(t, direct, func(r *http.Request) (int, string) {
		if r.URL.Path == "/bucket/prefix/forbidden" && r.Method != http.MethodPut {
			return http.StatusForbidden, "AccessDenied"
		}
		return 0, ""
	})
	s := newSite(t)
	rclone := "rclone --config /dev/null --metadata --s3-provider Minio --s3-env-auth --s3-endpoint " +
		endpointOf(direct)
	s.sh(`unset AWS_CA_BUNDLE; mkdir up; echo text | tee up/private up/forbidden; chmod 600 up/private
		%s copy up :s3:bucket/prefix`, rclone)
	s.fails(fmt.Sprintf("coppice mount '%s' m", url), "run 'coppice serve &' in this shell")

	s.start()
	s.fails(fmt.Sprintf("coppice mount '%s' m", strings.Replace(url, "prefix", "prefix/private", 1)), "is one object")
	require.Contains(t, s.sh("coppice mount '%s' typo", strings.Replace(url, "prefix", "prefx", 1)), "has no objects")
	s.sh(`coppice mount '%s' m --owner nobody; ls -l m
		setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups touch m/theirs`, url)
	s.fails("cat m/forbidden", "Permission denied")
	require.NotContains(t, s.sh("coppice status"), "FAULT")
	require.Equal(t, "600", s.sh(`unset AWS_CA_BUNDLE; mv m/private m/renamed; coppice flush > /dev/null
		%s -q copy :s3:bucket/prefix/renamed down; stat -c %%a down/renamed`, rclone))

	must(minIOClient(direct).PutBucketPolicy(t.Context(), &s3.PutBucketPolicyInput{
		Bucket: new("bucket"), Policy: new(`{"Version": "2012-10-17", "Statement": [{"Effect": "Allow",
			"Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"],
			"Resource": ["arn:aws:s3:::bucket", "arn:aws:s3:::bucket/*"]}]}`),
	}))
	s.stop()
	buckettest.UseStaticAWSCredentials(t, "", "")
	s.start()
	s.fails(fmt.Sprintf("coppice create public --link '%s'", direct), "?anonymous=true")
	require.Equal(t, "text", s.sh("coppice mount '%s&anonymous=true' public > /dev/null; cat public/renamed", direct))
}
