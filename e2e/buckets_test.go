//go:build e2e

package e2e

import (
	"encoding/base64"
	"net"
	"net/http"
	"os/exec"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/fsouza/fake-gcs-server/fakestorage"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// startMinIO runs MinIO until the test ends, and puts its credentials in the environment.
func startMinIO(t *testing.T) *launch.Emulator {
	need(t, "minio")
	buckettest.UseStaticAWSCredentials(t, launch.MinIOUser, launch.MinIOPassword)
	minio := must(launch.MinIO(t.TempDir()))
	t.Cleanup(minio.Stop)
	return minio
}

// minIO returns the URL of an empty bucket.
func minIO(t *testing.T) string { return "s3://bucket/prefix?endpoint=http://" + startMinIO(t).Address }

// fakeGCS is like minIO, for GCS.
func fakeGCS(t *testing.T) string {
	store := must(fakestorage.NewServerWithOptions(fakestorage.Options{
		Scheme: "http", Host: "127.0.0.1", PublicHost: "127.0.0.1",
	}))
	t.Cleanup(store.Stop)
	store.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "bucket"})
	return "gs://bucket/prefix?endpoint=" + store.URL()
}

// forAzurite makes the tests' own clients ask for a version of the API that Azurite has.
var forAzurite = &container.ClientOptions{ClientOptions: policy.ClientOptions{
	PerCallPolicies: []policy.Policy{olderVersion{}},
}}

type olderVersion struct{}

func (olderVersion) Do(r *policy.Request) (*http.Response, error) {
	r.Raw().Header["x-ms-version"] = []string{"2021-12-02"} //nolint:staticcheck // The SDK uses this spelling.
	return r.Next()
}

// azurite is like minIO, for Azure.
func azurite(t *testing.T) string {
	need(t, "azurite-blob")
	account, key := "tester", base64.StdEncoding.EncodeToString([]byte("a test key"))
	address := must(launch.FreeAddress())
	host, port, _ := net.SplitHostPort(address)
	endpoint := "http://" + address + "/" + account
	t.Setenv("AZURE_STORAGE_CONNECTION_STRING", "")
	t.Setenv("AZURE_STORAGE_ACCOUNT", account)
	t.Setenv("AZURE_STORAGE_KEY", key)
	client := must(container.NewClientWithSharedKeyCredential(endpoint+"/bucket",
		must(container.NewSharedKeyCredential(account, key)), forAzurite))
	cmd := exec.Command("azurite-blob", "--blobHost", host, "--blobPort", port,
		"--disableTelemetry", "--inMemoryPersistence", "--silent")
	cmd.Dir = t.TempDir()
	t.Cleanup(must(launch.Emulate(cmd, address, func() error {
		_, err := client.Create(t.Context(), nil)
		return err
	}, "AZURITE_ACCOUNTS="+account+":"+key)).Stop)
	return "azblob://bucket/prefix?endpoint=" + endpoint
}

func TestEmulatorsConformAndRefuseAWrongKey(t *testing.T) {
	for name, emulator := range map[string]func(*testing.T) string{"MinIO": minIO, "Azurite": azurite} {
		t.Run(name, func(t *testing.T) {
			url := emulator(t)
			buckettest.Run(t, url)

			wrong := base64.StdEncoding.EncodeToString([]byte("a wrong key"))
			t.Setenv("AWS_SECRET_ACCESS_KEY", wrong)
			t.Setenv("AZURE_STORAGE_KEY", wrong)
			err := backends.Probe(t.Context(), must(bucketurl.Open(t.Context(), url, backends.Policy{})))
			require.ErrorIs(t, err, backends.ErrDenied)
			require.NotContains(t, err.Error(), wrong)
		})
	}
}
