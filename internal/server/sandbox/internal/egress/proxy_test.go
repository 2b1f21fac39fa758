package egress

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/transform"
)

const token = "s3cr3t-t0ken"

// site is a proxy, a guest's client, and a host on loopback that the proxy trusts.
type site struct {
	*Proxy
	address string
	client  *http.Client
	host    *httptest.Server
	target  Target
}

func newSite(t *testing.T, handler http.HandlerFunc) *site {
	l, authority := must(net.Listen("tcp", "127.0.0.1:0")), must(ParseAuthority(must(NewAuthority())))
	s := &site{
		Proxy:   Serve(l, Policy{}, authority, slog.New(slog.DiscardHandler)),
		address: l.Addr().String(),
		host:    httptest.NewUnstartedServer(handler),
	}
	s.host.Config.ErrorLog = discardLog
	s.host.StartTLS()
	t.Cleanup(s.host.Close)
	t.Cleanup(s.Close)
	s.target = must(ParseTarget(s.host.URL))
	s.upstream.TLSClientConfig = s.host.Client().Transport.(*http.Transport).TLSClientConfig
	roots := x509.NewCertPool()
	roots.AddCert(s.host.Certificate())
	roots.AppendCertsFromPEM([]byte(authority.Certificate()))
	s.client = &http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyURL(&url.URL{Host: s.address}), TLSClientConfig: &tls.Config{RootCAs: roots},
		},
	}
	return s
}

func (s *site) broker(more ...Rule) {
	s.SetPolicy(Policy{
		append(more, Rule(s.target)), []Secret{must(ParseSecret(s.host.URL, "authorization", "Bearer "+token))},
	})
}

// fetch returns all that the guest is given.
func (s *site) fetch(r *http.Request) string {
	var got bytes.Buffer
	response, err := s.client.Do(r.WithContext(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, header textproto.MIMEHeader) error { return http.Header(header).Write(&got) },
	})))
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	_, _ = got.ReadFrom(response.Body)
	return fmt.Sprint(response.StatusCode, " ", got.String(), response.Header, response.Trailer)
}

func (s *site) get(path string) string {
	return s.fetch(must(http.NewRequest("GET", s.host.URL+path, nil)))
}

func TestANameThatResolvesToLoopbackNeedsARuleForTheAddress(t *testing.T) {
	s := newSite(t, nil)
	plain := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, "served")
	}))
	defer plain.Close()
	address := must(ParseTarget(plain.URL))
	name := Target{"localhost", address.Port}
	get := func() string { return s.fetch(must(http.NewRequest("GET", "http://"+name.String(), nil))) }
	require.Contains(t, get(), "no rule allows")
	s.SetPolicy(Policy{Rules: Rules{Rule(name)}})
	require.Contains(t, get(), "is not a public address")
	s.SetPolicy(Policy{Rules: Rules{Rule(name), Rule(address)}})
	require.Contains(t, get(), "200 served")
	s.SetPolicy(Policy{Rules: Rules{Rule(name)}})
	require.Contains(t, get(), "is not a public address", "the idle connection has gone too")
}

func TestAChangeClosesOnlyTheConnectionsThatItNoLongerAllows(t *testing.T) {
	s := newSite(t, nil)
	var rules Rules
	for range 2 {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		defer func() { _ = l.Close() }()
		go func() {
			conn := must(l.Accept())
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}()
		rules = append(rules, Rule(must(ParseTarget(l.Addr().String()))))
	}
	s.SetPolicy(Policy{Rules: rules})
	var conns []net.Conn
	for _, rule := range rules {
		conn := must(net.Dial("tcp", s.address))
		defer conn.Close()
		must(fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: x\r\n\r\nearly.", rule))
		const want = "HTTP/1.1 200 OK\r\n\r\nearly."
		require.Equal(t, want, string(must(io.ReadAll(io.LimitReader(conn, int64(len(want)))))))
		conns = append(conns, conn)
	}
	s.SetPolicy(Policy{Rules: rules[:1]})
	require.Empty(t, must(io.ReadAll(conns[1])))
	must(io.WriteString(conns[0], "still"))
	require.NoError(t, conns[0].(*net.TCPConn).CloseWrite())
	require.Equal(t, "still", string(must(io.ReadAll(conns[0]))))
}

func TestASecretGoesOnlyToItsOwnVerifiedHost(t *testing.T) {
	seen := make(chan string, 10)
	note := func(w http.ResponseWriter, r *http.Request) {
		seen <- r.Host + " " + r.Header.Get("Authorization")
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(w, r, to, http.StatusFound)
		}
	}
	s, other := newSite(t, note), httptest.NewServer(http.HandlerFunc(note))
	defer other.Close()
	s.broker(Rule(must(ParseTarget(other.URL))))
	r := must(http.NewRequest("GET", s.host.URL+"?to="+other.URL, nil))
	r.Host, r.Header = "elsewhere.example", http.Header{"Connection": {"Authorization"}}
	require.Contains(t, s.fetch(r), "200")
	require.Equal(t, s.target.String()+" Bearer "+token, <-seen)
	require.Equal(t, other.Listener.Addr().String()+" ", <-seen)
	require.Contains(t, s.fetch(must(http.NewRequest("TRACE", s.host.URL, nil))), "403")

	s.SetPolicy(Policy{Rules{Rule(s.target)}, []Secret{{Target: s.target, Header: "Authorization"}}})
	require.Contains(t, s.get(""), "lacks the secret")
	s = newSite(t, note)
	s.upstream.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
	s.broker()
	require.Contains(t, s.get(""), "unknown authority")
	require.Empty(t, seen)
	require.Empty(t, Policy{Secrets: []Secret{{Target: Target{"a.org", 80}}}}.secretsFor("http", Target{"a.org", 80}))
}

func TestASecretThatAHostRepeatsDoesNotReachTheGuest(t *testing.T) {
	s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
		sent := r.Header.Get("Authorization")
		w.Header().Set("Echo", sent)
		switch r.URL.Path {
		case "/interim":
			w.WriteHeader(http.StatusEarlyHints)
		case "/trailer":
			w.Header().Set("Trailer", "Late")
			defer w.Header().Set("Late", sent)
		case "/compressed":
			w.Header().Set("Content-Encoding", "br")
		case "/malformed":
			conn, _, _ := http.NewResponseController(w).Hijack()
			_, _ = fmt.Fprintln(conn, sent)
			_ = conn.Close()
			return
		}
		_, _ = fmt.Fprint(w, sent)
	})
	s.broker()
	for path, status := range map[string]string{
		"/": "200", "/interim": "200", "/trailer": "200", "/compressed": "403", "/malformed": "502",
	} {
		got := s.get(path)
		require.Equal(t, status, got[:3], got)
		require.NotContains(t, got+fmt.Sprint(s.Decisions()), token)
	}
}

func TestEachPartOfASecretIsHidden(t *testing.T) {
	for _, value := range []string{
		token, "session=" + token + "; theme=solarized", "session=" + token + "; a=b",
		`Token token="` + token + `", realm="r"`, "Basic " + token + "==",
	} {
		all := secrets{must(ParseSecret("a.org", "X-Key", value))}
		require.NotContains(t, all.maskText(value+" bad session "+token), token[:6])
	}
}

func TestATunnelDoesNotOutlastItsHostsFirstSecret(t *testing.T) {
	s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, len(r.Header.Get("Authorization")), " bytes")
	})
	s.SetPolicy(Policy{Rules: Rules{Rule(s.target)}})
	require.Contains(t, s.get(""), "200 0 bytes")
	s.broker()
	require.Contains(t, s.get(""), "200 19 bytes")
}

func TestATokenIsCoveredWhereverReadsDivideIt(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 9))
	for _, token := range []string{token, "abababab", strings.Repeat("xy", maxSecret/2-1) + "z"} {
		for range 30 {
			var text string
			for range random.IntN(8) {
				text += []string{
					token, token[:random.IntN(len(token))], strings.Repeat("-", random.IntN(5000)),
				}[random.IntN(3)]
			}
			source := []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader}[random.IntN(2)|min(1,
				len(token)/100)](strings.NewReader(text))
			got := must(io.ReadAll(transform.NewReader(source, tokenMask{token: []byte(token)})))
			require.Equal(t, strings.ReplaceAll(text, token, strings.Repeat("*", len(token))), string(got))
		}
	}
}

func TestABadSecretIsRefusedWithoutBeingRepeated(t *testing.T) {
	for _, c := range [][3]string{
		{"*.a.org", "X-Key", token}, {"a.org", "Bearer " + token, "X-Api-Key"}, {"a.org", "Host", token},
		{"a.org", "X-Key", token + "\nX-More: " + token}, {"a.org", "Authorization", "Bearer "},
		{"http://a.org", "X-Key", token}, {"a.org", "ghp0123456789abcdef", "x-oauth-basic"},
		{"a.org", "X-Key", strings.Repeat(token, 400)},
	} {
		_, err := ParseSecret(c[0], c[1], c[2])
		require.Error(t, err)
		require.NotContains(t, err.Error(), token)
	}
}
