package s3gw

import (
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"
)

// target is what a request's path names.
type target int

const (
	service target = iota
	bucket
	object
)

// route is one operation that is implemented.
type route struct {
	name, method string
	target       target
	// requiredParam is the query parameter that selects this route, and takes lists any others that it accepts.
	requiredParam, optionalParams string
	handle                        func(*request) error
}

const (
	listing    = "prefix delimiter encoding-type metadata " // The last is mc's, and is only a hint.
	forReading = "versionId partNumber response-content-type response-content-language response-expires " +
		"response-cache-control response-content-disposition response-content-encoding"
)

// routes is the allow-list. A route with Copy in its name matches only requests that have a copy source, and no other
// route matches those.
var routes = []*route{
	{"ListBuckets", "GET", service, "", "prefix max-buckets continuation-token bucket-region", (*request).listBuckets},

	{"CreateBucket", "PUT", bucket, "", "", (*request).createBucket},
	{"HeadBucket", "HEAD", bucket, "", "", (*request).headBucket},
	{"DeleteBucket", "DELETE", bucket, "", "", (*request).deleteBucket},
	{"GetBucketLocation", "GET", bucket, "location", "", (*request).getLocation},
	{"GetBucketVersioning", "GET", bucket, "versioning", "", (*request).getVersioning},
	{"PutBucketVersioning", "PUT", bucket, "versioning", "", (*request).putVersioning},
	{"GetObjectLockConfiguration", "GET", bucket, "object-lock", "", (*request).getLockSettings},
	{"PutObjectLockConfiguration", "PUT", bucket, "object-lock", "", (*request).putLockSettings},
	{"ListObjects", "GET", bucket, "", listing + "max-keys marker", (*request).listObjects},
	{
		"ListObjectsV2", "GET", bucket, "list-type", listing + "max-keys start-after continuation-token fetch-owner",
		(*request).listObjectsV2,
	},
	{
		"ListObjectVersions", "GET", bucket, "versions", listing + "max-keys key-marker version-id-marker",
		(*request).listVersions,
	},
	{
		"ListMultipartUploads", "GET", bucket, "uploads", listing + "max-uploads key-marker upload-id-marker",
		(*request).listUploads,
	},
	{"DeleteObjects", "POST", bucket, "delete", "", (*request).deleteObjects},
	{"PostObject", "POST", bucket, "", "", (*request).postObject},
	{"GetBucketCors", "GET", bucket, "cors", "", (*request).getCORS},
	{"PutBucketCors", "PUT", bucket, "cors", "", (*request).putCORS},
	{"DeleteBucketCors", "DELETE", bucket, "cors", "", (*request).deleteCORS},
	{"GetBucketLifecycle", "GET", bucket, "lifecycle", "", (*request).getLifecycle},
	{"PutBucketLifecycle", "PUT", bucket, "lifecycle", "", (*request).putLifecycle},
	{"DeleteBucketLifecycle", "DELETE", bucket, "lifecycle", "", (*request).deleteLifecycle},
	{"GetBucketAcl", "GET", bucket, "acl", "", (*request).getACL},
	{"PutBucketAcl", "PUT", bucket, "acl", "", (*request).putACL},
	{"GetBucketEncryption", "GET", bucket, "encryption", "", (*request).getEncryption},
	{"PutBucketEncryption", "PUT", bucket, "encryption", "", (*request).putEncryption},
	{"GetBucketPolicy", "GET", bucket, "policy", "", absent(codeNoPolicy)},
	{"GetBucketTagging", "GET", bucket, "tagging", "", absent(codeNoTags)},
	{"GetBucketWebsite", "GET", bucket, "website", "", absent(codeNoWebsite)},
	{"GetBucketReplication", "GET", bucket, "replication", "", absent(codeNoReplication)},
	{"GetBucketLogging", "GET", bucket, "logging", "", fixed("BucketLoggingStatus", "")},
	{"GetBucketNotification", "GET", bucket, "notification", "", fixed("NotificationConfiguration", "")},
	{"GetBucketAccelerate", "GET", bucket, "accelerate", "", fixed("AccelerateConfiguration", "")},
	{"GetBucketRequestPayment", "GET", bucket, "requestPayment", "", fixed("RequestPaymentConfiguration", ownerPays)},
	{"GetBucketOwnershipControls", "GET", bucket, "ownershipControls", "", fixed("OwnershipControls", ownerOwnsAll)},
	{"GetPublicAccessBlock", "GET", bucket, "publicAccessBlock", "", fixed("PublicAccessBlockConfiguration", blocked)},
	{"GetBucketPolicyStatus", "GET", bucket, "policyStatus", "", fixed("PolicyStatus", notPublic)},

	{"GetObject", "GET", object, "", forReading, (*request).getObject},
	{"HeadObject", "HEAD", object, "", forReading, (*request).headObject},
	{"GetObjectAttributes", "GET", object, "attributes", "versionId", (*request).getAttributes},
	{"PutObject", "PUT", object, "", "", (*request).putObject},
	{"CopyObject", "PUT", object, "", "", (*request).copyObject},
	{"DeleteObject", "DELETE", object, "", "versionId", (*request).deleteObject},
	{"GetObjectAcl", "GET", object, "acl", "versionId", (*request).getACL},
	{"PutObjectAcl", "PUT", object, "acl", "versionId", (*request).putACL},
	{"GetObjectTagging", "GET", object, "tagging", "versionId", (*request).getTags},
	{"PutObjectTagging", "PUT", object, "tagging", "versionId", (*request).putTags},
	{"DeleteObjectTagging", "DELETE", object, "tagging", "versionId", (*request).deleteTags},
	{"GetObjectRetention", "GET", object, "retention", "versionId", (*request).getRetention},
	{"PutObjectRetention", "PUT", object, "retention", "versionId", (*request).putRetention},
	{"GetObjectLegalHold", "GET", object, "legal-hold", "versionId", (*request).getLegalHold},
	{"PutObjectLegalHold", "PUT", object, "legal-hold", "versionId", (*request).putLegalHold},
	{"CreateMultipartUpload", "POST", object, "uploads", "", (*request).startUpload},
	{"UploadPart", "PUT", object, "uploadId", "partNumber", (*request).putPart},
	{"UploadPartCopy", "PUT", object, "uploadId", "partNumber", (*request).copyPart},
	{"ListParts", "GET", object, "uploadId", "max-parts part-number-marker", (*request).listParts},
	{"CompleteMultipartUpload", "POST", object, "uploadId", "", (*request).completeUpload},
	{"AbortMultipartUpload", "DELETE", object, "uploadId", "", (*request).abortUpload},
}

func (r *request) findRoute() (*route, error) {
	if err := r.checkHeaders(); err != nil {
		return nil, err
	}
	target := object
	if r.bucket == "" && r.key == "" {
		target = service
	} else if r.key == "" {
		target = bucket
	}
	_, copies := r.Header[sourceHeader]
	for _, route := range routes {
		if route.method == r.Method && route.target == target && strings.Contains(route.name, "Copy") == copies &&
			route.matches(r) {
			return route, nil
		}
	}
	return nil, failf(gofakes3.ErrNotImplemented,
		"this server does not implement that request, and has changed nothing")
}

func (route *route) matches(r *request) bool {
	for name := range r.query {
		if name != route.requiredParam && name != "x-id" &&
			!slices.Contains(strings.Fields(route.optionalParams), name) {
			return false
		}
	}
	return route.requiredParam == "" || r.query.Has(route.requiredParam)
}

// echoedHeaders belong in answers. Some clients, such as s3cmd, send them back with a copy.
const echoedHeaders = "tagging-count expiration version-id mp-parts-count request-id id-2 delete-marker"

// knownHeaders is the allow-list of headers that start with x-amz-. Any other might ask for a feature, such as
// a customer's key or an append, that must not be ignored silently. A header with a list accepts only those values,
// which describe what the server does anyway, or are only hints about cost.
var knownHeaders = func() map[string][]string {
	known := map[string][]string{
		"acl":              {"private", "bucket-owner-full-control", "bucket-owner-read"},
		"object-ownership": {"BucketOwnerEnforced", "BucketOwnerPreferred", "ObjectWriter"},
		"storage-class": {
			"STANDARD", "STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "REDUCED_REDUNDANCY", "GLACIER_IR",
		},
		"server-side-encryption": {aes256},
	}
	for name := range strings.FieldsSeq(`date content-sha256 decoded-content-length trailer te user-agent api-version
		security-token request-payer sdk-checksum-algorithm checksum-algorithm checksum-type checksum-mode
		mp-object-size copy-source copy-source-range copy-source-if-match copy-source-if-none-match
		copy-source-if-modified-since copy-source-if-unmodified-since metadata-directive tagging tagging-directive
		object-annotation-directive if-match-size if-match-last-modified-time
		object-attributes optional-object-attributes max-parts part-number-marker bucket-object-lock-enabled
		object-lock-mode object-lock-retain-until-date object-lock-legal-hold bypass-governance-retention
		expected-bucket-owner source-expected-bucket-owner server-side-encryption-bucket-key-enabled
		bucket-object-lock-token transition-default-minimum-object-size ` + echoedHeaders) {
		known[name] = nil
	}
	for _, a := range algorithms {
		known["checksum-"+strings.ToLower(a.name)] = nil
	}
	return known
}()

func (r *request) checkHeaders() error {
	if r.Header.Get("Content-Range") != "" {
		return failf(gofakes3.ErrNotImplemented, "this server does not support writing part of an object")
	}
	for header, values := range r.Header {
		name, special := strings.CutPrefix(strings.ToLower(header), "x-amz-")
		if !special || strings.HasPrefix(name, "meta-") {
			continue
		}
		allowed, known := knownHeaders[name]
		if !known {
			return failf(gofakes3.ErrNotImplemented,
				"this server does not implement x-amz-%.80s, and has changed nothing", name)
		}
		if allowed != nil && values[0] != "" && !slices.Contains(allowed, values[0]) {
			return failf(gofakes3.ErrNotImplemented, "x-amz-%s can only be %s", name, strings.Join(allowed, " or "))
		}
	}
	return nil
}
