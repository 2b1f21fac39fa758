package engine

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

// filesWith returns the files under a folder that hold any of some texts.
func filesWith(mem *vfs.MemFS, folder string, texts ...string) (paths []string) {
	names, _ := mem.List(folder) // A file that vanishes meanwhile holds nothing.
	for _, name := range names {
		path := folder + "/" + name
		if info, err := mem.Stat(path); err == nil && info.IsDir() {
			paths = append(paths, filesWith(mem, path, texts...)...)
			continue
		}
		file, err := mem.Open(path)
		if err != nil {
			continue
		}
		content, _ := io.ReadAll(file)
		_ = file.Close()
		if slices.ContainsFunc(texts, func(text string) bool { return bytes.Contains(content, []byte(text)) }) {
			paths = append(paths, path)
		}
	}
	return paths
}

// A disk's name, a file's name, a message, and file data, none of which compresses.
const secretDisk, secretFile, secretMessage = "q7xk2-vz9w", "j4hp8.bn3t", "m5rd6 yc1g"

var (
	secretData = noise(7, 300_000)
	allSecrets = []string{secretDisk, secretFile, secretMessage, secretData[:32], secretData[200_000:][:32]}
)

func (f *fixture) writeSecrets() {
	s := f.create(secretDisk)
	require.NoError(f.t, put(s, secretFile, secretData).Sync())
	require.NoError(f.t, s.Close())
	must(f.Checkpoint(f.t.Context(), secretDisk, CheckpointOptions{Message: secretMessage}))
	require.NoError(f.t, f.store.Maintain())
}

func (f *fixture) requireSecretsWhole() {
	f.t.Helper()
	require.True(f.t, secretData == contentOf(f, secretDisk, secretFile))
	require.Empty(f.t, f.damage())
}

func withAndWithoutABucket(t *testing.T, test func(*testing.T, func(*Options))) {
	t.Run("with a bucket", func(t *testing.T) { test(t, remote) })
	t.Run("with no bucket", func(t *testing.T) { test(t, func(*Options) {}) })
}

func TestWithAKeyTheDataDirectoryHoldsNoDataNamesOrMessages(t *testing.T) {
	withAndWithoutABucket(t, func(t *testing.T, bucket func(*Options)) {
		plain := newFixture(t, bucket)
		plain.writeSecrets()
		for _, secret := range allSecrets {
			require.NotEmpty(t, filesWith(plain.mem, "data/journal", secret))
		}
		require.NotEmpty(t, filesWith(plain.mem, "data/index", secretMessage))

		f := newFixture(t, bucket, withKeys("key", ""))
		f.writeSecrets()
		require.Empty(t, filesWith(f.mem, "data", allSecrets...))
		f.crash()
		f.requireSecretsWhole()
		f.makeCold()
		f.requireSecretsWhole()
		require.Empty(t, filesWith(f.mem, "data", allSecrets...))
		require.True(t, f.status().Encrypted)
	})
}

func TestWithAKeyAndNoBucketDataIsStillWrittenOnce(t *testing.T) {
	f := newFixture(t, withKeys("key", ""))
	put(f.create("a"), "file", noise(1, 4*mebibyte))
	f.mustFlush()
	f.gc()
	require.Less(t, f.link.size("packs/"), int64(mebibyte/2))
	require.True(t, noise(1, 4*mebibyte) == contentOf(f, "a", "file"))
}

func TestAReadOnlyServerLeavesNothingPlainEither(t *testing.T) {
	f := newFixture(t, remote, withKeys("key", ""))
	f.writeSecrets()
	f.mustFlush()
	reader := f.beside(readOnly, withKeys("key", ""))
	require.True(t, secretData == contentOf(reader, secretDisk, secretFile))
	require.Empty(t, filesWith(reader.mem, "data", allSecrets...))
}

func TestAKeyThatIsAddedEncryptsWhatIsThereWhereverThePowerFails(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts a store some hundreds of times, and make test has run it without the race detector")
	}
	withAndWithoutABucket(t, func(t *testing.T, bucket func(*Options)) {
		before := newFixture(t, bucket)
		before.writeSecrets()
		before.mustFlush()
		require.NoError(t, put(before.files(secretDisk), "unflushed", "synced").Sync())
		before.halt(0)

		for calls, finished := 0, false; !finished; calls++ {
			f := newHost(t, before.link.clone(), bucket, withKeys("key", ""))
			f.mem = cloneFS(before.mem)
			finished = !upgradeUntil(f, calls, func(host *faultyHost) { host.planTrouble(calls, true) })
			f.start()
			f.requireSecretsWhole()
			require.Equal(t, "synced", contentOf(f, secretDisk, "unflushed"), "after %d calls", calls)
			f.gc()
			require.Empty(t, filesWith(f.mem, "data", allSecrets...), "after %d calls", calls)
			require.NoError(t, f.Close())
		}
	})
}

func TestAWrongKeyChangesNothingInTheDataDirectory(t *testing.T) {
	withAndWithoutABucket(t, func(t *testing.T, bucket func(*Options)) {
		f := newFixture(t, bucket, withKeys("key", ""))
		f.writeSecrets()
		f.halt(0)
		require.ErrorContains(t, f.startFailure(func(o *Options) { o.Key = nil }), "pass its key with --key-file")
		require.ErrorContains(t, f.startFailure(withKeys("other", "")), "is encrypted with another key")
		require.ErrorIs(t, f.startFailure(withKeys("other", "third")), ErrWrongKey)
		f.start()
		f.requireSecretsWhole()
	})
}

func TestTheDataDirectoryChangesKeysOnlyWithTheBucket(t *testing.T) {
	f := newFixture(t, remote, withKeys("first", ""))
	f.writeSecrets()
	f.halt(0)
	f.link.intercept(func(verb, key string, do func() error) error {
		if verb == "put" && key == "HEAD" {
			return errUnplugged
		}
		return do()
	})
	require.ErrorContains(t, f.startFailure(withKeys("mistaken", "first")), "it changes the key")
	f.link.mend()
	require.NoError(t, f.startFailure())

	require.NoError(t, f.startFailure(withKeys("second", "first")))
	require.ErrorContains(t, f.startFailure(), "data is encrypted with another key")
	f.adjust[1] = withKeys("second", "")
	f.start()
	f.requireSecretsWhole()
}

func TestEitherFileOfKeysIsEnough(t *testing.T) {
	f := newFixture(t, withKeys("key", ""))
	f.writeSecrets()
	for _, lost := range []string{"keys", "keys.spare"} {
		require.NoError(t, f.Close())
		f.rewrite("data", func(name string, content []byte) {
			if name == lost {
				content[len(content)/2] ^= 1
			}
		})
		f.start()
		f.requireSecretsWhole()
	}
	require.NoError(t, f.Close())
	require.NoError(t, f.mem.Remove("data/keys"))
	require.NoError(t, f.mem.Remove("data/keys.spare"))
	require.ErrorContains(t, f.startFailure(), "data/keys is missing")
}

// Two restores of one backup write at the same places, in the same epoch. Under one key, the XOR of their files would
// be that of what they wrote.
func TestTwoRestoresOfABackupShareNoKeyStream(t *testing.T) {
	original := newFixture(t, withKeys("key", ""))
	require.NoError(t, original.create("a").Close())
	original.halt(0)
	var written [2]string
	for i := range written {
		f := newHost(t, original.link.clone(), withKeys("key", ""))
		f.mem = cloneFS(original.mem)
		f.start()
		require.NoError(t, put(f.files("a"), "file", strings.Repeat("x", 50_000)).Sync())
		written[i] = string(must(io.ReadAll(must(f.mem.Open(f.store.Probe().Journal().SegmentPath(0))))))
	}
	for at := 10_000; at < 40_000; at += 1000 {
		require.NotEqual(t, written[0][at:][:16], written[1][at:][:16])
	}
}

func TestEachNodeOfAClusterEncryptsItsDataDirectory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newSimCluster(t, 0, "x", "y", "z")
		for _, n := range c.nodes {
			n.adjust = withKeys("first", "")
		}
		c.startAll()
		_, f := c.leader()
		f.writeSecrets()

		late := c.addMachine("d", "x")
		late.adjust = withKeys("mistaken", "")
		require.NoError(t, late.start())
		require.ErrorIs(t, late.failure(), ErrWrongKey)
		late.adjust = withKeys("first", "")
		require.NoError(t, late.start())
		require.NoError(t, f.AddNode(t.Context(), late.Peer))
		c.awaitMembers("A B C d")

		for _, keys := range []func(*Options){withKeys("second", "first"), withKeys("second", "")} {
			for _, n := range c.nodes {
				require.NoError(t, n.stop())
				n.adjust = keys
			}
			c.startAll()
			c.leader()
			time.Sleep(20 * time.Second)
		}
		for _, n := range c.nodes[:3] {
			c.transferTo(n).requireSecretsWhole()
		}
		for _, n := range c.nodes {
			require.Empty(t, filesWith(n.host.mem, "data", allSecrets...), "node %s", n.Name)
		}
	})
}
