package node

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/e2bkey"
)

// recordSandboxes gives the victim the sandbox "secret-box" and the template "secret". Neither has ever booted, so they
// need no root.
func (s *site) recordSandboxes() {
	own := s.client(client.Options{DataDir: s.dir, Tenant: "coppice-sandboxes"})
	must(s.admin.CreateTenant(s.t.Context(), &coppicev1.CreateTenantRequest{Name: "coppice-sandboxes"}))
	must(own.CreateDisk(s.t.Context(), &coppicev1.CreateDiskRequest{Name: "records"}))
	for name, template := range map[string]string{"secret-box": "", "template-secret": "secret"} {
		s.recordSandbox(name, `"templateName": "`+template+`", "checkpoints": {"kept": {}, "spare": {}}`,
			`"checkpoints": ["spare", "kept"], "state": "stopped", "machineDisk": "gone",
			"settings": {"env": ["KEY=private"]}`)
	}
}

// recordSandbox makes a root disk and its record, given more fields of the record and of its sandbox, in JSON.
func (s *site) recordSandbox(name, ofRecord, ofSandbox string) {
	ctx, own := s.t.Context(), s.client(client.Options{DataDir: s.dir, Tenant: "coppice-sandboxes"})
	root := must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: name, Kind: "block", Size: 1 << 20}))
	record := fmt.Appendf(nil, `{"version": 1, "id": "00", %s, "sandbox": {"name": %q, "created": %q, %s}}`,
		ofRecord, name, root.GetDisk().GetCreated().AsTime().Format(time.RFC3339Nano), ofSandbox)
	stream := must(own.WriteFile(ctx))
	require.NoError(s.t, stream.Send(&coppicev1.WriteFileRequest{
		Disk: "records", Path: []byte("victim/" + name + ".json"), Data: record, End: true,
	}))
	must(stream.CloseAndReceive())
}

var sandboxPort = route{try: func(s *site, token, tenant string) (string, bool) {
	c, err := client.New(client.Options{Server: s.control, Token: token, Tenant: tenant})
	require.NoError(s.t, err)
	defer c.Close()
	_, err = c.DialSandbox(s.t.Context(), "secret-box", 80)
	return err.Error(), connect.CodeOf(err) != connect.CodeFailedPrecondition // The sandbox is not running.
}}

func TestAReadOnlyTokenIsNotShownASandboxsVariables(t *testing.T) {
	s := newSite(t)
	reader := s.token("victim", &coppicev1.CreateTokenRequest{ReadOnly: true}).GetSecret()
	for _, method := range []string{"GetSandbox", "ListSandboxes", "GetTemplate", "ListTemplates"} {
		answer, _ := routes["SandboxService/"+method].try(s, s.owner, "")
		require.Contains(t, answer, "KEY=private")
		answer, _ = routes["SandboxService/"+method].try(s, reader, "")
		require.NotContains(t, answer, "private")
	}
}

// askE2B sends a request such as "GET /snapshots", with headers as names and values in turn.
func (s *site) askE2B(request string, headers ...string) (status int, answer string) {
	method, path, _ := strings.Cut(request, " ")
	path = strings.NewReplacer("{id}", "secret-box", "{template}", "secret").Replace(path)
	r := must(http.NewRequestWithContext(s.t.Context(), method, "http://"+s.e2b+path,
		strings.NewReader(`{"templateID": "secret", "timeout": 60}`)))
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response := must(http.DefaultClient.Do(r))
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func declaredInE2B(t *testing.T, file, pattern string) (routes []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(string(must(os.ReadFile(file))), -1) {
		routes = append(routes, strings.Join(match[1:], " "))
	}
	require.Greater(t, len(routes), 10)
	return routes
}

func TestNoRouteOfE2BLetsTheWrongKeyAtASandbox(t *testing.T) {
	s := newSite(t)
	key := func(tenant string, r *coppicev1.CreateTokenRequest) string {
		return s.token(tenant, r).GetE2BApiKey()
	}
	revoked, reader := key("victim", &coppicev1.CreateTokenRequest{}),
		key("victim", &coppicev1.CreateTokenRequest{ReadOnly: true})
	s.revoke(e2bkey.Token(revoked))
	strangers := []string{
		"", " ", "e2b_", "e2b_20", "e2b_00", revoked, key("neighbour", &coppicev1.CreateTokenRequest{}),
		key("victim", &coppicev1.CreateTokenRequest{Ref: new("other"), Branches: true}),
	}
	refusals := []int{http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound}
	before := s.state()

	for _, route := range declaredInE2B(t, "../e2b/api.go", `"([A-Z]+) (/\S+)": `) {
		for _, key := range strangers {
			if status, answer := s.askE2B(route, "X-API-Key", key); answer != "[]\n" {
				require.Contains(t, refusals, status, "%s with %q: %s", route, key, answer)
			}
		}
		status, answer := s.askE2B(route, "X-API-Key", reader)
		if strings.HasPrefix(route, "GET") {
			require.Equal(t, http.StatusOK, status, "%s: %s", route, answer)
			require.NotContains(t, answer, "AccessToken")
		} else if !strings.HasSuffix(route, "/pause") { // That only says that it is not running.
			require.Equal(t, http.StatusForbidden, status, "%s: %s", route, answer)
		}
	}

	envd := []string{"GET /health", "GET /files?path=a", "POST /files?path=a", "GET /files?path=a&signature=v1_"}
	for _, route := range declaredInE2B(t, "../e2b/envd.go", `(process|filesystem)\+"(\w+)", `) {
		envd = append(envd, strings.NewReplacer(
			"process ", "POST /process.Process/", "filesystem ", "POST /filesystem.Filesystem/").Replace(route))
	}
	for _, credential := range append(strangers, reader) {
		for _, route := range envd {
			status, answer := s.askE2B(route, "E2b-Sandbox-Id", "secret-box", "X-Access-Token", credential)
			require.Equal(t, http.StatusUnauthorized, status, "%s with %q: %s", route, credential, answer)
		}
		status, answer := s.askE2B("GET /",
			"E2b-Sandbox-Id", "secret-box", "E2b-Sandbox-Port", "80", "E2b-Traffic-Access-Token", credential)
		require.True(t, status == http.StatusUnauthorized || status == http.StatusForbidden ||
			strings.Contains(answer, "was not found"), "a port with %q: %s", credential, answer)
	}
	require.Equal(t, before, s.state())
}
