//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// listening starts a server whose control API is on loopback, and returns that API's URL.
func listening(t *testing.T, flags ...string) (s *site, url string) {
	s = newSite(t)
	s.flags = append(flags, "--listen", "127.0.0.1:0")
	s.start()
	return s, "http://" + must(s.GetStatus(t.Context(), &coppicev1.GetStatusRequest{})).GetControlAddress()
}

// recordSandbox gives a site the sandbox "box", which has never booted and has two rules.
func (s *site) recordSandbox() {
	root := must(s.CreateDisk(s.t.Context(), &coppicev1.CreateDiskRequest{Name: "box", Kind: "block", Size: 1 << 20}))
	s.sh(`mkdir -p records/default; echo '{"version": 1, "id": "00", "allow": ["a.example", "b.example"],
		"sandbox": {"name": "box", "created": %q, "state": "stopped"}}' > records/default/box.json
		coppice tenant create coppice-sandboxes; coppice --tenant coppice-sandboxes create records --from records`,
		root.GetDisk().GetCreated().AsTime().Format(time.RFC3339Nano))
}

func TestRevokedAccessStaysRevokedOnEveryServerOfABucket(t *testing.T) {
	proxy := launch.NewProxy(startMinIO(t).Address)
	defer proxy.Close()
	bucket := "s3://bucket/prefix?endpoint=" + proxy.URL
	owner, ownerURL := listening(t, "--bucket", bucket)
	owner.recordSandbox()
	token := func() string { return owner.sh("coppice token create --admin 2> /dev/null") }
	as := func(url, token string) string { return fmt.Sprintf("coppice --server %s --token %s ", url, token) }
	lasting, early, late, itself := token(), token(), token(), token()
	owner.sh("coppice flush")
	reader, readerURL := listening(t, "--bucket", bucket, "--read-only")
	reader.sh("%s ls", as(readerURL, early))

	t.Log("while the bucket is down, each try says that it lacks the revocation")
	proxy.Refuse.Store(http.StatusForbidden)
	resend := fmt.Sprintf(`curl -s -H 'Authorization: Bearer %s' -H '%s: same' --json '{"id": "%s"}' %s%s`,
		lasting, coppicev1.RequestIDHeader, early, ownerURL, coppicev1.AccessServiceRevokeTokenProcedure)
	const unconfirmed = "the bucket does not have that yet"
	for range 2 {
		require.Contains(t, owner.sh("%s", resend), unconfirmed)
		owner.fails("coppice token revoke "+early, unconfirmed)
		owner.fails("coppice sandbox egress box --revoke a.example", unconfirmed)
	}
	owner.fails(as(ownerURL, early)+"ls", "revoked")
	proxy.Refuse.Store(0)
	require.Equal(t, "{}", owner.sh("%s", resend))

	t.Log("a token that revokes itself gets its answer from a slow bucket")
	proxy.Delay.Store(int64(600 * time.Millisecond))
	require.Equal(t, "Revoked.", owner.sh("%s token revoke %s", as(ownerURL, itself), itself))
	proxy.Delay.Store(0)

	t.Log("neither a read-only server nor a take-over brings the access back")
	owner.sh("coppice token revoke %s; coppice sandbox egress box --revoke b.example", late)
	owner.Kill()
	owner.Server = nil
	reader.sh("for i in $(seq 600); do %s ls 2> /dev/null || exit 0; sleep 0.1; done; false", as(readerURL, late))
	heir, heirURL := listening(t, "--bucket", bucket, "--take-over", "--take-over-wait", "0s")
	require.NotContains(t, heir.sh("coppice sandbox egress box --json"), ".example")
	for _, url := range []string{readerURL, heirURL} {
		heir.sh("%s ls", as(url, lasting))
		for _, revoked := range []string{early, late, itself} {
			heir.fails(as(url, revoked)+"ls", "revoked")
		}
	}
	reader.stop()
	heir.stop()
}
