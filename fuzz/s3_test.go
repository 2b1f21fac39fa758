//go:build fuzz

package fuzz

import (
	"encoding/xml"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/smithy-go/encoding/httpbinding"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/s3gw"
)

// FuzzS3 signs whatever it is given. The server must never blame itself, and the disk must stay sound.
func FuzzS3(f *testing.F) {
	e := openEngine(f)
	_, token, err := e.CreateToken(f.Context(), engine.TokenOptions{})
	require.NoError(f, err)
	var keys aws.Credentials
	keys.AccessKeyID, keys.SecretAccessKey = engine.KeyPair(token)
	gateway := s3gw.Handler(e, s3gw.Options{})
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })

	send := func(t *testing.T, method, key, query, headers, body string) *httptest.ResponseRecorder {
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", strings.NewReader(body))
		r.Method = method
		r.URL = &url.URL{Path: "/a/" + key, RawPath: httpbinding.EscapePath("/a/"+key, false), RawQuery: query}
		r.Header.Set("X-Amz-Content-Sha256", "UNSIGNED-PAYLOAD")
		for line := range strings.SplitSeq(headers, "\n") {
			if name, value, found := strings.Cut(line, ": "); found {
				r.Header.Set(name, value)
			}
		}
		r.Header.Set("Content-Length", strconv.Itoa(len(body)))
		require.NoError(t,
			signer.SignHTTP(t.Context(), keys, r, r.Header.Get("X-Amz-Content-Sha256"), "s3", "anywhere", time.Now()))
		response := httptest.NewRecorder()
		gateway.ServeHTTP(response, r)
		require.NotEqual(t, http.StatusInternalServerError, response.Code)
		return response
	}
	const upload = "uploadId=ID" // ID stands for the id of the disk's upload.
	f.Add("PUT", "d/k", "", "x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER\n"+
		"x-amz-trailer: x-amz-checksum-crc32",
		"1\r\na\r\n0\r\nx-amz-checksum-crc32:6Le+Qw==\r\n\r\n")
	f.Add("PUT", "copy", "", "x-amz-copy-source: a/d/k?versionId=null\nx-amz-tagging: a=b\n"+
		"x-amz-checksum-algorithm: SHA1", "")
	f.Add("GET", "d/k", "response-expires=1", "Range: bytes=1-2\nIf-None-Match: \"a\"", "")
	f.Add("GET", "d/k", "attributes", "x-amz-object-attributes: ObjectParts,Checksum", "")
	f.Add("GET", "", "versions&prefix=d&delimiter=/&key-marker=a&version-id-marker=null&max-keys=1", "", "")
	f.Add("PUT", "d/k", "tagging", "", "<Tagging><TagSet><Tag><Key>a</Key><Value>b</Value></Tag></TagSet></Tagging>")
	f.Add("PUT", "d/k", upload+"&partNumber=2", "x-amz-copy-source: a/d/k\nx-amz-copy-source-range: bytes=0-1", "")
	f.Add("POST", "d/k", upload,
		"", "<C><Part><PartNumber>1</PartNumber><ETag>0cc175b9c0f1b6a831c399e269772661</ETag></Part></C>")
	f.Add("POST", "", "delete", "", "<Delete><Object><Key>d/k</Key><VersionId>null</VersionId></Object></Delete>")
	f.Fuzz(func(t *testing.T, method, key, query, headers, body string) {
		_, err := e.Create(t.Context(), "a", engine.CreateOptions{})
		require.NoError(t, err)
		var started struct {
			ID string `xml:"UploadId"`
		}
		withID := func(query string) string { return strings.Replace(query, upload, "uploadId="+started.ID, 1) }
		for _, step := range [][]string{
			{"PUT", "d/k", "", "content"}, {
				"PUT", "", "versioning", "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>",
			},
			{"POST", "d/k", "uploads", ""}, {"PUT", "d/k", upload + "&partNumber=1", "a"},
		} {
			response := send(t, step[0], step[1], withID(step[2]), "", step[3])
			require.Equal(t, http.StatusOK, response.Code, step)
			if step[2] == "uploads" {
				require.NoError(t, xml.NewDecoder(response.Body).Decode(&started))
			}
		}
		send(t, method, key, withID(query), headers, body)
		report, err := e.Check(t.Context(), engine.CheckOptions{})
		require.NoError(t, err)
		require.Empty(t, report.Damage)
		require.NoError(t, e.Remove(t.Context(), engine.Ref{Disk: "a"}, engine.RemoveOptions{}))
	})
}
