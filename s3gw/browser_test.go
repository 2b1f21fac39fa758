package s3gw

import (
	"bytes"
	"cmp"
	"maps"
	"mime/multipart"
	"net/http"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"
)

func TestADisksCORSRulesDecideWhichPagesMayWrite(t *testing.T) {
	s := newSite(t)
	preflight := must(http.NewRequestWithContext(t.Context(), http.MethodOptions, s.server.URL+"/b/k", nil))
	preflight.Header = http.Header{"Origin": {"https://a.test"}, "Access-Control-Request-Method": {"PUT"}}
	require.Equal(t, "https://a.test", s.send(preflight).Get(allowOrigin))
	require.Equal(t, "*", s.ask("GET /b/k", "", "Origin", "https://a.test").Get(allowOrigin))

	rules := []types.CORSRule{{
		AllowedOrigins: []string{"https://*.ours.test"}, AllowedMethods: []string{"PUT"},
		AllowedHeaders: []string{"*"}, ExposeHeaders: []string{"ETag"},
	}}
	must(s.PutBucketCors(t.Context(), &s3.PutBucketCorsInput{
		Bucket: b, CORSConfiguration: &types.CORSConfiguration{CORSRules: rules},
	}))
	require.Equal(t, rules, must(s.GetBucketCors(t.Context(), &s3.GetBucketCorsInput{Bucket: b})).CORSRules)
	refused := s.ask("PUT /b/k", "new", "Origin", "https://ours.test.theirs.test")
	require.Equal(t, "AccessForbidden", refused.outcome)
	require.Empty(t, refused.Get(allowOrigin))
	s.requireUntouched()
	allowed := s.ask("PUT /b/k", "new", "Origin", "https://app.ours.test")
	require.Equal(t, "https://app.ours.test", allowed.Get(allowOrigin))
	require.Equal(t, "ETag", allowed.Get(exposeHeaders))
	require.Equal(t, "new", s.get("k"))

	require.Equal(t, "NotImplemented", s.ask("PUT /b?cors", "<C><CORSRule><AllowedOrigins/></CORSRule></C>").outcome)
	require.Equal(t, "204", s.ask("DELETE /b?cors", "").outcome)
	require.Equal(t, "NoSuchCORSConfiguration", s.ask("GET /b?cors", "").outcome)
}

// posted is a form for the key "k", with changes to the fields that the SDK has signed.
type posted struct {
	changes       map[string]string
	file, bucket  string
	expired, torn bool
}

func (s *site) post(p posted) answer {
	signed := must(s3.NewPresignClient(s.Client).PresignPostObject(s.t.Context(), &s3.PutObjectInput{Bucket: b, Key: k},
		func(o *s3.PresignPostOptions) {
			o.Conditions = []any{
				[]any{"content-length-range", 2, 1 << 20}, []any{"starts-with", "$Content-Type", "text/"},
			}
			if p.expired {
				o.Expires = -time.Hour
			}
		}))
	signed.Values["Content-Type"] = "text/plain"
	maps.Copy(signed.Values, p.changes)
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	for name, value := range signed.Values {
		require.NoError(s.t, form.WriteField(name, value))
	}
	must(must(form.CreateFormFile("file", "name.txt")).Write([]byte(cmp.Or(p.file, "new"))))
	if !p.torn {
		require.NoError(s.t, form.Close())
	}
	return answerIn(s.server.Client().Post(s.server.URL+"/"+cmp.Or(p.bucket, *b), form.FormDataContentType(), &body))
}

func TestAFormStoresOnlyWhatItsPolicyAllows(t *testing.T) {
	s := newSite(t)
	require.Equal(t, "200", s.ask("PUT /other", "").outcome)
	for _, c := range []struct {
		posted
		want string
	}{
		{posted{changes: map[string]string{"key": "another"}}, "AccessDenied"},
		{posted{changes: map[string]string{"x-amz-meta-extra": "1"}}, "AccessDenied"},
		{posted{changes: map[string]string{"Content-Type": "text/plain, image/svg+xml"}}, "AccessDenied"},
		{posted{changes: map[string]string{"X-Amz-Signature": "00"}}, "SignatureDoesNotMatch"},
		{posted{changes: map[string]string{"x-ignore-this": noise(1, maxFormBytes)}}, "MalformedPOSTRequest"},
		{posted{bucket: "other"}, "AccessDenied"},
		{posted{expired: true}, "AccessDenied"},
		{posted{file: "1"}, "EntityTooSmall"},
		{posted{file: noise(1, 1<<20+1)}, "EntityTooLarge"},
		{posted{file: noise(1, 200_000), torn: true}, "IncompleteBody"},
	} {
		got := s.post(c.posted)
		require.Equal(t, c.want, got.outcome, got.body)
	}
	s.requireUntouched()
	got := s.post(posted{file: noise(2, 1<<20)})
	require.Equal(t, "204", got.outcome, got.body)
	require.True(t, noise(2, 1<<20) == s.get("k"))
	require.Equal(t, "text/plain", s.ask("HEAD /b/k", "").Get("Content-Type"))
}
