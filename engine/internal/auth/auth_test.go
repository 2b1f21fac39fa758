package auth

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store/storetest"
	"github.com/coppicefs/coppice/internal/errs"
)

const tenantID = 2

func newRegistry(t *testing.T) *Registry {
	host := storetest.NewHost(t, t.TempDir())
	table, err := storetest.Open("data", host.Options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, table.Close()) })
	r := NewRegistry(Config{Store: table.Store, Now: time.Now})
	require.NoError(t, r.Set(&record.Entry{Id: tenantID, Name: "acme", Kind: record.Kind_KIND_TENANT}))
	return r
}

func addToken(t *testing.T, r *Registry, grant *record.Token) (info *record.Entry, secret string) {
	info = &record.Entry{
		Id: uint64(r.Len()) + 10, Tenant: tenantID, Name: NewTokenID(), Kind: record.Kind_KIND_TOKEN, Token: grant,
	}
	secret = r.NewSecret(info.GetName(), grant)
	require.NoError(t, r.Set(info))
	return info, secret
}

func signIn(t *testing.T, r *Registry, secret string) *Caller {
	caller, err := r.Authenticate(secret, "")
	require.NoError(t, err)
	return caller
}

func TestEachKindOfTokenHasItsRightsAndNoMore(t *testing.T) {
	r := newRegistry(t)
	for most, grant := range map[Right]*record.Token{
		MayRead: {ReadOnly: true}, MayWrite: {Target: 7}, MayManage: {}, MayAdminister: {Admin: true},
	} {
		_, secret := addToken(t, r, grant)
		caller := signIn(t, r, " "+secret+"\r\n")
		for right := MayRead; right <= MayAdminister; right++ {
			if err := caller.Require(t.Context(), right); right <= most {
				require.NoError(t, err)
			} else {
				require.ErrorIs(t, err, errs.ErrDenied)
			}
		}
	}
}

func TestTheCallerOfARefusedTokenMayDoNothing(t *testing.T) {
	r := newRegistry(t)
	info, secret := addToken(t, r, &record.Token{Admin: true})
	for _, wrong := range []string{"", info.GetName(), secret + "x", "coppice_unknown_secret"} {
		caller, err := r.Authenticate(wrong, "10.0.0.1:5")
		require.ErrorIs(t, err, errs.ErrBadToken)
		require.ErrorIs(t, caller.Require(t.Context(), MayRead), errs.ErrBadToken)
		require.False(t, caller.Admin() || caller.Has(MayRead) || caller.Manages(info))
	}
}

func TestOnlyANewSecretOrARemovalEndsATokensCallers(t *testing.T) {
	r := newRegistry(t)
	info, secret := addToken(t, r, &record.Token{})
	first := signIn(t, r, secret)
	require.NoError(t, r.Set(proto.CloneOf(info)))
	require.NoError(t, first.Context().Err())

	reissued := proto.CloneOf(info)
	newSecret := r.NewSecret(info.GetName(), reissued.GetToken())
	require.NoError(t, r.Set(reissued))
	require.ErrorIs(t, first.Check(t.Context()), errs.ErrBadToken)
	second := signIn(t, r, newSecret)

	r.Remove(info.GetId())
	require.ErrorIs(t, second.Check(t.Context()), errs.ErrBadToken)
	require.Nil(t, r.TokenNamed(info.GetName()))
}

func TestATokenEndsItsCallersWhenItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, began := newRegistry(t), time.Now()
		_, secret := addToken(t, r, &record.Token{ExpiresUnixNano: began.Add(time.Minute).UnixNano()})
		<-signIn(t, r, secret).Context().Done()
		require.Equal(t, time.Minute, time.Since(began))
		_, err := r.Authenticate(secret, "")
		require.ErrorContains(t, err, "expired")
	})
}

func TestALeavingTenantGivesUpItsName(t *testing.T) {
	r := newRegistry(t)
	old := r.Tenant(tenantID)
	leaving := proto.CloneOf(old.Info())
	leaving.Settings = &record.Settings{Leaving: true}
	require.NoError(t, r.Set(leaving))
	require.True(t, old.Removed())
	require.Empty(t, r.Tenants())

	require.NoError(t, r.Set(&record.Entry{Id: 3, Name: "acme", Kind: record.Kind_KIND_TENANT}))
	r.Remove(tenantID)
	require.EqualValues(t, 3, r.TenantNamed("acme").ID())
}
