package doctor

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
)

// checkBucket checks the bucket. Known is what the data directory alone has shown.
func (s Server) checkBucket(ctx context.Context, known engine.Outlook) Finding {
	const tryIt = "pass its whole URL as --bucket, to try it from here"
	if s.BucketURL != "" {
		return s.tryBucket(ctx)
	}
	if _, err := engine.Preflight(ctx, s.DataDir, engine.Options{Key: s.Key, OldKey: s.OldKey}); err != nil {
		return bucketFailure(err)
	}
	switch own := s.Status.GetBucket(); {
	case s.Status == nil && known.Bucket+known.Node != "":
		return Finding{
			State: Warning,
			Detail: "the data directory's store is in " + cmp.Or(known.Bucket, "its cluster's bucket") +
				", which was not tried",
			Fix: tryIt,
		}
	case s.Status != nil && !s.Status.GetAdmin(), s.Failure != nil:
		return Finding{State: Warning, Detail: "it was not tried", Fix: tryIt}
	case s.Status == nil || s.Status.GetHostOnly():
		return Finding{
			State:  Warning,
			Detail: "there is none, so disks would be lost with this host",
			Fix:    "give serve a --bucket, and pass it here to try it first",
		}
	case s.Status.GetFault() != "":
		return Finding{State: Warning, Detail: "the server uses " + own + ", and has a fault", Fix: tryIt}
	case s.Status.GetWarning() != "":
		return retentionFinding(own, s.Status.GetWarning())
	default:
		return passed("the server uses %s; pass --bucket to try one from here", own)
	}
}

// retentionFinding splits a backends.Retention's warning into its cost and its cure.
func retentionFinding(bucket, warning string) Finding {
	cost, cure, _ := strings.Cut(warning, "; ")
	return Finding{State: Warning, Detail: bucket + " works, but " + cost, Fix: cure}
}

var bucketFixes = []struct {
	cause error
	fix   string
}{
	{
		backends.ErrDenied, "set credentials in the provider's usual variables, which may list, read, " +
			"write and delete under that prefix",
	},
	{backends.ErrNoBucket, "create it, or correct its name, its region or its endpoint"},
	{
		engine.ErrExists,
		"give the server an empty prefix of its own; 'coppice create --link' is for working on data that is there",
	},
	{engine.ErrWrongKey, "pass the --key-file that serve gets"},
}

func bucketFailure(err error) Finding {
	if errors.Is(err, engine.ErrNotFound) || errors.Is(err, engine.ErrFenced) || errors.Is(err, engine.ErrDamaged) {
		return findingFromError(Failed, "a server would refuse to start", err)
	}
	for _, known := range bucketFixes {
		if errors.Is(err, known.cause) {
			return Finding{State: Failed, Detail: err.Error(), Fix: known.fix}
		}
	}
	return Finding{
		State:  Failed,
		Detail: err.Error(),
		Fix:    "check the URL and the credentials, and that this machine can reach the store",
	}
}

func (s Server) tryBucket(ctx context.Context) Finding {
	if err := bucketspec.CheckLocation(s.DataDir, s.BucketURL); err != nil {
		return findingFromError(Failed, "a server would refuse it", err)
	}
	began := time.Now()
	outlook, warning, err := s.preflight(ctx)
	if err != nil {
		return bucketFailure(err)
	}
	if warning != "" {
		return retentionFinding(bucketspec.Name(s.BucketURL), warning)
	}
	holds := "nothing"
	if outlook.IsOurs {
		holds = "this data directory's store"
	} else if outlook.HasStore {
		holds = "a store, which any server but its owner needs --take-over or --read-only to use"
	}
	return passed("%s can be listed, written, read and deleted from, and honours conditions; that took %v. It holds %s",
		bucketspec.Name(s.BucketURL), time.Since(began).Round(time.Millisecond), holds)
}

// preflight also returns the warning about what the bucket keeps of deleted data.
func (s Server) preflight(ctx context.Context) (outlook engine.Outlook, warning string, err error) {
	bucket, err := bucketurl.Open(ctx, s.BucketURL, backends.Policy{Attempts: 2, Timeout: 5 * time.Second})
	if err != nil {
		return outlook, "", err
	}
	defer func() { err = errors.Join(err, bucket.Close()) }()
	if err := backends.Probe(ctx, bucket); err != nil {
		return outlook, "", err
	}
	warning, err = backends.RetentionWarning(ctx, bucket)
	if err != nil {
		return outlook, "", err
	}
	outlook, err = engine.Preflight(ctx, s.DataDir, engine.Options{
		Bucket: bucket, BucketName: bucketspec.Name(s.BucketURL), Key: s.Key, OldKey: s.OldKey,
	})
	return outlook, warning, err
}
