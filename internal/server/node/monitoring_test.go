package node

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const metricsToken = "reads-only-the-metrics"

func TestProbesAreOpenAndMetricsAndProfilesAreNot(t *testing.T) {
	s := newSite(t)
	admin, revoked := s.token("", &coppicev1.CreateTokenRequest{Admin: true}),
		s.token("", &coppicev1.CreateTokenRequest{Admin: true})
	s.revoke(revoked.GetToken().GetId())
	get := func(path, token string) (int, string) {
		request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, s.control+path, nil))
		if token != "" {
			request.Header.Set("Authorization", "Bearer "+token)
		}
		response := must(http.DefaultClient.Do(request))
		defer response.Body.Close()
		return response.StatusCode, string(must(io.ReadAll(response.Body)))
	}
	for path, want := range map[string][]int{
		"/healthz":               {200, 200, 200, 200, 200},
		"/readyz":                {200, 200, 200, 200, 200},
		"/metrics":               {401, 401, 403, 200, 200},
		"/debug/pprof/":          {401, 401, 403, 401, 200},
		"/debug/pprof/goroutine": {401, 401, 403, 401, 200},
		"/debug/pprof/cmdline":   {401, 401, 403, 401, 404},
	} {
		for i, token := range []string{"", revoked.GetSecret(), s.owner, metricsToken, admin.GetSecret()} {
			status, _ := get(path, token)
			require.Equal(t, want[i], status, "%s with token %d", path, i)
		}
	}
	_, metrics := get("/metrics", metricsToken)
	require.Contains(t, metrics, "\ncoppice_checkpoints 3\n") // Two are the standing copy's.
	require.NotRegexp(t, "victim|secret|hidden", metrics)
}
