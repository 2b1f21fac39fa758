//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// e2bShell points E2B's SDKs, and only by their own variables, at the server.
const e2bShell = `export E2B_API_URL=http://%[1]s E2B_SANDBOX_URL=http://%[1]s E2B_DOMAIN=localhost
export PYTHONDONTWRITEBYTECODE=1 E2B_API_KEY=$(cat key 2> /dev/null)
get() { curl -sS -H "Host: 8000-$1.localhost" -H "E2b-Traffic-Access-Token: $2" "${@:3}" %[1]s; }
`

func TestE2BsSDKsDriveDebianSandboxes(t *testing.T) {
	t.Parallel()
	tools := must(filepath.Abs("../bin/tools"))
	need(t, "node", tools+"/python/bin/python", tools+"/e2b-2.31/bin/python")
	s, address := newSite(t), must(launch.FreeAddress())
	m := s.onQEMU()
	m.prelude += fmt.Sprintf(e2bShell, address)
	s.flags = []string{"--e2b", address, "--bucket", "file://" + s.path("bucket")}
	s.sh("mkdir bucket")
	s.start()
	m.sh(`coppice template create base --from %s/base.tar $GUEST; coppice create volume
		coppice token create --json | sed -n 's/.*"e2b_api_key": "\(.*\)".*/\1/p' > key`, guestDir)
	testdata := must(filepath.Abs("testdata"))
	m.sh("%s/python/bin/python %s/e2b_client.py", tools, testdata)
	m.sh("%s/e2b-2.31/bin/python %s/e2b_client.py", tools, testdata)
	m.sh("node %s/e2b_client.cjs", testdata)
	m.sh("test $(coppice sandbox ls | wc -l) = 1")

	t.Log("a web server answers through its port after a pause, a fork, and a move to a node restored from the bucket")
	m.sh("%s/python/bin/python %s/e2b_ports.py > served", tools, testdata)
	require.Equal(t, "hello", m.sh(`read id token < served; sb pause $id; get $id $token -f`))
	require.Equal(t, "hello", m.sh(`read id token < served; sb fork $id child; get child $E2B_API_KEY -f
		get child $token | grep -q 'not one for this sandbox'; sb rm child`))
	s.stop()
	require.NoError(t, os.RemoveAll(s.data))
	s.flags = append(s.flags, "--take-over")
	s.start()
	require.Equal(t, "hello", m.sh(`read id token < served; get $id $token -f`))

	t.Log("a port is closed without a token, and once its token is revoked")
	m.sh(`read id token < served; get $id '' | grep 'needs its traffic access token'
		coppice token revoke $E2B_API_KEY; get $id $token | grep '"code":401'`)
}
