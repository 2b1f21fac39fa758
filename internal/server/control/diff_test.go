package control_test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// sinceBase returns the changes since work@base, and the packages among them.
func (w work) sinceBase(paths ...string) (changes, packages []string) {
	request := &coppicev1.DiffRequest{From: "work@base", To: "work"}
	for _, name := range paths {
		request.Paths = append(request.Paths, []byte(name))
	}
	stream := must(w.disks.Diff(w.t.Context(), request))
	for stream.Receive() {
		for _, c := range stream.Msg().GetChanges() {
			changes = append(changes, fmt.Sprintf("%s %s", c.GetChange(), c.GetPath()))
		}
		for _, p := range stream.Msg().GetPackages() {
			packages = append(packages, fmt.Sprint(p.GetManager(), " ", p.GetName(), " ", p.GetVersion()))
		}
	}
	require.NoError(w.t, stream.Err())
	return changes, packages
}

func TestADiffOfAPathInARenamedFolderNamesThatPath(t *testing.T) {
	w := serveWork(t)
	for _, name := range []string{"old/sub/file", "old/sub/other", "old/edited"} {
		require.NoError(t, w.write(name, "1", true))
	}
	must(w.engine.Checkpoint(t.Context(), "work", engine.CheckpointOptions{Name: "base"}))
	require.NoError(t, w.mount.Rename(engine.Root, "old", engine.Root, "new", engine.RenameReplace))
	require.NoError(t, w.write("new/edited", "2", true))
	for want, paths := range map[string][]string{
		"added new/sub/file":   {"new/sub/file"},
		"removed old/sub/file": {"old/sub/file"},
		"renamed new/sub/file": {"old/sub/file", "new/sub/file"},
		"renamed new/edited":   {"old/edited", "new/edited"},
	} {
		changes, _ := w.sinceBase(paths...)
		require.Equal(t, []string{want}, changes)
	}
}

func TestADiffNamesLinkedPackagesAndThoseInAnyTarget(t *testing.T) {
	w := serveWork(t)
	require.NoError(t, w.write("packages/ui/package.json", `{"version": "1.2.3"}`, true))
	require.NoError(t, w.write("node_modules/.package-lock.json", "{}", true))
	must(w.engine.Checkpoint(t.Context(), "work", engine.CheckpointOptions{Name: "base"}))
	for name, target := range map[string]string{"ui": "../packages/ui", "far": "../../far", "global": "/packages/ui"} {
		link := engine.Spec{Mode: syscall.S_IFLNK | 0o777, Target: target}
		must(w.mount.Make(must(w.mount.Resolve("node_modules")).Ino, name, link))
	}
	require.NoError(t, w.write("vendor/six-1.16.dist-info/RECORD", "", true))
	require.NoError(t, w.write("src/own.egg-info/PKG-INFO", "", true))
	_, packages := w.sinceBase()
	require.Equal(t, []string{"npm far linked", "npm global linked", "npm ui 1.2.3", "pip six 1.16"}, packages)
}
