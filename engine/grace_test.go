package engine

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// requireGrace purges a disk of 1 MiB, and has next replace the bucket's owner every half minute. The disk's packs must
// stay for the grace period, and not much longer.
func requireGrace(t *testing.T, a *Access, bucket *memoryBucket, next func()) {
	must(a.Create(t.Context(), "junk", CreateOptions{}))
	save(must(a.OpenFiles(t.Context(), Ref{Disk: "junk"}, OpenOptions{})), "file", noise(1, mebibyte))
	require.NoError(t, a.Flush(t.Context()))
	require.NoError(t, a.Remove(t.Context(), Ref{Disk: "junk"}, RemoveOptions{Force: true, Purge: true}))
	purged := time.Now()
	for bucket.size("packs/") >= mebibyte {
		require.Less(t, time.Since(purged), DefaultGrace+time.Minute)
		next()
		for i := 0; i < 30 && bucket.size("packs/") >= mebibyte; i++ {
			time.Sleep(time.Second)
		}
	}
	require.GreaterOrEqual(t, time.Since(purged), DefaultGrace)

	for range 40 {
		next()
		time.Sleep(30 * time.Second)
	}
	require.Less(t, len(bucket.list("manifests/")), 30, "each owner's manifests go too")
}

func TestGarbageKeepsItsAgeThroughRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		requireGrace(t, f.Access, f.link.memoryBucket, f.crash)
	})
}

func TestGarbageKeepsItsAgeThroughTakeOvers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, remote, inBackground)
		requireGrace(t, f.Access, f.link.memoryBucket, func() {
			f.halt(0)
			f = f.beside(takeOver, inBackground)
		})
	})
}

func TestGarbageKeepsItsAgeWhileTheLeaderKeepsChanging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "y", "z")
		for _, n := range c.nodes {
			n.adjust = func(o *Options) { o.Grace = DefaultGrace }
		}
		c.startAll()
		_, f := c.leader()
		requireGrace(t, f.Access, c.bucket, func() {
			last, _ := c.leader()
			last.losePower()
			c.leader()
			c.startAll()
		})
	})
}

func TestAnIdleTenantsBucketIsCleanedThroughRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own := &link{memoryBucket: newMemoryBucket()}
		f := newFixture(t, remote, inBackground, func(o *Options) {
			o.OpenBucket = func(TenantBucket) (OpenedBucket, error) { return OpenedBucket{Bucket: own}, nil }
		})
		must(f.CreateTenant(t.Context(), "acme", TenantOptions{BucketURL: new("its own")}))
		requireGrace(t, must(f.In("acme")), own.memoryBucket, f.crash)

		time.Sleep(DefaultGrace + time.Minute)
		requests := own.gets.Load()
		f.crash()
		time.Sleep(time.Minute)
		require.Equal(t, requests, own.gets.Load(), "a bucket with nothing to clean is left alone")
	})
}
