package dir

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/xattr"

	"github.com/coppicefs/coppice/backends"
)

// As an Origin, a folder is its own marker, and anything but files and folders is skipped. Properties are kept in an
// extended attribute, so writing needs a file system that has those. The metadata "mode", a number as in stat(2), maps
// to the file's own permissions.
const (
	propertiesName = "user.coppice.properties"
	modeName       = "mode"
	// markerVersion is the version of every folder. A folder's time would not do, since it changes with the contents.
	markerVersion = "folder"
)

// Browse is part of backends.Origin.
func (b *Bucket) Browse(_ context.Context, q backends.Query) (page backends.Listing, err error) {
	l := listing{
		root: b.root, prefix: q.Prefix, after: string(q.From), limit: q.Limit, forOrigin: true, shallow: !q.Deep,
	}
	err = l.walk("")
	for _, o := range l.page.Objects {
		page.Entries = append(page.Entries, backends.Entry{
			Object: o, Folder: !q.Deep && strings.HasSuffix(o.Key, "/") && o.Key != q.Prefix,
		})
	}
	page.Next = l.page.Next
	return page, classify(err)
}

func describePlain(key string, info fs.FileInfo) backends.Object {
	if info.IsDir() {
		return backends.Object{Key: key, Modified: info.ModTime(), Version: markerVersion}
	}
	return describe(key, info)
}

// specialAncestor returns the path, or the ancestor of it, that is neither a file nor a folder, if there is one.
// Listings leave such entries out, so a symbolic link must not be followed or replaced.
func (b *Bucket) specialAncestor(name string) string {
	for ; name != "."; name = path.Dir(name) {
		if info, err := b.root.Lstat(name); err == nil && !info.IsDir() && !info.Mode().IsRegular() {
			return name
		}
	}
	return ""
}

func (b *Bucket) openPlain(key string) (*os.File, backends.Entry, error) {
	name, isFolder := strings.CutSuffix(key, "/")
	if err := checkKey(name); err != nil {
		return nil, backends.Entry{}, err
	}
	if b.specialAncestor(name) != "" {
		return nil, backends.Entry{}, backends.ErrNotFound
	}
	f, err := b.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, syscall.ENOTDIR) {
		return nil, backends.Entry{}, backends.ErrNotFound
	}
	if err != nil {
		return nil, backends.Entry{}, classify(err)
	}
	info, err := f.Stat()
	if err == nil && (isFolder && !info.IsDir() || !isFolder && !info.Mode().IsRegular()) {
		err = backends.ErrNotFound
	}
	if err != nil {
		return nil, backends.Entry{}, errors.Join(err, f.Close())
	}
	mode := strconv.Itoa(int(info.Sys().(*syscall.Stat_t).Mode))
	return f, backends.Entry{
		Object: describePlain(key, info), Properties: &backends.Properties{Metadata: map[string]string{modeName: mode}},
	}, nil
}

// Describe is part of backends.Origin.
func (b *Bucket) Describe(_ context.Context, key string) (backends.Entry, error) {
	f, o, err := b.openPlain(key)
	if err != nil {
		return o, err
	}
	defer f.Close()
	var kept storedProperties
	if text, err := xattr.FGet(f, propertiesName); err == nil && json.Unmarshal(text, &kept) == nil &&
		kept.Version == o.Version {
		o.Properties = &kept.Properties
	}
	return o, nil
}

// storedProperties is the value of the extended attribute. It applies only while the file still has that version.
type storedProperties struct {
	backends.Properties
	Version backends.Version
}

// Read is part of backends.Origin.
func (b *Bucket) Read(_ context.Context, o backends.Entry, offset int64, p []byte) error {
	f, _, err := b.openPlain(o.Key)
	if errors.Is(err, backends.ErrNotFound) {
		return backends.ErrCondition
	}
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.ReadAt(p, offset)
	info, statErr := f.Stat() // The check comes after the read, since a file can change in place.
	if statErr != nil {
		return statErr
	}
	if describe(o.Key, info).Version != o.Version {
		return backends.ErrCondition
	}
	return err
}

// Write is part of backends.Origin.
func (b *Bucket) Write(ctx context.Context, w backends.Write) (o backends.Entry, err error) {
	label := func(f *os.File) error {
		info, err := f.Stat()
		if err != nil {
			return err
		}
		o.Object = describePlain(w.Key, info)
		return setProperties(f, storedProperties{w.Properties, o.Version})
	}
	name, isFolder := strings.CutSuffix(w.Key, "/")
	if err := checkKey(name); err != nil {
		return o, err
	} else if other := b.specialAncestor(name); other != "" {
		return o, fmt.Errorf("%w: the folder has a symbolic link or a special file at %q; use another name",
			backends.ErrRefused, other)
	} else if !isFolder {
		_, err = b.put(ctx, w.Key, w.Body, w.When, 0o755, label)
		return o, err
	} else if err := b.makeFolder(name, 0o755); err != nil {
		return o, classify(err)
	}
	f, _, err := b.openPlain(w.Key)
	if err != nil {
		return o, err
	}
	defer f.Close()
	err = label(f)
	return o, classify(err)
}

// setProperties stores a file's properties and applies its mode, but always leaves the owner able to read it.
func setProperties(f *os.File, kept storedProperties) error {
	text, _ := json.Marshal(kept) // Marshalling strings cannot fail.
	if err := xattr.FSet(f, propertiesName, text); err != nil {
		return errors.Join(backends.ErrRefused, err)
	}
	if mode, err := strconv.ParseUint(kept.Metadata[modeName], 10, 16); err == nil {
		if kept.Version == markerVersion {
			mode |= 0o700
		}
		if err := f.Chmod(fs.FileMode(mode)&fs.ModePerm | 0o400); err != nil {
			return err
		}
	}
	return f.Sync()
}

// Remove is part of backends.Origin. A folder that still holds something stays.
func (b *Bucket) Remove(_ context.Context, key string, version backends.Version) error {
	name := strings.TrimSuffix(key, "/")
	if err := checkKey(name); err != nil {
		return err
	}
	err := b.changeFolder(path.Dir(name), func() error {
		if info, err := b.root.Lstat(name); err != nil {
			return err
		} else if describePlain(key, info).Version != version {
			return backends.ErrCondition
		}
		return b.root.Remove(name)
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTEMPTY) {
		return nil
	}
	return classify(err)
}
