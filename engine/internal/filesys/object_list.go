package filesys

import (
	"cmp"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/tree"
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

// No key holds a zero byte or the byte 0xff, so these lead past a key, and past all that start with a prefix.
const pastKey, pastPrefix = "\x01", "\xff"

// lister fills a page from keys, each of which has entries.
type lister struct {
	// next returns the least key from a given one on, or nothing.
	next func(from string) (string, error)
	// entries returns up to limit of a key's, that follow the one with an id if that is set.
	entries func(key, afterID string, limit int) ([]Object, error)
	id      func(Object) string
}

func (l lister) list(opts ListOptions) (page Listing, err error) {
	from, last, room := max(opts.Prefix, opts.After), opts, opts.Limit
	if opts.After != "" && opts.AfterID == "" {
		from = max(opts.Prefix, opts.After+pastKey)
	}
	for opts.Limit > 0 {
		key, err := l.next(from)
		if err != nil || key == "" || !strings.HasPrefix(key, opts.Prefix) {
			return page, err
		}
		if before, _, found := strings.Cut(key[len(opts.Prefix):], opts.Delimiter); found && opts.Delimiter != "" {
			prefix := opts.Prefix + before + opts.Delimiter
			if from = prefix + pastPrefix; prefix <= opts.After {
				continue
			} else if room == 0 {
				break
			}
			page.Prefixes, last.After, last.AfterID, room = append(page.Prefixes, prefix), prefix, "", room-1
			continue
		}

		var afterID string
		if key == opts.After {
			afterID = opts.AfterID
		}
		entries, err := l.entries(key, afterID, room+1)
		if err != nil {
			return page, err
		}
		for _, o := range entries[:min(room, len(entries))] {
			page.Objects, last.After, last.AfterID = append(page.Objects, o), key, l.id(o)
		}
		if from, room = key+pastKey, room-len(entries); room < 0 {
			break
		}
	}
	if opts.Limit > 0 {
		page.Next = &last
	}
	return page, nil
}

// ListObjects lists the latest version of each key that has a file. It ignores AfterID.
func (v View) ListObjects(opts ListOptions) (Listing, error) {
	opts.AfterID = ""
	var file keyedFile
	next := func(from string) (_ string, err error) {
		file, err = v.nextFile(from)
		return file.key, err
	}
	return lister{next, func(string, string, int) ([]Object, error) {
		o, err := v.latestOf(file)
		return []Object{o}, err
	}, func(Object) string { return "" }}.list(opts)
}

func (v View) latestOf(file keyedFile) (_ Object, err error) {
	h := history{key: file.key}
	if h.file, err = v.loadLabelled(file.ino); err != nil {
		return Object{}, err
	} else if err := v.findLatest(&h); err != nil {
		return Object{}, err
	}
	return v.describe(h, h.latest)
}

// ListVersions lists every version of each key, newest first.
func (v View) ListVersions(opts ListOptions) (Listing, error) {
	var file keyedFile // the next, which may lie beyond many keys that have only versions
	var looked bool
	next := func(from string) (_ string, err error) {
		if !looked || file.ino != 0 && file.key < from {
			if file, err = v.nextFile(from); err != nil {
				return "", err
			}
		}
		kept, err := v.nextKey(kindVersion, from)
		looked = true
		return min(cmp.Or(file.key, kept), cmp.Or(kept, file.key)), err
	}
	return lister{next, v.versionsAfter, func(o Object) string { return o.Version }}.list(opts)
}

func (v View) versionsAfter(objectKey, afterID string, limit int) (objects []Object, err error) {
	h, err := v.history(objectKey)
	if err != nil {
		return nil, err
	}
	var versions []version
	from := newest
	if afterID != "" && afterID == h.latest.id() {
		from = h.latest.sequence - 1
	} else if sequence, err := v.sequenceOf(objectKey, afterID); err != nil {
		return nil, err
	} else if sequence != 0 { // otherwise its place is lost, and repeating versions is better than missing any
		from = sequence - 1
	}
	if h.latest.live && h.latest.sequence <= from {
		versions = append(versions, h.latest)
	}
	err = v.keptVersions(objectKey, from, func(ver version) bool {
		versions = append(versions, ver)
		return len(versions) < limit
	})
	for i := 0; i < len(versions) && err == nil; i++ {
		var o Object
		o, err = v.describe(h, versions[i])
		objects = append(objects, o)
	}
	return objects, err
}

// ListUploads lists each key's uploads, oldest first.
func (v View) ListUploads(opts ListOptions) (Listing, error) {
	next := func(from string) (string, error) { return v.nextKey(kindUpload, from) }
	return lister{next, v.uploadsAfter, func(o Object) string { return o.Upload }}.list(opts)
}

func (v View) uploadsAfter(objectKey, afterID string, limit int) (uploads []Object, err error) {
	var broken error
	err = v.Tree.Scan(keyed(kindUpload, objectKey, parseID(afterID)+1), endOfKeyed(kindUpload, objectKey), func(item tree.Item) bool {
		var o Object
		_, id := cutKeyed(item.Key)
		o, broken = v.Upload(objectKey, formatID(id))
		uploads = append(uploads, o)
		return broken == nil && len(uploads) < limit
	})
	return uploads, cmp.Or(err, broken)
}
