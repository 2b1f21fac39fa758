package dir

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/backends"
)

// List is part of backends.Bucket.
func (b *Bucket) List(_ context.Context, prefix string, from backends.Token, limit int) (backends.Page, error) {
	l := listing{root: b.root, prefix: prefix, after: string(from), limit: limit}
	if err := l.walk(""); err != nil {
		return backends.Page{}, classify(err)
	}
	return l.page, nil
}

type listing struct {
	root          *os.Root
	prefix, after string
	limit         int
	forOrigin     bool // set for an Origin's listing, which includes folders
	shallow       bool // set to skip the contents of the folders that follow the prefix
	page          backends.Page
}

// walk lists a folder, whose name is empty or ends in a slash.
func (l *listing) walk(folder string) error {
	entries, err := fs.ReadDir(l.root.FS(), path.Clean(folder))
	if l.forOrigin && folder != "" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	keyOf := func(e fs.DirEntry) string {
		if e.IsDir() {
			return folder + e.Name() + "/"
		}
		return folder + e.Name()
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(keyOf(a), keyOf(b)) })
	for i := 0; i < len(entries) && l.page.Next == "" && err == nil; i++ {
		key, isDir := keyOf(entries[i]), entries[i].IsDir()
		within, afterToken := strings.HasPrefix(key, l.prefix), key > l.after
		leadsTo := func(other string) bool { return isDir && strings.HasPrefix(other, key) }
		if within && afterToken && (!isDir && !l.forOrigin || l.forOrigin && (isDir || entries[i].Type().IsRegular())) {
			err = l.add(key)
		}
		if err == nil && l.page.Next == "" && (leadsTo(l.prefix) || isDir && within && !l.shallow) &&
			(afterToken || leadsTo(l.after)) {
			err = l.walk(key)
		}
	}
	return err
}

func (l *listing) add(key string) error {
	info, err := l.root.Lstat(strings.TrimSuffix(key, "/"))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !strings.HasPrefix(info.Name(), draftPrefix):
		l.page.Objects = append(l.page.Objects, describePlain(key, info))
		if len(l.page.Objects) == l.limit {
			l.page.Next = backends.Token(key)
		}
	case info.Size() > 0 || time.Since(info.ModTime()) > draftLockTimeout:
		l.removeIfAbandoned(key)
	}
	return nil
}

// removeIfAbandoned removes a draft whose writer has died. It ignores failure, since a reader may lack permission.
func (l *listing) removeIfAbandoned(draft string) {
	f, err := l.root.Open(draft)
	if err != nil {
		return
	}
	defer f.Close()
	if syscall.Flock(int(f.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) == nil {
		_ = l.root.Remove(draft)
	}
}
