package client_test

import (
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type bareNode struct{ control.Node }

func (bareNode) Describe(*coppicev1.GetStatusResponse)                      {}
func (bareNode) Removing(_ string, _ engine.Ref, remove func() error) error { return remove() }

func newLeader(t *testing.T) (*engine.Engine, http.Handler) {
	e := must(engine.Open(t.TempDir(), engine.Options{}))
	t.Cleanup(func() { require.NoError(t, e.Close()) })
	return e, control.Handler(e, bareNode{})
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

// listen returns a server that accepts connections and never answers.
func listen(t *testing.T) (url string, l net.Listener) {
	l = must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	return "http://" + l.Addr().String(), l
}

func dial(t *testing.T, servers ...string) *client.Client {
	c := must(client.New(client.Options{Server: " " + strings.Join(servers, "/ , ") + ","}))
	t.Cleanup(c.Close)
	return c
}

func TestAChangeWhoseAnswerIsLostTakesEffectOnceAndIsAnswered(t *testing.T) {
	e, leader := newLeader(t)
	var markLost atomic.Bool
	forgetful := func(w http.ResponseWriter, r *http.Request) {
		markLost.Store(!markLost.Load())
		if markLost.Load() {
			leader.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		leader.ServeHTTP(w, r)
	}
	c, ctx := dial(t, serve(t, forgetful), serve(t, forgetful)), t.Context()

	require.Equal(t, "block",
		must(c.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: "a", Kind: "block", Size: 1})).GetDisk().GetKind())
	require.EqualValues(t, 2,
		must(c.ResizeDisk(ctx, &coppicev1.ResizeDiskRequest{Name: "a", Size: 2})).GetDisk().GetSize())
	ref := "a@" +
		must(c.CreateCheckpoint(ctx,
			&coppicev1.CreateCheckpointRequest{Disk: "a", Wait: "bucket"})).GetCheckpoint().GetName()
	must(c.SetImage(ctx, &coppicev1.SetImageRequest{Ref: ref, Shared: true}))
	require.Len(t,
		must(c.CreateBranch(ctx, &coppicev1.CreateBranchRequest{Source: "a", Name: "b", Count: 3})).GetDisks(), 3)
	rollback := must(c.Rollback(ctx, &coppicev1.RollbackRequest{Ref: ref}))
	require.Equal(t, ref, "a@"+rollback.GetTo().GetName())
	require.Contains(t, rollback.GetSaved().GetName(), "before-rollback")
	require.Len(t, must(e.Checkpoints(ctx, "a")), 3)
	must(c.Remove(ctx, &coppicev1.RemoveRequest{Ref: "b-1"}))
	require.Len(t, must(e.Disks(ctx)), 3)

	require.Equal(t, "t", must(c.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: "t"})).GetTenant().GetName())
	settings := &coppicev1.TenantSettings{MaxDisks: new(uint32(4))}
	require.EqualValues(t, 4,
		must(c.SetTenant(ctx, &coppicev1.SetTenantRequest{Name: "t", Settings: settings})).GetTenant().GetMaxDisks())
	must(c.RemoveTenant(ctx, &coppicev1.RemoveTenantRequest{Name: "t"}))

	token := must(c.CreateToken(ctx, &coppicev1.CreateTokenRequest{}))
	must(e.Authenticate(token.GetSecret(), ""))
	require.Len(t, must(e.Tokens(ctx)), 1)
	must(c.RevokeToken(ctx, &coppicev1.RevokeTokenRequest{Id: token.GetToken().GetId()}))
	require.Empty(t, must(e.Tokens(ctx)))
}

func TestCallsStreamsAndMountsPassServersThatCannotAnswer(t *testing.T) {
	e, leader := newLeader(t)
	silent, _ := listen(t)
	absent, l := listen(t)
	leaderless := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	working := serve(t, leader.ServeHTTP)
	require.NoError(t, l.Close())

	require.NoError(t, must(dial(t, absent, silent, leaderless, working).DialMount(t.Context())).Close())
	must(dial(t, absent, silent, leaderless, working).CreateDisk(t.Context(), &coppicev1.CreateDiskRequest{Name: "a"}))
	stream := must(dial(t, absent, leaderless, working).ImportDisk(t.Context()))
	require.NoError(t, stream.Send(&coppicev1.ImportDiskRequest{
		Step: &coppicev1.ImportDiskRequest_Disk{Disk: &coppicev1.CreateDiskRequest{Name: "b"}},
	}))
	require.NoError(t, stream.Send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_End{End: true}}))
	must(stream.CloseAndReceive())
	require.Len(t, must(e.Disks(t.Context())), 2)

	_, err := dial(t, absent).ListDisks(t.Context(), &coppicev1.ListDisksRequest{})
	require.ErrorAs(t, err, &client.DialError{})
}

func TestAClientMovesOnFromAServerThatForwards(t *testing.T) {
	_, leader := newLeader(t)
	var forwards atomic.Int32
	c := dial(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		forwards.Add(1)
		w.Header().Set(coppicev1.ForwardedHeader, "1")
		leader.ServeHTTP(w, r)
	}), serve(t, leader.ServeHTTP))
	for range 5 {
		must(c.ListDisks(t.Context(), &coppicev1.ListDisksRequest{}))
	}
	require.EqualValues(t, 1, forwards.Load())
}

func TestEveryURLOfAListIsChecked(t *testing.T) {
	for servers, message := range map[string]string{
		" , ": "is like https://", "https://a:1,b:2": "is like https://", "https://a:1, http://b:2": "in the clear",
	} {
		_, err := client.New(client.Options{Server: servers})
		require.ErrorContains(t, err, message)
	}
}

func TestAChangeIsNotRepeatedOnceItsIDHasBeenDropped(t *testing.T) {
	e, leader := newLeader(t)
	others := dial(t, serve(t, leader.ServeHTTP))
	must(others.CreateDisk(t.Context(), &coppicev1.CreateDiskRequest{Name: "a"}))
	const remembered = 1024
	c := dial(t, serve(t, func(_ http.ResponseWriter, r *http.Request) {
		leader.ServeHTTP(httptest.NewRecorder(), r)
		for range remembered {
			must(others.CreateCheckpoint(t.Context(), &coppicev1.CreateCheckpointRequest{Disk: "a"}))
		}
		panic(http.ErrAbortHandler)
	}), serve(t, leader.ServeHTTP))

	_, err := c.CreateCheckpoint(t.Context(), &coppicev1.CreateCheckpointRequest{Disk: "a"})
	require.ErrorContains(t, err, "may or may not have taken effect")
	require.Len(t, must(e.Checkpoints(t.Context(), "a")), 1+remembered)
}

func TestARequestThatReachedNoServerIsNotARepeat(t *testing.T) {
	_, leader := newLeader(t)
	dead, l := listen(t)
	require.NoError(t, l.Close())
	var ages []string
	c := dial(t, dead, serve(t, func(w http.ResponseWriter, r *http.Request) {
		ages = append(ages, r.Header.Get(coppicev1.RequestAgeHeader))
		if len(ages) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			leader.ServeHTTP(w, r)
		}
	}))
	must(c.CreateDisk(t.Context(), &coppicev1.CreateDiskRequest{Name: "a"}))
	require.Len(t, ages, 2)
	require.Empty(t, ages[0])
	require.NotEmpty(t, ages[1])
}
