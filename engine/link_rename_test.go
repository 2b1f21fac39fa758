package engine

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
)

func TestACheckpointOutlivesARenameWhoseCopyArrivesLate(t *testing.T) {
	for delay := range 6 {
		t.Run(fmt.Sprint("by ", delay, " requests"), func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
			f.store.Cache().SetLimit(0)
			must(f.s.Resolve("file"))
			f.checkpoint("a@before")
			require.NoError(t, rename(f.s, "file", "moved"))
			var late func() error
			f.origin.intercept(func(verb, _ string, do func() error) error {
				if verb != "put" {
					return do()
				}
				late = do
				return errUnplugged
			})
			require.Error(t, f.WriteBack(t.Context(), "a"))
			requests := 0
			f.origin.intercept(func(_, key string, do func() error) error {
				if key == "moved" {
					if requests++; requests == delay+1 {
						_ = late() // its condition fails if the next try has overtaken it
					}
				}
				return do()
			})
			f.writeBack()
			f.origin.mend()
			require.NoError(t, f.s.Unlink(Root, "moved"))
			f.writeBack()
			require.Empty(t, f.origin.contents())
			require.Equal(t, "content", get(f.files("a@before"), "file"))
		})
	}
}

func TestACheckpointFollowsAFileThatIsRenamedInACircle(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"0": "content"}))
	f.store.Cache().SetLimit(0)
	must(f.s.Resolve("0"))
	f.checkpoint("a@first")
	f.origin.loseDeletes()
	for i := range 5 {
		require.NoError(t, rename(f.s, fmt.Sprint(i), fmt.Sprint(i+1)))
		require.Error(t, f.WriteBack(t.Context(), "a"))
	}
	f.checkpoint("a@last")
	require.NoError(t, rename(f.s, "5", "0"))
	f.origin.mend()
	f.writeBack()
	require.Equal(t, map[string]string{"0": "content"}, f.origin.contents())
	require.Equal(t, "content", get(f.files("a@first"), "0"))
	require.Equal(t, "content", get(f.files("a@last"), "5"))
}

func TestADirectoryLeavesTwoFoldersOfWhichOneIsInsideTheOther(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"outer/inner/": ""}))
	require.NoError(t, rename(f.s, "outer/inner", "between"))
	require.NoError(t, rename(f.s, "between", "outer"))
	f.origin.loseDeletes()
	require.Error(t, f.WriteBack(t.Context(), "a"))
	f.origin.mend()
	require.NoError(t, rename(f.s, "outer", "last"))
	f.writeBack()
	require.Equal(t, map[string]string{"last/": ""}, f.origin.contents())
}

func TestAFileWhoseSecondObjectIsReplacedMakesDoWithItsFirst(t *testing.T) {
	for name, c := range map[string]struct {
		change    func(*Files) error
		key, want string
	}{
		"renamed": {func(s *Files) error { return rename(s, "file", "last") }, "last", "ours, and more"},
		"changed": {func(s *Files) error {
			_, err := s.SetAttr(must(s.Resolve("file")).Ino, AttrChange{Mode: new(uint32(0o600))})
			return err
		}, "file", "ours, and more"},
		"appended to": {func(s *Files) error { return appendTo(s, "file", "!") }, "file", "ours, and more!"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"file": "ours"}), func(o *Options) {
				o.linkSizes = linked.Sizes{CopyUp: 1, Release: 100}
			})
			f.origin.noCopies = true
			f.store.Cache().SetLimit(0)
			must(f.s.Resolve("file"))
			f.checkpoint("a@before")
			require.NoError(t, rename(f.s, "file", "moved"))
			require.NoError(t, appendTo(f.s, "moved", ", and more"))
			f.origin.intercept(func(verb, key string, do func() error) error {
				if key == "file" && f.origin.contents()["moved"] != "" {
					return errUnplugged
				}
				return do()
			})
			require.Error(t, f.WriteBack(t.Context(), "a"))
			f.origin.mend()
			require.NoError(t, rename(f.s, "moved", "file"))
			f.origin.set("moved", "theirs", backends.Properties{})
			require.NoError(t, c.change(f.s))
			f.writeBack()
			require.Equal(t, map[string]string{c.key: c.want, "moved": "theirs"}, f.origin.contents())
			require.Equal(t, c.want, get(f.s, c.key))
			require.Equal(t, "ours", get(f.files("a@before"), "file"))
		})
	}
}

func TestACheckpointKeepsADirectorysModeOnceALaterOneIsRemoved(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"dir/file": "content"}))
	chmod := func(mode uint32) {
		must(f.s.SetAttr(must(f.s.Resolve("dir")).Ino, AttrChange{Mode: &mode}))
		f.writeBack()
	}
	f.checkpoint("a@first")
	save(f.s, "dir/new", "content") // the link's past now has the folder, but not its mode
	f.writeBack()
	f.checkpoint("a@second")
	chmod(0o700)
	require.NoError(t, f.Remove(t.Context(), must(ParseRef("a@second")), RemoveOptions{}))
	chmod(0o711)
	require.EqualValues(t, 0o755, must(f.files("a@first").Resolve("dir")).Mode&0o777)
}

func TestAFlushOfRenamedFoldersEndsWhileTheBackgroundDoesSomeOfIt(t *testing.T) {
	f := newLinked(
		t,
		newMemoryOrigin(map[string]string{"a/x/p/file": "1", "a/file": "2", "a/b/c/d/file": "3", "b/file": "4"}),
	)
	link := f.view().Link()
	var background sync.WaitGroup
	defer background.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	background.Go(func() {
		for ; ctx.Err() == nil; runtime.Gosched() {
			must(link.WriteBack())
		}
	})
	deep, flat, free := "a", "b", "c"
	for i := range 200 {
		if i%2 == 0 {
			require.NoError(t, rename(f.s, deep, free))
			deep, free = free, deep
		} else {
			require.NoError(t, f.s.Rename(Root, deep, Root, flat, RenameExchange))
			deep, flat = flat, deep
		}
		f.writeBack()
		require.Equal(
			t,
			map[string]string{
				deep + "/x/p/file":   "1",
				deep + "/file":       "2",
				deep + "/b/c/d/file": "3",
				flat + "/file":       "4",
			},
			f.origin.contents(),
		)
	}
}

// atEachPut runs a user's step before each of write-back's puts, one at a time.
func atEachPut(o *memoryOrigin, step func() error) {
	var mu sync.Mutex
	o.intercept(func(verb, _ string, do func() error) error {
		if verb != "put" {
			return do()
		}
		mu.Lock()
		err := step()
		mu.Unlock()
		return cmp.Or(err, do())
	})
}

func TestAFlushGivesUpOnADirectoryThatKeepsMoving(t *testing.T) {
	const files = 400
	under := func(dir int) map[string]string {
		objects := map[string]string{}
		for i := range files {
			objects[fmt.Sprint(dir, "/", i)] = "content"
		}
		return objects
	}
	f, name := newLinked(t, newMemoryOrigin(under(0))), 0
	move := func() error {
		name++
		return rename(f.s, fmt.Sprint(name-1), fmt.Sprint(name))
	}
	require.NoError(t, move())
	puts := 0
	atEachPut(f.origin, func() error {
		if puts++; puts%10 != 0 {
			return nil
		}
		return move()
	})
	require.ErrorContains(t, f.view().Link().Flush(t.Context()), "keeps being renamed")
	require.Less(t, puts, 2*files)

	f.origin.mend()
	f.writeBack()
	require.Equal(t, under(name), f.origin.contents())
}

func TestAFlushOfADeepTreeOutlastsRenamesElsewhere(t *testing.T) {
	SkipBulkWork(t)
	objects, path := map[string]string{}, "old"
	for range 40 {
		path += "/d"
		objects[path+"/file"] = "content"
	}
	f, made := newLinked(t, newMemoryOrigin(objects)), 0
	require.NoError(t, rename(f.s, "old", "new"))
	atEachPut(f.origin, func() error {
		made++
		_, err := f.s.Make(Root, "staging", Spec{Mode: syscall.S_IFDIR | 0o755})
		return cmp.Or(err, rename(f.s, "staging", fmt.Sprint("package", made)))
	})
	require.NoError(t, f.view().Link().Flush(t.Context()))
	f.origin.mend()
	contents := f.origin.contents()
	for key := range objects {
		require.NotContains(t, contents, key)
		require.Contains(t, contents, "new"+strings.TrimPrefix(key, "old"))
	}
}
