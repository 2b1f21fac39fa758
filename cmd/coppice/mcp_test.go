package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestAnAgentWorksOverMCPWithinItsToken(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	server := must(launch.Start("coppice", filepath.Join(dir, "data"), filepath.Join(dir, "log")))
	defer func() { require.NoError(t, server.Stop()) }()
	for _, name := range []string{"work", "other"} {
		must(server.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: name}))
	}
	token := must(server.CreateToken(ctx, &coppicev1.CreateTokenRequest{Ref: new("work"), Branches: true})).GetSecret()
	cmd := exec.Command("coppice", "mcp")
	cmd.Env = append(os.Environ(), "COPPICE_DATA="+filepath.Join(dir, "data"), "COPPICE_TOKEN="+token)
	agent := must(
		mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(ctx, &mcp.CommandTransport{Command: cmd}, nil))
	defer func() { require.NoError(t, agent.Close()) }()
	call := func(tool, arguments string, fails bool) string {
		result := must(agent.CallTool(ctx, &mcp.CallToolParams{Name: tool, Arguments: json.RawMessage(arguments)}))
		text := result.Content[0].(*mcp.TextContent).Text
		require.Equal(t, fails, result.IsError, text)
		return text
	}

	require.Contains(t, call("checkpoint", `{"disk": "work", "name": "start", "good": true}`, false),
		`"ref":"work@start"`)
	require.Contains(t, call("branch", `{"source": "work@start", "name": "b", "ttl": "1h", "labels": {"k": "v"}}`,
		false), `"labels":{"k":"v"}`)
	write := must(server.WriteFile(ctx))
	require.NoError(t,
		write.Send(&coppicev1.WriteFileRequest{Disk: "b", Path: []byte("f"), Data: []byte("line\n"), End: true}))
	must(write.CloseAndReceive())
	require.Contains(t, call("diff", `{"from": "work", "to": "b", "patch": true}`, false), `+line\n`)
	require.Contains(t, call("merge", `{"source": "b", "disk": "work"}`, false), `"merged":true`)
	require.Contains(t, call("status", `{"disk": "work"}`, false), `"added":1`)
	require.Contains(t, call("rollback", `{"disk": "work"}`, false), `"name":"start"`)
	require.NotContains(t, call("status", `{}`, false)+call("log", `{}`, false), "other")

	for tool, arguments := range map[string]string{
		"status":     `{"disk": "other"}`,
		"checkpoint": `{"disk": "other"}`,
		"branch":     `{"source": "other", "name": "c"}`,
		"diff":       `{"from": "work", "to": "other"}`,
		"rollback":   `{"disk": "other"}`,
		"merge":      `{"source": "other", "disk": "work"}`,
	} {
		require.Contains(t, call(tool, arguments, true), "the token does not cover other")
	}
	require.Contains(t, call("checkpoint", `{"disk": "work", "ttl": "soon"}`, true), "not a length of time")
	require.Contains(t, call("branch", `{"source": "work", "name": "c", "ttl": "1M"}`, true), "ambiguous")
	require.Contains(t, call("branch", `{"source": "work", "name": "c", "ttl": "30 days"}`, false), `"expires":"20`)
	for tool, required := range map[string]string{
		"status": ``, "log": ``, "checkpoint": `"disk": "work",`, "rollback": `"disk": "work",`,
		"branch": `"source": "work", "name": "d",`, "diff": `"from": "work", "to": "b",`,
		"merge": `"source": "b", "disk": "work",`,
	} {
		require.Contains(t, call(tool, `{`+required+`"dryrun": true}`, true), "dryrun")
	}
	many := call("branch", `{"source": "work", "name": "many", "count": 501}`, false)
	require.Contains(t, many, `"truncated":true`)
	require.NotContains(t, many, "many-501")
}
