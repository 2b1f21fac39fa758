package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"golang.org/x/sync/errgroup"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

const (
	connections  = 16
	smallObjects = 10_000
)

// store is an S3 server. Requests are signed before the clock starts, and sent by a plain HTTP client,
// so that the client takes little of the CPU that is being measured.
type store struct {
	*run
	address string
	keys    aws.Credentials
	http    *http.Client
	finish  func() // does what the server has left to the background
}

func (r *run) storeAt(address, accessKey, secretKey string, finish func()) store {
	plain := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: connections}}
	return store{r, address, aws.Credentials{AccessKeyID: accessKey, SecretAccessKey: secretKey}, plain, finish}
}

func (s store) sign(method, path string) string {
	request := must(http.NewRequestWithContext(s.ctx, method, "http://"+s.address+"/"+path, nil))
	request.URL.RawQuery += "&X-Amz-Expires=3600"
	url, _, err := v4.NewSigner().PresignHTTP(s.ctx, s.keys, request, "UNSIGNED-PAYLOAD", "s3", "us-east-1", time.Now())
	return must(url, err)
}

func (r *run) ownStore(flags ...string) store {
	r.start(append([]string{"--s3", "127.0.0.1:0"}, flags...)...)
	accessKey, secretKey := engine.KeyPair(must(r.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{})).GetSecret())
	return r.storeAt(must(r.GetStatus(r.ctx, &coppicev1.GetStatusRequest{})).GetS3Address(), accessKey,
		secretKey, r.flush)
}

// storeWithBucket is ownStore with a disk that is named like MinIO's bucket.
func (r *run) storeWithBucket(flags ...string) store {
	s := r.ownStore(flags...)
	must(r.CreateDisk(r.ctx, &coppicev1.CreateDiskRequest{Name: launch.Bucket}))
	return s
}

func (r *run) minioAt(address string) store {
	return r.storeAt(address, launch.MinIOUser, launch.MinIOPassword, func() {})
}

// send returns the size of the response.
func (s store) send(method, url string, body, buffer []byte) (n int64, err error) {
	response, err := s.http.Do(must(http.NewRequestWithContext(s.ctx, method, url, bytes.NewReader(body))))
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("%s was answered with %s", method, response.Status)
	}
	return io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, buffer)
}

// transfers puts or gets some objects with the same content, and returns how many it moved in a second.
func (s store) transfers(method, prefix string, count int, content []byte) float64 {
	urls, body := make([]string, count), content
	for i := range urls {
		urls[i] = s.sign(method, fmt.Sprint(launch.Bucket, "/", prefix, "/", i))
	}
	if method == http.MethodGet {
		body = nil
	}
	syncHost()
	defer s.finish()
	var next atomic.Int64
	work := func() error {
		buffer := make([]byte, 1<<20)
		for i := next.Add(1); i <= int64(count); i = next.Add(1) {
			n, err := s.send(method, urls[i-1], body, buffer)
			if err != nil {
				return err
			}
			if body == nil && n != int64(len(content)) {
				return fmt.Errorf("an object of %d bytes came back with %d", len(content), n)
			}
		}
		return nil
	}
	return float64(count) / seconds(func() {
		var workers errgroup.Group
		for range min(connections, count) {
			workers.Go(work)
		}
		check(workers.Wait())
	})
}

// objects puts and gets small and large objects, on Coppice and on MinIO. Each server syncs a PUT before it answers.
func objects(r *run) {
	minio := must(launch.MinIO(r.dir))
	defer minio.Stop()
	ours, theirs := r.storeWithBucket(), r.minioAt(minio.Address)
	content := make([]byte, 1<<30)
	must(rand.Read(content))
	speeds := func(method string, count, size int) []samples {
		on := func(s store) func(int) float64 {
			return func(round int) float64 {
				return s.transfers(method, fmt.Sprint(size, "-", round), count, content[:size])
			}
		}
		return interleave(*rounds, on(ours), on(theirs))
	}
	for _, method := range []string{http.MethodPut, http.MethodGet} {
		rate := speeds(method, scaled(smallObjects), 4<<10)
		figure{"4 KiB " + method + "s at 16 connections", perSec, rate[0], "MinIO", rate[1]}.ratioAtLeast(2)
	}
	for _, method := range []string{http.MethodPut, http.MethodGet} {
		rate, inBytes := speeds(method, scaled(1), 1<<30), func(objects float64) float64 { return objects * (1 << 30) }
		figure{"1 GiB " + method, mibPerSec, rate[0].mapped(inBytes), "MinIO", rate[1].mapped(inBytes)}.ratioAtLeast(1)
	}
}

const largeObjectCount = 10

func largeContent() []byte {
	content := make([]byte, 1<<30 / *shrink)
	must(rand.Read(content))
	return content
}

func largeObjectsJob(method string) string { return "Ten 1 GiB " + method + "s at once" }

func (s store) moveLargeObjects(content []byte, record func(string, float64)) {
	for _, method := range []string{http.MethodPut, http.MethodGet} {
		record(largeObjectsJob(method), s.transfers(method, "large", largeObjectCount, content)*float64(len(content)))
	}
}

// largeObjects puts ten objects at once, and then gets them. Each turn has an empty server.
func largeObjects(r *run) {
	content := largeContent()
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			r.inTurn(func() { r.storeWithBucket().moveLargeObjects(content, record) })
		}},
		candidate{"MinIO", "", func(_ int, record func(string, float64)) {
			r.withNewMinIO(func(address string) { r.minioAt(address).moveLargeObjects(content, record) })
		}})
	all.figure(largeObjectsJob(http.MethodPut), mibPerSec, "MinIO").ratioAtLeast(1.5)
	all.figure(largeObjectsJob(http.MethodGet), mibPerSec, "MinIO").ratioAtLeast(1.2)
}

// listing asks for a page of a thousand keys, from a new place in the directory each time if it has more.
func listing(r *run) {
	s, buffer := r.ownStore(), make([]byte, 64<<10)
	key := func(i int) string { return fmt.Sprintf("dir/object%08d", i) }
	page := func(count int) func(int) float64 {
		bucket := fmt.Sprint("objects-", count)
		r.importFiles(r.Client, bucket, count, key)
		r.flush()
		return func(round int) float64 {
			url := s.sign(http.MethodGet, bucket+"?list-type=2&start-after="+key(round*9973%(count-999)-1))
			return seconds(func() { must(s.send(http.MethodGet, url, nil, buffer)) })
		}
	}
	took := interleave(101, page(scaled(million)), page(1000))
	figure{
		"A list page among " + scaledText(million) + " objects", ms, took[0], "among a thousand", took[1],
	}.ratioAtMost(1.3)
}
