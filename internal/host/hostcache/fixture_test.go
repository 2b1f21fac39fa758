package hostcache

import (
	"bytes"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// pattern is the source of every test's bytes. Its length is a prime, so that no aligned offset repeats another.
var pattern = func() []byte {
	const period = 1_000_003
	b := make([]byte, period)
	must(rand.NewChaCha8([32]byte{}).Read(b))
	return append(b, b[:MaxPiece]...)
}()

// content returns a copy of the bytes that a numbered scope has in a range.
func content(scope byte, offset int64, n int) []byte {
	start := (offset + int64(scope)*77_777) % int64(len(pattern)-MaxPiece)
	return bytes.Clone(pattern[start:][:n])
}

// fixture is a cache on a fake clock, in which odd scopes have a key.
type fixture struct {
	*Cache
	t       *testing.T
	opts    Options
	measure measureFunc
}

// newFixture has not opened its cache. Its host has plenty of space.
func newFixture(t *testing.T, opts Options) *fixture {
	return &fixture{t: t, opts: opts, measure: func(*folder) (int64, int64) { return 1 << 40, 1 << 39 }}
}

// withCache runs a test with a cache in a new folder.
func withCache(t *testing.T, opts Options, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		opts.Dir = t.TempDir()
		test(t, newFixture(t, opts).open())
	})
}

func (f *fixture) open() *fixture {
	c, err := open(f.opts, f.measure)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { require.NoError(f.t, c.Close()) })
	f.Cache = c
	return f
}

func (f *fixture) restart() {
	require.NoError(f.t, f.Close())
	f.open()
}

// tick returns once the writer has had its next turn.
func tick() {
	time.Sleep(tickInterval)
	synctest.Wait()
}

func (f *fixture) space(scope byte) *Space {
	return f.Space(Scope{scope}, bytes.Repeat([]byte("key"), int(scope%2)))
}

func (f *fixture) put(scope byte, offset int64, n int) {
	f.space(scope).Put(offset, content(scope, offset, n))
}

// read reports whether the cache has a range. Wrong bytes fail the test, and so does a miss that changes the buffer.
func (f *fixture) read(scope byte, offset int64, n int) bool {
	got, want := make([]byte, n), make([]byte, n)
	hit := f.space(scope).ReadAt(got, offset)
	if hit {
		want = content(scope, offset, n)
	}
	if !bytes.Equal(got, want) {
		f.t.Errorf("wrong bytes in scope %d at %d+%d", scope, offset, n)
	}
	return hit
}

// fill puts consecutive pieces of one size, no faster than the writer stores them.
func (f *fixture) fill(scope byte, first, count, size int) {
	for i := first; i < first+count; i++ {
		f.put(scope, int64(i*size), size)
		synctest.Wait()
	}
	tick()
}

// hits reads the pieces that fill puts, and counts those that are there.
func (f *fixture) hits(scope byte, first, count, size int) (hits int) {
	for i := first; i < first+count; i++ {
		if f.read(scope, int64(i*size), size) {
			hits++
		}
	}
	return hits
}

func (f *fixture) files() []string {
	return must(filepath.Glob(filepath.Join(f.opts.Dir, folderName, "*")))
}

func (f *fixture) sizeOnDisk() (total int64) {
	for _, path := range f.files() {
		total += (must(os.Stat(path)).Size() + hostBlockSize - 1) / hostBlockSize * hostBlockSize
	}
	return total
}

func modeOf(path string) fs.FileMode { return must(os.Stat(path)).Mode().Perm() }
