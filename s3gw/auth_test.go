package s3gw

import (
	"crypto/hmac"
	"crypto/sha1"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
)

func TestASignatureCoversAllThatARequestAsks(t *testing.T) {
	s := newSite(t)
	for want, changes := range map[string][]func(*http.Request){
		"SignatureDoesNotMatch": {
			func(r *http.Request) { r.Method = http.MethodDelete },
			func(r *http.Request) { r.URL.Path = "/b/other" },
			func(r *http.Request) { r.URL.RawQuery = "tagging" },
			func(r *http.Request) { r.Host = "other.localhost" },
			func(r *http.Request) { r.Header.Set("x-amz-meta-a", "changed") },
		},
		"AccessDenied": {
			func(r *http.Request) { r.Header.Set("x-amz-copy-source", "b/other") },
			func(r *http.Request) { r.Header.Del("Authorization") },
			func(r *http.Request) { r.Header.Del("X-Amz-Date") },
		},
		"RequestTimeTooSkewed": {
			func(r *http.Request) { *r = *s.signedAt(time.Now().Add(-time.Hour), "PUT /b/k", "new") },
		},
		"InvalidRequest": {func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+s.token) }},
	} {
		for i, change := range changes {
			r := s.signed("PUT /b/k", "new", "x-amz-meta-a", "signed")
			change(r)
			require.Equal(t, want, s.send(r).outcome, "change %d", i)
		}
	}
	s.requireUntouched()
}

func TestAPresignedURLWorksForItsOneRequestUntilItExpires(t *testing.T) {
	overHTTPAndTLS(t, func(t *testing.T, s *site) {
		follow := func(method, url, body string) answer {
			return s.send(must(http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))))
		}
		presigner, key := s3.NewPresignClient(s.Client), new("a b+c/é?%.txt")
		put := must(presigner.PresignPutObject(t.Context(), &s3.PutObjectInput{Bucket: b, Key: key})).URL
		get := must(presigner.PresignGetObject(t.Context(), &s3.GetObjectInput{
			Bucket: b, Key: key, ResponseContentType: new("a/b; c"),
		})).URL
		require.Equal(t, "200", follow("PUT", put, "new").outcome)
		require.Equal(t, "SignatureDoesNotMatch", follow("DELETE", get, "").outcome)
		require.Equal(t,
			"SignatureDoesNotMatch", follow("GET", strings.Replace(get, "Expires=900", "Expires=9000", 1), "").outcome)
		got := follow("GET", get, "")
		require.Equal(t, []string{"new", "a/b; c"}, []string{got.body, got.Get("Content-Type")})

		for age, want := range map[time.Duration]string{
			time.Minute: "200", time.Hour: "AccessDenied", -time.Hour: "AccessDenied",
		} {
			r := must(http.NewRequestWithContext(t.Context(), http.MethodGet,
				s.server.URL+"/b/k?X-Amz-Expires=900", nil))
			presigned, _, err := v4.NewSigner().PresignHTTP(t.Context(), s.keys, r, unsignedPayload,
				"s3", "anywhere", time.Now().Add(-age))
			require.Equal(t, want, follow("GET", must(presigned, err), "").outcome, age)
		}
	})
}

func TestRevokingATokenEndsItsTransfers(t *testing.T) {
	s := newSite(t)
	s.put("large", noise(1, 32<<20)) // This is more than the sockets' buffers hold.
	download := must(s.GetObject(t.Context(), &s3.GetObjectInput{Bucket: b, Key: new("large")})).Body
	defer download.Close()
	upload := s.sendPart(s.signed("PUT /b/k", noise(2, 1<<20)), 1)

	require.NoError(t, s.engine.RevokeToken(t.Context(), s.token))

	require.Error(t, second(io.ReadAll(download)))
	_, _ = upload.Write([]byte("x"))
	said, _ := io.ReadAll(io.LimitReader(upload, 12))
	require.NotEqual(t, "HTTP/1.1 200", string(said))
	require.Less(t, s.liveBytes(), int64(32<<20+10_000))
}

func TestAURLOfVersion2CannotBeGivenAnotherMeaning(t *testing.T) {
	s := newSite(t)
	s.put("private", "secret")
	expires, h := fmt.Sprint(time.Now().Unix()+600), hmac.New(sha1.New, []byte(s.keys.SecretAccessKey))
	must(io.WriteString(h, "PUT\n\n\n"+expires+"\nx-amz-copy-source:b/k\nx-amz-meta-a:1,2\nx-amz-tagging:t=1\n/b/out"))
	signed := url.Values{
		"AWSAccessKeyId": {s.keys.AccessKeyID}, "Expires": {expires}, "Signature": {encodeSum(h.Sum(nil))},
	}.Encode()
	const source, tags = "&x-amz-copy-source=b/k", "&x-amz-tagging=t%3D1"
	for query, want := range map[string]string{
		source + "&x-amz-meta-a=1,2" + tags:                                  "200",
		source + "&x-amz-meta-a=1,2" + tags + "&X-Amz-Copy-Source=b/private": "SignatureDoesNotMatch",
		source + "&x-amz-meta-a=1&x-amz-meta-a=2" + tags:                     "SignatureDoesNotMatch",
		source + "&x-amz-meta-a=1,2%0Ax-amz-tagging:t%3D1":                   "SignatureDoesNotMatch",
		source + "&x-amz-meta-a:1,2%0Ax-amz-tagging=t%3D1":                   "SignatureDoesNotMatch",
	} {
		r := must(http.NewRequestWithContext(t.Context(), http.MethodPut, s.server.URL+"/b/out?"+signed+query, nil))
		require.Equal(t, want, s.send(r).outcome, query)
	}
	require.Equal(t, "old", s.get("out"))
}

func TestRevokingATokenEndsABodyThatKeepsTrickling(t *testing.T) {
	s := newSite(t)
	conn := s.sendPart(s.signed("POST /b?delete", strings.Repeat(" ", 1<<20)), 1<<20)
	s.awaitMessages()
	require.NoError(t, s.engine.RevokeToken(t.Context(), s.token))
	require.Eventually(t, func() bool {
		return second(conn.Write([]byte(" "))) != nil
	}, 20*time.Second, 20*time.Millisecond)
}
