//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAMoveCarriesSandboxesTemplatesAndLimits(t *testing.T) {
	t.Parallel()
	need(t, "openssl")
	f := startFleet(t, "one", "two")
	f.sh("coppice --data one tenant create acme --cluster one")
	m := f.onQEMU()
	m.prelude += "export COPPICE_DATA=$PWD/one COPPICE_TENANT=acme\n"
	m.sh(`coppice create root --from %s/rootfs.img; mk box --from root --memory 128M
		x box 'sleep 9999 & echo kept > /file'; coppice template create warm --from-sandbox box; sb limits --sandboxes 2
		coppice tenant move acme two; await_state box paused
		! coppice --tenant coppice-sandboxes export records - | tar t | grep acme || false`, guestDir)

	m.prelude += "export COPPICE_DATA=$PWD/two\n"
	require.Equal(t, "kept", m.sh(`sb resume box; x box 'pidof sleep > /dev/null; cat /file'`))
	m.sh(`sb create second --template warm; x second pidof sleep
		refused 'limit on running sandboxes is 2' sb create third --template warm; sb rm box second`)
}
