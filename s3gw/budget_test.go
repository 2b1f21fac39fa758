package s3gw

import (
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
)

func (s *site) gateway() *gateway { return s.server.Config.Handler.(*gateway) }

// awaitMessages returns once some request has reserved memory.
func (s *site) awaitMessages() {
	require.Eventually(s.t, func() bool {
		free := s.gateway().messages.all.TryAcquire(messageBytes)
		if free {
			s.gateway().messages.all.Release(messageBytes)
		}
		return !free
	}, 20*time.Second, time.Millisecond)
}

// neighbour is the site as another tenant sees it, with an empty bucket "b".
func (s *site) neighbour() *site {
	other, ctx := *s, s.t.Context()
	must(s.engine.CreateTenant(ctx, "other", engine.TenantOptions{}))
	tenant := must(s.engine.In("other"))
	must(tenant.Create(ctx, *b, engine.CreateOptions{}))
	_, token, err := tenant.CreateToken(ctx, engine.TokenOptions{})
	other.keys.AccessKeyID, other.keys.SecretAccessKey = engine.KeyPair(must(token, err))
	return &other
}

var largeDeletion = "<Delete>" + strings.Repeat("<Object><Key>"+strings.Repeat("x", 900)+"</Key></Object>", 100) +
	"</Delete>"

func TestATenantsStalledMessagesHoldUpNoOtherTenant(t *testing.T) {
	s := newSite(t)
	const stalled = messageBytes/maxList + 2
	for range stalled {
		s.sendPart(s.signed("POST /b?delete", strings.Repeat(" ", maxList)), maxList)
	}
	require.Eventually(t, func() bool {
		budget := s.gateway().messages
		budget.mu.Lock()
		defer budget.mu.Unlock()
		share := budget.shares[engine.DefaultTenant]
		return share != nil && share.users == stalled
	}, 20*time.Second, time.Millisecond)
	require.Equal(t, "200", s.neighbour().ask("POST /b?delete", largeDeletion).outcome)
	require.False(t, s.gateway().messages.addUsers(engine.DefaultTenant, 0).TryAcquire(1),
		"they still hold their share")
}

func TestLargeMessagesWaitForMemoryAndGiveItBack(t *testing.T) {
	s := startSite(t, func(server *httptest.Server) {
		server.Config.Handler.(*gateway).stallTimeout = time.Second
		server.Start()
	})
	for i := range 60 {
		s.put(strings.Repeat("x", 250)+strconv.Itoa(i), "")
	}
	all := s.gateway().messages.all
	require.True(t, all.TryAcquire(messageBytes))
	require.Equal(t, "SlowDown", s.ask("GET /b", "").outcome)
	require.Equal(t, "SlowDown", s.ask("POST /b?delete", largeDeletion).outcome)
	require.Equal(t, "200", s.ask("GET /b?max-keys=10", "").outcome)

	all.Release(messageBytes)
	require.Equal(t, 61, strings.Count(s.ask("GET /b", "").body, "<Key>"))
	require.Equal(t, "200", s.ask("POST /b?delete", largeDeletion).outcome)
	require.Eventually(t, func() bool { return all.TryAcquire(messageBytes) }, 20*time.Second, time.Millisecond)
}

func TestACopyTooLargeToChecksumIsRefused(t *testing.T) {
	s := newSite(t)
	must(s.engine.Create(t.Context(), "vm", engine.CreateOptions{Kind: engine.KindBlock, Size: 1 << 50}))
	require.Equal(t, "EntityTooLarge",
		s.ask("PUT /b/k", "", sourceHeader, "vm/disk.img", "x-amz-checksum-algorithm", "SHA256").outcome)
	s.requireUntouched()
}
