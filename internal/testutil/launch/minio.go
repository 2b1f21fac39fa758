package launch

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// These are the credentials of a MinIO, and the name of its one bucket.
const (
	MinIOUser     = "tester"
	MinIOPassword = "a-test-password"
	Bucket        = "bucket"
)

// Emulator is an object store on loopback.
type Emulator struct {
	Address string
	cmd     *exec.Cmd
}

// Emulate runs a store that listens on address, and waits until it lets createBucket succeed.
func Emulate(cmd *exec.Cmd, address string, createBucket func() error, env ...string) (*Emulator, error) {
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), env...), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	e := &Emulator{address, cmd}
	for deadline := time.Now().Add(2 * timeout); ; time.Sleep(100 * time.Millisecond) {
		if err := createBucket(); err == nil {
			return e, nil
		} else if time.Now().After(deadline) {
			e.Stop()
			return nil, errors.Join(fmt.Errorf("%s never answered", cmd.Path), err)
		}
	}
}

// Stop ends the store at once.
func (e *Emulator) Stop() {
	_ = e.cmd.Process.Kill()
	_ = e.cmd.Wait()
}

// S3Client returns a client that reads nothing from the environment, and never retries.
func S3Client(endpoint, accessKey, secretKey string, through *http.Client) *s3.Client {
	return s3.New(s3.Options{
		BaseEndpoint: &endpoint, UsePathStyle: true, Region: "us-east-1", RetryMaxAttempts: 1, HTTPClient: through,
		Credentials:                credentials.NewStaticCredentialsProvider(accessKey, secretKey, ""),
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenSupported, // the SDK's default
		ResponseChecksumValidation: aws.ResponseChecksumValidationWhenSupported,
	})
}

// MinIO runs MinIO in a directory, with its telemetry off.
func MinIO(dir string) (*Emulator, error) {
	address, err := FreeAddress()
	if err != nil {
		return nil, err
	}
	client := S3Client("http://"+address, MinIOUser, MinIOPassword, http.DefaultClient)
	cmd := exec.Command("minio", "server", "--address", address, "--certs-dir", "minio-certs", "minio-data")
	cmd.Dir = dir
	return Emulate(cmd, address, func() error {
		_, err := client.CreateBucket(context.Background(), &s3.CreateBucketInput{Bucket: new(Bucket)})
		return err
	}, "MINIO_ROOT_USER="+MinIOUser, "MINIO_ROOT_PASSWORD="+MinIOPassword,
		"MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off")
}
