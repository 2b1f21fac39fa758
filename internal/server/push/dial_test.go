package push

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

const token = "the-secret-token"

func TestADialsErrorSaysWhatAnsweredAndHidesTheToken(t *testing.T) {
	refuse := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(status)
			_, _ = io.WriteString(w, strings.ReplaceAll(body, "ECHO", r.Header.Get("Authorization")))
		}
	}
	raw := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				_, _ = io.WriteString(conn, strings.ReplaceAll(text, "ECHO", r.Header.Get("Authorization")))
				_ = conn.Close()
			}
		}
	}
	older := http.NewServeMux()
	older.Handle("/mount", refuse(501, `{"code": "unimplemented", "message": "a mount upgrades"}`))
	for _, c := range []struct {
		handler http.Handler
		kind    error
		message string
	}{
		{older, engine.ErrInvalid, "runs an earlier release"},
		{http.NotFoundHandler(), engine.ErrInvalid, "status 404, and not as Coppice does"},
		{refuse(200, "<html>ECHO"), engine.ErrInvalid, "status 200, and not as Coppice does"},
		{http.RedirectHandler("/elsewhere", http.StatusTemporaryRedirect), engine.ErrInvalid, "status 307"},
		{refuse(502, "ECHO"), engine.ErrUnavailable, "502 Bad Gateway"},
		{refuse(401, `{"code": "unauthenticated", "message": "ECHO"}`), engine.ErrDenied, "the receiver refused"},
		{refuse(503, `{"code": "unavailable", "message": "no leader"}`), engine.ErrUnavailable, "no leader"},
		{raw("SSH-2.0 ECHO\r\n"), engine.ErrUnavailable, "no usable answer"},
		{raw("HTTP/1.1 101 OK\r\n" + strings.Repeat("A: b\r\n", 1<<16) + "\r\n"), engine.ErrUnavailable, "no usable"},
	} {
		server := httptest.NewServer(c.handler)
		_, err := Dial(t.Context(), engine.Receiver{URL: server.URL, Token: token, AllowPrivate: true})
		server.Close()
		require.ErrorIs(t, err, c.kind, c.message)
		require.ErrorContains(t, err, c.message)
		require.NotContains(t, err.Error(), token)
	}
}

func TestTheTokenGoesOnlyToATrustedReceiver(t *testing.T) {
	var authorization atomic.Value
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		authorization.Store(r.Header.Get("Authorization"))
		w.WriteHeader(http.StatusSwitchingProtocols)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()

	to := engine.Receiver{URL: server.URL, TokenFile: filepath.Join(t.TempDir(), "token"), AllowPrivate: true}
	_, err := Dial(t.Context(), to)
	require.EqualError(t, err, "the server cannot read the receiver's token file: no such file or directory")
	require.NoError(t, os.WriteFile(to.TokenFile, []byte(token+"\n"), 0o600))
	_, err = Dial(t.Context(), to)
	require.ErrorContains(t, err, "cannot trust the receiver")

	inClear := to // This address leads to the same listener, but is not known to be loopback.
	inClear.URL = strings.Replace(server.URL, "https://127.0.0.1", "http://0.0.0.0", 1)
	_, err = Dial(t.Context(), inClear)
	require.ErrorContains(t, err, "in the clear")
	require.Nil(t, authorization.Load())

	to.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	conn, err := Dial(t.Context(), to)
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	require.Equal(t, "Bearer "+token, authorization.Load())
}

func TestOnlyAddressesOfTheInternetCountAsPublic(t *testing.T) {
	for _, address := range strings.Fields("127.0.0.2 ::1 0.0.0.0 :: 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 " +
		"100.64.0.1 fe80::1%lo fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 224.0.0.1") {
		require.ErrorIs(t, requirePublic(netip.MustParseAddr(address)), engine.ErrDenied, address)
	}
	for _, address := range []string{"203.0.113.1", "2001:db8::1"} {
		require.NoError(t, requirePublic(netip.MustParseAddr(address)))
	}
}

func TestAReceiversURLHasOneFormAndNoSecret(t *testing.T) {
	url, err := CanonicalURL(" https://b.invalid:7070/, HTTPS://a.invalid:7070")
	require.NoError(t, err)
	require.Equal(t, "https://a.invalid:7070,https://b.invalid:7070", url)

	const secret = "coppice_abcdefgh_secret"
	for _, bad := range []string{
		"", "a.invalid:7070", "file:///" + secret, "https://user:" + token + "@a.invalid",
		"https://a.invalid?t=" + token, "https://a.invalid/" + secret, "https://a.invalid#" + token,
		"https://a.invalid/" + strings.Repeat("a", maxURL),
	} {
		_, err := CanonicalURL(bad)
		require.ErrorIs(t, err, engine.ErrInvalid, bad)
		require.NotContains(t, fmt.Sprint(err), "secret")
	}
}
