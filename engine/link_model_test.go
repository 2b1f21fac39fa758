package engine

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

var linkSeeds = flag.Int("link-seeds", 40, "how many random histories to run on a linked disk")

// Users go on, replies get lost and the power fails, all in the middle of write-back. A checkpoint is
// read only now and then, so most have listed little by the time the bucket changes.
func TestRandomHistoriesOfALinkedDiskMatchTheModel(t *testing.T) {
	for seed := range uint64(*linkSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			h := newLinkedHistory(t, seed)
			defer func() {
				if t.Failed() {
					t.Log(strings.Join(h.log, "\n"))
				}
			}()
			for range 120 {
				h.step()
			}
			h.finish()
		})
	}
}

type linkedHistory struct {
	*linkedFixture
	mu      sync.Mutex // held for a step that write-back's own goroutines take
	rng     *rand.Rand
	states  map[string]*modelFS // by ref
	deleted map[string]*modelFS // checkpoints to restore at the end
	made    int
	late    []string // the keys of deletes that had no answer
	log     []string
}

var linkedNames = []string{"a", "a.b", "b", "c", "d"}

func newLinkedHistory(t *testing.T, seed uint64) *linkedHistory {
	h := &linkedHistory{rng: rand.New(rand.NewPCG(seed, 6)), states: map[string]*modelFS{"a": newModelFS(0)}}
	h.deleted = map[string]*modelFS{}
	o := newMemoryOrigin(nil)
	o.likeGCS, o.noCopies, o.pageSize = seed%2 == 1, seed%5 == 4, []int{1, 3, 1000}[seed%3]
	if seed%7 < 2 {
		o.uploads = map[string]bool{}
	}
	m := h.states["a"]
	for range 30 {
		name, n := h.newPath(m), modelNode{mode: syscall.S_IFREG | 0o644, data: h.text()}
		if h.rng.IntN(3) == 0 {
			n = modelNode{mode: syscall.S_IFDIR | 0o755}
		}
		if m.add(name, n) == nil && !n.isDir() {
			o.set(name[1:], n.data, backends.Properties{})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.paths)) {
		empty := !slices.ContainsFunc(slices.Collect(maps.Keys(m.paths)), func(p string) bool { return below(p, name) })
		if name != "" && m.node(name).isDir() && (empty || h.rng.IntN(3) == 0) {
			o.set(name[1:]+"/", "", backends.Properties{})
		}
	}
	h.linkedFixture = newLinked(t, o, func(o *Options) {
		o.linkSizes, o.CacheSize = linked.Sizes{CopyUp: 8, Release: 24}, MinCacheSize
	})
	if seed%4 < 2 {
		h.store.Cache().SetLimit(0)
	}
	return h
}

func (h *linkedHistory) note(format string, args ...any) {
	h.log = append(h.log, fmt.Sprintf(format, args...))
}

// text is often one that another object has, since versions may go by content.
func (h *linkedHistory) text() string {
	return strings.Repeat(strconv.Itoa(h.rng.IntN(3)), 6*h.rng.IntN(6))
}

func pickOf[T any](rng *rand.Rand, all []T) T { return all[rng.IntN(len(all))] }

func (h *linkedHistory) pathOf(m *modelFS, wanted func(modelNode) bool) (string, bool) {
	paths := slices.DeleteFunc(slices.Sorted(maps.Keys(m.paths)), func(p string) bool {
		return p == "" || !wanted(m.node(p))
	})
	if len(paths) == 0 {
		return "", false
	}
	return pickOf(h.rng, paths), true
}

func (h *linkedHistory) newPath(m *modelFS) string {
	if len(h.late) > 0 && h.rng.IntN(4) == 0 {
		if name := path.Clean("/" + pickOf(h.rng, h.late)); path.Dir(name) == "/" {
			return name
		}
	}
	dir, _ := h.pathOf(m, modelNode.isDir)
	if h.rng.IntN(3) == 0 || strings.Count(dir, "/") > 3 {
		dir = ""
	}
	return dir + "/" + pickOf(h.rng, linkedNames)
}

func (h *linkedHistory) refs(wanted func(string) bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(h.states)), func(ref string) bool { return !wanted(ref) })
}

func isDiskRef(ref string) bool { return !strings.Contains(ref, "@") }

func (h *linkedHistory) step() {
	switch n := h.rng.IntN(100); {
	case n < 12:
		h.troubledWriteBack()
	case n < 16:
		h.note("write back")
		h.writeBack()
		h.requireBucketMatches()
		h.landLateDeletes()
	case n < 18:
		h.note("gc")
		must(h.GC(h.t.Context(), GCOptions{}))
	default:
		require.NoError(h.t, h.useDisks())
	}
}

// landLateDeletes is like a store that ignores their conditions. Each waits until it has something to take.
func (h *linkedHistory) landLateDeletes() {
	h.late = slices.DeleteFunc(h.late, func(key string) bool {
		_, there := h.origin.all()[key]
		if there {
			h.note("the delete of %s lands", key)
			h.origin.unset(key)
		}
		return there
	})
}

// useDisks is what may also happen in the middle of write-back.
func (h *linkedHistory) useDisks() error {
	ctx, ref := h.t.Context(), pickOf(h.rng, h.refs(func(string) bool { return true }))
	disk := pickOf(h.rng, append(h.refs(isDiskRef), "a", "a", "a", "a", "a"))
	if h.made++; h.rng.IntN(4) == 0 {
		h.note("expire")
		h.expire()
	}
	switch n := h.rng.IntN(100); {
	case n < 9:
		name := fmt.Sprint("c", h.made)
		h.note("checkpoint %s@%s", disk, name)
		h.states[disk+"@"+name] = h.states[disk].clone()
		_, err := h.Checkpoint(ctx, disk, CheckpointOptions{Name: name})
		return err
	case n < 12 && !isDiskRef(ref):
		name := fmt.Sprint("b", h.made)
		h.note("branch %s %s", ref, name)
		h.states[name] = h.states[ref].clone()
		_, err := h.Branch(ctx, must(ParseRef(ref)), name)
		return err
	case n < 17 && !isDiskRef(ref):
		h.note("remove %s", ref)
		purge := n%2 == 0
		if !purge {
			h.deleted[ref] = h.states[ref]
		}
		delete(h.states, ref)
		return h.Remove(ctx, must(ParseRef(ref)), RemoveOptions{Purge: purge})
	case n < 19 && !isDiskRef(ref) && !strings.HasPrefix(ref, "a@"):
		h.note("roll back to %s", ref)
		h.states[must(ParseRef(ref)).Disk] = h.states[ref].clone()
		_, err := h.Rollback(ctx, must(ParseRef(ref)), RollbackOptions{})
		return err
	case n < 20 && !isDiskRef(ref):
		h.note("materialize %s", ref)
		_, err := h.Materialize(ctx, must(ParseRef(ref)))
		return err
	case n < 23:
		h.note("compare %s", ref)
		return h.compare(ref)
	case n < 30:
		return h.peek(ref)
	}
	s := h.files(disk)
	defer s.Close()
	got, want := h.change(s, h.states[disk], disk)
	if !errors.Is(got, want) {
		return fmt.Errorf("got the error %w, and the model %w", got, want)
	}
	return s.Sync()
}

func (h *linkedHistory) peek(ref string) error {
	s, m := h.files(ref), h.states[ref]
	defer s.Close()
	name := h.newPath(m)
	h.note("peek %s %s", ref, name)
	attr, err := s.Resolve(name)
	if !m.exists(name) && errors.Is(err, ErrNotFound) {
		return nil
	} else if err == nil && m.node(name).isFile() {
		var data string
		if data, err = readWhole(s, attr); data != m.node(name).data {
			return fmt.Errorf("%s %s holds %q: %w", ref, name, data, err)
		}
	}
	if err != nil || attr.Mode != m.node(name).mode {
		return fmt.Errorf("%s %s has mode %o, and the model %o: %w", ref, name, attr.Mode, m.node(name).mode, err)
	}
	return nil
}

func (h *linkedHistory) change(s *Files, m *modelFS, disk string) (got, want error) {
	fresh, text := h.newPath(m), h.text()
	old, anyOld := h.pathOf(m, func(modelNode) bool { return true })
	file, anyFile := h.pathOf(m, modelNode.isFile)
	dir, name := dirAndName(s, fresh)
	size := len(m.node(file).data)
	switch n := h.rng.IntN(100); {
	case n < 22 && anyOld:
		mode := pickOf(h.rng, []RenameMode{RenameReplace, RenameReplace, RenameExchange})
		h.note("%s: rename %s %s %v", disk, old, fresh, mode)
		oldDir, oldName := dirAndName(s, old)
		return s.Rename(oldDir, oldName, dir, name, mode), m.rename(old, fresh, mode)
	case n < 36 && anyOld:
		h.note("%s: remove %s", disk, old)
		remove := map[bool]func(Ino, string) error{true: s.Rmdir, false: s.Unlink}[m.node(old).isDir()]
		return remove(dirAndName(s, old)), m.remove(old, m.node(old).isDir())
	case n < 48 && anyFile:
		h.note("%s: append %s %q", disk, file, text)
		m.write(file, size, text)
		return appendTo(s, file, text), nil
	case n < 56 && anyFile:
		offset := h.rng.IntN(size + 3)
		h.note("%s: write %s at %d", disk, file, offset)
		m.write(file, offset, "xy")
		f := must(s.Open(must(s.Resolve(file)).Ino, true))
		return errors.Join(f.Write([]byte("xy"), int64(offset), WriteOptions{}), f.Close()), nil
	case n < 61 && anyFile:
		size = h.rng.IntN(size + 3)
		h.note("%s: truncate %s %d", disk, file, size)
		m.truncate(file, size)
		_, got = s.SetAttr(must(s.Resolve(file)).Ino, AttrChange{Size: new(int64(size))})
		return got, nil
	case n < 68 && anyOld && m.node(old).mode&syscall.S_IFMT != syscall.S_IFLNK:
		mode := pickOf(h.rng, []uint32{0o700, 0o755, 0o644})
		h.note("%s: chmod %s %o", disk, old, mode)
		m.update(old, func(n *modelNode) { n.mode = n.mode&syscall.S_IFMT | mode })
		_, got = s.SetAttr(must(s.Resolve(old)).Ino, AttrChange{Mode: &mode})
		return got, nil
	case n < 73 && anyFile && !m.exists(fresh):
		h.note("%s: link %s %s", disk, file, fresh)
		m.paths[fresh] = m.paths[file]
		_, got = s.Link(must(s.Resolve(file)).Ino, dir, name)
		return got, nil
	case n < 76 && anyFile && !m.exists(fresh):
		h.note("%s: copy %s %s", disk, file, fresh)
		from := must(s.Open(must(s.Resolve(file)).Ino, false))
		to, _, got := s.Create(dir, name, Spec{Mode: 0o600})
		if got == nil {
			_, got = to.CopyFrom(from, 0, 0, int64(size))
		}
		return got, m.add(fresh, modelNode{mode: syscall.S_IFREG | 0o600, data: m.node(file).data})
	}
	node := pickOf(h.rng, []modelNode{
		{mode: syscall.S_IFREG | 0o644, data: text}, {mode: syscall.S_IFREG | 0o755, data: text},
		{mode: syscall.S_IFDIR | 0o755}, {mode: syscall.S_IFLNK | 0o777, data: "to" + text},
	})
	h.note("%s: make %s %o %q", disk, fresh, node.mode, node.data)
	if _, got = s.Make(dir, name, Spec{Mode: node.mode, Target: node.data}); got == nil && node.isFile() {
		got = put(s, fresh, text).Close()
	}
	return got, m.add(fresh, node)
}

func (h *linkedHistory) compare(ref string) error {
	s := h.files(ref)
	defer s.Close()
	got, err := describeFiles(s, "", Root)
	if err != nil {
		return fmt.Errorf("%s: %w", ref, err)
	} else if lines := difference(got, h.states[ref].describe("")); len(lines) > 0 {
		return fmt.Errorf("%s differs from the model:\n%s", ref, strings.Join(lines, "\n"))
	}
	return nil
}

func (h *linkedHistory) troubledWriteBack() {
	h.note("troubled write-back")
	var broken error
	var survivor *vfs.MemFS
	var gate sync.RWMutex // lets no request through while the power fails
	var dead, using atomic.Bool
	h.origin.intercept(func(verb, key string, do func() error) error {
		request := func() error {
			gate.RLock()
			defer gate.RUnlock()
			if dead.Load() {
				return errUnplugged
			}
			return do()
		}
		if verb != "put" && verb != "delete" || !using.CompareAndSwap(false, true) {
			return request()
		}
		defer using.Store(false)
		h.mu.Lock()
		defer h.mu.Unlock()
		var err error
		early, n := h.rng.IntN(2) == 0, h.rng.IntN(12)
		if early {
			err = request()
		}
		h.note("  %s %s, done first: %v, trouble %d", verb, key, early, n)
		switch {
		case dead.Load():
		case n == 0:
			gate.Lock()
			dead.Store(true)
			survivor = h.mem.CrashClone(vfs.CrashCloneCfg{})
			gate.Unlock()
		case verb == "delete" && (n == 1 || n > 8):
			if h.late = append(h.late, key); early && n > 8 && err == nil {
				return backends.ErrUnanswered
			}
			return errUnplugged
		case n == 1:
			return errUnplugged
		case n < 7:
			broken = cmp.Or(broken, h.useDisks())
		}
		if !early {
			err = request()
		}
		return err
	})
	_ = h.WriteBack(h.t.Context(), "a")
	require.NoError(h.t, broken)
	if survivor != nil {
		h.halt(0)
		h.mem = smallHost(survivor)
		h.start()
		h.s = h.files("a")
	}
	h.origin.mend()
}

// requireBucketMatches reads the objects as any other program would.
func (h *linkedHistory) requireBucketMatches() {
	nodes := map[string]modelNode{}
	for key, o := range h.origin.all() {
		n := modelNode{mode: syscall.S_IFREG | 0o644, data: o.content}
		if strings.HasSuffix(key, "/") {
			n.mode = syscall.S_IFDIR | 0o755
		}
		if mode, err := strconv.Atoi(o.Properties.Metadata["mode"]); err == nil {
			n.mode = uint32(mode)
		}
		name := path.Clean("/" + key)
		require.False(
			h.t,
			nodes[name].mode != 0 && nodes[name].isDir() != n.isDir(),
			"%s is both an object and a folder",
			name,
		)
		nodes[name] = n
		for dir := path.Dir(name); dir != "/"; dir = path.Dir(dir) {
			nodes[dir] = cmp.Or(nodes[dir], modelNode{mode: syscall.S_IFDIR | 0o755})
			require.True(h.t, nodes[dir].isDir(), "%s is both an object and a folder", dir)
		}
	}
	want, m := map[string]modelNode{}, h.states["a"]
	for name := range m.paths {
		want[name] = m.node(name)
	}
	delete(want, "")
	require.Equal(h.t, want, nodes)
	status := h.status()
	require.Empty(h.t, status.Conflicts)
	require.Zero(h.t, status.Pending)
}

func (h *linkedHistory) finish() {
	ctx := h.t.Context()
	h.writeBack()
	h.requireBucketMatches()
	must(h.GC(ctx, GCOptions{}))
	h.expire()
	for ref, state := range h.deleted {
		h.restore(ref)
		h.states[ref] = state
	}
	for ref := range h.states {
		require.NoError(h.t, h.compare(ref))
	}
	require.Empty(h.t, h.damage())

	view := h.view()
	for _, d := range must(h.Disks(ctx)) {
		if d.Name != "a" {
			require.NoError(h.t, h.Remove(ctx, Ref{Disk: d.Name}, RemoveOptions{Purge: true}))
		}
	}
	for _, c := range must(h.Checkpoints(ctx, "a")) {
		require.NoError(h.t, h.Remove(ctx, c.Ref, RemoveOptions{Purge: true}))
	}
	must(h.GC(ctx, GCOptions{}))
	require.NoError(h.t, view.ReadHistory(func(v filesys.View) error {
		return v.Tree.Scan(nil, []byte{0xff}, func(item tree.Item) bool {
			h.t.Errorf("the link's history still holds %q", item.Key)
			return false
		})
	}))
}
