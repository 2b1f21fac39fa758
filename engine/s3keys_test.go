package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/auth"
)

func (f *fixture) signIn(accessKey, secret string) error {
	return second(f.AuthenticateKey(accessKey, "", func(want string) bool { return want == secret }))
}

func (f *fixture) requireKeyPairWorks(token string) {
	require.NoError(f.t, f.signIn(KeyPair(token)))
}

func TestNoS3KeyFollowsFromWhatIsStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote)
		_, token := f.grant(f.Access, TokenOptions{})
		f.mustFlush()
		f.halt(0)
		heir := f.beside(takeOver)
		heir.requireKeyPairWorks(token)

		id := auth.TokenID(token)
		accessKey, secret := KeyPair(token)
		private := strings.TrimPrefix(accessKey, id+"_")
		require.Len(t, private, 32)
		for _, state := range heir.store.Flushed().States {
			require.NotContains(t, state, private)
			require.NotContains(t, state, string(must(hex.DecodeString(private))))
			require.NotContains(t, state, secret)
		}
		anySignature := func(string) bool { return true }
		wrong := id + "_" + strings.Repeat("0", 32)
		// Whatever the signature, only the whole access key is taken.
		for _, partial := range []string{id, id + "_", wrong, accessKey[:len(accessKey)-1]} {
			require.ErrorIs(t, second(heir.AuthenticateKey(partial, "", anySignature)), ErrBadToken)
		}
		require.ErrorIs(t, heir.signIn(accessKey, format1SecretKey(token)), ErrBadToken)
		require.ErrorIs(t, second(heir.Authenticate(accessKey, "")), ErrBadToken)
	})
}

// format1SecretKey can be computed from what is stored of a token.
func format1SecretKey(token string) string {
	hash := sha256.Sum256([]byte(token))
	sum := sha256.Sum256(append([]byte("coppice s3 "), hash[:]...))
	return hex.EncodeToString(sum[:20])
}

func TestAKeyPairOfFormat1KeepsWorking(t *testing.T) {
	f := newFixture(t, func(o *Options) { o.newestFormat = 1 })
	_, token := f.grant(f.Access, TokenOptions{})
	require.Nil(t, f.catalog.Registry.TokenNamed(auth.TokenID(token)).GetToken().GetAccessKeyHash())
	accessKey, secret := KeyPair(token)
	require.Equal(t, []string{auth.TokenID(token), format1SecretKey(token)}, []string{accessKey, secret})

	f.adjust = nil
	f.restart()
	f.requireKeyPairWorks(token)
	f.requireKeyPairWorks(must(f.ReissueToken(t.Context(), accessKey)))
	require.ErrorIs(t, f.signIn(accessKey, secret), ErrBadToken)
}

func TestAnAccessKeyIsRedactedAndRevokesItsToken(t *testing.T) {
	f := newFixture(t)
	_, token := f.grant(f.Access, TokenOptions{})
	id := auth.TokenID(token)
	accessKey, secret := KeyPair(token)
	require.Equal(t, "key="+id+"_....acme coppice_"+id+"_...", Redact("key="+accessKey+".acme "+token))
	require.NoError(t, f.RevokeToken(t.Context(), accessKey))
	require.ErrorIs(t, f.signIn(accessKey, secret), ErrBadToken)
}
