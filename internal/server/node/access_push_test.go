package node

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/push"
)

// receivePush pushes an empty disk to the site as "new". If another route has taken that name, that is no refusal.
var receivePush = route{try: func(s *site, token, tenant string) (string, bool) {
	if token == "" { // Dial would not even ask.
		token = "none"
	}
	ctx := s.t.Context()
	conn, err := push.Dial(ctx, engine.Receiver{URL: s.control, Token: token, Tenant: tenant, AllowPrivate: true})
	if err == nil {
		source := must(engine.Open(s.t.TempDir(), engine.Options{}))
		must(source.Create(ctx, "new", engine.CreateOptions{}))
		_, err = source.Push(ctx, engine.Ref{Disk: "new"}, conn, engine.PushOptions{To: s.control, As: "new"})
		require.NoError(s.t, source.Close())
	}
	return fmt.Sprint(err), errors.Is(err, engine.ErrDenied)
}}

// addStandingCopy gives the victim the disk "secret-copied", which the site pushes to its own default tenant.
func (s *site) addStandingCopy() {
	ctx := s.t.Context()
	must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: "secret-copied"}))
	to := &coppicev1.Receiver{Url: s.control, Token: s.token("", &coppicev1.CreateTokenRequest{}).GetSecret()}
	must(s.victim.PushTo(ctx,
		&coppicev1.PushRequest{Ref: "secret-copied", To: to, Name: "copy", Every: durationpb.New(time.Hour)}, nil))
}

func TestOnlyAnAdministratorPushesToThisHostOrNamesItsFiles(t *testing.T) {
	s := newSite(t)
	var dialled atomic.Int64
	local := httptest.NewUnstartedServer(http.NotFoundHandler())
	local.Config.ConnState = func(net.Conn, http.ConnState) { dialled.Add(1) }
	local.Start()
	defer local.Close()
	_, port, _ := net.SplitHostPort(local.Listener.Addr().String())

	owner := s.client(client.Options{Server: s.control, Token: s.owner})
	for _, every := range []*durationpb.Duration{nil, durationpb.New(time.Hour)} {
		for _, to := range []*coppicev1.Receiver{
			{Url: local.URL, Token: "t"},
			{Url: "http://localhost:" + port, Token: "t"},
			{Url: "http://[::ffff:127.0.0.1]:" + port, Token: "t", Insecure: true},
			{Url: local.URL, TokenFile: s.logFile},
			{Url: local.URL, Token: "t", CaFile: s.logFile},
		} {
			_, err := owner.PushTo(t.Context(), &coppicev1.PushRequest{Ref: "secret", To: to, Every: every}, nil)
			require.Equal(t, connect.CodePermissionDenied, connect.CodeOf(err), "%v: %v", to, err)
			require.ErrorContains(t, err, "only an administrator")
		}
	}
	require.Zero(t, dialled.Load())

	to := &coppicev1.Receiver{Url: local.URL, Token: "t"}
	_, err := s.victim.PushTo(t.Context(), &coppicev1.PushRequest{Ref: "secret", To: to}, nil)
	require.ErrorContains(t, err, "not as Coppice does")
}
