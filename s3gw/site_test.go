package s3gw

import (
	"bytes"
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	static "github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func second[T any](_ T, err error) error { return err }

func noise(seed byte, n int) string {
	b := make([]byte, n)
	must(rand.NewChaCha8([32]byte{seed}).Read(b))
	return string(b)
}

// site is a gateway on loopback and the SDK's client for it. Its bucket "b" has the object "k", which says "old".
type site struct {
	*s3.Client
	t      *testing.T
	engine *engine.Engine
	server *httptest.Server
	token  string
	keys   aws.Credentials
}

var b, k = new("b"), new("k")

func overHTTPAndTLS(t *testing.T, test func(*testing.T, *site)) {
	for name, start := range map[string]func(*httptest.Server){
		"HTTP": (*httptest.Server).Start, "TLS": (*httptest.Server).StartTLS,
	} {
		t.Run(name, func(t *testing.T) { test(t, startSite(t, start)) })
	}
}

func newSite(t *testing.T) *site { return startSite(t, (*httptest.Server).Start) }

func startSite(t *testing.T, start func(*httptest.Server)) *site {
	s := &site{t: t, engine: must(engine.Open(t.TempDir(), engine.Options{}))}
	s.server = httptest.NewUnstartedServer(Handler(s.engine, Options{Domains: []string{"s3.test"}}))
	start(s.server)
	t.Cleanup(func() {
		s.server.Close()
		require.Empty(t, must(s.engine.Check(context.Background(), engine.CheckOptions{})).Damage)
		require.NoError(t, s.engine.Close())
	})
	var err error
	_, s.token, err = s.engine.CreateToken(t.Context(), engine.TokenOptions{})
	require.NoError(t, err)
	s.keys.AccessKeyID, s.keys.SecretAccessKey = engine.KeyPair(s.token)
	s.Client = s3.New(s3.Options{
		BaseEndpoint:               &s.server.URL,
		Region:                     "anywhere",
		HTTPClient:                 s.server.Client(),
		Retryer:                    aws.NopRetryer{},
		UsePathStyle:               true,
		Credentials:                static.StaticCredentialsProvider{Value: s.keys},
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenSupported,
		ResponseChecksumValidation: aws.ResponseChecksumValidationWhenSupported,
	})
	must(s.engine.Create(t.Context(), *b, engine.CreateOptions{}))
	s.put("k", "old")
	return s
}

func (s *site) put(key, content string) {
	must(s.PutObject(s.t.Context(), &s3.PutObjectInput{Bucket: b, Key: &key, Body: strings.NewReader(content)}))
}

// get returns an object's content. The SDK verifies any checksum.
func (s *site) get(key string) string {
	got := must(s.GetObject(s.t.Context(), &s3.GetObjectInput{Bucket: b, Key: &key}))
	defer got.Body.Close()
	return string(must(io.ReadAll(got.Body)))
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		return refusal.ErrorCode()
	}
	return fmt.Sprint(err)
}

// signed makes a request from "METHOD /path", and headers as names and values.
func (s *site) signed(line, body string, headers ...string) *http.Request {
	return s.signedAt(time.Now(), line, body, headers...)
}

func (s *site) signedAt(at time.Time, line, body string, headers ...string) *http.Request {
	method, path, _ := strings.Cut(line, " ")
	r := must(http.NewRequestWithContext(s.t.Context(), method, s.server.URL+path, strings.NewReader(body)))
	r.Header.Set(payloadHeader, unsignedPayload)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	r.Host, r.ContentLength = cmp.Or(r.Header.Get("Host"), r.Host), -1 // A length of -1 is not signed.
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	require.NoError(s.t, signer.SignHTTP(s.t.Context(), s.keys, r, r.Header.Get(payloadHeader), "s3", "anywhere", at))
	r.ContentLength = int64(len(body))
	return r
}

// answer is a response, read whole. Its outcome is an error's code, or else the status.
type answer struct {
	http.Header
	outcome, body string
}

func (s *site) send(r *http.Request) answer { return answerIn(s.server.Client().Do(r)) }

func (s *site) ask(line, body string, headers ...string) answer {
	return s.send(s.signed(line, body, headers...))
}

func answerIn(response *http.Response, err error) answer {
	defer must(response, err).Body.Close()
	var refusal struct{ Code string }
	body := must(io.ReadAll(response.Body))
	if response.StatusCode >= http.StatusBadRequest {
		_ = xml.Unmarshal(body, &refusal)
	}
	return answer{response.Header, cmp.Or(refusal.Code, strconv.Itoa(response.StatusCode)), string(body)}
}

// sendPart sends a request without its last bytes.
func (s *site) sendPart(r *http.Request, withheld int) *net.TCPConn {
	var text bytes.Buffer
	require.NoError(s.t, r.Write(&text))
	conn := must(net.DialTCP("tcp", nil, s.server.Listener.Addr().(*net.TCPAddr)))
	s.t.Cleanup(func() { _ = conn.Close() })
	must(conn.Write(text.Bytes()[:text.Len()-withheld]))
	return conn
}

func (s *site) liveBytes() int64 {
	must(s.engine.Check(s.t.Context(), engine.CheckOptions{}))
	return must(s.engine.Status(s.t.Context())).LiveBytes
}

func (s *site) requireUntouched() {
	s.t.Helper()
	require.Equal(s.t, "old", s.get("k"))
	require.Equal(s.t, 1, strings.Count(s.ask("GET /b?versions", "").body, "<Key>"))
	require.Less(s.t, s.liveBytes(), int64(4000))
}
