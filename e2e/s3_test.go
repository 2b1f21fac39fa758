//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// s3Site serves S3, and has the disk "work" mounted at the directory of that name.
type s3Site struct {
	*site
	address, endpoint string
}

func servingS3(t *testing.T, secure bool, flags ...string) *s3Site {
	s, scheme := &s3Site{site: newSite(t)}, "http://"
	s.flags = append(flags, "--s3", "127.0.0.1:0")
	if secure {
		need(t, "openssl")
		s.sh(`openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test \
			-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem`)
		s.flags, scheme = append(s.flags, "--tls-cert", s.path("cert.pem"), "--tls-key", s.path("key.pem")), "https://"
	}
	s.start()
	s.sh("coppice create work && coppice mount work work")
	s.address = must(s.GetStatus(t.Context(), &coppicev1.GetStatusRequest{})).GetS3Address()
	s.endpoint, s.flags = scheme+s.address, append(s.flags, "--s3", s.address)
	return s
}

type keyPair struct {
	Access string `json:"s3_access_key"`
	Secret string `json:"s3_secret_key"`
}

func (s *s3Site) keys(flags string) (keys keyPair) {
	require.NoError(s.t, json.Unmarshal([]byte(s.sh("coppice token create --json %s", flags)), &keys))
	return keys
}

// environment points every client at the site, and at nothing else.
func (s *s3Site) environment(keys keyPair) string {
	return fmt.Sprintf(`export HOME=$PWD AWS_EC2_METADATA_DISABLED=true AWS_DEFAULT_REGION=us-east-1 AWS_MAX_ATTEMPTS=1
		export AWS_ACCESS_KEY_ID=%[1]s AWS_SECRET_ACCESS_KEY=%[2]s AWS_ENDPOINT_URL=%[3]s
		export RCLONE_S3_PROVIDER=Other RCLONE_S3_ACCESS_KEY_ID=%[1]s RCLONE_S3_SECRET_ACCESS_KEY=%[2]s \
			RCLONE_S3_ENDPOINT=%[3]s
		unset AWS_CA_BUNDLE
		if [ -e cert.pem ]; then
			export SSL_CERT_FILE=$PWD/cert.pem CURL_CA_BUNDLE=$PWD/cert.pem REQUESTS_CA_BUNDLE=$PWD/cert.pem; fi
		`, keys.Access, keys.Secret, s.endpoint)
}
