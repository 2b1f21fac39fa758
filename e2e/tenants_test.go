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

// inServersBucket lists the objects that hold the marker in the file "secret".
const inServersBucket = "grep -rlF $(head -n 1 secret) bucket || true"

// secretFile makes a file that does not compress, and so is stored as it is.
const secretFile = "(head -c 30 /dev/urandom | base32; head -c 3M /dev/urandom) > secret"

func TestATenantsDataWaitsOnTheServersDiskWhileItsBucketIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.sh("mkdir bucket eu source; " + secretFile + "; cp secret source")
	s.flags = []string{"--bucket", "file://" + s.path("bucket"), "--take-over-wait", "0s", "--cache-size", "4M"}
	s.start()
	s.sh(`coppice tenant create eu --bucket file://$PWD/eu; coppice --tenant eu create early; coppice --tenant eu flush
		mv eu away; coppice --tenant eu create late --from source`)
	s.fails("coppice --tenant eu flush", "writes wait on the server's disk")
	s.sh("mkdir bulk; head -c 50M /dev/urandom > bulk/file; coppice create other --from bulk")
	s.sh("coppice flush; coppice gc")
	require.Regexp(t, `(?m)^eu .* no +3\.\d MiB$`, s.sh("coppice tenant ls"))
	require.Empty(t, s.sh(inServersBucket))
	s.Kill()
	s.Server = nil

	s.sh("rm -rf eu; mv away eu")
	reader := newSite(t)
	reader.flags = []string{"--bucket", "file://" + s.path("bucket"), "--read-only"}
	reader.start()
	reader.sh("coppice check --deep")
	require.Equal(t, "NAME\nearly", reader.sh("coppice --tenant eu ls | cut -d ' ' -f 1"))

	s.start()
	s.sh("export COPPICE_TENANT=eu; coppice flush; coppice export late copy; diff -r source copy; coppice check --deep")
	require.Empty(t, s.sh(inServersBucket))
}
