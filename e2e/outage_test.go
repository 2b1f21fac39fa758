//go:build e2e

package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func TestAnEncryptedServerRestartsWhileItsBucketIsDown(t *testing.T) {
	proxy := launch.NewProxy(startMinIO(t).Address)
	t.Cleanup(proxy.Close)
	s := newSite(t)
	s.sh("head -c 32 /dev/urandom > key; mkdir linked; echo q7-linked-secret > linked/object")
	s.flags = []string{
		"--bucket", "s3://bucket/prefix?endpoint=" + proxy.URL, "--key-file", s.path("key"),
		"--mount", "work:" + s.path("work"),
	}
	s.start()
	s.sh(`echo q7-secret-data > work/q7-secret-name; coppice checkpoint work -m q7-secret-message; coppice flush
		coppice create view --link "file://$PWD/linked"; coppice export view copy`)

	proxy.Refuse.Store(http.StatusServiceUnavailable)
	s.crash()
	require.Equal(t, "q7-secret-data", s.sh("cat work/q7-secret-name"))
	s.sh("echo during > work/during; sync work/during")
	proxy.Refuse.Store(0)
	s.sh("coppice flush")

	s.stop()
	proxy.Refuse.Store(http.StatusServiceUnavailable)
	s.start()
	require.Equal(t, "during", s.sh("cat work/during"))
	s.fails("echo early > work/early", "Read-only file system")
	require.Contains(t, s.sh("coppice status"), "read-only until s3://bucket/prefix is back")
	proxy.Refuse.Store(0)
	s.sh("coppice flush; echo late > work/late; coppice check --deep")
	require.Empty(t, s.sh("grep -rlE 'q7-(linked-)?secret' -D skip data || test $? = 1"))
}
