package bucketspec

import (
	"crypto/rand"
	"strings"
)

// ProbePrefix starts the key of every probe, which is a short-lived object that Coppice writes to test a bucket.
const ProbePrefix = "coppice-probe-"

// NewProbeKey returns an unused key for a probe.
func NewProbeKey() string { return ProbePrefix + rand.Text() }

// IsProbeKey reports whether a key is a probe's. A crash may leave such an object behind.
func IsProbeKey(key string) bool {
	return strings.HasPrefix(key, ProbePrefix) && !strings.Contains(key, "/")
}
