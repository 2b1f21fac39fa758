//go:build e2e && outside

package e2e

import (
	"encoding/xml"
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	s3Tests = flag.String("s3-tests", "", "the absolute path of a checkout of ceph/s3-tests")
	pytest  = flag.String("pytest", "pytest", "a pytest that has the packages which s3-tests needs")
)

// The tests of what is not implemented are left out by these marks, and by these words in their names.
const (
	otherMarks = `auth_aws2 bucket_logging bucket_policy cloud_restore cloud_transition lifecycle_transition s3website`
	otherNames = `access_bucket bucket_tagging _usage head_extended logging bucket_owner ownership object_writer
		bucket_policy set_policy public restore torrent unordered kms sse_c sse-c encrypted_transfer encryption_key
		enc_conflict get_bucket_encryption delete_bucket_encryption cors_presigned_get_object_v2
		cors_presigned_put_object_v2 tenant_v2 transition`
	// The tests that wait for objects to expire need a server whose days last a few seconds.
	waitsForExpiry = "not (lifecycle and expiration and not header and not days0)"
)

// needsACL is how a test fails if it gives access through an ACL.
var needsACL = regexp.MustCompile(`\(NotImplemented\) .*(Acl operation|x-amz-acl|x-amz-grant)`)

// sendsASoundRequest names the tests that no server can pass. They spoil a header, which boto3 then puts right,
// and expect a refusal. The suite's own comments say so.
var sendsASoundRequest = regexp.MustCompile(`_bad_(authorization_(empty|none)|contentlength_none)$`)

func TestS3Tests(t *testing.T) {
	if *s3Tests == "" {
		t.Skip("no -s3-tests was given")
	}
	s := servingS3WithAKey(t, "--s3-region", "here")
	host, port, _ := strings.Cut(s.address, ":")
	config := fmt.Sprintf("[DEFAULT]\nhost = %s\nport = %s\nis_secure = False\nssl_verify = False\n[fixtures]\n"+
		"bucket prefix = t-{random}-\n", host, port)
	for _, user := range []string{"s3 main", "s3 alt", "s3 tenant", "iam", "iam root", "iam alt root"} {
		tenant := strings.ReplaceAll(user, " ", "-")
		s.sh("coppice tenant create %s", tenant)
		keys := s.keys("--tenant " + tenant)
		config += fmt.Sprintf("[%s]\naccess_key = %s\nsecret_key = %s\n", user, keys.Access, keys.Secret)
		config += strings.ReplaceAll("api_name = here\ndisplay_name = T\nuser_id = T\ntenant = T\n"+
			"email = T@example.invalid\n", "T", tenant)
	}
	require.NoError(t, os.WriteFile(s.path("s3tests.conf"), []byte(config), 0o600))
	none := func(words string) string { return "not " + strings.Join(strings.Fields(words), " and not ") }
	s.sh(`export S3TEST_CONF=$PWD/s3tests.conf AWS_EC2_METADATA_DISABLED=true PYTHONDONTWRITEBYTECODE=1
		'%s' -q -p no:cacheprovider --junitxml results.xml -m '%s' \
			-k '%s' '%s'/s3tests/functional/test_{s3,headers}.py || true`,
		*pytest, none(otherMarks), none(otherNames)+" and "+waitsForExpiry, *s3Tests)

	var results struct {
		Cases []struct {
			Name     string `xml:"name,attr"`
			Problems []struct {
				Message string `xml:"message,attr"`
			} `xml:",any"`
		} `xml:"testsuite>testcase"`
	}
	require.NoError(t, xml.Unmarshal(must(os.ReadFile(s.path("results.xml"))), &results))
	var passed, failed, withACLs, broken int
	for _, c := range results.Cases {
		if len(c.Problems) == 0 {
			passed++
		} else if needsACL.MatchString(c.Problems[0].Message) {
			withACLs++
		} else if sendsASoundRequest.MatchString(c.Name) {
			broken++
		} else {
			failed++
			t.Logf("%s: %.160q", c.Name, c.Problems[0].Message)
		}
	}
	t.Logf("%d passed, %d failed or were skipped, %d more need ACLs, and %d cannot pass",
		passed, failed, withACLs, broken)
	s.sh("coppice check; : > server.log")
	require.Greater(t, float64(passed), 0.95*float64(passed+failed))
}
