package fleet

import (
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
)

func TestOnlyAnAdministratorRevokesATokenThroughAnotherCluster(t *testing.T) {
	fleet := newFleet(t, "a", "b")
	a, b := fleet[0], fleet[1]
	must(a.create("acme", "a"))
	token := a.token("acme")
	a.move("acme", "b")
	revoke := func(c *client.Client, token string) error {
		_, err := c.RevokeToken(t.Context(), &coppicev1.RevokeTokenRequest{Id: token})
		return err
	}

	stranger := must(client.New(client.Options{Server: a.url, Token: a.token("")}))
	defer stranger.Close()
	require.Equal(t, connect.CodeNotFound, connect.CodeOf(revoke(stranger, token)))
	require.True(t, b.engine().WhereIsToken(token).Here)

	require.NoError(t, revoke(a.Client, token))
	require.False(t, b.engine().WhereIsToken(token).Here)
	require.ErrorContains(t, revoke(a.Client, token), "there is no token")

	require.NoError(t, revoke(a.Client, b.adminsSecret))
	require.False(t, b.engine().WhereIsToken(b.adminsSecret).Here)
}
