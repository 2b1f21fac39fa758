//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

func TestATenantOverItsQuotaGetsEDQUOTAndCanStillDelete(t *testing.T) {
	s := serving(t)
	s.sh("coppice tenant create acme --quota 8M; coppice --tenant acme create work; " +
		"coppice --tenant acme mount work theirs")
	s.fails("head -c 20M /dev/urandom > theirs/file", "Disk quota exceeded")
	s.sh("head -c 20M /dev/urandom > work/file; rm theirs/file; head -c 6M /dev/urandom > theirs/again; " +
		"sync theirs/again")
}

func TestATenantsOwnBucketHasAllItsDataAndTheServersHasNone(t *testing.T) {
	url, s := minIO(t), newSite(t)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "the server's own, which MinIO refuses")
	s.start()
	s.sh(`printf 'AWS_ACCESS_KEY_ID=%s\r\nexport AWS_SECRET_ACCESS_KEY="%s"\r\n' > credentials
		head -c 32 /dev/urandom > key; head -c 20M /dev/urandom > large`, launch.MinIOUser, launch.MinIOPassword)
	s.fails("coppice tenant create acme --bucket '"+url+"'", "access denied")
	s.sh(`coppice tenant create acme --bucket '%s' --credentials-file "$PWD/credentials" --key-file "$PWD/key"
		coppice --tenant acme create work; coppice --tenant acme mount work work; cp large work; coppice flush
		test "$(du -sk data/bucket | cut -f1)" -lt 200`, url)
	s.stop()
	require.NotContains(t, s.log(), launch.MinIOPassword)

	t.Setenv("AWS_SECRET_ACCESS_KEY", launch.MinIOPassword)
	heir := newSite(t)
	heir.flags = []string{"--bucket", url, "--key-file", s.path("key"), "--take-over"}
	heir.start()
	heir.sh("coppice --tenant acme mount work work; cmp work/large %s; coppice check --deep", s.path("large"))
}
