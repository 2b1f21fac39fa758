package s3gw

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func TestWhatIsNotImplementedChangesNothing(t *testing.T) {
	s := newSite(t)
	for _, method := range []string{"PUT", "DELETE", "POST"} {
		for _, query := range []string{
			"logging", "policy", "replication", "website", "restore", "renameObject", "anything=new", "tagging&acl",
		} {
			for _, path := range []string{"/b", "/b/k", "/new"} {
				require.Equal(t, "NotImplemented", s.ask(method+" "+path+"?"+query, "<X/>").outcome, "%s %s?%s",
					method, path, query)
			}
		}
		require.Equal(t, "NotImplemented", s.ask(method+" /b?tagging", "<Tagging/>").outcome)
	}
	for _, header := range []string{
		"x-amz-acl", "x-amz-server-side-encryption", "x-amz-write-offset-bytes", "x-amz-storage-class", "Content-Range",
	} {
		require.Equal(t, "NotImplemented", s.ask("PUT /b/k", "new", header, "1").outcome, header)
	}
	require.Equal(t, "NotImplemented", s.ask("PUT /b/k?partNumber=1", "new").outcome)
	require.Equal(t,
		"NotImplemented", s.ask("PUT /new", "<CreateBucketConfiguration><Tags/></CreateBucketConfiguration>").outcome)
	require.Equal(t, "200", s.ask("PUT /locks", "", "x-amz-bucket-object-lock-enabled", "true").outcome)
	require.Equal(t,
		"NotImplemented", s.ask("PUT /locks/k?retention", "<Retention><EventHold>ON</EventHold></Retention>").outcome)
	require.Equal(t, "InvalidArgument", s.ask("DELETE /b/k?versionId=", "").outcome)
	require.Equal(t, "NoSuchUpload", s.ask("DELETE /b/k?uploadId=", "").outcome)
	require.Equal(t, "BucketNotEmpty", s.ask("DELETE /b", "", "x-minio-force-delete", "true").outcome)

	require.Equal(t, "200", s.ask("PUT /b/k?tagging",
		"<Tagging><TagSet><Tag><Key>a</Key><Value>&lt;b</Value></Tag></TagSet></Tagging>").outcome)
	require.Equal(t,
		"<b", *must(s.GetObjectTagging(t.Context(), &s3.GetObjectTaggingInput{Bucket: b, Key: k})).TagSet[0].Value)
	require.Equal(t, "204", s.ask("DELETE /b/k?tagging", "").outcome)
	require.Empty(t, must(s.GetObjectTagging(t.Context(), &s3.GetObjectTaggingInput{Bucket: b, Key: k})).TagSet)
	s.requireUntouched()
}

func TestAKeyIsStoredExactlyOrRefused(t *testing.T) {
	s := newSite(t)
	for key, want := range map[string]string{
		"a//b":       "InvalidArgument",
		"/a":         "InvalidArgument",
		"../other/k": "InvalidArgument",
		"x/../k":     "InvalidArgument",
		"%2e%2e%2fk": "InvalidArgument",
		"%00":        "InvalidArgument",
		"%ff":        "InvalidArgument",
		"k/below":    "KeyConflictsWithPath",
	} {
		require.Equal(t, want, s.ask("PUT /b/"+escapePath(must(url.PathUnescape(key))), "new").outcome, key)
	}
	s.requireUntouched()

	keys := []string{"\x01", " ", "%2F", "&<\">", "+", "?#", "\\", "a\r\nb", "e\u0301", "k", "\u00e9"}
	for _, key := range keys {
		s.put(key, key)
		must(s.CopyObject(t.Context(), &s3.CopyObjectInput{
			Bucket: b, Key: new("z"), CopySource: new("b/" + url.PathEscape(key)),
		}))
		require.Equal(t, key, s.get("z"))
	}
	var listed []string
	for pages := s3.NewListObjectsV2Paginator(s, &s3.ListObjectsV2Input{
		Bucket: b, MaxKeys: new(int32(2)), EncodingType: "url",
	}); pages.HasMorePages(); {
		for _, o := range must(pages.NextPage(t.Context())).Contents {
			listed = append(listed, must(url.QueryUnescape(*o.Key)))
		}
	}
	require.ElementsMatch(t, append(keys, "z"), listed)
	require.Equal(t, 1, strings.Count(s.ask("GET /b?versions", "").body, "xmlns"), "every element is in S3's namespace")
}

func TestARangeComesWithoutTheWholeObjectsChecksum(t *testing.T) {
	s := newSite(t)
	s.put("k", "0123456789")
	for span, want := range map[string]string{
		"2-4": "234", "8-": "89", "-3": "789", "-99": "0123456789", "9-99999999999999999999": "9",
	} {
		got := s.ask("GET /b/k", "", "Range", "bytes="+span, "x-amz-checksum-mode", "ENABLED")
		require.Equal(t, []string{"206", want, ""}, []string{
			got.outcome, got.body, got.Get("x-amz-checksum-crc32"),
		}, span)
	}
	for _, span := range []string{"10-", "10-20", "-0"} {
		got := s.ask("GET /b/k", "", "Range", "bytes="+span)
		require.Equal(t, []string{"InvalidRange", "bytes */10"}, []string{got.outcome, got.Get("Content-Range")}, span)
	}
	require.Equal(t, "200", s.ask("GET /b/k", "", "Range", "bytes=2-4", "If-Range", `"another"`).outcome)
}

func TestOfRacingConditionalPutsExactlyOneWins(t *testing.T) {
	s := newSite(t)
	for _, condition := range [][]string{{"If-None-Match", "*"}, {"If-Match", ""}} {
		if condition[1] == "" {
			condition[1] = s.ask("HEAD /b/lock", "").Get("ETag")
		}
		var racers sync.WaitGroup
		outcomes := make([]string, 8)
		content := func(i int) string { return fmt.Sprint(i, condition, noise(1, i*30_000)) }
		for i := range outcomes {
			racers.Go(func() { outcomes[i] = s.ask("PUT /b/lock", content(i), condition...).outcome })
		}
		racers.Wait()
		require.Equal(t, 7, strings.Count(fmt.Sprint(outcomes), "PreconditionFailed"), outcomes)
		require.True(t, content(slices.Index(outcomes, "200")) == s.get("lock"))
	}
}

func TestAPutThatMayOnlyCreateSparesASymbolicLink(t *testing.T) {
	s := newSite(t)
	files := must(s.engine.OpenFiles(t.Context(), engine.Ref{Disk: *b}, engine.OpenOptions{}))
	defer files.Close()
	link := must(files.Make(engine.Root, "link", engine.Spec{Mode: syscall.S_IFLNK | 0o777, Target: "k"}))
	require.Equal(t, "KeyConflictsWithPath", s.ask("PUT /b/link", "new", "If-None-Match", "*").outcome)
	require.Equal(t, link.Ino, must(files.Lookup(engine.Root, "link")).Ino)
	s.put("link", "new")
	require.Equal(t, "new", s.get("link"))
}

func TestCheckpointsAreBucketsAndABucketCanBeInTheHostName(t *testing.T) {
	s := newSite(t)
	must(s.engine.Checkpoint(t.Context(), "b", engine.CheckpointOptions{Name: "c"}))
	s.put("k", "new")
	require.Equal(t, "old", s.ask("GET /b.c/k", "").body)
	require.Equal(t, "old", s.ask("GET /k", "", "Host", "b.c.s3.test").body)
	require.Equal(t, "new", s.ask("GET /k", "", "Host", "b.localhost:9000").body)
	for _, line := range []string{"PUT /b.c/k", "DELETE /b.c/k", "DELETE /b.c"} {
		require.Equal(t, "AccessDenied", s.ask(line, "").outcome, line)
	}
	require.Equal(t, "200", s.ask("PUT /b/k", "", sourceHeader, "b.c/k").outcome)
	require.Equal(t, "old", s.get("k"))
	require.Equal(t, "204", s.ask("DELETE /b/k", "").outcome)
	require.Equal(t, "BucketNotEmpty", s.ask("DELETE /b", "").outcome, "that would lose the checkpoint")
}

func (s *site) putPart(
	upload *s3.CreateMultipartUploadOutput, number int32, content string,
) (types.CompletedPart, error) {
	part, err := s.UploadPart(s.t.Context(), &s3.UploadPartInput{
		Bucket:            b,
		Key:               k,
		UploadId:          upload.UploadId,
		PartNumber:        &number,
		Body:              strings.NewReader(content),
		ChecksumAlgorithm: upload.ChecksumAlgorithm,
	})
	if err != nil {
		return types.CompletedPart{}, err
	}
	return types.CompletedPart{
		PartNumber: &number, ETag: part.ETag, ChecksumCRC32: part.ChecksumCRC32, ChecksumSHA256: part.ChecksumSHA256,
	}, nil
}

func (s *site) complete(upload *s3.CreateMultipartUploadOutput, parts ...types.CompletedPart) error {
	return second(s.CompleteMultipartUpload(s.t.Context(), &s3.CompleteMultipartUploadInput{
		Bucket: b, Key: k, UploadId: upload.UploadId, MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
	}))
}

func TestPartsInAnyOrderMakeAnObjectWithTheChecksumOfItsBytes(t *testing.T) {
	first, last := noise(1, minPart+3), noise(2, 1001)
	overHTTPAndTLS(t, func(t *testing.T, s *site) {
		for _, a := range algorithms[:3] {
			upload := must(s.CreateMultipartUpload(t.Context(), &s3.CreateMultipartUploadInput{
				Bucket:            b,
				Key:               k,
				ChecksumAlgorithm: types.ChecksumAlgorithm(a.name),
				ChecksumType:      types.ChecksumTypeFullObject,
			}))
			seven := must(s.putPart(upload, 7, last))
			unlisted := must(s.putPart(upload, 3, "short"))
			one := must(s.putPart(upload, 1, first))
			require.Equal(t, "InvalidPartOrder", codeOf(s.complete(upload, seven, one)))
			require.Equal(t, "EntityTooSmall", codeOf(s.complete(upload, one, unlisted, seven)))
			replaced := types.CompletedPart{PartNumber: one.PartNumber, ETag: unlisted.ETag}
			require.Equal(t, "InvalidPart", codeOf(s.complete(upload, one, replaced, seven)))
			require.NoError(t, s.complete(upload, replaced, one, seven), "a number's last listing counts")
			require.True(t, first+last == s.get("k"))
			require.Equal(t, must(a.sumRange(t.Context(), strings.NewReader(first+last), 0, int64(len(first+last)))),
				s.ask("HEAD /b/k", "", "x-amz-checksum-mode", "ENABLED").Get(checksumHeader(a.name)))
			require.True(t, last == s.ask("GET /b/k?partNumber=2", "").body)
		}
		must(s.DeleteObjects(t.Context(), &s3.DeleteObjectsInput{
			Bucket: b, Delete: &types.Delete{Objects: []types.ObjectIdentifier{{Key: k}}},
		}))
		require.Less(t, s.liveBytes(), int64(4000))
	})
}

func TestAPartThatIsResentDuringCompletionIsTheListedOneOrIsRefused(t *testing.T) {
	s := newSite(t)
	upload := must(s.CreateMultipartUpload(t.Context(), &s3.CreateMultipartUploadInput{Bucket: b, Key: k}))
	listed, other := noise(1, 200_000), noise(2, 200_000)
	part := must(s.putPart(upload, 1, listed))
	var resent atomic.Int64
	stopped := make(chan error)
	go func() {
		var err error
		for err == nil {
			_, err = s.putPart(upload, 1, []string{listed, other}[resent.Add(1)%2])
		}
		stopped <- err
	}()
	require.Eventually(t, func() bool { return resent.Load() > 5 }, time.Minute, time.Millisecond)
	for err := s.complete(upload, part); err != nil; err = s.complete(upload, part) {
		require.Equal(t, "InvalidPart", codeOf(err))
	}
	require.Equal(t, "NoSuchUpload", codeOf(<-stopped))
	require.NoError(t, s.engine.Flush(t.Context()))
	must(s.engine.GC(t.Context(), engine.GCOptions{}))
	require.True(t, listed == s.get("k"))
	require.InDelta(t, len(listed), s.liveBytes(), 4000)
}
