package s3gw

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// maxBuckets is the largest number of buckets in one page of a listing.
const maxBuckets = 10_000

// minBucketName is the shortest name that S3 allows for a new bucket. A disk that was created in another way is served
// whatever its name.
const minBucketName = 3

func (r *request) owner() *gofakes3.UserInfo {
	return &gofakes3.UserInfo{ID: r.caller.Tenant(), DisplayName: r.caller.Tenant()}
}

func (r *request) listBuckets() error {
	limit, err := parseCount("max-buckets", r.query.Get("max-buckets"), maxBuckets)
	disks, disksErr := r.caller.Disks(r.Context())
	checkpoints, checkpointsErr := r.caller.Checkpoints(r.Context(), "")
	if err := cmp.Or(err, disksErr, checkpointsErr); err != nil {
		return err
	}
	var buckets gofakes3.Buckets
	for _, d := range disks {
		buckets = append(buckets, gofakes3.BucketInfo{Name: d.Name, CreationDate: gofakes3.NewContentTime(d.Created)})
	}
	for _, c := range checkpoints {
		buckets = append(buckets, gofakes3.BucketInfo{
			Name: bucketOf(c.Ref), CreationDate: gofakes3.NewContentTime(c.Created),
		})
	}
	buckets = slices.DeleteFunc(buckets, func(b gofakes3.BucketInfo) bool {
		return b.Name <= r.query.Get("continuation-token") || !strings.HasPrefix(b.Name, r.query.Get("prefix"))
	})
	slices.SortFunc(buckets, func(a, b gofakes3.BucketInfo) int { return cmp.Compare(a.Name, b.Name) })

	result := struct {
		Owner                     *gofakes3.UserInfo
		Buckets                   struct{ Bucket gofakes3.Buckets }
		Prefix, ContinuationToken string `xml:",omitempty"`
	}{Owner: r.owner(), Prefix: r.query.Get("prefix")}
	result.Buckets.Bucket = buckets
	if r.query.Has("max-buckets") && limit > 0 && len(buckets) > limit {
		result.Buckets.Bucket, result.ContinuationToken = buckets[:limit], buckets[limit-1].Name
	}
	return r.replyXML("ListAllMyBucketsResult", result)
}

// createBucket creates a disk. It succeeds if the caller already has that disk, since many clients create a bucket
// before every write.
func (r *request) createBucket() error {
	locks := strings.EqualFold(r.Header.Get("X-Amz-Bucket-Object-Lock-Enabled"), "true")
	var anyRegion struct {
		LocationConstraint string
		Unknown            *unknownElement `xml:",any"`
	}
	if err := r.readXML(&anyRegion, maxSetting, true); err != nil {
		return err
	}
	if err := engine.CheckName(r.bucket); err != nil {
		return failf(gofakes3.ErrInvalidBucketName, "%v", err)
	}
	existing, err := r.caller.OpenObjects(r.Context(), engine.Ref{Disk: r.bucket})
	if errors.Is(err, engine.ErrNotFound) {
		if len(r.bucket) < minBucketName {
			return failf(gofakes3.ErrInvalidBucketName,
				"a new bucket's name must have at least %d characters", minBucketName)
		}
		_, err = r.caller.Create(r.Context(), r.bucket, engine.CreateOptions{ObjectLock: locks})
	} else if err == nil {
		err = existing.Writable()
		if err == nil && locks && !existing.Settings().ObjectLock {
			err = engine.ErrExists
		}
	}
	if errors.Is(err, engine.ErrExists) && locks {
		return failf(codeAlreadyOwned, "the bucket already exists, so its Object Lock setting was not changed")
	}
	if err != nil && !errors.Is(err, engine.ErrExists) {
		return recode(err, engine.ErrTooLarge, gofakes3.ErrTooManyBuckets)
	}
	r.setHeader("Location", "/"+r.bucket)
	return r.reply(http.StatusOK)
}

func (r *request) headBucket() error {
	r.setHeader("x-amz-bucket-region", r.g.Region)
	return r.reply(http.StatusOK)
}

// deleteBucket removes only an empty files disk, so that no S3 client can lose a checkpoint.
func (r *request) deleteBucket() error {
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if r.g.VetRemoval != nil {
		err := r.g.VetRemoval(r.Context(), r.caller, r.bucket)
		if errors.Is(err, engine.ErrBusy) {
			return failf(gofakes3.ErrOperationAborted, "%s", err)
		}
		if err != nil {
			return err
		}
	}
	err := r.caller.Remove(r.Context(), engine.Ref{Disk: r.bucket}, engine.RemoveOptions{IfEmpty: true})
	if err != nil {
		return err
	}
	return r.reply(http.StatusNoContent)
}

func (r *request) getLocation() error { return r.replyXML("LocationConstraint", r.g.Region) }

var versioningNames = map[engine.Versioning]gofakes3.VersioningStatus{
	engine.VersioningEnabled: gofakes3.VersioningEnabled, engine.VersioningSuspended: gofakes3.VersioningSuspended,
}

func (r *request) getVersioning() error {
	return r.replyXML("VersioningConfiguration", struct {
		Status gofakes3.VersioningStatus `xml:",omitempty"`
	}{versioningNames[r.objects.Settings().Versioning]})
}

func (r *request) putVersioning() error {
	var message gofakes3.VersioningConfiguration
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	if message.MFADelete.Enabled() {
		return failf(gofakes3.ErrNotImplemented, "this server does not support MFA delete")
	}
	if message.Status == gofakes3.VersioningNone {
		return failf(gofakes3.ErrIllegalVersioningConfiguration, "the versioning status must be Enabled or Suspended")
	}
	if err := r.objects.SetVersioning(r.Context(), message.Enabled()); err != nil {
		return err
	}
	return r.reply(http.StatusOK)
}
