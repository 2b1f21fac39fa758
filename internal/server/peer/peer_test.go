package peer

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

var key = []byte("the key that the nodes share")

// startNode serves "greet", and reports each caller that it serves or refuses.
func startNode(t *testing.T, secure bool) (*httptest.Server, chan string) {
	events := make(chan string, 8)
	server := httptest.NewUnstartedServer(Handler(key, map[string]func(net.Conn){"greet": func(conn net.Conn) {
		events <- "served"
		_, _ = conn.Write([]byte("hello"))
		_ = conn.Close()
	}}, func(string) { events <- "refused" }))
	t.Cleanup(server.Close)
	if secure {
		server.StartTLS()
	} else {
		server.Start()
	}
	return server, events
}

func TestOnlyANodeWithTheKeyIsServed(t *testing.T) {
	for _, secure := range []bool{false, true} {
		server, events := startNode(t, secure)
		address := server.Listener.Addr().String()
		conn, err := Dialer{Key: key, TLS: secure}.Dial(t.Context(), address, "greet")
		require.NoError(t, err)
		greeting, _ := io.ReadAll(conn)
		require.Equal(t, "served hello", <-events+" "+string(greeting))
		_ = conn.Close()

		_, err = Dialer{Key: []byte("another key altogether"), TLS: secure}.Dial(t.Context(), address, "greet")
		require.ErrorIs(t, err, engine.ErrWrongKey)
		require.Equal(t, "refused", <-events)

		_, err = Dialer{Key: key, TLS: !secure}.Dial(t.Context(), address, "greet")
		require.ErrorContains(t, err, "TLS")
		response, err := server.Client().Get(server.URL + Path + "greet")
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, http.StatusUpgradeRequired, response.StatusCode)
		require.Empty(t, events)
	}
}

func TestAProxyThatEndsTLSCannotStandBetweenNodes(t *testing.T) {
	server, events := startNode(t, true)
	proxy, err := tls.Listen("tcp", "127.0.0.1:0", server.TLS)
	require.NoError(t, err)
	defer func() { _ = proxy.Close() }()
	go func() {
		near, err := proxy.Accept()
		if err != nil {
			return
		}
		defer near.Close()
		if far, err := tls.Dial("tcp", server.Listener.Addr().String(),
			server.Client().Transport.(*http.Transport).TLSClientConfig); err == nil {
			defer func() { _ = far.Close() }()
			go func() { _, _ = io.Copy(far, near) }()
			_, _ = io.Copy(near, far)
		}
	}()
	_, err = Dialer{Key: key, TLS: true}.Dial(t.Context(), proxy.Addr().String(), "greet")
	require.ErrorIs(t, err, engine.ErrWrongKey)
	require.Equal(t, "refused", <-events)
}

func TestDataLeavesTheMachineOnlyOverTLS(t *testing.T) {
	require.ErrorContains(t, Dialer{}.Check("node-b.example:7070"), "need --tls-cert and --tls-key")
	for _, address := range []string{"127.0.0.1:7070", "[::1]:7070", "localhost:7070"} {
		require.NoError(t, Dialer{}.Check(address))
	}
	require.NoError(t, Dialer{TLS: true}.Check("node-b.example:7070"))
	require.NoError(t, Dialer{Insecure: true}.Check("node-b.example:7070"))
}
