package engine

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
)

// Each write is a word of its own. It must end up in the bucket, unless somebody replaces or removes a file that holds
// it.
func TestRandomOutsidersOfALinkedDiskLoseNothing(t *testing.T) {
	for seed := range uint64(*linkSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			o := newMemoryOrigin(nil)
			o.likeGCS, o.noCopies, o.pageSize = seed%2 == 1, seed%5 == 4, []int{1, 3, 1000}[seed%3]
			h := &sharedHistory{
				rng: rand.New(rand.NewPCG(seed, 7)), owed: map[string]bool{},
				names: []string{"a", "b", "c"}[:2+seed/2%2],
			}
			h.linkedFixture = newLinked(t, o, func(o *Options) {
				o.linkSizes = linked.Sizes{CopyUp: 1 << 10, Release: 1 << 20}
			})
			h.store.Cache().SetLimit(0)
			defer func() {
				if t.Failed() {
					t.Log(strings.Join(h.log, "\n"))
				}
			}()
			for range 100 {
				h.step()
			}
			h.finish()
		})
	}
}

type sharedHistory struct {
	*linkedFixture
	rng   *rand.Rand
	names []string // with few, files often come back to a name that they had
	words int
	late  []func() error // deletes that had no answer
	owed  map[string]bool
	log   []string
}

func (h *sharedHistory) note(format string, args ...any) {
	h.log = append(h.log, fmt.Sprintf(format, args...))
}

func (h *sharedHistory) word() string {
	h.words++
	return fmt.Sprintf("w%d; ", h.words)
}

func (h *sharedHistory) owe(text string, owed bool) {
	for _, word := range strings.Fields(text) {
		h.owed[word] = owed
	}
}

func (h *sharedHistory) name() string {
	return path.Join(pickOf(h.rng, []string{"", "", "d", "e", "d/d"}), pickOf(h.rng, h.names))
}

func (h *sharedHistory) step() {
	switch n := h.rng.IntN(100); {
	case n < 22:
		h.outsider()
	case n < 32:
		h.note("expire")
		h.expire()
	case n < 34:
		h.note("lose power")
		h.losePower()
		h.store.Cache().SetLimit(0)
	case n < 44:
		h.note("write back")
		var mu sync.Mutex
		h.origin.intercept(func(verb, key string, do func() error) error {
			mu.Lock()
			defer mu.Unlock()
			if verb != "put" && verb != "delete" {
				return do()
			} else if h.rng.IntN(8) == 0 {
				h.outsider()
			}
			if h.rng.IntN(8) == 0 {
				if h.note("  %s %s is lost", verb, key); verb == "delete" {
					h.late = append(h.late, do)
				}
				return errUnplugged
			}
			err := do()
			if h.note("  %s %s: %v", verb, key, err); err == nil && h.rng.IntN(4) == 0 {
				h.note("  the reply is lost")
				return errUnplugged
			}
			return err
		})
		_ = h.WriteBack(h.t.Context(), "a")
		h.origin.mend()
	case n < 46 && len(h.late) > 0:
		h.note("the oldest lost delete lands: %v", h.late[0]())
		h.late = h.late[1:]
	default:
		h.user()
	}
}

func (h *sharedHistory) outsider() {
	key, word := h.name(), h.word()
	if h.owe(h.origin.contents()[key], false); h.rng.IntN(4) == 0 {
		h.note("outsider: remove %s", key)
		h.origin.unset(key)
		return
	}
	h.note("outsider: put %s %s", key, word)
	h.owe(word, true)
	h.origin.set(key, word, backends.Properties{})
}

func (h *sharedHistory) user() {
	s, name, other, word, n := h.s, h.name(), h.name(), h.word(), h.rng.IntN(100)
	if n < 25 {
		name, other = pickOf(h.rng, []string{"d", "e", "d/d"}), pickOf(h.rng, []string{"d", "e", "d/d"})
	}
	read := func(name string) (attr Attr, text string, err error) {
		if attr, err = s.Resolve(name); err == nil && !attr.IsDir() {
			text, err = readWhole(s, attr)
		}
		return attr, text, err
	}
	for _, name := range []string{other, name, other, name} { // a read that meets a change has the disk look again
		_, _, _ = read(name)
	}
	dir, errDir := s.Resolve(path.Dir(name))
	otherDir, errOther := s.Resolve(path.Dir(other))
	if errDir != nil || errOther != nil {
		return
	}
	_, replaced, _ := read(other)
	attr, text, err := read(name)
	switch {
	case n < 10:
		_, err = s.Make(dir.Ino, path.Base(name), Spec{Mode: syscall.S_IFDIR | 0o755})
		h.note("mkdir %s: %v", name, err)
	case n < 14:
		h.note("rmdir %s: %v", name, s.Rmdir(dir.Ino, path.Base(name)))
	case n < 45:
		replaced += h.foundBy(other, func() {
			err = s.Rename(dir.Ino, path.Base(name), otherDir.Ino, path.Base(other), RenameReplace)
		})
		if err == nil && name != other {
			h.owe(replaced, false)
		}
		h.note("rename %s %s: %v", name, other, err)
	case attr.Ino == 0:
		// a refresh may have just found one
		if _, err = s.Make(dir.Ino, path.Base(name), Spec{Mode: 0o644}); !errors.Is(err, ErrExists) {
			save(s, name, word)
			h.owe(word, true)
		}
		h.note("make %s %s: %v", name, word, err)
	case err != nil:
	case n < 58:
		text += h.foundBy(name, func() { err = s.Unlink(dir.Ino, path.Base(name)) })
		h.note("remove %s %s: %v", name, text, err)
		h.owe(text, false)
	case n < 66:
		_, err = s.Link(attr.Ino, otherDir.Ino, path.Base(other))
		h.note("link %s %s: %v", name, other, err)
	case n < 74:
		_, err = s.SetAttr(attr.Ino, AttrChange{Mode: new(attr.Mode&0o777 ^ 0o100)})
		h.note("chmod %s: %v", name, err)
	default:
		err = appendTo(s, name, word)
		h.note("append %s %s: %v", name, word, err)
		h.owe(word, err == nil)
	}
}

// foundBy returns what the bucket has at a name, if an operation asks for that name or its folder. The operation then
// acts on what it finds. It may ask just after a read did not, since a read-ahead that meets a change has the disk look
// again.
func (h *sharedHistory) foundBy(name string, operation func()) string {
	var asked atomic.Bool
	h.origin.intercept(func(verb, key string, do func() error) error {
		asked.CompareAndSwap(false, verb == "list" && (key == name || path.Clean(key) == path.Dir(name)))
		return do()
	})
	defer h.origin.mend()
	if operation(); asked.Load() {
		return h.origin.contents()[name]
	}
	return ""
}

func (h *sharedHistory) finish() {
	h.writeBack()
	require.Zero(h.t, h.status().Pending)
	h.expire()
	shown := map[string]string{}
	var walk func(dir string)
	walk = func(dir string) {
		for _, name := range namesIn(h.s, dir) {
			name = path.Join(dir, name)
			if attr := must(h.s.Resolve(name)); attr.IsDir() {
				walk(name)
			} else {
				shown[name] = get(h.s, name)
			}
		}
	}
	walk(".")
	stored := h.origin.contents()
	maps.DeleteFunc(stored, func(key, _ string) bool { return strings.HasSuffix(key, "/") })
	require.Equal(h.t, stored, shown)
	all := strings.Join(slices.Collect(maps.Values(stored)), "")
	for word, owed := range h.owed {
		require.True(h.t, !owed || strings.Contains(all, word), "%s is lost", word)
	}
}
