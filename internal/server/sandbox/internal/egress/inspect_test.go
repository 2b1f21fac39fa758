package egress

import (
	"bufio"
	"bytes"
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/cryptobyte"
)

// allowByName allows a listener on loopback as localhost, and returns that target.
func (s *site) allowByName(l net.Listener, more ...Rule) Target {
	address := must(ParseTarget(l.Addr().String()))
	name := Target{"localhost", address.Port}
	s.SetPolicy(Policy{Rules: append(more, Rule(name), Rule(address))})
	return name
}

// connectTo returns the guest's end of a tunnel.
func (s *site) connectTo(t *testing.T, target Target) net.Conn {
	conn := must(net.Dial("tcp", s.address))
	t.Cleanup(func() { _ = conn.Close() })
	must(fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: x\r\n\r\n", target))
	expect(t, conn, "HTTP/1.1 200 OK\r\n\r\n")
	return conn
}

func expect(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	require.Equal(t, want, string(must(io.ReadAll(io.LimitReader(conn, int64(len(want)))))))
}

func (s *site) lastDecision() Decision { return s.Decisions()[len(s.Decisions())-1] }

// rawTunnel returns both ends of a tunnel to localhost.
func (s *site) rawTunnel(t *testing.T, more ...func(Target) Rule) (guest, host net.Conn) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer func() { _ = l.Close() }()
	var rules Rules
	for _, rule := range more {
		rules = append(rules, rule(must(ParseTarget(l.Addr().String()))))
	}
	guest = s.connectTo(t, s.allowByName(l, rules...))
	host = must(l.Accept())
	t.Cleanup(func() { _ = host.Close() })
	return guest, host
}

// helloOf returns the record with which a real client begins.
func helloOf(config *tls.Config) []byte {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, config).Handshake() }()
	return must(readRecord(server))
}

func naming(server string) *tls.Config {
	return &tls.Config{ServerName: server, InsecureSkipVerify: true}
}

func helloFor(server string) []byte { return helloOf(naming(server)) }

// encryptedHello shows one name, and hides another.
func encryptedHello(outer, inner string) []byte {
	const version, x25519, sha256WithAES = 0xfe0d, 0x20, 0x00010001
	key := must(ecdh.X25519().GenerateKey(rand.Reader)).PublicKey().Bytes()
	var list cryptobyte.Builder
	list.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddUint16(version)
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) {
			b.AddUint8(0)
			b.AddUint16(x25519)
			b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) { b.AddBytes(key) })
			b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) { b.AddUint32(sha256WithAES) })
			b.AddUint8(0)
			b.AddUint8LengthPrefixed(func(b *cryptobyte.Builder) { b.AddBytes([]byte("local.ost")) })
			b.AddUint16(0)
		})
	})
	// The client insists on a public name with a dot, so the wanted one is put in afterwards.
	hello := helloOf(&tls.Config{ServerName: inner, EncryptedClientHelloConfigList: must(list.Bytes())})
	return bytes.Replace(hello, []byte("local.ost"), []byte(outer), 1)
}

// fragmented splits a record into records of one byte each.
func fragmented(record []byte) (records []byte) {
	for _, b := range record[recordHeaderBytes:] {
		records = append(records, recordHandshake, 3, 1, 0, 1, b)
	}
	return records
}

func TestATunnelReachesOnlyTheSiteThatItNamed(t *testing.T) {
	s := newSite(t, nil)
	name := s.allowByName(s.host.Listener)
	shake := func(target Target, serverName string) error {
		return tls.Client(s.connectTo(t, target), naming(serverName)).Handshake()
	}
	require.NoError(t, shake(name, "LocalHost"))
	require.NoError(t, shake(s.target, s.target.Host), "a client sends no name for an address")
	for _, target := range []Target{name, s.target} {
		require.ErrorContains(t, shake(target, "other.example"), "access denied")
		require.False(t, s.lastDecision().Allowed)
		require.Contains(t, s.lastDecision().Reason, `names "other.example"`)
	}

	s.broker()
	require.NoError(t, shake(s.target, ""))
	require.Error(t, shake(s.target, "other.example"))
	require.Contains(t, s.lastDecision().Reason, `names "other.example"`)
}

func TestNoByteOfARefusedHelloReachesTheHost(t *testing.T) {
	good, other := helloFor("localhost"), helloFor("other.example")
	twoInOne := slices.Concat(good, other[recordHeaderBytes:])
	twoInOne[3], twoInOne[4] = byte((len(twoInOne)-recordHeaderBytes)>>8), byte(len(twoInOne)-recordHeaderBytes)
	for name, c := range map[string]struct {
		sent   []byte
		reason string
	}{
		"another name":       {other, "other.example"},
		"in fragments":       {fragmented(other), "other.example"},
		"no name":            {helloFor(""), "names no server"},
		"after an alert":     {append([]byte{21, 3, 3, 0, 2, 1, 90}, other...), "can be read"},
		"two in one record":  {twoInOne, "can be read"},
		"malformed":          {[]byte{22, 3, 1, 0, 5, 1, 0, 0, 1, 0}, "can be read"},
		"endless empty ones": {bytes.Repeat([]byte{22, 3, 1, 0, 0}, maxHelloBytes/recordHeaderBytes+1), "can be read"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, nil)
			guest, host := s.rawTunnel(t)
			must(guest.Write(c.sent))
			require.Empty(t, must(io.ReadAll(host)))
			require.False(t, s.lastDecision().Allowed)
			require.Contains(t, s.lastDecision().Reason, c.reason)
		})
	}
}

func TestAHelloInFragmentsArrivesAsItWasSent(t *testing.T) {
	guest, host := newSite(t, nil).rawTunnel(t)
	sent := fragmented(helloFor("localhost"))
	for piece := range slices.Chunk(sent, 7) {
		must(guest.Write(piece))
	}
	expect(t, host, string(sent))
}

func TestTheHelloThatFollowsARetryIsCheckedToo(t *testing.T) {
	s := newSite(t, nil)
	picky := httptest.NewUnstartedServer(nil)
	picky.TLS = &tls.Config{CurvePreferences: []tls.CurveID{tls.CurveP384}} // No client offers this curve at first.
	picky.StartTLS()
	defer picky.Close()
	conn := tls.Client(s.connectTo(t, s.allowByName(picky.Listener)), naming("localhost"))
	require.NoError(t, conn.Handshake())
	require.True(t, conn.ConnectionState().HelloRetryRequest)

	guest, host := s.rawTunnel(t)
	first, changeCipherSpec := helloFor("localhost"), []byte{20, 3, 3, 0, 1, 1}
	must(guest.Write(slices.Concat(first, changeCipherSpec, helloFor("other.example"))))
	expect(t, host, string(first))
	must(host.Write(append([]byte{22, 3, 3, 0, 38, 2, 0, 0, 34, 3, 3}, retryRandom[:]...)))
	require.Equal(t, changeCipherSpec, must(io.ReadAll(host)))
	require.Contains(t, s.lastDecision().Reason, "other.example")
}

func TestAHelloThatMayHideANameIsAnsweredByTheProxy(t *testing.T) {
	s := newSite(t, nil)
	guest, host := s.rawTunnel(t)
	must(guest.Write(encryptedHello("localhost", "other.example")))
	require.Empty(t, must(io.ReadAll(host)))
	const serverHello = 2
	require.EqualValues(t, serverHello, must(readRecord(guest))[recordHeaderBytes])
	require.Contains(t, s.lastDecision().Reason, "ends TLS itself")
}

func TestAHiddenNamePassesOnlyWhileEveryHostIsAllowed(t *testing.T) {
	s := newSite(t, nil)
	guest, host := s.rawTunnel(t, func(at Target) Rule { return Rule{"*", at.Port} })
	sent := encryptedHello("localhost", "other.example")
	must(guest.Write(sent))
	expect(t, host, string(sent))
	s.SetPolicy(Policy{Rules: s.currentPolicy().Rules[1:]})
	require.Empty(t, must(io.ReadAll(guest)))
	require.Empty(t, must(io.ReadAll(host)))
}

func TestOtherProtocolsPassOnAPortThatARuleNames(t *testing.T) {
	for _, first := range []string{"SSH-2.0-client\r\n", "\x00\x00\x00\x08", "GET key\r\n", "x"} {
		guest, host := newSite(t, nil).rawTunnel(t)
		must(io.WriteString(host, "the host speaks first"))
		expect(t, guest, "the host speaks first")
		must(io.WriteString(guest, first))
		expect(t, host, first)
	}
}

func TestOnlyKnownProtocolsPassOnThePortOfHTTPS(t *testing.T) {
	s, target := newSite(t, nil), Target{"a.example", httpsPort}
	s.SetPolicy(Policy{Rules: Rules{{Host: target.Host}}})
	for sent, passes := range map[string]bool{"SSH-2.0-x\r\n": true, "\x16\x00\x00": false, "\x80\x2e\x01": false} {
		hostConn, host := net.Pipe()
		received := make(chan []byte)
		go func() { received <- must(io.ReadAll(host)) }()
		err := (&tunnel{
			guestConn: &trackedConn{proxy: s.Proxy, target: target},
			hostConn:  &trackedConn{Conn: hostConn, proxy: s.Proxy},
			guest:     bufio.NewReader(strings.NewReader(sent)),
		}).sendToHost()
		require.NoError(t, hostConn.Close())
		require.Equal(t, passes, err == nil, "%q: %v", sent, err)
		require.Equal(t, passes, len(<-received) > 0)
	}
}

func TestPlainHTTPNamesTheAllowedSiteWithOrWithoutATunnel(t *testing.T) {
	s := newSite(t, nil)
	plain := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Host, r.Header.Get("Upgrade"))
	}))
	defer plain.Close()
	target := s.allowByName(plain.Listener)
	direct := must(net.Dial("tcp", s.address))
	defer direct.Close()
	for conn, uris := range map[net.Conn][]string{
		s.connectTo(t, target): {"/", "/again", "http://other.example/"},
		direct:                 {"http://" + target.String() + "/"},
	} {
		replies := bufio.NewReader(conn)
		for _, uri := range uris {
			must(fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: other.example\r\n"+
				"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n", uri))
			response := must(http.ReadResponse(replies, nil))
			require.Equal(t, target.String(), string(must(io.ReadAll(response.Body))))
			require.NoError(t, response.Body.Close())
		}
	}
}

func TestAWebSocketWorksInAPlainTunnel(t *testing.T) {
	s := newSite(t, nil)
	echo := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		must(io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n"+
			"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"))
		_, _ = io.Copy(conn, buffered)
	}))
	defer echo.Close()
	conn := s.connectTo(t, s.allowByName(echo.Listener))
	must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"))
	response := must(http.ReadResponse(bufio.NewReader(conn), nil))
	defer response.Body.Close()
	require.Equal(t, http.StatusSwitchingProtocols, response.StatusCode)
	must(io.WriteString(conn, "frame"))
	expect(t, conn, "frame")
}
