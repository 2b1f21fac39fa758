package filesys_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestThePOSIXRulesNeedNothingThatOnlyAServerHas(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), "internal/disk/tree")
	for _, path := range strings.Fields(string(out)) {
		require.NotRegexp(t, `pebble|raft|protobuf|internal/(journal|objectfs|linkfs)`, path)
	}
}
