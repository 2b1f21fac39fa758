package s3

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/coppicefs/coppice/backends"
)

// This file decides what a store can do. Its endpoint says some of that, however the endpoint was given. The rest is
// learnt from its answers:
//
//   - A store with no conditional writes, such as B2, answers 501, and so fails the probe.
//   - One that cannot copy a part conditionally, such as R2, answers 501, and is then sent the bytes.
//   - Ceph, and so Spaces, may want the ETag of an If-Match without its quotes.

// store is what is known of a store before any request.
type store struct {
	// amazon honours conditions on every request. Others may ignore those on a copy, a multipart upload or a delete.
	amazon bool
	// pathStyle puts the bucket's name in the path, and not in the host's name.
	pathStyle bool
}

var (
	amazonDomains = []string{".amazonaws.com", ".amazonaws.com.cn", ".api.aws"}
	// Tigris has no path style for newer buckets: https://tigrisdata.com/blog/virtual-hosted-urls.
	tigrisDomains = []string{".storage.dev", ".tigris.dev"}
)

// identify takes the endpoint that the SDK has resolved, which is nil for Amazon's own.
func identify(c Config, endpoint *string) (store, error) {
	if strings.HasSuffix(c.Bucket, "--x-s3") {
		return store{}, fmt.Errorf("%w: a directory bucket of S3 Express lists neither in order nor by any prefix; "+
			"use a general purpose bucket", backends.ErrUnsupported)
	}
	u, err := url.Parse(aws.ToString(endpoint))
	if err != nil {
		return store{}, errors.New("the endpoint is not a URL")
	}
	isIn := func(domains []string) bool {
		for _, domain := range domains {
			if strings.HasSuffix(strings.ToLower(u.Hostname()), domain) {
				return true
			}
		}
		return false
	}
	s := store{amazon: endpoint == nil || isIn(amazonDomains), pathStyle: endpoint != nil && !isIn(tigrisDomains)}
	if c.Addressing != "" {
		s.pathStyle = c.Addressing == "path"
	}
	return s, nil
}

// ifMatch returns the value of a write's If-Match.
func (b *Bucket) ifMatch(v backends.Version) *string {
	if b.bareETags.Load() {
		return optional(strings.Trim(string(v), `"`))
	}
	return optional(v)
}

// learnBareETags follows a write that failed its condition, and reports whether to send the write again. It does so if
// the condition holds, and a probe shows that the store honours ETags without quotes (slatedb/slatedb#1818).
func (u upload) learnBareETags(ctx context.Context, wasBare bool) bool {
	if u.amazon || wasBare || u.When.Version == "" {
		return false
	}
	if o, err := u.head(ctx, u.Key); err != nil || o.Version != u.When.Version {
		return false
	}
	if u.bareETags.Load() { // Another write has found out.
		return true
	}
	trial := &Bucket{store: u.store, config: u.config}
	trial.current.Store(u.client())
	trial.bareETags.Store(true)
	if backends.Probe(ctx, trial) != nil {
		return false
	}
	u.bareETags.Store(true)
	return true
}
