package engine

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linked"
)

// doubting has a file that has been renamed away and back. The delete of its key had no answer, and lands when told to.
type doubting struct {
	*linkedFixture
	now  time.Time
	land func() error
}

func newDoubting(t *testing.T, between func(*linkedFixture)) *doubting {
	f := &doubting{now: time.Now()}
	f.linkedFixture = newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}), func(o *Options) {
		o.now, o.linkSizes = func() time.Time { return f.now }, linked.Sizes{CopyUp: 1, Release: 1}
	})
	f.store.Cache().SetLimit(0)
	must(f.s.Resolve("file"))
	f.checkpoint("a@before")
	require.NoError(t, rename(f.s, "file", "moved"))
	f.land = f.origin.loseDeletes()
	require.Error(t, f.WriteBack(t.Context(), "a"))
	f.origin.mend()
	between(f.linkedFixture)
	require.NoError(t, rename(f.s, "moved", "file"))
	f.writeBack()
	require.Equal(t, map[string]string{"file": "content"}, f.origin.contents())
	require.Zero(t, f.status().Pending)
	return f
}

func TestAFileOutlivesADeleteThatLandsAfterItHasComeBack(t *testing.T) {
	for name, between := range map[string]func(*linkedFixture){
		"at once":           func(*linkedFixture) {},
		"after another try": (*linkedFixture).writeBack,
		"after a restart and that try": func(f *linkedFixture) {
			f.losePower()
			f.store.Cache().SetLimit(0)
			f.writeBack()
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newDoubting(t, between)
			f.checkpoint("a@after")
			require.NoError(t, f.land())
			require.Empty(t, f.origin.contents())
			f.expire()
			for _, ref := range []string{"a", "a@before", "a@after"} {
				require.Equal(t, []string{"file"}, namesIn(f.files(ref), "."), ref)
				require.Equal(t, "content", get(f.files(ref), "file"), ref)
			}
			f.writeBack()
			require.Equal(t, map[string]string{"file": "content"}, f.origin.contents())
			require.Empty(t, f.damage())
		})
	}
}

func TestALateDeleteIsUndoneThoughNobodyLooksUntilLater(t *testing.T) {
	f := newDoubting(t, func(*linkedFixture) {})
	require.NoError(t, f.land())
	f.now = f.now.Add(time.Hour)
	background := f.view().Link()
	require.Eventually(t, func() bool { return !must(background.WriteBack()) }, time.Minute, time.Millisecond)
	require.Equal(t, map[string]string{"file": "content"}, f.origin.contents())

	f.origin.unset("file")
	f.expire()
	require.Empty(t, namesIn(f.s, "."), "the doubt has ended, so that was somebody else")
}

func TestADiskIsNotRemovedWhileItHasTheOnlySafeCopy(t *testing.T) {
	f := newDoubting(t, func(*linkedFixture) {})
	require.NoError(t, f.s.Close())
	require.ErrorContains(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{}), `the only safe copy of "file"`)
	f.now = f.now.Add(time.Hour)
	f.writeBack()
	require.NoError(t, f.Remove(t.Context(), Ref{Disk: "a"}, RemoveOptions{}))
}

func TestADeleteThatIsAnsweredNeitherEndsNorRenewsADoubt(t *testing.T) {
	f := newDoubting(t, func(*linkedFixture) {})
	background := f.view().Link()
	f.now = f.now.Add(10 * time.Minute)
	require.NoError(t, f.s.Unlink(Root, "file"))
	f.writeBack()
	require.True(t, must(background.WriteBack()))
	f.now = f.now.Add(10 * time.Minute)
	require.False(t, must(background.WriteBack()))
}

func TestADoubtOutlastsAWriteThatIsUnderWay(t *testing.T) {
	f := newDoubting(t, func(*linkedFixture) {})
	require.NoError(t, appendTo(f.s, "file", "!"))
	f.origin.intercept(func(verb, key string, do func() error) (err error) {
		if err = do(); verb == "put" {
			f.origin.unset(key) // as a store does that ignores the delete's condition
			f.now = f.now.Add(time.Hour)
			_, err = f.view().Link().WriteBack()
		}
		return err
	})
	f.writeBack()
	f.origin.mend()
	f.writeBack()
	require.Equal(t, map[string]string{"file": "content!"}, f.origin.contents())
}

func TestOnlyADeleteWithNoAnswerMakesTheNextFileKeepItsBytes(t *testing.T) {
	for answer, fetches := range map[error]int{nil: 0, backends.ErrUnanswered: len("content")} {
		t.Run(fmt.Sprint(answer), func(t *testing.T) {
			f := newLinked(t, newMemoryOrigin(map[string]string{"file": "content"}))
			f.origin.intercept(func(verb, _ string, do func() error) error {
				if err := do(); verb != "delete" {
					return err
				}
				return answer
			})
			require.NoError(t, rename(f.s, "file", "moved"))
			f.writeBack()
			require.NoError(t, rename(f.s, "moved", "file"))
			f.writeBack()
			_, _, fetched := f.origin.cost()
			require.Equal(t, fetches, fetched)
		})
	}
}

func TestAnEmptyDirectoryOutlivesALateDeleteOfItsMarker(t *testing.T) {
	f := newLinked(t, newMemoryOrigin(map[string]string{"dir/": ""}))
	require.NoError(t, rename(f.s, "dir", "moved"))
	land := f.origin.loseDeletes()
	require.Error(t, f.WriteBack(t.Context(), "a"))
	f.origin.mend()
	require.NoError(t, rename(f.s, "moved", "dir"))
	f.writeBack()
	require.NoError(t, land())
	f.expire()
	require.Equal(t, []string{"dir"}, namesIn(f.s, "."))
	f.writeBack()
	require.Equal(t, map[string]string{"dir/": ""}, f.origin.contents())
}
