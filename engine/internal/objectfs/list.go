package objectfs

import (
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

// ListOptions choose a page of a listing.
type ListOptions struct {
	// Only keys with the Prefix are listed. Those with the Delimiter after it are listed as one prefix.
	Prefix, Delimiter string
	// After is the key or prefix that the last page ended with. With AfterID, the page starts with the
	// rest of that key's versions or uploads.
	After, AfterID string
	Limit          int
}

// Listing is one page. It costs the same however many objects there are.
type Listing struct {
	Objects  []Object
	Prefixes []string
	// Next is nil for the last page.
	Next *ListOptions
}

// lister fills a page with objects, versions or uploads. Those are the entries, of which a key may have several.
type lister struct {
	// nextKey returns the least key from a given one on, or "" if there is none.
	nextKey func(from string) (string, error)
	// entries returns up to limit of a key's entries. If afterID is set, they follow the entry with that id.
	entries func(key, afterID string, limit int) ([]Object, error)
	idOf    func(Object) string
}

func (l lister) list(opts ListOptions) (page Listing, err error) {
	if opts.Limit <= 0 {
		return page, nil
	}
	from := max(opts.Prefix, opts.After)
	if opts.After != "" && opts.AfterID == "" {
		from = max(opts.Prefix, opts.After+fskey.PastKey)
	}
	next := opts
	// The loop looks for one entry more than the page holds, to learn whether there is another page.
	for free := opts.Limit; free >= 0; {
		key, err := l.nextKey(from)
		if err != nil || key == "" || !strings.HasPrefix(key, opts.Prefix) {
			return page, err
		}
		if prefix, grouped := opts.commonPrefix(key); grouped {
			from = prefix + fskey.PastPrefix
			if prefix <= opts.After {
				continue
			}
			if free > 0 {
				page.Prefixes = append(page.Prefixes, prefix)
				next.After, next.AfterID = prefix, ""
			}
			free--
			continue
		}

		var afterID string
		if key == opts.After {
			afterID = opts.AfterID
		}
		entries, err := l.entries(key, afterID, free+1)
		if err != nil {
			return page, err
		}
		for _, o := range entries[:min(free, len(entries))] {
			page.Objects = append(page.Objects, o)
			next.After, next.AfterID = key, l.idOf(o)
		}
		from = key + fskey.PastKey
		free -= len(entries)
	}
	page.Next = &next
	return page, nil
}

// commonPrefix returns the prefix under which a key is listed, if the key has the delimiter after opts.Prefix.
func (opts ListOptions) commonPrefix(key string) (string, bool) {
	before, _, found := strings.Cut(key[len(opts.Prefix):], opts.Delimiter)
	if !found || opts.Delimiter == "" {
		return "", false
	}
	return opts.Prefix + before + opts.Delimiter, true
}

// ListObjects lists the latest version of each key that has a file. It ignores AfterID.
func (v View) ListObjects(opts ListOptions) (Listing, error) {
	opts.AfterID = ""
	var file keyedFile
	return lister{
		nextKey: func(from string) (_ string, err error) {
			file, err = v.nextFile(from)
			return file.key, err
		},
		entries: func(string, string, int) ([]Object, error) {
			o, err := v.latestOf(file)
			return []Object{o}, err
		},
		idOf: func(Object) string { return "" },
	}.list(opts)
}

func (v View) latestOf(file keyedFile) (Object, error) {
	l, err := v.loadLabelled(file.ino)
	if err != nil {
		return Object{}, err
	}
	h := history{key: file.key, file: l}
	if err := v.findLatest(&h); err != nil {
		return Object{}, err
	}
	return v.describe(h, h.latest)
}

// ListVersions lists every version of each key, newest first.
func (v View) ListVersions(opts ListOptions) (Listing, error) {
	// The next file is remembered, since it may lie beyond many keys that have only kept versions.
	var file keyedFile
	var searched bool
	nextKey := func(from string) (_ string, err error) {
		if !searched || file.ino != 0 && file.key < from {
			file, err = v.nextFile(from)
			if err != nil {
				return "", err
			}
			searched = true
		}
		kept, err := v.nextKeyWith(fskey.Version, from)
		if kept == "" || file.key != "" && file.key < kept {
			return file.key, err
		}
		return kept, err
	}
	return lister{nextKey, v.versionsAfter, func(o Object) string { return o.Version }}.list(opts)
}

func (v View) versionsAfter(objectKey, afterID string, limit int) ([]Object, error) {
	h, err := v.history(objectKey)
	if err != nil {
		return nil, err
	}
	from, err := v.sequenceAfter(h, afterID)
	if err != nil {
		return nil, err
	}
	versions, err := v.keptVersions(objectKey, from, limit)
	if err != nil {
		return nil, err
	}
	if h.latest.live && h.latest.sequence <= from {
		versions = slices.Insert(versions, 0, h.latest)
	}
	objects := make([]Object, min(limit, len(versions)))
	for i := range objects {
		objects[i], err = v.describe(h, versions[i])
		if err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// sequenceAfter returns the sequence at which a listing goes on after the version with an id. If that version's
// position is unknown, the key is listed from its start, since repeating versions is better than missing any.
func (v View) sequenceAfter(h history, id string) (uint64, error) {
	if id != "" && id == h.latest.id() {
		return h.latest.sequence - 1, nil
	}
	sequence, err := v.sequenceOf(h.key, id)
	if sequence == 0 {
		return maxSequence, err
	}
	return sequence - 1, err
}

// ListUploads lists each key's uploads, oldest first.
func (v View) ListUploads(opts ListOptions) (Listing, error) {
	nextKey := func(from string) (string, error) { return v.nextKeyWith(fskey.Upload, from) }
	return lister{nextKey, v.uploadsAfter, func(o Object) string { return o.Upload }}.list(opts)
}

func (v View) uploadsAfter(objectKey, afterID string, limit int) (uploads []Object, err error) {
	from, to := uploadKey(objectKey, parseID(afterID)+1), fskey.EndOfSeries(fskey.Upload, objectKey)
	err = v.Scan(from, to, func(item tree.Item) (bool, error) {
		_, id := fskey.CutSeries(item.Key)
		upload, err := v.Upload(objectKey, formatID(id))
		uploads = append(uploads, upload)
		return len(uploads) < limit, err
	})
	return uploads, err
}
