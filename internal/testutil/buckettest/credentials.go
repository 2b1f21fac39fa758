package buckettest

import (
	"os"
	"testing"
)

// StaticAWSCredentials is an environment that keeps the SDK away from the user's settings and from
// metadata addresses.
func StaticAWSCredentials(id, secret string) map[string]string {
	return map[string]string{
		"AWS_ACCESS_KEY_ID": id, "AWS_SECRET_ACCESS_KEY": secret, "AWS_SESSION_TOKEN": "", "AWS_PROFILE": "",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULTS_MODE": "standard",
	}
}

// UseStaticAWSCredentials sets that environment for a test.
func UseStaticAWSCredentials(t *testing.T, id, secret string) {
	for name, value := range StaticAWSCredentials(id, secret) {
		t.Setenv(name, value)
	}
}
