//go:build outside

package backends_test

import (
	"flag"
	"testing"

	"github.com/coppicefs/coppice/internal/testutil/buckettest"
)

var bucketURL = flag.String("url", "", "a real bucket to run the conformance suite on")

func TestTheGivenBucketConforms(t *testing.T) {
	if *bucketURL == "" {
		t.Skip("no -url was given")
	}
	buckettest.Run(t, *bucketURL)
}
