package s3gw

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"
)

func TestTheSDKsChecksumsAreVerifiedAndGivenBack(t *testing.T) {
	overHTTPAndTLS(t, func(t *testing.T, s *site) { // The SDK sends a header over HTTP, and a trailer over TLS.
		for i, name := range []types.ChecksumAlgorithm{"CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"} {
			content := noise(1, []int{0, 1, 64 << 10, 64<<10 + 1, 3 << 20}[i])
			must(s.PutObject(t.Context(), &s3.PutObjectInput{
				Bucket: b, Key: k, Body: strings.NewReader(content), ChecksumAlgorithm: name,
			}))
			require.True(t, content == s.get("k"))
			require.NotEmpty(t,
				s.ask("HEAD /b/k", "", "x-amz-checksum-mode", "ENABLED").Get(checksumHeader(string(name))))
		}
		require.Empty(t, s.ask("HEAD /b/k", "").Get("Content-Encoding"))
	})
}

func TestAWrongDigestStoresNothing(t *testing.T) {
	s := newSite(t)
	for _, content := range []string{"new", noise(1, 3<<20)} {
		for _, a := range algorithms {
			wrong := encodeSum(a.new().Sum(nil))
			require.Equal(t, "BadDigest", s.ask("PUT /b/k", content, checksumHeader(a.name), wrong).outcome, a.name)
		}
		require.Equal(t, "BadDigest", s.ask("PUT /b/k", content, "Content-MD5", encodeSum(make([]byte, 16))).outcome)
		require.Equal(t, "XAmzContentSHA256Mismatch", s.ask("PUT /b/k", content, payloadHeader, emptySHA256).outcome)
	}
	require.Equal(t, "InvalidDigest", s.ask("PUT /b/k", "new", "Content-MD5", "short").outcome)
	require.Equal(t, "BadDigest", s.ask("POST /b?delete",
		"<Delete><Object><Key>k</Key></Object></Delete>", "x-amz-checksum-crc32", "AAAAAA==").outcome)
	s.requireUntouched()
}

// chunked makes a PUT of "k" in one of the aws-chunked forms, and lets spoil change its body once that is signed.
func (s *site) chunked(form, content string, spoil func(string) string) *http.Request {
	at, trailing, signed := time.Now(), strings.HasSuffix(form, "TRAILER"), chunkedForms[form]
	headers := []string{
		payloadHeader, form, "Content-Encoding", "aws-chunked", "x-amz-decoded-content-length",
		fmt.Sprint(len(content)),
	}
	if trailing {
		headers = append(headers, "x-amz-trailer", "x-amz-checksum-crc32")
	}
	r := s.signedAt(at, "PUT /b/k", "", headers...)
	last := must(v4.GetSignedRequestSignature(r))
	signer := v4.NewStreamSigner(s.keys, "s3", "anywhere", last)

	var body string
	for _, chunk := range append(slices.Collect(slices.Chunk([]byte(content), 70_000)), nil) {
		body += fmt.Sprintf("%x", len(chunk))
		if signed {
			last = must(signer.GetSignature(s.t.Context(), nil, chunk, at))
			body += fmt.Sprintf(";chunk-signature=%x", last)
		}
		body += "\r\n"
		if chunk != nil {
			body += string(chunk) + "\r\n"
		}
	}
	trailer := "x-amz-checksum-crc32:" +
		must(algorithms[0].sumRange(context.Background(), strings.NewReader(content), 0, int64(len(content))))
	if trailing {
		body += trailer + "\r\n"
	}
	if day := at.UTC().Format("20060102"); trailing && signed { // The SDK cannot sign a trailer.
		key := mac(mac(mac(mac([]byte("AWS4"+s.keys.SecretAccessKey), day), "anywhere"), "s3"), "aws4_request")
		body += fmt.Sprintf("x-amz-trailer-signature:%x\r\n",
			mac(key, fmt.Sprintf("AWS4-HMAC-SHA256-TRAILER\n%s\n%s/anywhere/s3/aws4_request\n%x\n%s",
				r.Header.Get("X-Amz-Date"), day, last, hexSHA256(trailer+"\n"))))
	}
	body = spoil(body + "\r\n")
	r.Body, r.GetBody, r.ContentLength = io.NopCloser(strings.NewReader(body)), nil, int64(len(body))
	return r
}

func TestEveryChunkedFormIsVerifiedToItsEnd(t *testing.T) {
	replacing := func(old, with string) func(string) string {
		return func(body string) string { return strings.Replace(body, old, with, 1) }
	}
	upTo := func(text string) func(string) string {
		return func(body string) string { return body[:strings.LastIndex(body, text)] }
	}
	s := startSite(t, (*httptest.Server).StartTLS)
	for form, signed := range chunkedForms {
		either := func(ifSigned, otherwise string) string {
			return map[bool]string{true: ifSigned, false: otherwise}[signed]
		}
		for _, content := range []string{"content", noise(1, 200_000) + "content"} {
			require.Equal(t, "200", s.send(s.chunked(form, content, strings.Clone)).outcome, form)
			require.True(t, content == s.get("k"), form)
			s.put("k", "old")

			outcome := func(spoil func(string) string) string { return s.send(s.chunked(form, content, spoil)).outcome }
			require.Equal(t, either("SignatureDoesNotMatch", "BadDigest"),
				outcome(replacing("content", "CONTENT")), form)
			require.Equal(t, "IncompleteBody", outcome(upTo("tent")), form)
			require.Equal(t, "IncompleteBody", outcome(upTo("\r\n0")), form)
			require.Equal(t, "IncompleteBody", outcome(replacing("content", "contents")), form)
			require.Equal(t, "IncompleteBody", outcome(func(body string) string { return "-" + body }), form)
			require.Equal(t, "MalformedTrailerError",
				outcome(func(body string) string { return body + strings.Repeat("x", 2000) }), form)
			if strings.HasSuffix(form, "TRAILER") {
				require.Equal(t, either("SignatureDoesNotMatch", "BadDigest"),
					outcome(replacing("crc32:", "crc32:A")), form)
				require.Equal(t, "MalformedTrailerError", outcome(upTo("x-amz-checksum")), form)
			}
		}
	}
	s.requireUntouched()
}

func TestABodyThatIsCutOrStallsStoresNothing(t *testing.T) {
	s := startSite(t, func(server *httptest.Server) {
		server.Config.Handler.(*gateway).stallTimeout = 2 * time.Second
		server.Start()
	})
	answers := map[*bufio.Reader]string{}
	for line, body := range map[string]string{
		"PUT /b/k":       "new",
		"PUT /b/large":   noise(1, 3<<20),
		"POST /b?delete": "<Delete><Object><Key>k</Key></Object></Delete> ",
	} {
		cut := s.sendPart(s.signed(line, body), 1)
		require.NoError(t, cut.CloseWrite())
		answers[bufio.NewReader(cut)], answers[bufio.NewReader(s.sendPart(s.signed(line, body), 1))] = "IncompleteBody",
			"RequestTimeout"
	}
	for conn, want := range answers {
		require.Equal(t, want, answerIn(http.ReadResponse(conn, nil)).outcome)
	}
	s.requireUntouched()
}

// sendHead sends a request with one more header, and no body.
func (s *site) sendHead(line, header string) answer {
	r, conn := s.signed(line, ""), must(net.Dial("tcp", s.server.Listener.Addr().String()))
	defer conn.Close()
	must(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: %s\r\n%s\r\n", line, r.Host, header))
	require.NoError(s.t, r.Header.Write(conn))
	must(io.WriteString(conn, "\r\n"))
	return answerIn(http.ReadResponse(bufio.NewReader(conn), nil))
}

func TestWhatIsTooLargeIsRefusedBeforeItIsRead(t *testing.T) {
	s := newSite(t)
	for line, want := range map[string]string{
		"PUT /b/k":          "EntityTooLarge",
		"POST /b?delete":    "MaxMessageLengthExceeded",
		"PUT /b/k?tagging":  "MaxMessageLengthExceeded",
		"PUT /b?versioning": "MaxMessageLengthExceeded",
		"PUT /new":          "MaxMessageLengthExceeded",
	} {
		require.Equal(t, want, s.sendHead(line, fmt.Sprint("Content-Length: ", 6<<30)).outcome, line)
	}
	require.Equal(t, "MissingContentLength", s.sendHead("PUT /b/k", "Accept: */*").outcome)
	long := strings.Repeat("x", 3000)
	for want, got := range map[string]answer{
		"KeyTooLongError":              s.ask("PUT /b/"+long, "new"),
		"MetadataTooLarge":             s.ask("PUT /b/k", "new", "x-amz-meta-long", long),
		"RequestHeaderSectionTooLarge": s.ask("PUT /b/k", "new", "Cache-Control", strings.Repeat(long, 6)),
		"InvalidTag":                   s.ask("PUT /b/k", "new", "x-amz-tagging", "a="+long),
		"MalformedXML":                 s.ask("POST /b?delete", "<Delete>"+strings.Repeat("<a>", 1<<20)),
	} {
		require.Equal(t, want, got.outcome)
	}
	require.Equal(t, "MalformedXML",
		s.ask("POST /b?delete", "<Delete>"+strings.Repeat("<Object><Key>k</Key></Object>", 1001)+"</Delete>").outcome)
	s.requireUntouched()
}
