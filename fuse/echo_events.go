package fuse

import (
	"cmp"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/coppicefs/coppice/internal/host/inotify"
	"github.com/coppicefs/coppice/vfs"
)

// This file works out which calls stand for some changes.

// event is one call of the child's.
type event struct {
	inotify.Call
	// name is the one that a creation or a removal is about, and answered is set once the child has made or removed it.
	name     vfs.Notice
	answered atomic.Bool
	// gone is set to remove a watched file that has no name any more, so that the file's own watchers hear of it. With
	// inGone, it is a watched directory that has none, and what is removed is one of its entries.
	gone       vfs.Ino
	inGone     bool
	generation uint32
	depth      int // that of the directory, with inGone
}

func (ev *event) isRemoval() bool {
	return ev.Action == inotify.Remove || ev.Action == inotify.RemoveDir
}

// eventsFor returns removals first, from the bottom up, then creations, and then writes.
func (e *echo) eventsFor(notices map[vfs.Notice]struct{}, watched inotify.Watched) ([]*event, error) {
	isWatched := func(ino vfs.Ino) bool {
		_, found := watched[uint64(ino)]
		return found
	}
	inodes, names := map[vfs.Ino]bool{}, []vfs.Notice(nil)
	_, all := notices[anyChange]
	if all {
		delete(notices, anyChange)
		e.addWatched(inodes, watched)
	}
	for n := range notices {
		inodes[n.Ino] = true
		if n.Name != "" && isWatched(n.Ino) {
			names = append(names, n)
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(e.mount.Dir()))
	if err != nil {
		return nil, err
	}
	paths, err := e.pathsOf(slices.Sorted(maps.Keys(inodes)))
	if err != nil {
		return nil, err
	}
	var events []*event
	for _, n := range names {
		if len(paths[n.Ino]) == 0 && !vfs.IsVirtual(n.Ino) {
			events = append(events, e.goneEntryEvent(n, watched[uint64(n.Ino)]))
		}
		for _, dir := range paths[n.Ino] {
			ev, err := e.nameEvent(n, path.Join(dir.Path, n.Name))
			if err != nil {
				return nil, err
			}
			if !holdsMount(path.Join(e.mount.Dir(), ev.Path), mounts) {
				events = append(events, ev)
			}
		}
	}
	for ino := range inodes {
		heard := slices.DeleteFunc(slices.Clone(paths[ino]), func(p vfs.Path) bool {
			return !isWatched(ino) && !isWatched(p.Dir)
		})
		if len(heard) > 0 {
			events = append(events, e.writeEvents(ino, heard, all)...)
		} else if isWatched(ino) && !e.dirs.has(ino) && !vfs.IsVirtual(ino) {
			events = append(events, goneEvent(ino, watched[uint64(ino)]))
		}
	}
	slices.SortFunc(events, func(a, b *event) int {
		return cmp.Or(cmp.Compare(a.phase(), b.phase()), cmp.Compare(b.depth, a.depth), cmp.Compare(a.Path, b.Path))
	})
	return events, nil
}

// addWatched adds each inode that is watched, or is in a directory that is.
func (e *echo) addWatched(inodes map[vfs.Ino]bool, watched inotify.Watched) {
	const pageSize = 1024
	for ino := range watched {
		if vfs.IsVirtual(vfs.Ino(ino)) {
			continue
		}
		inodes[vfs.Ino(ino)] = true
		for after := vfs.Cookie(0); len(inodes) < maxEchoes; {
			page, err := e.mount.fs.ReadDirPage(vfs.Ino(ino), after, pageSize, false)
			if err != nil || len(page.Entries) == 0 { // It may be a file, or have gone.
				break
			}
			for _, entry := range page.Entries {
				inodes[entry.Ino], after = true, entry.Cookie
			}
		}
	}
}

// holdsMount is true of a path that cannot be echoed, since the kernel would detach what is mounted at or below it.
func holdsMount(at string, mounts []*mountinfo.Info) bool {
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
		return strings.HasPrefix(m.Mountpoint+"/", at+"/")
	})
}

func (ev *event) phase() int {
	switch {
	case ev.isRemoval():
		return 0
	case ev.Action == inotify.Create || ev.Action == inotify.CreateDir:
		return 1
	}
	return 2
}

func (e *echo) pathsOf(inodes []vfs.Ino) (map[vfs.Ino][]vfs.Path, error) {
	paths := map[vfs.Ino][]vfs.Path{}
	for some := range slices.Chunk(inodes, vfs.MaxPathInodes) {
		found, err := e.mount.fs.Paths(some)
		if err != nil {
			return nil, err
		}
		for _, p := range found {
			paths[p.Ino] = append(paths[p.Ino], p)
		}
	}
	return paths, nil
}

func (e *echo) nameEvent(n vfs.Notice, at string) (*event, error) {
	ev := &event{Call: inotify.Call{Path: at}, name: n}
	attr, err := e.mount.fs.Lookup(n.Ino, n.Name)
	switch missing := errors.Is(err, vfs.ErrNotFound) || errors.Is(err, vfs.ErrStale); {
	case missing && e.dirs.wasDir(n):
		ev.Action = inotify.RemoveDir
	case missing:
		ev.Action = inotify.Remove
	case err != nil:
		return nil, err
	case attr.IsDir():
		ev.Action = inotify.CreateDir
	default:
		ev.Action = inotify.Create
	}
	return ev, nil
}

// writeEvents does not open a program for writing, which would keep it from being run at that moment.
func (e *echo) writeEvents(ino vfs.Ino, paths []vfs.Path, dirsToo bool) (events []*event) {
	attr, err := e.mount.fs.Stat(ino)
	if err != nil || attr.IsDir() && !dirsToo {
		return nil
	}
	action := inotify.Touch
	if attr.Type() == syscall.S_IFREG && attr.Mode&0o111 == 0 {
		action = inotify.Write
	}
	for _, p := range paths {
		events = append(events, &event{Call: inotify.Call{Action: action, Path: p.Path}})
	}
	return events
}

// graveyard names a directory in the root that only the child sees. Nobody watches it.
const graveyard = ".coppice-removed"

func goneEvent(ino vfs.Ino, generation uint32) *event {
	return &event{
		Call: inotify.Call{Action: inotify.Remove, Path: graveyard + "/gone"},
		name: vfs.Notice{Ino: vfs.Root, Name: graveyard},
		gone: ino, generation: generation,
	}
}

// goneEntryEvent leaves the directory itself alone. Once the kernel has seen that removed, nothing can be made in it,
// even after a rollback has brought it back.
func (e *echo) goneEntryEvent(entry vfs.Notice, generation uint32) *event {
	ev := goneEvent(entry.Ino, generation)
	ev.Path, ev.inGone, ev.depth = path.Join(ev.Path, entry.Name), true, e.dirs.depthOf(entry.Ino)
	if e.dirs.wasDir(entry) {
		ev.Action = inotify.RemoveDir
	}
	return ev
}
