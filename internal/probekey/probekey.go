// Package probekey names the short-lived objects that Coppice writes to test a bucket.
package probekey

import (
	"crypto/rand"
	"strings"
)

// Prefix starts every probe's key.
const Prefix = "coppice-probe-"

// New returns an unused key for a probe.
func New() string { return Prefix + rand.Text() }

// Matches reports whether a key is a probe's. A crash may leave such an object behind.
func Matches(key string) bool {
	return strings.HasPrefix(key, Prefix) && !strings.Contains(key, "/")
}
