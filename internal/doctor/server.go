package doctor

import (
	"context"
	"errors"
	"fmt"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/bucketspec"
)

// Server is one that is running, or is about to be.
type Server struct {
	// DataDir is empty for one on another machine.
	DataDir string
	// BucketURL is empty unless it is to be tried from here.
	BucketURL string
	// Status is nil if none answers. Then Failure says why, unless none is running.
	Status  *coppicev1.GetStatusResponse
	Failure error
}

func (s Server) check() Finding {
	switch {
	case s.Failure != nil:
		return Finding{State: Failed, Detail: s.Failure.Error(), Fix: "check --data, or --server and --token, and read the server's log"}
	case s.Status == nil:
		return fine("none is running; 'coppice serve' starts one")
	case s.Status.GetFault() != "":
		return Finding{State: Failed, Detail: s.Status.GetFault(), Fix: "mend that cause, and the server goes on unless it says to restart; " +
			"but if another has taken over, this one never does, so export what it had not flushed, and soon"}
	}
	return fine("version %s is running, with no fault", s.Status.GetVersion())
}

func (s Server) checkBucket(ctx context.Context) Finding {
	switch own := s.Status.GetBucket(); {
	case s.BucketURL != "":
		return tryBucket(ctx, s.BucketURL)
	case s.Status != nil && !s.Status.GetAdmin(), s.Failure != nil:
		return Finding{State: Warning, Detail: "it was not tried", Fix: "pass its URL as --bucket"}
	case s.Status == nil || s.Status.GetHostOnly():
		return Finding{State: Warning, Detail: "there is none, so disks would be lost with this host", Fix: "give serve a --bucket, and pass it here to try it first"}
	case s.Status.GetFault() != "":
		return Finding{State: Warning, Detail: "the server uses " + own + ", and has a fault", Fix: "pass its whole URL as --bucket, to try it from here"}
	default:
		return fine("the server uses %s; pass --bucket to try one from here", own)
	}
}

var errOtherData = errors.New("it already holds other data")

var bucketFixes = []struct {
	cause error
	fix   string
}{
	{backends.ErrDenied, "set credentials in the provider's usual variables, which may list, read, write and delete under that prefix"},
	{backends.ErrNoBucket, "create it, or correct its name, its region or its endpoint"},
	{errOtherData, "give the server an empty prefix of its own; 'coppice create --link' is for working on data that is there"},
}

func tryBucket(ctx context.Context, url string) Finding {
	began := time.Now()
	bucket, err := bucketurl.Open(ctx, url, backends.Policy{Attempts: 2, Timeout: 5 * time.Second})
	var holds string
	if err == nil {
		if err = backends.Probe(ctx, bucket); err == nil {
			holds, err = contents(ctx, bucket)
		}
		err = errors.Join(err, bucket.Close())
	}
	if err == nil {
		return fine("%s can be listed, written, read and deleted from, and honours conditions; that took %v. It holds %s",
			bucketspec.Name(url), time.Since(began).Round(time.Millisecond), holds)
	}
	for _, known := range bucketFixes {
		if errors.Is(err, known.cause) {
			return Finding{State: Failed, Detail: err.Error(), Fix: known.fix}
		}
	}
	return Finding{State: Failed, Detail: err.Error(), Fix: "check the URL and the credentials, and that this machine can reach the store"}
}

// contents says what a bucket holds, or fails if a server would refuse it for that.
func contents(ctx context.Context, bucket backends.Bucket) (holds string, err error) {
	const head = "HEAD" // which every store has
	if err := backends.Each(ctx, bucket, head, func(o backends.Object) error {
		if o.Key == head {
			holds = "a store, which any server but its owner needs --take-over or --read-only to use"
		}
		return nil
	}); err != nil || holds != "" {
		return holds, err
	}
	return "nothing", backends.Each(ctx, bucket, "", func(o backends.Object) error {
		if !backends.IsProbe(o.Key) && !o.MarksFolder() {
			return fmt.Errorf("%w, such as %q", errOtherData, o.Key)
		}
		return nil
	})
}
