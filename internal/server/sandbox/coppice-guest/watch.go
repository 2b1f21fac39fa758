package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/fsnotify/fsnotify"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// watch sends the changes beneath a directory to the host.
type watch struct {
	*fsnotify.Watcher
	call      *call
	root      string
	recursive bool
	describer *describer
}

// watchFiles returns only when the watch fails, or the host hangs up.
func watchFiles(c *call, path string, recursive bool) error {
	root, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	if info, err := os.Stat(root); err != nil || !info.IsDir() {
		return refuse(syscall.ENOTDIR, "%s is not a directory", path)
	}
	w := &watch{call: c, root: root, recursive: recursive, describer: newDescriber()}
	if w.Watcher, err = fsnotify.NewWatcher(); err != nil {
		return err
	}
	defer func() { _ = w.Close() }()
	if err := w.addTree(root, func(string) error { return nil }); err != nil {
		return err
	}
	err = c.Send(guest.KindStarted, nil)
	for hungUp := c.untilHangUp(); err == nil; {
		select {
		case event := <-w.Events:
			err = w.handle(event)
		case cause := <-w.Errors:
			err = fmt.Errorf("the watch has missed changes: %w", cause)
		case <-hungUp.Done():
			err = hungUp.Err()
		}
	}
	return err
}

// addTree watches a directory, and if the watch is recursive those beneath it. It calls found for each path in them.
func (w *watch) addTree(dir string, found func(path string) error) error {
	if !w.recursive {
		return w.Add(dir)
	}
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && path != dir {
			err = found(path)
		}
		if err == nil && entry.IsDir() {
			err = w.Add(path)
		}
		if errors.Is(err, fs.ErrNotExist) { // It has gone again.
			return nil
		}
		return err
	})
}

// dropTree stops watching a directory that has been renamed, and those beneath it, which would report their old paths.
func (w *watch) dropTree(dir string) {
	for _, path := range w.WatchList() {
		if path == dir || strings.HasPrefix(path, dir+"/") {
			_ = w.Remove(path) // It may have been removed.
		}
	}
}

var eventKinds = map[fsnotify.Op]string{
	fsnotify.Create: "create", fsnotify.Write: "write", fsnotify.Remove: "remove", fsnotify.Rename: "rename",
	fsnotify.Chmod: "chmod",
}

func (w *watch) handle(event fsnotify.Event) error {
	if err := w.send(eventKinds[event.Op], event.Name); err != nil {
		return err
	}
	if event.Name == w.root && event.Op&(fsnotify.Remove|fsnotify.Rename) != 0 {
		return refuse(syscall.ENOENT, "%s has been removed or renamed", w.root)
	}
	if event.Has(fsnotify.Rename) {
		w.dropTree(event.Name)
	}
	if !w.recursive || !event.Has(fsnotify.Create) {
		return nil
	}
	// A new directory may have been filled before it could be watched.
	return w.addTree(event.Name, func(path string) error { return w.send("create", path) })
}

func (w *watch) send(kind, path string) error {
	relative, err := filepath.Rel(w.root, path)
	if err != nil {
		return err
	}
	event := guest.Event{Kind: kind, Path: []byte(relative)}
	if kind != "remove" && kind != "rename" {
		event.File, _ = w.describer.describe(path) // It may have gone again.
	}
	return w.call.SendJSON(guest.KindItem, event)
}
