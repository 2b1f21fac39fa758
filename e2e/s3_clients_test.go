//go:build e2e

package e2e

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func (s *s3Site) sdk(keys keyPair) *s3.Client {
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: x509.NewCertPool()}}
	certificate, _ := os.ReadFile(s.path("cert.pem"))
	transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(certificate)
	s.t.Cleanup(transport.CloseIdleConnections)
	return launch.S3Client(s.endpoint, keys.Access, keys.Secret, &http.Client{Transport: transport})
}

func TestS3ClientsWorkOverHTTPAndTLS(t *testing.T) {
	need(t, "aws", "rclone", "python3", "curl")
	for name, secure := range map[string]bool{"HTTP": false, "TLS": true} {
		t.Run(name, func(t *testing.T) {
			s := servingS3(t, secure)
			keys := s.keys("")
			with := func(script string) { s.sh("%s%s", s.environment(keys), script) }
			s.sh(`cp -rL "$(go env GOROOT)/src/archive" tree; head -c 30M /dev/urandom > 'tree/large é+%%.bin'
				: > tree/empty`)

			with(`aws s3 sync --only-show-errors tree s3://work/aws; diff -r tree work/aws
				test -z "$(aws s3 sync --dryrun tree s3://work/aws)"
				rm -r tree/zip; aws s3 sync --only-show-errors --delete tree s3://work/aws; diff -r tree work/aws
				cp -r tree work/mounted; aws s3 cp --only-show-errors --recursive s3://work/mounted back
				diff -r tree back
				aws s3 mb s3://other; aws s3 cp --only-show-errors --recursive s3://work/aws s3://other
				curl -fsS "$(aws s3 presign 's3://other/large é+%.bin')" | cmp - tree/large*
				aws s3 rb --force s3://other`)

			with(`export RCLONE_S3_UPLOAD_CUTOFF=8M RCLONE_RETRIES=1 RCLONE_LOW_LEVEL_RETRIES=1
				rclone sync tree :s3:work/rclone; diff -r tree work/rclone; rclone check tree :s3:work/rclone
				rclone copy :s3:work/mounted again; diff -r tree again
				rclone move :s3:work/rclone :s3:work/moved; diff -r tree work/moved; test ! -e work/rclone`)

			with("python3 " + must(filepath.Abs("testdata/boto3_client.py")))

			client, content := s.sdk(keys), strings.Repeat(rand.Text(), 10_000)
			must(client.PutObject(t.Context(), &s3.PutObjectInput{
				Bucket: new("work"), Key: new("sdk"), Body: strings.NewReader(content),
			}))
			require.True(t, content == s.sh("cat work/sdk") && content == object(t, client, "sdk"))
			s.sh("coppice check")
		})
	}
}

func object(t *testing.T, client *s3.Client, key string) string {
	got := must(client.GetObject(t.Context(), &s3.GetObjectInput{Bucket: new("work"), Key: &key}))
	defer got.Body.Close()
	return string(must(io.ReadAll(got.Body)))
}

func TestS3AndAMountSeeEachOthersChangesAtOnce(t *testing.T) {
	s := servingS3(t, false)
	client, path := s.sdk(s.keys("")), s.path("work/dir/file")
	for i := range 200 {
		content := fmt.Sprintf("put %03d", i)
		require.NoFileExists(t, path) // The kernel caches this missing name.
		for _, content := range []string{strings.ToUpper(content), content} {
			must(client.PutObject(t.Context(), &s3.PutObjectInput{
				Bucket: new("work"), Key: new("dir/file"), Body: strings.NewReader(content),
			}))
			require.Equal(t, content, string(must(os.ReadFile(path))))
			require.Len(t, must(os.ReadDir(s.path("work/dir"))), 1)
		}

		file := s.open("work/dir/file", os.O_WRONLY|os.O_APPEND)
		must(file.WriteString(", and more"))
		require.Equal(t, content+", and more", object(t, client, "dir/file"))
		require.NoError(t, file.Close())
		must(client.DeleteObject(t.Context(), &s3.DeleteObjectInput{Bucket: new("work"), Key: new("dir/file")}))
		require.Empty(t, must(os.ReadDir(s.path("work"))))
	}
}

func TestFourGiBInParallelPartsStayWithinTheMemoryBudgetAndOutlastACrash(t *testing.T) {
	const budget, partSize, count = 512 << 20, 64 << 20, 64
	s := servingS3(t, false, "--memory", fmt.Sprint(budget))
	client, content, parts := s.sdk(s.keys("")), make([]byte, partSize+count), make([]types.CompletedPart, count)
	must(rand.Read(content))
	upload := must(client.CreateMultipartUpload(t.Context(),
		&s3.CreateMultipartUploadInput{Bucket: new("work"), Key: new("large")}))
	send := func(i int) error {
		part, err := client.UploadPart(t.Context(), &s3.UploadPartInput{
			Bucket:     upload.Bucket,
			Key:        upload.Key,
			UploadId:   upload.UploadId,
			PartNumber: new(int32(i + 1)),
			Body:       bytes.NewReader(content[i:][:partSize]),
		}, s3.WithAPIOptions(v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware))
		if err == nil {
			parts[i] = types.CompletedPart{PartNumber: new(int32(i + 1)), ETag: part.ETag}
		}
		return err
	}
	var senders errgroup.Group
	for i := 1; i < count; i++ {
		senders.Go(func() error { return send(i) })
	}
	require.NoError(t, senders.Wait())
	require.Less(t, must(s.PeakMemory()), int64(budget))

	s.crash()
	require.NoError(t, send(0))
	must(client.CompleteMultipartUpload(t.Context(), &s3.CompleteMultipartUploadInput{
		Bucket:          upload.Bucket,
		Key:             upload.Key,
		UploadId:        upload.UploadId,
		MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
	}))
	file, got := s.open("work/large", os.O_RDONLY), make([]byte, partSize)
	for i := range count {
		must(io.ReadFull(file, got))
		require.True(t, bytes.Equal(content[i:][:partSize], got), "part %d", i+1)
	}
	require.Less(t, must(s.PeakMemory()), int64(budget))
}
