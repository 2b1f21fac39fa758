//go:build e2e

package e2e

import (
	"encoding/base64"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/buckettest"
)

// freeAddress returns a loopback address that nothing listens on.
func freeAddress(t *testing.T) string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	require.NoError(t, l.Close())
	return l.Addr().String()
}

// emulate runs an emulator until the test ends, and waits until it lets createBucket succeed.
func emulate(t *testing.T, cmd *exec.Cmd, createBucket func() error, env ...string) {
	cmd.Env, cmd.Dir = append(os.Environ(), env...), t.TempDir()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if err := createBucket(); err == nil || time.Now().After(deadline) {
			require.NoError(t, err)
			return
		}
	}
}

// minIO returns the URL of an empty bucket, and puts its credentials in the environment.
func minIO(t *testing.T) string {
	need(t, "minio")
	const user, password = "tester", "a-test-password"
	address := freeAddress(t)
	buckettest.UseStaticAWSCredentials(t, user, password)
	client := s3.New(s3.Options{
		BaseEndpoint: new("http://" + address), UsePathStyle: true, Region: "us-east-1", RetryMaxAttempts: 1,
		Credentials: credentials.NewStaticCredentialsProvider(user, password, ""),
	})
	emulate(t, exec.Command("minio", "server", "--address", address, "--certs-dir", "certs", "data"), func() error {
		_, err := client.CreateBucket(t.Context(), &s3.CreateBucketInput{Bucket: new("bucket")})
		return err
	}, "MINIO_ROOT_USER="+user, "MINIO_ROOT_PASSWORD="+password, "MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off")
	return "s3://bucket/prefix?endpoint=http://" + address
}

// azurite is minIO for Azure.
func azurite(t *testing.T) string {
	need(t, "azurite-blob")
	account, key := "tester", base64.StdEncoding.EncodeToString([]byte("a test key"))
	address := freeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	endpoint := "http://" + address + "/" + account
	t.Setenv("AZURE_STORAGE_CONNECTION_STRING", "")
	t.Setenv("AZURE_STORAGE_ACCOUNT", account)
	t.Setenv("AZURE_STORAGE_KEY", key)
	client := must(container.NewClientWithSharedKeyCredential(endpoint+"/bucket", must(container.NewSharedKeyCredential(account, key)), nil))
	emulate(t, exec.Command("azurite-blob", "--blobHost", host, "--blobPort", port,
		"--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"), func() error {
		_, err := client.Create(t.Context(), nil)
		return err
	}, "AZURITE_ACCOUNTS="+account+":"+key)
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
