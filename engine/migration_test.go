package engine

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
	"github.com/ulikunitz/xz"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// release1Store is what release 1 left when it was killed: an encrypted bucket, a tenant's own, and a data directory
// that has a disk which they lack.
type release1Store struct {
	data           *vfs.MemFS
	bucket, tenant *memoryBucket
	key            []byte
}

func unpackRelease1(t *testing.T) release1Store {
	s := release1Store{
		data: vfs.NewCrashableMem(), bucket: newMemoryBucket(), tenant: newMemoryBucket(),
		key: []byte("the key of this fixture"),
	}
	packed := must(os.ReadFile("../e2e/testdata/formats/1.tar.xz"))
	for archive := tar.NewReader(must(xz.NewReader(bytes.NewReader(packed)))); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return s
		}
		require.NoError(t, err)
		if header.Typeflag == tar.TypeDir {
			continue
		}
		content := must(io.ReadAll(archive))
		switch folder, name, _ := strings.Cut(path.Clean(header.Name), "/"); folder {
		case "bucket":
			must(s.bucket.put(name, content, backends.Condition{}))
		case "tenant-bucket":
			must(s.tenant.put(name, content, backends.Condition{}))
		case "single":
			require.NoError(t, s.data.MkdirAll(path.Dir("data/"+name), 0o700))
			file := must(s.data.Create("data/"+name, vfs.WriteCategoryUnspecified))
			must(file.Write(content))
			require.NoError(t, file.Close())
		}
	}
}

// host returns a copy of the store that has not started.
func (s release1Store) host(t *testing.T) *fixture {
	tenant := s.tenant.clone()
	f := newHost(t, s.bucket.clone(), remote, func(o *Options) {
		o.Key, o.BucketName = s.key, "file:///mnt/bucket"
		o.OpenBucket = func(TenantBucket) (OpenedBucket, error) {
			return OpenedBucket{Bucket: &link{memoryBucket: tenant}}, nil
		}
	})
	f.mem = cloneFS(s.data)
	return f
}

// upgradeUntil starts the store on a host with some trouble planned, and reports whether the power failed.
func upgradeUntil(f *fixture, seed int, plan func(*faultyHost)) (lostPower bool) {
	host, bucket := newFaultyHost(f.mem, uint64(seed), false), f.link.memoryBucket
	plan(host)
	f.link = host.link(&network{bucket: bucket, slow: true})
	_ = f.startFailure(func(o *Options) { o.fs = host.fs() })
	lostPower = host.lostPower()
	f.mem, f.link = host.reboot(true).mem, &link{memoryBucket: bucket}
	return lostPower
}

func TestRelease1sStoreOpensWholeAfterAPowerCutAtAnyStepOfItsUpgrade(t *testing.T) {
	if testing.Short() {
		t.Skip("it upgrades a store some hundreds of times, and make test has run it without the race detector")
	}
	old := unpackRelease1(t)
	for name, plan := range map[string]func(*faultyHost, int){
		"on the host":   func(host *faultyHost, step int) { host.planTrouble(step, true) },
		"at the bucket": func(host *faultyHost, step int) { host.planBucketTrouble(step, true, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for step, more := 0, true; more; step++ {
				f := old.host(t)
				more = upgradeUntil(f, step, func(host *faultyHost) { plan(host, step) })
				f.start()
				require.Equal(t, "after\n", contentOf(f, "late", "changed"), "step %d", step)
				require.Equal(t, "hello\n", contentOf(f, "work@first", "second-name"), "step %d", step)
				require.Empty(t, f.damage(), "step %d", step)
				head, _ := f.store.Probe().Packs().Head()
				require.EqualValues(t, record.NewestFormat, head.Format)
				require.Empty(t, filesWith(f.mem, "data", "second-name", "the first"), "step %d", step)
				require.NoError(t, f.Close())
				f.Engine, f.mem = nil, nil
			}
		})
	}
}
