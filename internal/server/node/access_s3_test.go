package node

import (
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"io"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// askS3 sends "METHOD /path", with headers as names and values. It is unsigned if there is no token.
func (s *site) askS3(token, tenant, line, body string, headers ...string) (answer string, status int) {
	method, path, _ := strings.Cut(strings.ReplaceAll(line, "UPLOAD-ID", s.uploadID), " ")
	r := must(http.NewRequestWithContext(s.t.Context(), method, s.s3+path, strings.NewReader(body)))
	for headers = append(headers, "x-amz-content-sha256", "UNSIGNED-PAYLOAD"); len(headers) > 0; headers = headers[2:] {
		r.Header.Set(headers[0], headers[1])
	}
	if id, secret := engine.KeyPair(token); token != "" {
		keys := aws.Credentials{AccessKeyID: strings.TrimSuffix(id+"."+tenant, "."), SecretAccessKey: secret}
		require.NoError(s.t,
			v4.NewSigner().SignHTTP(s.t.Context(), keys, r, "UNSIGNED-PAYLOAD", "s3", "anywhere", time.Now()))
	}
	response := must(http.DefaultClient.Do(r))
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body))), response.StatusCode
}

func (s *site) mustAskS3(line, body string, headers ...string) string {
	answer, status := s.askS3(s.owner, "", line, body, headers...)
	require.Equal(s.t, http.StatusOK, status, answer)
	return answer
}

// fillBucket gives the victim the files disk "secret-files", which has the object "hidden" and an upload.
func (s *site) fillBucket() {
	s.mustAskS3("PUT /secret-files", "", "x-amz-bucket-object-lock-enabled", "true")
	s.mustAskS3("PUT /secret-files/hidden", "secret", "x-amz-tagging", "secret=1")
	s.mustAskS3("PUT /secret-files/dir/hidden", "secret")
	_, rest, _ := strings.Cut(s.mustAskS3("POST /secret-files/hidden?uploads", ""), "<UploadId>")
	s.uploadID, _, _ = strings.Cut(rest, "<")
}

func (s *site) bucketState() (state string) {
	for _, path := range []string{
		"?versions", "?uploads", "?object-lock", "/hidden?tagging", "/hidden?legal-hold", "/hidden?uploadId=UPLOAD-ID",
	} {
		state += s.mustAskS3("GET /secret-files"+path, "")
	}
	return state
}

func s3Route(line, body string, headers ...string) route {
	return route{reads: strings.HasPrefix(line, "GET") || strings.HasPrefix(line, "HEAD"),
		try: func(s *site, token, tenant string) (string, bool) {
			answer, status := s.askS3(token, tenant, line, body, headers...)
			require.NotEqual(s.t, http.StatusNotImplemented, status, line)
			return answer, status == http.StatusForbidden ||
				status == http.StatusNotFound && (answer == "" || strings.Contains(answer, ">NoSuchBucket<"))
		}}
}

// postForm tries to replace an object through a form, which it signs with SigV2.
func postForm(s *site, token, tenant string) (string, bool) {
	policy := base64.StdEncoding.EncodeToString([]byte(`{"expiration": "2999-01-01T00:00:00Z",
		"conditions": [{"bucket": "secret-files"}, {"key": "hidden"}]}`))
	id, secret := engine.KeyPair(token)
	signature := hmac.New(sha1.New, []byte(secret))
	signature.Write([]byte(policy))
	var body strings.Builder
	form := multipart.NewWriter(&body)
	for _, field := range [][2]string{
		{"key", "hidden"}, {"policy", policy}, {"AWSAccessKeyId", strings.TrimSuffix(id+"."+tenant, ".")},
		{"signature", base64.StdEncoding.EncodeToString(signature.Sum(nil))}, {"file", "new"},
	} {
		require.NoError(s.t, form.WriteField(field[0], field[1]))
	}
	require.NoError(s.t, form.Close())
	return s3Route("POST /secret-files", body.String(), "Content-Type", form.FormDataContentType()).try(s, "", "")
}

var s3Routes = map[string]route{
	"ListBuckets":         anyone(s3Route("GET /", "")),
	"CreateBucket":        s3Route("PUT /new-bucket", ""),
	"HeadBucket":          s3Route("HEAD /secret-files", ""),
	"DeleteBucket":        s3Route("DELETE /secret-files", ""),
	"GetBucketLocation":   s3Route("GET /secret-files?location", ""),
	"GetBucketVersioning": s3Route("GET /secret-files?versioning", ""),
	"PutBucketVersioning": s3Route("PUT /secret-files?versioning",
		"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"),
	"GetObjectLockConfiguration": s3Route("GET /secret-files?object-lock", ""),
	"PutObjectLockConfiguration": s3Route("PUT /secret-files?object-lock",
		"<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled></ObjectLockConfiguration>"),
	"ListObjects":          s3Route("GET /secret-files", ""),
	"ListObjectsV2":        s3Route("GET /secret-files?list-type=2", ""),
	"ListObjectVersions":   s3Route("GET /secret-files?versions", ""),
	"ListMultipartUploads": s3Route("GET /secret-files?uploads", ""),
	"DeleteObjects": s3Route("POST /secret-files?delete",
		"<Delete><Object><Key>absent</Key></Object></Delete>"),
	"GetBucketCors":              s3Route("GET /secret-files?cors", ""),
	"GetBucketLifecycle":         s3Route("GET /secret-files?lifecycle", ""),
	"GetBucketAcl":               s3Route("GET /secret-files?acl", ""),
	"GetBucketEncryption":        s3Route("GET /secret-files?encryption", ""),
	"GetBucketPolicy":            s3Route("GET /secret-files?policy", ""),
	"GetBucketTagging":           s3Route("GET /secret-files?tagging", ""),
	"GetBucketWebsite":           s3Route("GET /secret-files?website", ""),
	"GetBucketReplication":       s3Route("GET /secret-files?replication", ""),
	"GetBucketLogging":           s3Route("GET /secret-files?logging", ""),
	"GetBucketNotification":      s3Route("GET /secret-files?notification", ""),
	"GetBucketAccelerate":        s3Route("GET /secret-files?accelerate", ""),
	"GetBucketRequestPayment":    s3Route("GET /secret-files?requestPayment", ""),
	"GetBucketOwnershipControls": s3Route("GET /secret-files?ownershipControls", ""),
	"GetPublicAccessBlock":       s3Route("GET /secret-files?publicAccessBlock", ""),
	"GetBucketPolicyStatus":      s3Route("GET /secret-files?policyStatus", ""),
	"PutBucketCors": s3Route("PUT /secret-files?cors",
		"<C><CORSRule><AllowedOrigin>*</AllowedOrigin><AllowedMethod>GET</AllowedMethod></CORSRule></C>"),
	"PutBucketLifecycle": s3Route("PUT /secret-files?lifecycle",
		"<C><Rule><Filter/><Status>Enabled</Status><Expiration><Days>9</Days></Expiration></Rule></C>"),
	"DeleteBucketCors":      s3Route("DELETE /secret-files?cors", ""),
	"DeleteBucketLifecycle": s3Route("DELETE /secret-files?lifecycle", ""),
	"PutBucketAcl":          s3Route("PUT /secret-files?acl", "", "x-amz-acl", "private"),
	"PutBucketEncryption":   s3Route("PUT /secret-files?encryption", ""),
	"PostObject":            {try: postForm},
	"GetObjectAcl":          s3Route("GET /secret-files/hidden?acl", ""),
	"PutObjectAcl":          s3Route("PUT /secret-files/hidden?acl", "", "x-amz-acl", "private"),
	"GetObject":             s3Route("GET /secret-files/hidden", ""),
	"HeadObject":            s3Route("HEAD /secret-files/hidden", ""),
	"GetObjectAttributes":   s3Route("GET /secret-files/hidden?attributes", "", "x-amz-object-attributes", "ETag"),
	"PutObject":             s3Route("PUT /secret-files/hidden", "new"),
	"CopyObject":            s3Route("PUT /secret-files/copy", "", "x-amz-copy-source", "secret-files/hidden"),
	"DeleteObject":          s3Route("DELETE /secret-files/absent", ""),
	"GetObjectTagging":      s3Route("GET /secret-files/hidden?tagging", ""),
	"PutObjectTagging":      s3Route("PUT /secret-files/hidden?tagging", "<Tagging><TagSet/></Tagging>"),
	"DeleteObjectTagging":   s3Route("DELETE /secret-files/hidden?tagging", ""),
	"GetObjectRetention":    s3Route("GET /secret-files/hidden?retention", ""),
	"PutObjectRetention":    s3Route("PUT /secret-files/hidden?retention", "<Retention/>"),
	"GetObjectLegalHold":    s3Route("GET /secret-files/hidden?legal-hold", ""),
	"PutObjectLegalHold": s3Route("PUT /secret-files/hidden?legal-hold",
		"<LegalHold><Status>OFF</Status></LegalHold>"),
	"CreateMultipartUpload": s3Route("POST /secret-files/hidden?uploads", ""),
	"UploadPart":            s3Route("PUT /secret-files/hidden?uploadId=UPLOAD-ID&partNumber=1", "new"),
	"UploadPartCopy": s3Route("PUT /secret-files/hidden?uploadId=UPLOAD-ID&partNumber=1",
		"", "x-amz-copy-source", "secret-files/hidden"),
	"ListParts": s3Route("GET /secret-files/hidden?uploadId=UPLOAD-ID", ""),
	"CompleteMultipartUpload": s3Route("POST /secret-files/hidden?uploadId=UPLOAD-ID",
		"<C><Part><PartNumber>1</PartNumber></Part></C>"),
	"AbortMultipartUpload": s3Route("DELETE /secret-files/hidden?uploadId=UPLOAD-ID", ""),
}

func TestACopyNeedsTheRightToReadItsSource(t *testing.T) {
	s := newSite(t)
	s.mustAskS3("PUT /mine", "")
	token := s.token("victim", &coppicev1.CreateTokenRequest{Ref: new("mine")}).GetSecret()
	s.mustAskS3("PUT /mine/source", "")
	for source, want := range map[string]bool{
		"mine/source": true, "secret-files/hidden": false, "secret.hidden/disk.img": false,
	} {
		answer, status := s.askS3(token, "", "PUT /mine/copy", "", "x-amz-copy-source", source)
		require.Equal(t, want, status == http.StatusOK, answer)
	}
}
