package vfs_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const module = "github.com/coppicefs/coppice/"

// linkedModules returns the modules that the packages link, apart from the standard library and this module.
func linkedModules(t *testing.T, packages ...string) []string {
	t.Helper()
	args := []string{"list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}"}
	for _, name := range packages {
		args = append(args, module+name)
	}
	var stderr strings.Builder
	list := exec.CommandContext(t.Context(), "go", args...)
	list.Stderr = &stderr
	out, err := list.Output()
	require.NoError(t, err, stderr.String())
	return strings.Fields(string(out))
}

func TestVFSLinksOnlyTheStandardLibrary(t *testing.T) {
	require.Empty(t, linkedModules(t, "vfs"))
}

func TestClientsLinkNeitherPebbleNorRaftNorACloudSDK(t *testing.T) {
	clients := strings.Join(linkedModules(t, "client", "attach", "fuse", "mount"), "\n")
	server := strings.Join(linkedModules(t, "cmd/coppice"), "\n")
	for _, heavy := range []string{
		"github.com/cockroachdb/pebble", "go.etcd.io/raft", "github.com/aws/", "cloud.google.com/", "github.com/Azure/",
	} {
		require.Contains(t, server, heavy, "the server no longer links this module, so the test guards nothing")
		require.NotContains(t, clients, heavy)
	}
}
