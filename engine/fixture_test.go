package engine

import (
	"flag"
	"io"
	"math/rand/v2"
	"path"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

func TestMain(m *testing.M) {
	// The compressor is shared, and makes its channels at first use. That must not be under a fake clock.
	codec := frame.NewCodec("", nil)
	must(codec.Open(codec.Append(nil, make([]byte, 1000)), 0))

	flag.Parse()
	if flag.Lookup("test.memprofile").Value.String() == "" {
		runtime.MemProfileRate = 0 // Each collection would visit every stack that has ever been sampled.
	}
	// A synctest bubble's timers all use one state of the race detector, which crashes if two threads run them at once.
	// The detector goes by the order of events and not by their timing, so it still finds races on one thread.
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		runtime.GOMAXPROCS(1)
	}
	if testing.Short() { // as under the race detector, which makes a history twenty times slower
		for name, few := range map[string]string{
			"seeds": "8", "cluster-seeds": "2", "link-seeds": "3", "merge-seeds": "6", "replay-seeds": "5",
			"fleet-seeds": "2",
		} {
			must(0, flag.Set(name, few))
		}
	}
	m.Run()
}

// SkipBulkWork leaves a test out under the race detector, which would take a minute over its bytes or its repetitions.
func SkipBulkWork(t *testing.T) {
	if testing.Short() {
		t.Skip("it is mostly bulk work, and make test has run it without the race detector")
	}
}

// simulated returns options for an engine on fs that does nothing in the background.
func simulated(fs vfs.FS, folder backends.Bucket) Options {
	return Options{fs: fs, folder: folder, segmentSize: 128 << 10, background: noBackground, TakeOverWait: -1}
}

// smallHost makes the engine keep a small reserve, which memory can afford.
func smallHost(mem *vfs.MemFS) *vfs.MemFS {
	mem.TestingSetDiskUsage(vfs.DiskUsage{TotalBytes: 2 << 20, AvailBytes: 1 << 30})
	return mem
}

// hookFS wraps the journal's segment files as they are opened for writing.
type hookFS struct {
	vfs.FS
	wrap func(vfs.File) vfs.File
}

func (h hookFS) OpenReadWrite(name string, category vfs.DiskWriteCategory, opts ...vfs.OpenOption) (vfs.File, error) {
	f, err := h.FS.OpenReadWrite(name, category, opts...)
	if err == nil && strings.HasSuffix(name, ".seg") {
		f = h.wrap(f)
	}
	return f, err
}

// fixture is an engine on a simulated disk, with shorthands that fail the test on any error.
type fixture struct {
	*Engine
	t      *testing.T
	mem    *vfs.MemFS
	wrap   func(vfs.File) vfs.File
	link   *link
	place  place
	adjust []func(*Options)
}

func newFixture(t *testing.T, adjust ...func(*Options)) *fixture {
	f := newHost(t, newMemoryBucket(), adjust...)
	f.start()
	return f
}

// newHost is a fixture that has not started, with a link of its own to a bucket.
func newHost(t *testing.T, b *memoryBucket, adjust ...func(*Options)) *fixture {
	f := &fixture{
		t: t, mem: smallHost(vfs.NewCrashableMem()), wrap: func(f vfs.File) vfs.File { return f },
		link: &link{memoryBucket: b}, adjust: adjust,
	}
	t.Cleanup(func() {
		if f.Engine != nil {
			_ = f.Close()
		}
	})
	return f
}

// remote puts the bucket outside the data directory.
func remote(o *Options) { o.Bucket, o.folder, o.packBytes = o.folder, nil, 256<<10 }

func inBackground(o *Options) { o.background = nil }

// noBackground leaves it to a test to commit, flush and clean.
func noBackground(*Engine) {}

func (f *fixture) options() Options {
	opts := simulated(hookFS{&growingFS{MemFS: f.mem}, f.wrap}, f.link)
	f.place.locate(&opts)
	for _, adjust := range f.adjust {
		adjust(&opts)
	}
	return opts
}

func (f *fixture) start() { f.Engine = must(Open("data", f.options())) }

func (f *fixture) restart() {
	require.NoError(f.t, f.Close())
	f.start()
}

// halt stops the engine at once, and keeps the given share of what it had not synced.
func (f *fixture) halt(unsyncedPercent int) {
	f.link.fail(errUnplugged) // This comes first, or a flush could leave the bucket newer than what survives.
	survivor := f.mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: unsyncedPercent, RNG: testRand()})
	_ = f.Close()
	f.mem, f.link = smallHost(survivor), &link{memoryBucket: f.link.memoryBucket}
}

func (f *fixture) crash() {
	f.halt(0)
	f.start()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (f *fixture) files(ref string) *Files {
	return must(f.OpenFiles(f.t.Context(), must(ParseRef(ref)), OpenOptions{}))
}

func (f *fixture) create(name string) *Files {
	must(f.Create(f.t.Context(), name, CreateOptions{}))
	return f.files(name)
}

func (f *fixture) createBlock(name string, size int64) *File {
	must(f.Create(f.t.Context(), name, CreateOptions{Kind: KindBlock, Size: size}))
	return must(f.OpenBlock(f.t.Context(), Ref{Disk: name}, OpenOptions{}))
}

func (f *fixture) checkpoint(ref string) {
	r := must(ParseRef(ref))
	must(f.Checkpoint(f.t.Context(), r.Disk, CheckpointOptions{Name: r.Checkpoint}))
}

func (f *fixture) damage() []Damage { return must(f.Check(f.t.Context(), CheckOptions{})).Damage }

func (f *fixture) liveBytes() int64 {
	require.Empty(f.t, f.damage())
	return must(f.Status(f.t.Context())).LiveBytes
}

// put writes a file, making it if need be, and returns it open.
func put(s *Files, name, content string) *File {
	attr, err := s.Resolve(name)
	if err != nil {
		attr = must(s.Make(must(s.Resolve(path.Dir(name))).Ino, path.Base(name), Spec{Mode: 0o644}))
	}
	f := must(s.Open(attr.Ino, true))
	must(f.WriteAt([]byte(content), 0))
	return f
}

func get(s *Files, name string) string { return must(readWhole(s, must(s.Resolve(name)))) }

func readAll(f *File) (string, error) {
	b, err := io.ReadAll(io.NewSectionReader(f, 0, MaxDiskSize))
	return string(b), err
}

func testRand() *rand.Rand { return rand.New(rand.NewPCG(1, 0)) }

// entries returns the catalog's entries that match, oldest first.
func (e *Engine) entries(match func(*record.Entry) bool) []*catalog.Entry {
	e.catalog.RLock()
	defer e.catalog.RUnlock()
	return e.catalog.Select(func(entry *catalog.Entry) bool { return match(entry.Info()) })
}

func (f *fixture) links() []*catalog.Entry {
	return f.entries(func(info *record.Entry) bool { return info.GetKind() == record.Kind_KIND_LINK })
}

// readTree returns what a read of a session's tree finds.
func readTree[T any](s *Files, get func(filesys.View) (T, error)) (result T) {
	must(0, s.session.ReadTree(func(v filesys.View) (err error) {
		result, err = get(v)
		return err
	}))
	return result
}
