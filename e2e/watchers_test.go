//go:build e2e

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Each watcher prints "ready", and then a line for each path that is added, modified or removed below "work".
var watchers = map[string]string{
	"chokidar": `exec node -e '
		const words = {add: "added", addDir: "added", change: "modified", unlink: "removed", unlinkDir: "removed"}
		require("chokidar").watch(".", {cwd: "work", ignoreInitial: true, atomic: false})
			.on("ready", () => console.log("ready")).on("all", (event, path) => console.log(words[event], path))'`,
	"watchdog": `exec python3 -uc '
import os, watchdog.events, watchdog.observers
class Printer(watchdog.events.FileSystemEventHandler):
    def on_any_event(self, event):
        words = {"created": "added", "deleted": "removed"}
        print(words.get(event.event_type, event.event_type), os.path.relpath(event.src_path, "work"))
observer = watchdog.observers.Observer()
observer.schedule(Printer(), "work", recursive=True)
observer.start()
print("ready")
observer.join()'`,
}

// watching starts a watcher, and returns a function that awaits lines which it prints after those last awaited.
func (s *site) watching(script string) (requireHeard func(lines ...string)) {
	s.keepRunning("exec > heard; " + script)
	seen := 0
	requireHeard = func(lines ...string) {
		s.t.Helper()
		var heard []byte
		require.EventuallyWithT(s.t, func(t *assert.CollectT) {
			heard, _ = os.ReadFile(s.path("heard"))
			printed := slices.Sorted(strings.SplitSeq(string(heard[seen:]), "\n"))
			missing := slices.DeleteFunc(slices.Clone(lines), func(line string) bool {
				_, found := slices.BinarySearch(printed, line)
				return found
			})
			assert.Empty(t, missing, "the watcher printed %.2000s", heard[seen:])
		}, 30*time.Second, 20*time.Millisecond)
		seen = len(heard)
		time.Sleep(150 * time.Millisecond) // chokidar drops a path's events for up to 100 ms after one.
	}
	requireHeard("ready")
	return requireHeard
}

func TestWatchersHearOfChangesFromElsewhere(t *testing.T) {
	need(t, "node", "python3")
	for name, script := range watchers {
		t.Run(name, func(t *testing.T) {
			onEachMount(t, func(t *testing.T, s *site, mount func(string)) {
				s.sh("mkdir work/dir; echo 1 | tee work/dir/edited work/dir/dropped; coppice checkpoint work base")
				mount("other")
				requireHeard := s.watching(script)

				s.sh("cd other; echo 22 > dir/edited; rm dir/dropped; mkdir new; echo 3 > new/file; sync .")
				requireHeard("modified dir/edited", "removed dir/dropped", "added new", "added new/file")

				s.sh("coppice branch work changed; coppice rollback work@base")
				requireHeard("modified dir/edited", "added dir/dropped", "removed new", "removed new/file")

				s.sh("coppice merge changed work --base work@base")
				requireHeard("modified dir/edited", "removed dir/dropped", "added new/file")

				require.Equal(t, "22 3", s.sh("cat work/dir/* work/new/* | xargs"))
				require.NotContains(t, s.sh("coppice diff changed work"), "dir", "the events changed nothing")
			})
		})
	}
}

func TestAWatcherAndTheFeedHearOfWritesThroughS3AndTheAPI(t *testing.T) {
	need(t, "python3", "aws")
	s := servingS3(t, false)
	requireHeard := s.watching(watchers["watchdog"])
	s.sh("coppice checkpoint work base")
	s.keepRunning("exec coppice watch work --json --since work@base > feed")

	s.sh("%s echo 1 | aws s3 cp - s3://work/object", s.environment(s.keys("")))
	requireHeard("added object")
	write := must(s.WriteFile(t.Context()))
	require.NoError(t, write.Send(&coppicev1.WriteFileRequest{Disk: "work", Path: []byte("file"), End: true}))
	must(write.CloseAndReceive())
	requireHeard("added file")
	require.Eventually(t, func() bool { return s.sh(`grep -cE '"path":"(object|file)"' feed || true`) >= "2" },
		time.Minute, 20*time.Millisecond)
}

func TestAMountSeesAWriteThroughTheAPIUnderEachNameOfAFile(t *testing.T) {
	need(t, "python3")
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		s.sh("echo old content > work/file; ln work/file work/link; cat work/link")
		requireHeard := s.watching(watchers["watchdog"])
		write := must(s.WriteFile(t.Context()))
		require.NoError(t, write.Send(&coppicev1.WriteFileRequest{
			Disk: "work", Path: []byte("file"), Data: []byte("new\n"), End: true,
		}))
		must(write.CloseAndReceive())
		require.Equal(t, "new\nnew", s.sh("test work/file -ef work/link; cat work/file work/link"))
		requireHeard("modified file", "modified link")
	})
}

func TestAWatcherHearsOfALargeRollbackAndOfWhatItMayHaveMissed(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	s.sh("cd work; echo 1 > edited; coppice checkpoint work base; echo 22 > edited; seq 6000 | xargs touch")
	requireHeard := s.watching(watchers["watchdog"])
	s.sh("coppice rollback work@base")
	requireHeard("modified edited")
	s.restart()
	requireHeard("modified edited", "modified .")
	require.Equal(t, "edited 1", s.sh("(ls work; cat work/edited) | xargs"))
}

func TestAWatchedWorkingDirectoryWorksAgainOnceARollbackBringsItBack(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	s.sh("coppice checkpoint work empty; mkdir -p work/a/b; touch work/a/b/file; coppice checkpoint work full")
	requireHeard, dir := s.watching(watchers["watchdog"]), s.open("work/a/b", os.O_RDONLY)
	s.sh("coppice rollback work@empty")
	requireHeard("removed a/b/file", "removed a/b", "removed a")
	require.Empty(t, s.sh("ls -A work"))
	s.sh("coppice rollback work@full")
	requireHeard("added a")
	s.sh("touch work/a/b/by-path /proc/%d/fd/%d/by-descriptor; ln work/a/b/file work/link", os.Getpid(), dir.Fd())
	require.Equal(t, "by-descriptor by-path file", s.sh("ls work/a/b | xargs"))
}

func TestAWatcherHearsOfEachFileInALargeFolderThatARollbackRemoves(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	s.sh("coppice checkpoint work empty; mkdir -p work/a/b; cd work; touch a/{1..4000} a/b/{1..4000}")
	requireHeard := s.watching(watchers["watchdog"])
	s.sh("coppice rollback work@empty")
	requireHeard(strings.Split(s.sh(`printf 'removed %%s\n' a/{1..4000} a/b/{1..4000} a/b a`), "\n")...)
}

func TestAWatcherOfAReadOnlyMountHearsOfChangesAndTheMountStaysReadOnly(t *testing.T) {
	need(t, "python3")
	s := serving(t)
	s.sh(`touch work/edited work/dropped; coppice unmount work
		coppice mount work work --read-only; coppice mount work other`)
	requireHeard := s.watching(watchers["watchdog"])
	s.sh("cd other; echo 1 > edited; rm dropped; mkdir new; sync .")
	requireHeard("modified edited", "removed dropped", "added new")
	s.fails("touch work/edited", "Read-only file system")
	require.Equal(t, "edited new", s.sh("test ! -w work; ls work | xargs"))
	s.sh("coppice unmount work")
}
