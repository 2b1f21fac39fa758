package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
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
		"status":       `{"disk": "other"}`,
		"checkpoint":   `{"disk": "other"}`,
		"branch":       `{"source": "other", "name": "c"}`,
		"diff":         `{"from": "work", "to": "other"}`,
		"rollback":     `{"disk": "other"}`,
		"merge":        `{"source": "other", "disk": "work"}`,
		"read_file":    `{"ref": "other", "path": "f"}`,
		"list_files":   `{"ref": "other"}`,
		"search_files": `{"ref": "other", "pattern": "x"}`,
		"write_file":   `{"disk": "other", "path": "f", "text": ""}`,
		"remove_file":  `{"disk": "other", "path": "f"}`,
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
	requireFileTools(t, call)
	many := call("branch", `{"source": "work", "name": "many", "count": 501}`, false)
	require.Contains(t, many, `"truncated":true`)
	require.NotContains(t, many, "many-501")
}

func requireFileTools(t *testing.T, call func(tool, arguments string, fails bool) string) {
	// pages repeats a call with each cursor that it returns.
	pages := func(tool, arguments string) (all []string) {
		for next := ""; ; {
			answer := call(tool, fmt.Sprintf(`{%s %s}`, arguments, next), false)
			var page struct {
				NextCursor string `json:"next_cursor"`
				NextOffset int    `json:"next_offset"`
			}
			require.NoError(t, json.Unmarshal([]byte(answer), &page))
			require.Less(t, len(answer), 3*maxTextBytes)
			all = append(all, answer)
			switch {
			case page.NextCursor != "":
				next = fmt.Sprintf(`, "cursor": %q`, page.NextCursor)
			case page.NextOffset > 0:
				next = fmt.Sprintf(`, "offset": %d`, page.NextOffset)
			default:
				return all
			}
		}
	}
	write := func(path, text string) {
		call("write_file", fmt.Sprintf(`{"disk": "work", "path": %q, "text": %q}`, path, text), false)
	}
	for i := range maxItems + 20 {
		write(fmt.Sprint("src/f", i), "needle\n")
	}
	write(".venv/lib/python3.11/site-packages/six-1.16.0.dist-info/RECORD", "needle\n")
	write("long", strings.Repeat("é", maxTextBytes))

	for tool, arguments := range map[string]string{
		"list_files": `"ref": "work", "path": "src"`, "search_files": `"ref": "work", "pattern": "ne+dle"`,
		"diff": `"from": "work@start", "to": "work"`,
	} {
		answers := pages(tool, arguments)
		require.Len(t, answers, 2, tool)
		names := regexp.MustCompile(`f\d+"`).FindAllString(strings.Join(answers, ""), -1)
		require.Len(t, slices.Compact(slices.Sorted(slices.Values(names))), maxItems+20, tool)
		require.NotContains(t, strings.Join(answers, ""), "RECORD", tool)
	}
	require.Contains(t, call("diff", `{"from": "work@start", "to": "work"}`, false), `"name":"six"`)
	require.Contains(t, call("search_files", `{"ref": "work", "pattern": "needle", "all": true}`, false), "RECORD")
	require.Equal(t, maxTextBytes,
		strings.Count(strings.Join(pages("read_file", `"ref": "work", "path": "long"`), ""), "é"))

	call("write_file", `{"disk": "work", "path": "binary", "base64": "AP8="}`, false)
	require.Contains(t, call("read_file", `{"ref": "work", "path": "binary"}`, false), `"base64":"AP8="`)
	require.Contains(t, call("write_file", `{"disk": "work", "path": "binary"}`, true), "either text or base64")
	call("remove_file", `{"disk": "work", "path": "binary"}`, false)
	require.Contains(t, call("read_file", `{"ref": "work", "path": "binary"}`, true), "not found")
	require.Contains(t, call("search_files", `{"ref": "work", "pattern": "("}`, true), "missing closing )")
	require.Contains(t, call("list_files", `{"ref": "work", "cursor": "nonsense"}`, true), "next_cursor")
	require.Contains(t, call("flush", `{}`, false), `"in_bucket":false`)
}
