package linked

import (
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

const (
	pageSize      = 1000
	probePageSize = 100
)

// dirImport brings one directory up to date with what the bucket says of its folder.
type dirImport struct {
	*Loader
	ctx    context.Context
	dir    filesys.Ino
	folder string
	watch  *watch
}

// beginDirImport returns nil if the directory has no folder. Otherwise the caller must stop the result's watch.
func (ld *Loader) beginDirImport(ctx context.Context, dir filesys.Ino) (*dirImport, error) {
	progress, err := ld.progressOf(dir)
	if progress.Source == nil {
		return nil, err
	}
	if progress.LastCookie == 0 {
		ld.noteFirstImport(dir)
	}
	return &dirImport{
		Loader: ld, ctx: ctx, dir: dir, folder: progress.Source.GetObject().GetKey(), watch: ld.link.watches.start(),
	}, nil
}

// list imports the listing of a directory's folder. If limit is not zero, it stops after that many pages.
func (ld *Loader) list(ctx context.Context, dir filesys.Ino, limit int) error {
	began := ld.beginCheck()
	m, err := ld.beginDirImport(ctx, dir)
	if m == nil {
		ld.listed(dir, began, 0, err == nil)
		return err
	}
	defer m.watch.stop()
	reached, pages := "", 0
	for page, err := range m.pages(limit == 0) {
		if err != nil {
			return err
		}
		pages++
		page.Entries = withHadoopFolders(page.Entries)
		after, last := reached, page.Next == ""
		if last {
			reached = m.folder + "\xff"
		} else if len(page.Entries) > 0 {
			reached = max(reached, page.Entries[len(page.Entries)-1].Key)
		}
		if ld.isLinkedDisk() {
			err = m.removeMissing(page.Entries, after, reached, last && pages == 1)
		} else if last {
			err = m.addChanged()
		}
		if err == nil {
			err = m.add(page.Entries, nil, last)
		}
		if err != nil {
			return err
		}
		if last || pages == limit {
			ld.listed(dir, began, pages, last)
			break
		}
		ld.notePage(dir)
	}
	return nil
}

// probe looks one name up in the bucket, and imports what it finds.
func (ld *Loader) probe(ctx context.Context, at dirent) error {
	began := ld.beginCheck()
	m, err := ld.beginDirImport(ctx, at.dir)
	if m == nil {
		return err
	}
	defer m.watch.stop()
	path := m.folder + at.name
	keys := []string{path, path + "/"}
	entries, err := ld.link.find(ctx, path)
	if err == nil && ld.isLinkedDisk() {
		err = m.remove(slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
			return hasKey(entries, key)
		}), true)
	}
	if err == nil {
		err = m.add(entries, keys, false)
	}
	// A rollback can take from a branch what it has imported, so a branch remembers only that a name is absent.
	if changed, failure := m.undo(nil, keys); err == nil && failure == nil &&
		(ld.isLinkedDisk() || len(entries)+len(changed) == 0) {
		ld.lock()
		defer ld.mu.Unlock()
		ld.names.Add(at, began)
	}
	return err
}

func hasKey(entries []backends.Entry, key string) bool {
	_, found := slices.BinarySearchFunc(entries, key, func(e backends.Entry, key string) int {
		return strings.Compare(e.Key, key)
	})
	return found
}

// find returns the object and the folder that have a path, in that order. It nearly always takes one request.
func (l *Link) find(ctx context.Context, path string) (found []backends.Entry, err error) {
	folder := backends.Entry{Object: backends.Object{Key: path + "/"}, Folder: true}
	page, err := l.firstPage(ctx, backends.Query{Prefix: path, Limit: probePageSize})
	if err != nil || len(page.Entries) == 0 {
		return nil, err
	}
	if i := slices.IndexFunc(page.Entries, func(e backends.Entry) bool { return e.Key == path }); i >= 0 {
		found = append(found, page.Entries[i])
	}
	last := page.Entries[len(page.Entries)-1].Key
	isFolder, complete := hasKey(withHadoopFolders(page.Entries), folder.Key), page.Next == ""
	if !isFolder && !complete && last < folder.Key {
		page, err = l.firstPage(ctx, backends.Query{Prefix: folder.Key, Limit: 1})
		isFolder = len(page.Entries) > 0
	}
	if err == nil && !isFolder && !complete && last < hadoopMarkerOf(folder.Key) {
		var marker *backends.Entry
		marker, err = l.hadoopMarker(ctx, folder.Key)
		isFolder = marker != nil
	}
	if isFolder {
		found = append(found, folder)
	}
	return found, err
}

// exists reports whether the bucket has an object, or for a folder any object in it.
func (l *Link) exists(ctx context.Context, key string) (bool, error) {
	isFolder := linkfs.IsFolder(key)
	page, err := l.firstPage(ctx, backends.Query{Prefix: key, Deep: isFolder, Limit: 1})
	return len(page.Entries) > 0 && (isFolder || page.Entries[0].Key == key), err
}

// firstPage returns the first page of a listing that is not empty.
func (l *Link) firstPage(ctx context.Context, q backends.Query) (backends.Listing, error) {
	for {
		page, err := l.bucket.browse(ctx, q)
		q.From = page.Next
		if err != nil || len(page.Entries) > 0 || page.Next == "" {
			return page, err
		}
	}
}

// usable turns entries into what a tree can hold, and reports the keys that cannot be names.
func (m *dirImport) usable(entries []backends.Entry) (found []linkfs.Found) {
	l := m.link
	for _, e := range entries {
		name, inside := strings.CutPrefix(e.Key, m.folder)
		switch err := objectfs.CheckKey(e.Key); {
		case name == "" || !inside || bucketspec.IsProbeKey(e.Key):
		case err != nil:
			l.skipped.add(e.Key, err.Error())
		case strings.Contains(strings.TrimSuffix(name, "/"), "/"):
			l.skipped.add(e.Key, "the store listed it in the wrong folder")
		case linkfs.IsFolder(e.Key):
			found = append(found, l.provisional(l.folder(e.Key)))
		case e.Version == "" || len(e.Version) > maxVersionBytes || !utf8.ValidString(string(e.Version)) ||
			filesys.CheckSpan(0, e.Size) != nil:
			l.skipped.add(e.Key, "the store gave it no usable version or size")
		case e.Properties == nil || isSymlink(l.fromMetadata(e).Plain):
			found = append(found, l.provisional(plainOf(e)))
		default:
			found = append(found, l.fromMetadata(e))
		}
	}
	return found
}

// undo turns what a listing found into what a checkpoint or a branch should see, by reversing the linked disk's later
// changes. It also looks at the keys in more.
func (m *dirImport) undo(found []linkfs.Found, more []string) ([]linkfs.Found, error) {
	if m.isLinkedDisk() {
		return found, nil
	}
	return get(m.link.host.History(), func(v filesys.View) (undone []linkfs.Found, err error) {
		now := map[string]linkfs.Found{}
		keys := slices.Clone(more)
		for _, f := range found {
			now[f.GetKey()], keys = f, append(keys, f.GetKey())
		}
		slices.Sort(keys)
		for _, key := range slices.Compact(keys) {
			held, changed, err := heldAt(v, key, m.asOf)
			switch f, exists := now[key]; {
			case err != nil:
				return nil, err
			case !changed && exists:
				undone = append(undone, f)
			case held == nil:
			case held.GetTraits() == nil || isSymlink(held) || linkfs.IsFolder(key):
				undone = append(undone, m.link.provisional(held))
			default:
				undone = append(undone, linkfs.Found{Plain: held})
			}
		}
		return undone, nil
	})
}

// addChanged adds the keys that the linked disk has deleted or moved since the tree's tick, which a listing lacks.
func (m *dirImport) addChanged() error {
	for after := ""; ; {
		keys, err := get(m.link.host.History(), func(v filesys.View) ([]string, error) {
			return linkfs.ChangedIn(v, m.folder, after, pageSize)
		})
		if err != nil || len(keys) == 0 {
			return err
		}
		if err := m.add(nil, keys, false); err != nil {
			return err
		}
		after = keys[len(keys)-1]
	}
}

// edit imports changes into the directory, unless the directory no longer has the folder.
func (m *dirImport) edit(change func(*linkfs.Importer) error, listed bool) error {
	return m.tree().Edit(m.ctx, Change{Effect: Import}, func(t *filesys.Txn) error {
		im, err := linkfs.NewImporter(t, m.dir, m.folder)
		if im == nil {
			return err
		}
		err = change(im)
		im.Finish(listed)
		return err
	})
}

func (m *dirImport) add(entries []backends.Entry, more []string, listed bool) error {
	found, err := m.undo(m.usable(entries), more)
	if err == nil && m.isLinkedDisk() {
		found, err = m.withoutEmptyFolders(found)
	}
	if err != nil {
		return err
	}
	byName := map[string]int{}
	for i, f := range found { // A folder sorts after the object with the same name.
		path := strings.TrimSuffix(f.GetKey(), "/")
		if j, twice := byName[path]; twice && found[j].GetKey() == path && f.GetKey() != path {
			m.link.skipped.add(path, hiddenByFolder)
		}
		byName[path] = i
	}
	return m.edit(func(im *linkfs.Importer) error {
		for i, f := range found {
			if byName[strings.TrimSuffix(f.GetKey(), "/")] != i || m.isLinkedDisk() && m.watch.saw(f.GetKey()) {
				continue
			}
			hidden, err := im.Add(f, m.isLinkedDisk())
			if err != nil {
				return err
			}
			if hidden != "" {
				m.link.skipped.add(hidden, hiddenByFolder)
			}
		}
		return nil
	}, listed)
}

// withoutEmptyFolders drops the folders that are new to a listed directory and hold no object. MinIO goes on listing
// one whose objects have old versions, or in which a put was cut off, so a directory that was removed or renamed would
// come back.
func (m *dirImport) withoutEmptyFolders(found []linkfs.Found) ([]linkfs.Found, error) {
	var newFolders []int
	if err := m.tree().Read(func(v filesys.View) error {
		source, err := linkfs.Source(v, m.dir)
		newFolders = nil
		for i := 0; i < len(found) && source.GetListed() && err == nil; i++ {
			if key := found[i].GetKey(); linkfs.IsFolder(key) {
				var known *record.Known
				known, err = linkfs.Known(v, key)
				if known == nil {
					newFolders = append(newFolders, i)
				}
			}
		}
		return err
	}); err != nil {
		return nil, err
	}
	err := inParallel(len(newFolders), func(i int) error {
		key := found[newFolders[i]].GetKey()
		exists, err := m.link.exists(m.ctx, key)
		if exists || err != nil {
			return err
		}
		marker, err := m.link.hadoopMarker(m.ctx, key)
		if marker == nil {
			found[newFolders[i]].Plain = nil
		}
		return err
	})
	return slices.DeleteFunc(found, func(f linkfs.Found) bool { return f.Plain == nil }), err
}

const hiddenByFolder = "a folder has the same name"

// removeMissing removes from the linked disk the known keys in a span that a page of the listing lacks.
func (m *dirImport) removeMissing(page []backends.Entry, after, through string, certain bool) error {
	for after < through {
		keys, err := get(m.tree(), func(v filesys.View) ([]string, error) {
			return linkfs.KnownIn(v, m.folder, after, pageSize)
		})
		if err != nil || len(keys) == 0 {
			return err
		}
		after = keys[len(keys)-1]
		if err := m.remove(slices.DeleteFunc(keys, func(key string) bool {
			return key > through || hasKey(page, key)
		}), certain); err != nil {
			return err
		}
	}
	return nil
}

// remove takes away the unchanged entries of keys that seem to be gone. Not every store keeps its pages in order, so
// it asks about each key unless it is certain. A directory is first emptied by its own listing.
func (m *dirImport) remove(keys []string, certain bool) error {
	if len(keys) == 0 {
		return nil
	}
	inodes := make([]filesys.Ino, len(keys))
	err := m.edit(func(im *linkfs.Importer) (err error) {
		for i := 0; i < len(keys) && err == nil; i++ {
			inodes[i], err = im.Unchanged(keys[i])
		}
		return err
	}, false)
	if err == nil {
		err = inParallel(len(keys), func(i int) error {
			if inodes[i] != 0 && !certain {
				found, err := m.link.find(m.ctx, strings.TrimSuffix(keys[i], "/"))
				if err != nil || hasKey(found, keys[i]) {
					inodes[i] = 0
					return err
				}
			}
			return nil
		})
	}
	for i := 0; i < len(keys) && err == nil; i++ {
		if inodes[i] != 0 && linkfs.IsFolder(keys[i]) {
			err = m.list(m.ctx, inodes[i], 0)
		}
	}
	if err != nil {
		return err
	}
	return m.edit(func(im *linkfs.Importer) (err error) {
		for i := 0; i < len(keys) && err == nil; i++ {
			if inodes[i] != 0 && !m.watch.saw(keys[i]) {
				err = im.Remove(keys[i])
			}
		}
		return err
	}, false)
}
