package s3gw

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func TestAClientRetriesItsWriteUntilATryHasFailed(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	upload := must(s.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{Bucket: b, Key: k})).UploadId
	try, _, err := s.engine.BeginTry(ctx, *b, engine.TryOptions{})
	require.NoError(t, err)
	put := func(content string, options func(*s3.Options)) error {
		return second(
			s.PutObject(ctx, &s3.PutObjectInput{Bucket: b, Key: k, Body: strings.NewReader(content)}, options))
	}
	all := &types.Delete{Objects: []types.ObjectIdentifier{{Key: k}}}
	part := &s3.UploadPartInput{
		Bucket: b, Key: k, UploadId: upload, PartNumber: new(int32(1)), Body: strings.NewReader("x"),
	}
	for name, err := range map[string]error{
		"delete":      second(s.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: b, Key: k})),
		"delete many": second(s.DeleteObjects(ctx, &s3.DeleteObjectsInput{Bucket: b, Delete: all})),
		"copy": second(
			s.CopyObject(ctx, &s3.CopyObjectInput{Bucket: b, Key: new("copy"), CopySource: new("b/k")})),
		"part": second(s.UploadPart(ctx, part)),
		"abort": second(
			s.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: b, Key: k, UploadId: upload})),
	} {
		require.Equal(t, "SlowDown", codeOf(err), name)
	}
	require.NoError(t, put("the try's own", s3.WithAPIOptions(smithyhttp.SetHeaderValue(coppicev1.TryHeader, try.Key))))
	require.Equal(t, "the try's own", s.get("k"))

	failTheTry := retry.BackoffDelayerFunc(func(_ int, refusal error) (time.Duration, error) {
		if codeOf(refusal) != "SlowDown" {
			return 0, errors.Join(errors.New("the refusal has the wrong code"), refusal)
		}
		return 0, second(s.engine.EndTry(context.Background(), *b, try.ID, engine.TryResult{Outcome: engine.TryFailed}))
	})
	require.NoError(t, put("another's", func(o *s3.Options) {
		o.Retryer = retry.NewStandard(func(o *retry.StandardOptions) { o.Backoff = failTheTry })
	}))
	require.True(t, must(s.engine.ResumeReport(ctx, *b)).LastTry.RolledBack)
	require.Equal(t, "another's", s.get("k"))
}

func TestDeletingABucketCanBeUndone(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	must(s.engine.Checkpoint(ctx, *b, engine.CheckpointOptions{Name: "c"}))
	require.NoError(t, s.engine.Remove(ctx, engine.Ref{Disk: *b, Checkpoint: "c"}, engine.RemoveOptions{}))
	must(s.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: b, Key: k}))
	must(s.DeleteBucket(ctx, &s3.DeleteBucketInput{Bucket: b}))
	require.Empty(t, must(s.ListBuckets(ctx, &s3.ListBucketsInput{})).Buckets)
	for _, ref := range []engine.Ref{{Disk: *b}, {Disk: *b, Checkpoint: "c"}} {
		require.NoError(t, s.engine.Restore(ctx, ref, engine.RestoreOptions{}))
	}
	must(s.engine.Rollback(ctx, engine.Ref{Disk: *b, Checkpoint: "c"}, engine.RollbackOptions{}))
	require.Equal(t, "old", s.get("k"))
}
